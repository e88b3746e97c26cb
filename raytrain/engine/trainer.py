"""The training loop: it decides when to step, validate, checkpoint, stop and test."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from raytrain.engine.blocks import blocks_of
from raytrain.engine.checkpoint.checkpointer import Checkpointer, resumed_step
from raytrain.engine.checkpoint.init import load_first_weights, new_model
from raytrain.engine.compile import Compiled
from raytrain.engine.evaluator import Evaluator
from raytrain.engine.generators import following_torch
from raytrain.engine.group import Group
from raytrain.engine.loader import Loader, PlanLoader, loader_count
from raytrain.engine.modes import begin_training
from raytrain.engine.monitor.data_wait import DataWait
from raytrain.engine.monitor.logger import RunLogger
from raytrain.engine.monitor.metrics import TrainMetrics
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.plan import derive_seed
from raytrain.engine.recompute import recomputing
from raytrain.engine.step import GradientStep
from raytrain.engine.strategy import strategy_for
from raytrain.engine.strategy.layout import Layout
from raytrain.engine.streaming import plan_for
from raytrain.engine.sync import StepSync
from raytrain.engine.update import Outcome, Update
from raytrain.errors import UsageError
from raytrain.runs.attempt import Attempt
from raytrain.runs.run import RunDir
from raytrain.settings import until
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
        resumed = resumed_step(run, group)
        task = until.at_step(task, (resumed or 0) + 1)
        self.task, self.config, self.group = task, task.config, group
        self._settings_end = until.next_change(self.config, (resumed or 0) + 1)
        sources = {"val": "train"} if self.config.train.overfit else {}
        data: dict[str, Dataset] = {
            split: task.open(prepared, sources.get(split, split))
            for split in ("train", "val", "test")
            if run.identity.examples[split]
        }
        train = data["train"]
        self.plan = plan_for(self.config, train, run.identity.steps_per_epoch)
        task.run_length = RunLength(max(1, self.plan.steps), self.plan.per_epoch)
        task.run_secret = lambda: group.broadcast(run.secret() if group.is_rank_zero else b"")
        self.logger = RunLogger(attempt, self.plan.per_epoch, enabled=group.is_rank_zero)

        # Build, wrap, restore. A GradientStep makes its optimizers after that, at their first use.
        strategy, first = strategy_for(task, group), prepared if resumed is None else None
        model = strategy.build(partial(self._build, run, first))
        self.logger.note(begin_training(model, self.config.train.keep_eval_mode))
        blocks = self._blocks(model, strategy.layout)
        own = task.update(model, group)
        self.update: Update[Any] = own or GradientStep(task, model, group, strategy)
        self.logger.note(" ".join(strategy.notes) or None)
        self.compiled = Compiled(task, model, blocks)
        self._recomputed = blocks if self.config.train.activation_checkpointing else []
        self.loader: Loader[Any] = PlanLoader(self.update, train, self.plan, group)
        self.last_step = min(self.plan.steps, self.loader.steps or self.plan.steps)
        self.checkpointer = Checkpointer(
            task, model, self.update, self.loader, group, run, self.logger
        )
        if resumed and self.compiled.methods:
            self._warm_up_compiler(resumed)
        self.state = self.checkpointer.load(resumed)
        self.logger.open(self.state.step)
        if self.state.step < self.last_step:
            self.checkpointer.check_room()
        group.heartbeat.step, group.heartbeat.steps = self.state.step, self.last_step
        if resumed is None:
            self.checkpointer.save(self.state, wait=True)

        self.metrics = TrainMetrics(self.state, task.loss_unit)
        self.data_wait = DataWait(self.logger, loader_count(train, self.config.train, group.device))
        self.sync = StepSync(self.config, group, self.logger, stop, preempted)
        self.evaluator = Evaluator(self.checkpointer, data, self.plan, self.metrics, stop.is_set)
        self.stopping = self.save_wanted = False

    def _build(
        self,
        run: RunDir,
        prepared: Path | None,
        place: Callable[[nn.Module], nn.Module],
        layout: Layout | None,
    ) -> nn.Module:
        """A new run has the `prepared` folder, and gets its first weights."""
        model = place(new_model(self.task, assets := run.assets()))
        if prepared:
            self.logger.note(self.task.load_pretrained(model, prepared))
        if prepared and self.config.train.init_from:
            self.logger.note(load_first_weights(self.task, model, assets, layout))
        return model

    def _blocks(self, model: nn.Module, layout: Layout | None) -> list[nn.Module]:
        recomputed = self.config.train.activation_checkpointing
        blocks = list(blocks_of(self.task, model).values()) if recomputed or layout else []
        if recomputed and not blocks:
            raise UsageError(
                "train.activation_checkpointing finds no blocks in this model. Put them in a "
                "ModuleList, or return them from the task's `blocks`."
            )
        return blocks

    def _apply(self, step: int, work: Any, rate: float) -> Outcome:
        with self.compiled.active(), recomputing(self.checkpointer.model, self._recomputed):
            return self.update.apply(step, work, rate, ())

    def _warm_up_compiler(self, resumed: int) -> None:
        """Repeat step 1, which loading undoes. The compiler picks kernels by the first sizes.

        With other kernels, a resumed run would add in another order than an unbroken one.
        """
        self.checkpointer.load_weights([resumed])
        with closing(self.loader.batches(1)) as batches:
            self._apply(1, next(batches), 0.0)

    def run(self, test: bool, pause_points: Sequence[int]) -> Literal["finished", "stopped"] | None:
        """Returns None where the settings change. A new trainer then resumes with the next."""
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
                if state.step == self._settings_end:
                    self.checkpointer.save(state, wait=True)
                    return None
                if self.save_wanted:
                    self.checkpointer.save(state)
                self._step(batches)
        self.checkpointer.save(state, wait=True)
        self.metrics.lap()
        return "stopped" if self.stopping or not evaluator.test(test) else "finished"

    def _step(self, batches: Iterator[Any]) -> None:
        state, metrics, heartbeat = self.state, self.metrics, self.group.heartbeat
        self.group.enter("training")
        step = state.step + 1
        scheduled = self.plan.due(self.config.train.log_every, step)
        logged = scheduled or step == self.last_step
        work = metrics.timed_next(batches)
        rate = lr_scale(self.plan, step, state.plateaus(self.config))
        if state.validated and (last := state.validations[-1]).scheduled:
            self.update.validated(last.cost if self.config.train.mode == "min" else -last.cost)
        self.sync.start(metrics, self.checkpointer.overdue(), logged)
        with self.group.stopwatch.step(self.group.device):
            outcome = self._apply(step, work, rate)
        self._after_step(step)
        flags = self.sync.finish(step)
        state.add(outcome)
        heartbeat.step, heartbeat.moves = step, heartbeat.moves + 1
        if not heartbeat.first_step_at:
            heartbeat.depends_on = " and ".join(self.update.micro_batch_dependence()) or None
            heartbeat.first_step_at = time.time()
        metrics.lap()

        self.logger.note(outcome.note)
        self.logger.note(self.update.micro_batch_note())
        self.logger.warn(outcome.warning)
        self.logger.warn(self.compiled.warning())
        self.data_wait.observe(step, flags.data_s, state.train_s)
        self.stopping = bool(flags.stop)
        self.save_wanted = bool(flags.save) or self.plan.due(self.config.checkpoint.every, step)
        if logged:
            point = metrics.point(outcome, self.config.optim, rate, flags.waited_s, flags.memory_mb)
            self.logger.log(step, point)
        if scheduled:
            metrics.restart()
            state.begin_point()

    def _after_step(self, step: int) -> None:
        if type(self.task).after_step is not Task.after_step:
            with self.checkpointer.strategy.whole_tensors():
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
