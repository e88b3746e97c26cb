"""Training a task in this process, and measuring single passes that leave no trace."""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.driver.plan import RunPlan
from raytrain.engine.buffers import BufferSnapshot
from raytrain.engine.checkpoint.init import load_first_weights
from raytrain.engine.group import Group
from raytrain.engine.modes import begin_training
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.step import GradientStep
from raytrain.engine.streaming import Streamed, plan_for
from raytrain.engine.trainer import call_after_step
from raytrain.engine.update import Outcome, Update
from raytrain.runs.attempt import Heartbeat
from raytrain.selftest.state import sample
from raytrain.task import Dataset, Indices, RunLength, Seeds


def some_of(data: Dataset, count: int) -> Indices:
    """Return evenly spaced indices, or the first if each would fetch a row group of its own."""
    last = min(count, len(data)) if isinstance(data, Streamed) else len(data)
    return np.unique(np.linspace(0, last - 1, count).astype(np.int64))


class Measured(NamedTuple):
    total: float
    items: float
    gradient: Tensor
    """Some elements of each parameter's, of the mean."""

    @property
    def mean(self) -> float:
        return self.total / (self.items or 1)


class Passes:
    """One worker of a run, without its folder."""

    def __init__(self, run: RunPlan, data: Dataset, model: nn.Module) -> None:
        task = run.task
        self.task, self.data, self.model = task, data, model
        self.group = Group(0, 1, torch.device(run.placement.device), Heartbeat(0, 0))
        self.plan = plan_for(task.config, data, run.batches.per_epoch)
        task.run_length = RunLength(self.plan.steps, self.plan.per_epoch)
        task.run_secret = lambda: b"no weights of a check are kept"
        begin_training(model.to(self.group.device), task.config.train.keep_eval_mode)
        own = task.update(model, self.group)
        self.update: Update[Any] = own or GradientStep(task, model, self.group)
        task.load_pretrained(model, run.prepared.folder)
        if task.config.train.init_from:
            load_first_weights(task, model, run.prepared.assets)

    def train(self, step: int) -> Outcome:
        work = self.update.load(self.data, self.plan, step)
        outcome = self.update.apply(step, work, lr_scale(self.plan, step, 0), ())
        call_after_step(self.task, self.model, self.group, step)
        return outcome

    def undoing(self) -> Callable[[], None]:
        """Return the call that puts back what a checkpoint would, but for the weights."""
        state = deepcopy(self.task.state_dict())
        buffers = BufferSnapshot(self.model, dict(self.model.named_buffers()))

        def undo() -> None:
            self.task.load_state_dict(deepcopy(state))
            buffers.restore()

        return undo

    def measure(self, indices: Indices, seeds: Seeds, cuts: int = 1, step: int = 1) -> Measured:
        """Take these examples in so many micro-batches. `step` seeds what the passes draw."""
        update, plan, undo = self.update, copy(self.plan), self.undoing()
        assert isinstance(update, GradientStep)
        train = plan.config.train.model_copy(update={"micro_batches": cuts})
        plan.config = plan.config.model_copy(update={"train": train})
        plan.batch = lambda step: (indices, seeds)  # type: ignore[method-assign]
        update.gatherer.micro_batches = cuts
        try:
            total, items = update.backward(update.load(self.data, plan, step))[0, :2].tolist()
        finally:
            undo()
        parts = [torch.zeros_like(e) if e.grad is None else e.grad for e in update.parameters]
        gradient = torch.cat([sample(each).real.float() for each in parts])
        return Measured(total, items, gradient / (items or 1))
