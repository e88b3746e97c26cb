"""One rank's hold on a run: its task, data and model, restored to the last checkpoint."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from raytrain.engine.buffers import load_weights
from raytrain.engine.checkpoint import checkpointer
from raytrain.engine.checkpoint.init import load_first_weights, new_model
from raytrain.engine.compile import Compiled
from raytrain.engine.group import Group
from raytrain.engine.modes import begin_training
from raytrain.engine.optim.optimizer import BY_POSITION, named
from raytrain.engine.plan import Plan
from raytrain.engine.state import TrainState
from raytrain.engine.step import GradientStep
from raytrain.engine.update import DivergedError, Outcome, Update
from raytrain.errors import RaytrainError
from raytrain.runs.attempt import PREEMPTION, Attempt
from raytrain.runs.checkpoints import Checkpoint, adopted
from raytrain.runs.journal import Journal, Level, note
from raytrain.runs.run import PARAMETER_ORDER, RunDir
from raytrain.task import AnyTask, Dataset, Weights


def _placed_like(stored: Any, own: Any) -> Any:
    """Move stored tensors to the GPU where a task now has its own, as a run from a CPU needs."""
    if isinstance(stored, torch.Tensor) and isinstance(own, torch.Tensor):
        return stored.to(own.device) if own.is_cuda else stored
    if isinstance(stored, dict) and isinstance(own, Mapping):
        return {key: _placed_like(value, own.get(key)) for key, value in stored.items()}
    if isinstance(stored, list | tuple) and isinstance(own, list | tuple):
        return type(stored)(map(_placed_like, stored, [*own, *[None] * len(stored)]))
    return stored


class Session:
    """All ranks construct it and call it together; only rank 0's calls write."""

    def __init__(
        self,
        task: AnyTask,
        run: RunDir,
        attempt: Attempt,
        prepared: Path,
        group: Group,
        stop: threading.Event,
        notice: Callable[[], bool],
    ) -> None:
        self.task = task
        self.run = run
        self.attempt = attempt
        self.group = group
        self.stop = stop
        self._notice = notice
        sources = {"train": "train", "val": "train" if task.config.train.overfit else "val"}
        self.data: dict[str, Dataset] = {
            split: task.open(prepared, sources.get(split, split))
            for split in ("train", "val", "test")
            if run.identity.examples[split]
        }
        train = self.data["train"]
        self.plan = Plan(task.config, len(train), train.lengths(), run.identity.steps_per_epoch)
        self.model = new_model(task, run.assets()).to(group.device)
        if learning := begin_training(self.model, task.config.train.keep_eval_mode):
            self.note(
                f"These parts stay in eval mode, as the task left them: {', '.join(learning)}. "
                "They have weights to train: for dropout and BatchNorm there, call their train()."
            )
        own = task.update(self.model, group)
        self.step: Update[Any] = own or GradientStep(task, self.model, group)
        self.compiled = Compiled(task, self.model)
        self._unchecked = task.config.train.compile
        self.progress = TrainState()
        restored = self._restore(prepared)
        self.checkpointer = self.journal = None
        if group.is_rank_zero:
            self.checkpointer = checkpointer.Checkpointer(
                run, attempt, task.config.checkpoint.kept, restored
            )
            self.journal = Journal(attempt, self.progress.step)
            weights = self.model.state_dict(keep_vars=True)
            if self.progress.step < self.plan.steps and (
                warning := self.checkpointer.check_room(weights, self.step.state_bytes())
            ):
                self.note(warning, "warning")
        group.heartbeat.step, group.heartbeat.steps = self.progress.step, self.plan.steps
        if restored is None:
            self.save(wait=True)

    def _restore(self, prepared: Path) -> int | None:
        """Load the newest whole checkpoint and return its step, or None for a new run."""
        step = None
        if self.group.is_rank_zero:
            checkpoint, problems = checkpointer.resume_point(self.run)
            for problem in problems:
                self.note(f"{problem} Using the one before it.", "warning")
            step = checkpoint.step if checkpoint else None
        if (step := self.group.broadcast(step)) is None:
            self.task.load_pretrained(self.model, prepared)
            if self.task.config.train.init_from:
                self.note(load_first_weights(self.task, self.model, self.run.assets()))
            # Each node loads from its own cache, and a task's own update has no DDP.
            self.group.broadcast_tensors(self.model.state_dict().values())
            return None
        device = self.group.device
        weights, state, self.progress = checkpointer.read(
            Checkpoint.at(self.run.folder, step), device
        )
        if theirs := adopted(self.run.folder, step):
            if damage := theirs.damage():
                raise RaytrainError(f"{damage} It was taken over from another trial.")
            weights, state, _ = checkpointer.read(theirs, device)
        if step and self.compiled.methods:
            self._compile_as_at_first(weights)
        load_weights(self.model, weights)
        order = self.run.folder.read_json(PARAMETER_ORDER)
        if order and isinstance(self.step, GradientStep) and BY_POSITION in state["step"]:
            state["step"] = named(state["step"], order)
        self.step.load_state_dict(state["step"])
        own = self.task.state_dict() if device.type == "cuda" else {}
        self.task.load_state_dict(_placed_like(state["task"], own))
        self.note(f"Resuming from the checkpoint of step {step:,}.")
        return step

    def _compile_as_at_first(self, weights: Weights) -> None:
        """Make step 1 again, to be undone. The compiler picks kernels by the first sizes it sees.

        With other kernels, a resumed run would add in another order than an unbroken one.
        """
        load_weights(self.model, weights)
        self.apply(1, self.step.load(self.data["train"], self.plan, 1), 0.0, [0.0])

    def apply(self, step: int, work: Any, rate: float, message: Sequence[float]) -> Outcome:
        with self.compiled.active():
            outcome = self.step.apply(step, work, rate, message)
        if outcome.note and step > self.progress.step:
            self.note(outcome.note)
        if outcome.warning and step > self.progress.step:
            self.note(outcome.warning, "warning")
        if self._unchecked and not self.compiled.called:
            names = " or ".join(self.task.compiled_methods)
            self.note(
                f"train.compile has no effect: a step does not call the model's {names}. The "
                "task's `compiled_methods` names what is compiled.",
                "warning",
            )
        self._unchecked = False
        return outcome

    def save(self, *, wait: bool = False) -> None:
        # A finite gradient can still overflow the weights, and those must not push out good ones.
        flags = [each.isfinite().all() for each in self.model.parameters() if each.requires_grad]
        finite = torch.stack(flags).all() if flags else True
        if self.checkpointer:
            state = {"step": self.step.state_dict(), "task": self.task.state_dict()}
            self.progress.changing = list(self.step.changing_buffers())
            self.checkpointer.save(
                self.model.state_dict(keep_vars=True), state, self.progress, finite
            )
            if wait:
                self.checkpointer.wait()
        elif not finite:
            raise DivergedError("model", self.progress.step)

    def save_overdue(self) -> bool:
        """Whether rank 0's clock asks for a checkpoint. Raises if the last write failed."""
        if not self.checkpointer:
            return False
        self.checkpointer.check()
        minutes: float = self.task.config.checkpoint.minutes
        return 0 < minutes * 60 < time.monotonic() - self.checkpointer.saved_at

    def preempted(self) -> bool:
        with self.group.waiting():
            preempted = self._notice()
        if preempted and self.group.is_rank_zero:
            self.attempt.request_stop(PREEMPTION)
        return preempted

    def hold(self, count: int) -> bool:
        """Wait until the attempt is released, which returns True, or asked to stop."""
        heartbeat, attempt = self.group.heartbeat, self.attempt
        if self.group.is_rank_zero:
            self.flush()
            heartbeat.held = count
            while not (attempt.released(count) or attempt.stop_reason()):
                heartbeat.moves += 1
                time.sleep(attempt.run.pace / 10)
            heartbeat.held = 0
        return self.group.broadcast(attempt.released(count))

    def log(self, metrics: Mapping[str, float]) -> None:
        if self.journal:
            step = self.progress.step
            self.journal.write(step, step / self.plan.per_epoch, metrics)

    def flush(self) -> None:
        if self.journal:
            self.journal.flush()

    def note(self, text: str, level: Level = "info") -> None:
        if self.group.is_rank_zero:
            self.attempt.check_current()
            note(self.run.folder, text, level)
