"""What `configure_optimizers` returns, in any of its forms, as an optimizer and its schedulers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from raytrain.engine.losses import described
from raytrain.errors import UsageError
from raytrain.task import Scheduled

NEVER = 2**53
KEYS = {"scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau"}


class SchedulerConfig(NamedTuple):
    scheduler: LRScheduler
    interval: str
    frequency: int
    monitor: str | None

    @property
    def period(self) -> int | str:
        return self.frequency if self.interval == "step" else f"{self.frequency}ep"

    @property
    def counts_batches(self) -> bool:
        """Whether it steps every few batches, which Lightning counts anew in each epoch."""
        return self.interval == "step" and self.frequency > 1 and self.monitor is None

    def scheduled(self) -> Scheduled:
        return Scheduled(self.scheduler, NEVER if self.counts_batches else self.period)


def _refusal(what: str) -> UsageError:
    return UsageError(f"`configure_optimizers` returned {what}")


def _scheduler(given: Any, monitor: str | None) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    scheduler, interval = options.get("scheduler"), options.get("interval", "epoch")
    frequency, monitor = options.get("frequency", 1), options.get("monitor", monitor)
    if unknown := options.keys() - KEYS:
        raise _refusal(f"a scheduler with the unknown key {min(unknown)!r}.")
    if not isinstance(scheduler, LRScheduler):
        raise _refusal(f"{described(scheduler)} as a scheduler. Use one of torch's LRScheduler.")
    if interval not in ("step", "epoch") or not isinstance(frequency, int) or frequency < 1:
        raise _refusal(
            f'interval={interval!r} and frequency={frequency!r}. Use "step" or "epoch", and a '
            "whole number."
        )
    plateau = isinstance(scheduler, ReduceLROnPlateau)
    if options.get("reduce_on_plateau") and not plateau:
        raise _refusal("reduce_on_plateau for a scheduler that is no ReduceLROnPlateau.")
    if plateau and not monitor:
        raise _refusal('a ReduceLROnPlateau without a "monitor", such as "val_loss".')
    return SchedulerConfig(scheduler, interval, frequency, monitor if plateau else None)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def parsed(returned: Any) -> tuple[Optimizer, list[SchedulerConfig]]:
    members, schedulers, monitor = _listed(returned), [], None
    if len(members) == 2 and isinstance(members[0], list | tuple):
        members, schedulers = list(members[0]), _listed(members[1])
    if len(members) == 1 and isinstance(options := members[0], Mapping):
        if unknown := options.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise _refusal(
                f'the key {min(unknown)!r}. Use "optimizer", "lr_scheduler" and "monitor". An '
                'interval goes into a dict under "lr_scheduler".'
            )
        members, monitor = _listed(options.get("optimizer")), options.get("monitor")
        schedulers = _listed(options.get("lr_scheduler"))
    if len(members) > 1 and all(isinstance(each, Optimizer | Mapping) for each in members):
        raise _refusal(
            "several optimizers, which Lightning steps only by hand. To step them all on one "
            "loss, return them from the task's `optimizers(model)`."
        )
    if len(members) != 1 or not isinstance(members[0], Optimizer):
        raise _refusal(
            f"{described(returned)}. Return an optimizer, a list of one with a list of "
            'schedulers, or a dict with "optimizer" and "lr_scheduler".'
        )
    return members[0], [_scheduler(each, monitor) for each in schedulers]
