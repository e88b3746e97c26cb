"""A task's own torch learning-rate schedulers: when each steps, and its state."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from raytrain.config import TrainConfig, in_steps
from raytrain.engine.losses import described
from raytrain.errors import UsageError
from raytrain.task import Scheduled


def members_of(returned: Any) -> Iterator[torch.optim.Optimizer | Scheduled]:
    """Flatten what `Task.optimizers` returned."""
    if isinstance(returned, torch.optim.Optimizer | Scheduled):
        yield returned
    elif isinstance(returned, LRScheduler):
        yield Scheduled(returned)
    elif isinstance(returned, Mapping):
        yield from members_of(list(returned.values()))
    elif isinstance(returned, list | tuple):
        for each in returned:
            yield from members_of(each)
    elif returned is not None:
        raise UsageError(
            f"`optimizers` returned {described(returned)}. Return torch optimizers and "
            "lr_scheduler objects, alone or in a list."
        )


class Schedulers:
    """They own their groups' `lr`. The settings' schedule multiplies it only during a step."""

    def __init__(self, members: list[Scheduled], per_epoch: int = 1) -> None:
        self.members, self.per_epoch = members, per_epoch
        self._optimizers = [*dict.fromkeys(each.scheduler.optimizer for each in members)]
        self._first = self._first_now = [
            float(group.get("initial_lr", group["lr"])) for group in self.param_groups
        ]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def rates(self) -> dict[int, float]:
        """Return each group's rate, by the group's `id`.

        Population-based training changes the first rate at a resume, and all others follow.
        """
        rows = zip(self.param_groups, self._first, self._first_now, strict=True)
        return {id(group): group["lr"] * (now / then if then else 1) for group, then, now in rows}

    def after_step(self, step: int) -> None:
        for scheduler, every in self.members:
            due = step % max(1, in_steps(every, self.per_epoch)) == 0
            if due and not isinstance(scheduler, ReduceLROnPlateau):
                with warnings.catch_warnings():  # fp16 may have skipped the first step
                    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                    scheduler.step()

    def after_validation(self, monitored: float) -> None:
        for scheduler, _ in self.members:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(monitored)

    def check(self, optimizers: list[torch.optim.Optimizer], train: TrainConfig) -> None:
        for scheduler, _ in self.members:
            kind = type(scheduler).__name__
            if scheduler.optimizer not in optimizers:
                raise UsageError(f"`optimizers` returned a {kind} without its optimizer.")
            if isinstance(scheduler, ReduceLROnPlateau) and train.mode not in (
                None,
                scheduler.mode,
            ):
                raise UsageError(
                    f"{kind} follows train.monitor={train.monitor}, so give it mode={train.mode!r}."
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": [[type(each).__name__, each.state_dict()] for each, _ in self.members],
            "rates": [float(group["lr"]) for group in self.param_groups],
            "first": self._first,
        }

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        kinds, groups = [type(each).__name__ for each, _ in self.members], self.param_groups
        if kinds != [kind for kind, _ in stored["states"]] or len(groups) != len(stored["rates"]):
            raise UsageError(
                "The task's schedulers are not those of the checkpoint. To train on with others, "
                "submit a new run with train.init_from."
            )
        for (scheduler, _), (_, state) in zip(self.members, stored["states"], strict=True):
            scheduler.load_state_dict(state)
        for group, rate, first in zip(groups, stored["rates"], stored["first"], strict=True):
            group |= {"lr": rate} | ({"initial_lr": first} if "initial_lr" in group else {})
        self._first = list(stored["first"])
