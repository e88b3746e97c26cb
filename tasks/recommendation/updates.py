"""The updates: a gradient step whose number the model knows, BPR's own, and a closed-form fit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrain.engine.group import Group
from raytrain.engine.plan import Plan, derive_seed
from raytrain.engine.step import GradientStep, Work
from raytrain.engine.update import DivergedError, Outcome, Update

from .data.dataset import Examples
from .models.base.dots import gradients, products
from .models.base.factors import Factors, uses
from .models.base.recommender import Batch, ClosedForm, PooledTargets, Recommender
from .models.base.touched import compact


class NumberedStep(GradientStep):
    model: Recommender

    def load(self, data: Any, plan: Plan, step: int) -> Work:
        work, settings = super().load(data, plan, step), self.model.settings
        batches = [each.batch for each in work.passes]
        if isinstance(data, Examples) and data.pooled:
            pool = data.pool(derive_seed(plan.config.seed, "pool", step))
            batches = [
                Batch(query, PooledTargets(targets.code, targets.items, *pool))
                for query, targets in batches
            ]
        pairs = zip(work.passes, map(compact, batches) if settings.sparse else batches, strict=True)
        return work._replace(passes=[each._replace(batch=batch) for each, batch in pairs])

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float] = ()) -> Outcome:
        self.model.step = step
        return super().apply(step, work, rate)


class PairwiseStep(NumberedStep):
    """BPR's step with a hand-derived gradient, for dense updates on one CPU worker.

    The step is so small that autograd and the sums over micro-batches would be half of it.
    """

    model: Factors

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float] = ()) -> Outcome:
        if len(work.passes) > 1:
            return super().apply(step, work, rate)
        with np.errstate(all="ignore"):
            total, both = self._mean_gradients(work.passes[0].batch)
        norm = math.sqrt(sum(each.view(-1).dot(each.view(-1)).item() for each in both))
        for what, value in (("loss", total), ("gradient", norm)):
            if not math.isfinite(value):
                raise DivergedError(what, step)
        self.model.users.grad, self.model.items.grad = both
        self._descend(rate, torch.tensor(norm, dtype=both[0].dtype))
        return Outcome(work.examples, total, work.examples, levels={"grad_norm": norm})

    def _mean_gradients(self, batch: Batch) -> tuple[float, tuple[torch.Tensor, torch.Tensor]]:
        """Return the summed loss, and the gradients of its mean for users and for items."""
        tables = self.model.users, self.model.items
        user, items = batch.query.user, batch.targets.items
        columns = items.clamp(min=0)
        scores = products(*tables, user, columns).numpy().T
        gaps = scores[1:] - scores[0]  # (negatives, examples)
        shares = (items.numpy().T[1:] >= 0) / scores.dtype.type(len(gaps))
        losses = np.maximum(gaps, 0) + np.log1p(np.exp(-abs(gaps)))
        pulls = np.exp(gaps - losses) * shares / len(user)  # a softplus's slope is the sigmoid
        slopes = torch.from_numpy(np.column_stack([-pulls.sum(0), pulls.T]))
        total, both = float((losses * shares).sum()), gradients(*tables, user, columns, slopes)
        if l2 := self.model.settings.l2:
            for table, gradient, used in zip(tables, both, (user, items), strict=True):
                pull = table.detach() * uses(table, used.flatten())
                total += l2 / 2 * pull.view(-1).dot(table.detach().view(-1)).item()
                gradient.add_(pull, alpha=l2 / len(user))
        return total, both


class Fit(Update[int]):
    def __init__(self, model: ClosedForm, group: Group | None = None) -> None:
        self.model, self.group = model, group

    def load(self, data: Any, plan: Plan, step: int) -> int:
        return len(data)

    def apply(self, step: int, work: int, rate: float, message: Sequence[float] = ()) -> Outcome:
        with torch.no_grad():
            fitted = self.model.fit_step(self.group) if self.group else self.model.fit()
        total, items = map(float, fitted)
        if not math.isfinite(total):
            raise DivergedError("loss", step, "Try a higher model.l2.")
        return Outcome(work, total, items)
