"""The two updates: a gradient step whose number the model knows, and a closed-form fit."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.engine.step import GradientStep, Work
from raytrain.engine.update import DivergedError, Outcome, Update

from .recommender import ClosedForm, Recommender


class NumberedStep(GradientStep):
    model: Recommender

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float]) -> Outcome:
        self.model.step = step
        return super().apply(step, work, rate, message)


class Fit(Update[int]):
    """Every rank makes the whole fit, so the number of ranks cannot change it."""

    def __init__(self, model: ClosedForm, group: Group) -> None:
        self.model, self.group = model, group

    def load(self, data: Any, plan: Plan, step: int) -> int:
        return len(data)

    def apply(self, step: int, work: int, rate: float, message: Sequence[float]) -> Outcome:
        total, items = map(float, self.model.fit())
        if not math.isfinite(total):
            raise DivergedError("loss", step, "Try a higher model.l2.")
        own = torch.tensor([message], dtype=torch.float64, device=self.group.device)
        return Outcome(work, total, items, self.group.interleave(own, self.group.size).tolist())
