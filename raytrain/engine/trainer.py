"""The training loop: it decides when to step, validate, checkpoint, stop and test."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import torch

from raytrain.engine.checkpoint.checkpointer import Checkpointer
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.compile import Compiled
from raytrain.engine.evaluator import Evaluator
from raytrain.engine.generators import following_torch
from raytrain.engine.group import Group
from raytrain.engine.loader import Loader, PlanLoader
from raytrain.engine.modes import begin_training
from raytrain.engine.monitor.logger import RunLogger
from raytrain.engine.monitor.metrics import TrainMetrics
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.plan import derive_seed
from raytrain.engine.step import GradientStep
from raytrain.engine.streaming import plan_for
from raytrain.engine.sync import StepSync
from raytrain.engine.update import Update
from raytrain.runs.attempt import Attempt
from raytrain.runs.run import RunDir
from raytrain.task import AnyTask, Dataset, RunLength, Task


def call_after_step(task: AnyTask, model: torch.nn.Module, group: Group, step: int) -> None:
    if type(task).after_step is not Task.after_step:
        group.seed(derive_seed(task.config.seed, "after_step", step))
        with torch.no_grad(), following_torch():
            task.after_step(model, step)


class Trainer:
    """One rank of a run, resumed from its last checkpoint. All ranks call every method together."""

    def __init__(
        self,
        task: AnyTask,
        run: RunDir,
        attempt: Attempt,
        prepared: Path,
        group: Group,
        stop: threading.Event,
        preempted: Callable[[], bool],
    ) -> None:
        self.task, self.config, self.group = task, task.config, group
        sources = {"val": "train"} if self.config.train.overfit else {}
        data: dict[str, Dataset] = {
            split: task.open(prepared, sources.get(split, split))
            for split in ("train", "val", "test")
            if run.identity.examples[split]
        }
        train = data["train"]
        self.plan = plan_for(self.config, train, run.identity.steps_per_epoch)
        task.run_length = RunLength(self.plan.steps, self.plan.per_epoch)
        self.logger = RunLogger(attempt, self.plan.per_epoch, enabled=group.is_rank_zero)

        # Build, wrap, load. A GradientStep makes its optimizers after that, at their first use.
        model = new_model(task, run.assets()).to(group.device)
        self.logger.note(begin_training(model, self.config.train.keep_eval_mode))
        self.update: Update[Any] = task.update(model, group) or GradientStep(task, model, group)
        self.compiled = Compiled(task, model)
        self.loader: Loader[Any] = PlanLoader(self.update, train, self.plan, group)
        self.last_step = min(self.plan.steps, self.loader.steps or self.plan.steps)
        self.checkpointer = Checkpointer(
            task, model, self.update, self.loader, group, run, self.logger
        )
        if self.checkpointer.resumed_step and self.compiled.methods:
            self._warm_up_compiler(self.checkpointer.resumed_step)
        self.state = self.checkpointer.load(prepared)
        self.logger.open(self.state.step)
        if self.state.step < self.last_step:
            self.checkpointer.check_room()
        group.heartbeat.step, group.heartbeat.steps = self.state.step, self.last_step
        if self.checkpointer.resumed_step is None:
            self.checkpointer.save(self.state, wait=True)

        self.metrics = TrainMetrics(self.state, task.loss_unit)
        self.sync = StepSync(self.config, group, self.logger, stop, preempted)
        self.evaluator = Evaluator(self.checkpointer, data, self.plan, self.metrics, stop.is_set)
        self.stopping = self.save_wanted = False

    def _warm_up_compiler(self, resumed_step: int) -> None:
        """Repeat step 1, which loading undoes. The compiler picks kernels by the first sizes.

        With other kernels, a resumed run would add in another order than an unbroken one.
        """
        self.checkpointer.load_weights([resumed_step])
        with closing(self.loader.batches(1)) as batches, self.compiled.active():
            self.update.apply(1, next(batches), 0.0, ())

    def run(self, test: bool, pause_points: Sequence[int]) -> Literal["finished", "stopped"]:
        state, evaluator = self.state, self.evaluator
        self.stopping = not evaluator.revalidate_if_code_changed()
        with closing(self.loader.batches(state.step + 1)) as batches:
            while True:
                # This comes first because a run can stop between a step and its validation.
                if evaluator.due(self.last_step) and not self.stopping:
                    self.stopping = not evaluator.validate()
                    self.save_wanted |= state.step in state.ranking()[: self.config.checkpoint.kept]
                done = state.step >= self.last_step or state.out_of_patience(self.config)
                if self.stopping or done or not self._pause(pause_points):
                    break
                if self.save_wanted:
                    self.checkpointer.save(state)
                self._step(batches)
        self.group.heartbeat.phase = "saving"
        self.checkpointer.save(state, wait=True)
        self.metrics.lap()
        return "stopped" if self.stopping or not evaluator.test(test) else "finished"

    def _step(self, batches: Iterator[Any]) -> None:
        state, metrics, heartbeat = self.state, self.metrics, self.group.heartbeat
        heartbeat.phase, step = "training", state.step + 1
        scheduled = self.plan.due(self.config.train.log_every, step)
        logged = scheduled or step == self.last_step
        work = metrics.timed_next(batches)
        rate = lr_scale(self.plan, step, state.plateaus(self.config))
        if state.validated and (last := state.validations[-1]).scheduled:
            self.update.validated(last.cost if self.config.train.mode == "min" else -last.cost)
        self.sync.start(metrics, self.checkpointer.overdue(), logged)
        with self.group.stopwatch.step(self.group.device), self.compiled.active():
            outcome = self.update.apply(step, work, rate, ())
        self._after_step(step)
        flags = self.sync.finish(step)
        state.add(outcome)
        heartbeat.step, heartbeat.moves = step, heartbeat.moves + 1
        heartbeat.first_step_at = heartbeat.first_step_at or time.time()
        metrics.lap()

        self.logger.note(outcome.note)
        self.logger.note(self.update.micro_batch_note())
        self.logger.warn(outcome.warning)
        self.logger.warn(self.compiled.warning())
        self.stopping = bool(flags.stop)
        self.save_wanted = bool(flags.save) or self.plan.due(self.config.checkpoint.every, step)
        if logged:
            point = metrics.point(outcome, self.config.optim, rate, flags.waited_s, flags.memory_mb)
            self.logger.log(step, point)
        if scheduled:
            metrics.restart()
            state.begin_point()

    def _after_step(self, step: int) -> None:
        call_after_step(self.task, self.checkpointer.model, self.group, step)
        self.checkpointer.ema.update(step)

    def _pause(self, pause_points: Sequence[int]) -> bool:
        """At a pause point, wait for the search's decision. Returns whether to continue."""
        state = self.state
        paused = pause_points and state.validated and state.validations[-1].scheduled
        if paused and (count := state.streaks().count) in pause_points:
            self.metrics.lap()
            self.stopping = not self.sync.pause(count)
            self.metrics.skip()
        return not self.stopping
