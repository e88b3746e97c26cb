"""The training data loader: this rank's work for each step, from any step on."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import partial
from typing import Any, Generic

import torch

from raytrain.engine.loading import prefetch
from raytrain.engine.plan import Plan
from raytrain.engine.update import Update, W
from raytrain.task import Dataset


class Loader(ABC, Generic[W]):
    steps: int | None = None
    """Its length. Without one, it must last for all the steps that the settings ask for."""

    @abstractmethod
    def batches(self, from_step: int) -> Generator[W]:
        """Yield what `Update.apply` takes, for this step and the later ones. Close it when done."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, however far it prefetches."""
        return {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `batches`. All ranks."""


class PlanLoader(Loader[W]):
    """The batches of a `Plan`. It has no state, since the step's number is its position."""

    def __init__(self, update: Update[W], data: Dataset, plan: Plan, device: torch.device) -> None:
        self.steps: int = plan.steps
        self._load, self._device = partial(update.load, data, plan), device

    def batches(self, from_step: int) -> Generator[W]:
        return prefetch(self._load, range(from_step, self.steps + 1), self._device)
