"""Saving a run to checkpoints and resuming it from them, on all ranks."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.engine.buffers import load_weights
from raytrain.engine.checkpoint import average, files
from raytrain.engine.checkpoint.shards import ShardWriter, own_part, own_weights
from raytrain.engine.checkpoint.writer import Writer, await_write
from raytrain.engine.ema import WeightAverage
from raytrain.engine.group import Group
from raytrain.engine.loader import Loader
from raytrain.engine.monitor.logger import RunLogger
from raytrain.engine.optim.optimizer import BY_POSITION, keyed_by_name, trained_names
from raytrain.engine.state import TrainState
from raytrain.engine.step import GradientStep
from raytrain.engine.strategy.base import Strategy
from raytrain.engine.update import DivergedError, Update
from raytrain.errors import RaytrainError, listing
from raytrain.runs.checkpoints import (
    FROZEN,
    WEIGHTS,
    Checkpoint,
    adopted,
    checkpoints,
    first_intact,
    stored,
)
from raytrain.runs.journal import METRICS, Tail, note
from raytrain.runs.run import PARAMETER_ORDER, RunDir
from raytrain.runs.shards import Stored
from raytrain.task import AnyTask


def resume_point(run: RunDir) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest intact checkpoint, and the damage to newer ones.

    None means that the run has not taken a step: step 0 is saved before step 1 begins.
    """
    checkpoint, problems = first_intact(checkpoints(run.folder))
    if checkpoint is None and (problems or run.run_progress() or _has_stepped(run)):
        raise RaytrainError(
            f"{run.name} has no intact checkpoint to resume from.{listing(problems)}\n"
            f"To train it anew: raytrain submit --config {run.folder.path / 'config.yaml'}"
        )
    return checkpoint, problems


def _has_stepped(run: RunDir) -> bool:
    return any(record["step"] for record in Tail(run.folder, METRICS).read())


def resumed_step(run: RunDir, group: Group) -> int | None:
    """Return the step to resume from, or None for a new run. All ranks."""
    newest, problems = resume_point(run) if group.is_rank_zero else (None, [])
    for problem in problems:
        note(run.folder, f"{problem} Using the one before it.", "warning")
    return group.broadcast(newest.step if newest else None)


