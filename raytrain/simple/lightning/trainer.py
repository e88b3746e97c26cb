"""What a LightningModule finds as `self.trainer`, and behind `self.log` and `self.all_gather`.

Each micro-batch is what a device is to Lightning. So nothing here depends on the workers.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Real
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from raytrain.engine.gather import Gatherer
from raytrain.engine.group import Group
from raytrain.engine.loading import map_tensors
from raytrain.engine.plan import Plan
from raytrain.engine.step import GradientStep, Work
from raytrain.engine.update import Outcome
from raytrain.errors import UsageError
from raytrain.simple.lightning.hooks import is_a, overrides
from raytrain.simple.lightning.logs import Logged, entry, isolated_metrics
from raytrain.simple.lightning.optim import SchedulerConfig
from raytrain.task import AnyTask

PROGRESS = "raytrain_progress"
"""A buffer with the step and the epoch, in a module that reads them outside training."""


class NotProvided(UsageError, AttributeError):
    """`hasattr` works with it."""


class StandIn:
    accumulate_grad_batches = num_nodes = 1
    limit_train_batches = limit_val_batches = 1.0
    node_rank = 0
    sanity_checking = fast_dev_run = False
    progress_bar_callback = checkpoint_callback = None
    loggers = callbacks = ()

    def __init__(
        self, task: AnyTask, module: Any, data: Callable[[], Any], examples: int | None
    ) -> None:
        """`data` returns the data module, if any. `examples` is the training split's size."""
        self.task, self.lightning_module, self.model = task, module, module
        self._data, self._examples = data, examples
        self.stage: str | None = None
        self.done = 0
        """Updates so far."""
        self.stacks = (task.config.train.micro_batches or 1) > 1
        """Whether `all_gather` adds a dimension, as it does on several devices."""
        self.asked = set[str]()
        self.logged: dict[str, Logged] = {}
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.attach()

    def attach(self) -> None:
        """Call it again when the module has new parts."""
        for each in () if self.model is None else self.model.modules():
            if is_a(each, "LightningModule"):
                each.trainer = self
                vars(each).update(log=self._log, all_gather=self._all_gather)
        vars(self).pop("metrics", None)

    def __deepcopy__(self, memo: object) -> Self:
        """A module's copy, such as a teacher, must not copy the task and its data."""
        return self

    def __getattr__(self, name: str) -> Any:
        raise NotProvided(
            f"LightningTask has no self.trainer.{name}. Pass the module what it needs in "
            "`module()`, from self.config."
        )

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return isolated_metrics(self.model)

    @cached_property
    def plan(self) -> Plan:
        if self._examples is None:
            raise UsageError(
                "The length of the run follows from the data, so `setup` cannot ask self.trainer "
                "for it while it makes the data. Ask in `configure_optimizers`."
            )
        return Plan(self.task.config, self._examples)

    def _progress(self) -> Sequence[int]:
        if self.stage in (None, "train"):
            return self.done, self.done and self.done // self.plan.per_epoch
        self.asked.add(PROGRESS)
        stored = getattr(self.model, PROGRESS, None)
        return self.after_update() if stored is None else stored.tolist()

    def after_update(self) -> list[int]:
        """A validation belongs to the epoch that it ends."""
        return [self.done, max(0, self.done - 1) // self.plan.per_epoch]

    def _position(self) -> tuple[int, Sequence[int]]:
        gatherer = self.task.gatherer
        return gatherer.position() if isinstance(gatherer, Gatherer) else (0, (0, 1))

    global_step = property(lambda self: self._progress()[0])
    current_epoch = property(lambda self: self._progress()[1])
    estimated_stepping_batches = property(lambda self: max(1, self.plan.steps))
    num_training_batches = property(lambda self: self.plan.per_epoch)
    max_epochs = property(lambda self: math.ceil(self.plan.steps / self.plan.per_epoch))
    max_steps = property(lambda self: self.task.config.train.steps or -1)
    is_last_batch = property(lambda self: (self.done + 1) % self.plan.per_epoch == 0)
    gradient_clip_val = property(lambda self: self.task.config.train.clip_norm or None)
    global_rank = local_rank = property(lambda self: self._position()[0])
    world_size = num_devices = property(lambda self: len(self._position()[1]) - 1)
    is_global_zero = property(lambda self: self.global_rank == 0)
    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "val")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    evaluating = property(lambda self: self.validating or self.testing)
    datamodule = property(lambda self: self._data())
    train_dataloader = property(lambda self: (self._data() or self.model).train_dataloader())
    logger = property(lambda self: self.asked.add("logger"))

    @property
    def strategy(self) -> SimpleNamespace:
        """`LightningModule.optimizers` looks there."""
        return SimpleNamespace(_lightning_optimizers=self.optimizers, root_device=self.model.device)

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        raise UsageError("self.trainer.should_stop would not stop the run. Use train.patience.")

    def _log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        batch_size: Any = None,
        **others: Any,
    ) -> None:
        self.logged[name] = entry(name, value, batch_size, reduce_fx)

    def _all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        self.asked.add("all_gather")

        def gathered(tensor: Tensor) -> Tensor:
            if not self.stacks and self.world_size == 1:
                return tensor
            return self._stack(tensor if sync_grads else tensor.detach())

        def number(value: Any) -> Any:
            real = isinstance(value, Real)
            return gathered(torch.tensor(value, device=self.model.device)) if real else value

        return map_tensors(gathered, data, number)

    def _stack(self, tensor: Tensor) -> Tensor:
        """Return each micro-batch's tensor, along a new first dimension."""
        number, edges = self._position()
        size, count = edges[number + 1] - edges[number], len(edges) - 1
        if count == 1:
            return tensor[None]
        if tensor.ndim and edges[-1] % count:
            raise UsageError(
                f"self.all_gather stacks equal micro-batches, and {edges[-1]} examples do not "
                f"divide into {count}. Use train.drop_last=true and a train.batch_size that does."
            )
        by_example = tensor.ndim and len(tensor) % size == 0
        rows = tensor if by_example else tensor.expand(size, *tensor.shape)
        if len(whole := self.task.gather(rows)) == len(rows):  # a pass that only collects them
            return torch.stack([tensor] * count)
        return whole.unflatten(0, (count, -1)) if by_example else whole[list(edges[:-1])]

    def transferred(self, batch: Any) -> Any:
        """As in Lightning, a data module's hook wins over the module's."""
        for owner in (self.datamodule, self.model):
            if overrides(owner, "on_after_batch_transfer"):
                owner.trainer = self
                return owner.on_after_batch_transfer(batch, 0)
        return batch

    def call(self, stage: str, method: str, batch: Any, index: int) -> Any:
        """Call a step, whose metrics then hold this batch alone, and `logged` what it logs."""
        self.stage, self.logged = stage, {}
        self.reset_metrics()
        step, batch = getattr(self.model, method), self.transferred(batch)
        return step(batch, index) if _takes_index(step) else step(batch)

    def reset_metrics(self) -> None:
        for each in self.metrics.values():
            if each.update_called:
                each.reset()


def _takes_index(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    taken = (2 if each.kind == each.VAR_POSITIONAL else each.kind < 2 for each in parameters)
    return sum(taken) > 1


class CountedStep(GradientStep):
    """The default step, which also tells the module how far the run is."""

    def __init__(self, task: AnyTask, model: Any, group: Group) -> None:
        super().__init__(task, model, group)
        self.trainer: StandIn = model.trainer

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float] = ()) -> Outcome:
        trainer = self.trainer
        trainer.done = step - 1
        outcome = super().apply(step, work, rate, message)
        trainer.done, batches = step, (step - 1) % trainer.plan.per_epoch + 1
        for each in trainer.lr_scheduler_configs:
            if each.counts_batches and batches % each.frequency == 0:
                each.scheduler.step()
        if (stored := getattr(trainer.model, PROGRESS, None)) is not None:
            stored.copy_(torch.tensor(trainer.after_update()), non_blocking=True)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"done": self.trainer.done}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        super().load_state_dict(stored)
        self.trainer.done = stored["done"]