class Checkpointer:
    """All ranks construct it and call it together. Rank 0 writes all that is not sharded."""

    def __init__(
        self,
        task: AnyTask,
        model: nn.Module,
        update: Update[Any],
        loader: Loader[Any],
        group: Group,
        run: RunDir,
        logger: RunLogger,
    ) -> None:
        self.task, self.model, self.update, self.loader = task, model, update, loader
        self.group, self.run, self.logger = group, run, logger
        self.strategy = update.strategy if isinstance(update, GradientStep) else Strategy(group)
        self.ema = WeightAverage(model, task.config.train.ema)
        self.writer: Writer | None = None
        self.shard_writer: ShardWriter | None = None
        self._saved_step: int | None = None

    def load(self, step: int | None) -> TrainState:
        """Restore the model, the update, the task and the loader. A new run has no step."""
        origin, state, self._saved_step = None, TrainState(), step
        if step is None:
            self.strategy.agree(self.model)
        else:
            origin = Checkpoint.at(self.run.folder, step)
            state = TrainState.from_json(origin.manifest()["progress"])
            if theirs := adopted(self.run.folder, step):  # by population-based training
                if damage := theirs.damage():
                    raise RaytrainError(f"{damage} It was taken over from another trial.")
                origin = theirs
            self._restore(origin)
            self.logger.note(f"Resuming from the checkpoint of step {step:,}.")
        if self.group.is_rank_zero:
            keep = self.task.config.checkpoint.kept
            self.writer = Writer(self.run, self.logger.attempt, keep, origin)
        if layout := self.strategy.layout:
            self.group.broadcast(None)  # rank 0 has removed what a crash left half written
            self.shard_writer = ShardWriter(self.run, self.logger.attempt, layout, origin)
        return state

    def _own_part(self, order: Sequence[str], stored: Stored, keys: Sequence[object]) -> Tensor:
        """Format 1 has the optimizer's state under each parameter's position in `order`."""
        if order and BY_POSITION in keys[1:2]:
            keys = [order[int(str(keys[2]))]]
        return own_part(self.strategy.layout, stored, keys)

    def _restore(self, checkpoint: Checkpoint) -> None:
        layout, order = self.strategy.layout, self.run.folder.read_json(PARAMETER_ORDER)
        if layout and not order and FROZEN not in checkpoint.manifest():
            order = trained_names(self.model, self.task.config.optim)
        load_weights(self.model, own_weights(layout, checkpoint))
        parts = files.read_state(checkpoint, self.group.device, partial(self._own_part, order))
        self.ema.load_state_dict(parts.get("ema", {}))
        if order and isinstance(self.update, GradientStep):
            parts["step"] = keyed_by_name(parts["step"], order)
        self.update.load_state_dict(parts["step"])
        own = self.task.state_dict() if self.group.device.type == "cuda" else {}
        self.task.load_state_dict(_placed_like(parts["task"], own))
        self.loader.load_state_dict(parts.get("loader", {}))

    def load_weights(self, steps: Sequence[int]) -> None:
        """Load the weights of one step, or the mean that `choose_best` stored of several."""
        load_weights(self.model, own_weights(self.strategy.layout, stored(self.run.folder, steps)))

    def save(self, state: TrainState, *, wait: bool = False) -> None:
        """Start to write a checkpoint. With `wait`, it is complete when rank 0 returns."""
        if self.group.heartbeat.phase != "starting":
            self.group.enter("saving")
        # A finite gradient can still overflow the weights, and those must not push out good ones.
        flags = [each.isfinite().all() for each in self.model.parameters() if each.requires_grad]
        finite = torch.stack(flags).all() if flags else True
        weights = self.ema.in_place_of(self.strategy.state(self.model))
        parts, shards = self._parts() if self.writer or self.shard_writer else {}, None
        if self.shard_writer:
            self.settle()  # rank 0 prunes only while no shard is being written
            if not all(self.group.broadcast(self.group.gather(bool(finite)))):
                raise DivergedError("model", state.step)
            if state.step != self._saved_step:
                weights, parts, shards = self.shard_writer.save(f"{state.step:08}", weights, parts)
        self._saved_step = state.step
        if self.writer:
            state.changing = list(self.update.changing_buffers())
            self.writer.save(weights, parts, state, finite, shards)
        elif not finite:
            raise DivergedError("model", state.step)
        if wait:
            self.settle()

    def _parts(self) -> dict[str, Any]:
        owners: dict[str, Any] = {"step": self.update, "task": self.task, "loader": self.loader}
        owners |= {"ema": self.ema} if self.ema.decay else {}
        return {name: each.state_dict() for name, each in owners.items()}

    def settle(self) -> None:
        """Rank 0's write waits for all shards, so it must first hear of a rank that has failed."""
        if self.shard_writer:
            await_write(self.shard_writer.pending, self._saved_step)
            self.group.gather(None)
        if self.writer:
            self.writer.wait()

    def wait(self) -> None:
        """After a failure: finish this rank's writes, as far as the others' are there."""
        if self.shard_writer:
            try:
                await_write(self.shard_writer.pending, self._saved_step)
            finally:
                self.shard_writer.abandoned.set()
        if self.writer:
            self.writer.wait()

    def overdue(self) -> bool:
        """Whether rank 0's clock asks for a checkpoint. Raises if the last write failed."""
        if self.shard_writer and (pending := self.shard_writer.pending) and pending.done():
            await_write(pending, self._saved_step)
        if not self.writer:
            return False
        self.writer.check()
        minutes: float = self.task.config.checkpoint.minutes
        return 0 < minutes * 60 < time.monotonic() - self.writer.saved_at

    def check_room(self) -> None:
        weights = self.strategy.state(self.model)
        state_bytes = self.update.state_bytes() + self.ema.state_bytes()
        if (layout := self.strategy.layout) and self.run.folder.on_disk:  # the others' shards
            own = {weights[name] for name in layout.shapes if weights[name].requires_grad}
            state_bytes += (layout.count - 1) * (state_bytes + sum(each.nbytes for each in own))
        if self.writer:
            self.logger.warn(self.writer.check_room(weights, state_bytes))

    def intact(self, steps: Sequence[int]) -> list[int]:
        """Return those of the steps whose weights can be loaded."""
        kept = checkpoints(self.run.folder) if self.group.is_rank_zero else []
        found = {each.step for each in kept if each.step in steps and not each.damage(WEIGHTS)}
        return self.group.broadcast([step for step in steps if step in found])

    def choose_best(self, state: TrainState) -> list[int]:
        """Return the steps to test, best first, after storing their mean if there are several."""
        wanted = self.task.config.checkpoint.average
        steps = average.choose(self.logger, state, wanted) if self.group.is_rank_zero else []
        if len(steps := self.group.broadcast(steps)) > 1 and (self.writer or self.shard_writer):
            self._store_mean([Checkpoint.at(self.run.folder, step) for step in steps], state)
        return self.group.broadcast(steps)

    def _store_mean(self, members: list[Checkpoint], state: TrainState) -> None:
        mean = average.mean_of(members, self.strategy.layout)
        about: dict[str, Any] = {"changing": state.changing}
        if self.shard_writer:
            mean, _, shards = self.shard_writer.save("mean", mean, {})
            self.settle()
            about |= shards.manifest
        if self.writer:
            average.store_mean(self.logger.attempt, members, mean, about)

    def conclude(self, state: TrainState, best: list[int]) -> None:
        if self.writer:
            self.writer.record(state, best, concluded=True)


def _placed_like(loaded: Any, own: Any) -> Any:
    """Move loaded tensors to the GPU where a task now has its own, as a run from a CPU needs."""
    if isinstance(loaded, Tensor) and isinstance(own, Tensor):
        return loaded.to(own.device) if own.is_cuda else loaded
    if isinstance(loaded, dict) and isinstance(own, Mapping):
        return {key: _placed_like(value, own.get(key)) for key, value in loaded.items()}
    if isinstance(loaded, list | tuple) and isinstance(own, list | tuple):
        return type(loaded)(map(_placed_like, loaded, [*own, *[None] * len(loaded)]))
    return loaded
