"""Whether a loss depends on how its batch is cut into micro-batches, and if so, why."""

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain.engine.generators import seeded
from raytrain.engine.modes import evaluating
from raytrain.engine.plan import derive_seed, stream
from raytrain.nn.seeded import SeededLayer
from raytrain.selftest.findings import PINNED, Finding
from raytrain.selftest.passes import Measured, Passes, some_of
from raytrain.simple import TorchTask
from raytrain.simple.examples import Examples
from raytrain.simple.probe import exact

MOST_EXAMPLES = 11
DRAWS = 6
"""Seeds that are tried, to tell whether something is random, and how much."""
DEVIATIONS = 5
"""By so many standard deviations a random loss must differ, for the cut to count as the cause."""
LOSS_GAP, GRADIENT_GAP = 2e-4, 5e-3
"""Relative, for float32 weights. Those of 16 bits get `HALF_PRECISION` times as much."""
HALF_PRECISION = 50
MISPLACED = (
    "The layers of raytrain.nn draw otherwise when the batch is cut. They need rows in the order "
    "of the examples, padding at the end, and the same calls of a layer in every micro-batch. "
    f"{PINNED}"
)


def _drops(module: nn.Module) -> bool:
    """Attention and recurrent layers have their dropout as a number."""
    rates = (value for key, value in vars(module).items() if "drop" in key.lower())
    named = "drop" in type(module).__name__.lower() and bool(getattr(module, "p", 1))
    return named or any(isinstance(each, float) and each > 0 for each in rates)


@contextmanager
def _without_dropout_and_batch_norm(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for each in model.modules():
            if isinstance(each, _BatchNorm) and not each.track_running_stats:
                stack.enter_context(mock.patch.object(each, "forward", lambda x: x))
            elif isinstance(each, _BatchNorm) or _drops(each):
                stack.enter_context(mock.patch.object(each, "training", False))
        yield


class Neighbours:
    def __init__(self, passes: Passes, pinned: bool) -> None:
        """`pinned`: whether the user has set train.micro_batches."""
        self.passes, self.pinned, self.notes = passes, pinned, list[str]()
        self.is_torch = isinstance(passes.task, TorchTask)
        count = min(len(passes.data), MOST_EXAMPLES, max(3, passes.task.config.train.batch_size))
        self.cuts = 3 if count > 6 else 2
        count -= count > 2 and count % self.cuts == 0  # unequal parts show a wrong weight
        self.indices = some_of(passes.data, count)
        half = any(each.element_size() < 4 for each in passes.model.parameters())
        self.slack = HALF_PRECISION if half else 1

    def _measure(self, part: Any = slice(None), cuts: int = 1, draw: int = 0) -> Measured:
        seeds = stream(derive_seed("check", draw), 0, len(self.indices))
        return self.passes.measure(self.indices[part], seeds[part], cuts, 1 + draw)

    def _same_loss(self, one: Measured, other: Measured) -> bool:
        return math.isclose(one.mean, other.mean, rel_tol=LOSS_GAP * self.slack, abs_tol=1e-6)

    def _same_gradient(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool((one - other).norm() <= GRADIENT_GAP * self.slack * one.norm() + 1e-7)

    def _step_draws(self) -> bool:
        seeds = stream(0, 0, len(self.indices))
        first, *others = (
            self.passes.measure(self.indices, seeds, step=1 + draw) for draw in range(DRAWS)
        )
        return any(not math.isclose(e.total, first.total, rel_tol=1e-6) for e in others)

    def _batch_draws(self) -> bool:
        """Whether a batch has draws that belong to none of its examples."""
        data, count = self.passes.data, len(self.indices)
        if isinstance(data, Examples):
            made = set()
            for draw in range(3 * DRAWS):
                with seeded(0):
                    examples = [data.example(n, 0) for n in data.numbers_of(self.indices).tolist()]
                with seeded(derive_seed("check", draw)):
                    made.add(exact(data.collate(examples)))
            return len(made) > 1
        made = {exact(data.batch(self.indices, stream(draw, 0, count))) for draw in range(DRAWS)}
        reverse = np.arange(count)[::-1]
        pairs = ((self._measure(draw=d), self._measure(reverse, draw=d)) for d in range(DRAWS))
        return len(made) > 1 and not all(
            self._same_loss(one, other) and self._same_gradient(one.gradient, other.gradient)
            for one, other in pairs
        )

    def find(self) -> Finding | None:
        model = self.passes.model
        training = [each for each in model.modules() if each.training]
        by_example = self.passes.task.config.train.dropout_seed == "example"
        own = [each for each in training if by_example and isinstance(each, SeededLayer)]
        others = [each for each in training if each not in own]
        if any(map(_drops, others)) and self.passes.update.micro_batch_note():
            remedy = "raytrain.nn.Dropout needs no pinning." * by_example
            self.notes.append(f"Dropout draws for each micro-batch. {PINNED} {remedy}".strip())
        if any(isinstance(each, _BatchNorm) for each in training):
            self.notes.append(f"BatchNorm normalizes over each micro-batch. {PINNED}")
        if len(self.indices) < 2:
            return None
        found = self._without_dropout()
        if own and not (found or self.notes):
            whole, cut = self._measure(), self._measure(cuts=self.cuts)
            self.notes += [MISPLACED] * (not self._same_gradient(whole.gradient, cut.gradient))
        return found

    def _without_dropout(self) -> Finding | None:
        model = self.passes.model
        with _without_dropout_and_batch_norm(model):
            in_step = self._step_draws()
            in_batch = (self.is_torch or not in_step) and self._batch_draws()
            if not (in_step or in_batch):
                return self._exactly()
            maker = "`collate`" if self.is_torch else "The data set's batch"
            who = f"{maker}{' and the step each' * in_step}" if in_batch else "The step"
            self.notes.append(
                f"{who} draw{'s' * (in_step != in_batch)} for each micro-batch. {PINNED} "
                "Those draws may hide a slight dependence of the loss on its neighbours."
            )
            if (found := self._roughly()) or in_batch:
                return found
            with evaluating(model):  # as with functional dropout, which asks for the mode
                try:
                    repeats = not self._step_draws()
                except Exception:  # noqa: BLE001 (a loss need not work in eval mode)
                    return None
                return self._exactly() if repeats else None

    def _exactly(self) -> Finding | None:
        whole, cut = self._measure(), self._measure(cuts=self.cuts)
        if not math.isfinite(whole.total):
            raise ArithmeticError("the loss is not finite without dropout and BatchNorm")
        if not self._same_loss(whole, cut):
            return self._explained(self._losses(whole.mean, cut.mean), exactly=True)
        if self._same_gradient(whole.gradient, cut.gradient):
            return None
        gap = (whole.gradient - cut.gradient).norm() / whole.gradient.norm()
        evidence = f"Cutting {len(self.indices)} examples in {self.cuts} moves the gradient by"
        return self._explained(f"{evidence} {gap:.1%}.", exactly=True)

    def _roughly(self) -> Finding | None:
        whole, cut = (
            [self._measure(cuts=cuts, draw=draw).mean for draw in range(DRAWS)]
            for cuts in (1, self.cuts)
        )
        gaps = [one - other for one, other in zip(whole, cut, strict=True)]
        means = statistics.fmean(whole), statistics.fmean(cut)
        limit = DEVIATIONS * float(np.std(gaps, ddof=1)) + 0.02 * abs(means[0])
        differs = abs(means[0] - means[1]) > limit
        return self._explained(self._losses(*means), exactly=False) if differs else None

    def _losses(self, whole: float, cut: float) -> str:
        return (
            f"{len(self.indices)} examples have the loss {whole:.6g} in one micro-batch, and "
            f"{cut:.6g} in {self.cuts}."
        )

    def _growth(self, power: int, exactly: bool) -> bool:
        """Whether the total grows with this power, as the same examples are repeated."""
        part = np.arange(max(2, len(self.indices) // 3))
        one, *more = (self._measure(np.tile(part, times)).total for times in (1, 2, 4))
        tolerance = 0.02 if exactly else 0.1 if power else 0.3
        return all(
            math.isclose(total, one * times**power, rel_tol=tolerance)
            for times, total in zip((2, 4), more, strict=True)
        )

    def _is_weighted_mean(self) -> bool:
        """The gradient of a mean lies between those of its parts, whatever their weights are."""
        half = len(self.indices) // 2
        whole, first, second = (
            self._measure(part).gradient for part in (slice(None), slice(half), slice(half, None))
        )
        span = first - second
        weight = (whole - second).dot(span) / span.dot(span)
        return bool(0 <= weight <= 1) and self._same_gradient(whole, second + weight * span)

    def _explained(self, evidence: str, exactly: bool) -> Finding | None:
        if self._growth(0, exactly):
            why = "The loss's total is a mean passed off as a sum."
            remedy = "Return the sum: from a mean over n examples, that is Loss(mean * n, n)."
            if self.is_torch:
                remedy = "Return the mean over the batch, and divide it by nothing else."
            elif hasattr(self.passes.task, "losses"):
                remedy = "Return each example's loss from `losses`, not divided by their number."
        elif self._growth(2, exactly):
            why = "The loss is a sum passed off as a mean."
            remedy = "Return a mean from `step`, as with reduction='mean'."
            if not self.is_torch:
                why, remedy = "The loss is a sum of sums.", "Count each example once in the total."
        elif exactly and self._is_weighted_mean():
            why = (
                "The loss is a mean over tokens, or over other things than examples, without their "
                "count. So each micro-batch gets the wrong weight."
            )
            remedy = "Return Loss(total, items), where items is how many are in the total."
            if self.is_torch:
                remedy = (
                    'Return what the mean divides by as "count", as in {"loss": loss, "count": '
                    "(labels != -100).sum()}. With class weights, that is their sum."
                )
        else:
            why = (
                "An example's loss depends on its neighbours in the micro-batch, as with in-batch "
                "negatives, statistics of the batch, or padding that is not masked."
            )
            remedy = (
                "Take the other examples from self.gather(tensor), which gives the whole batch, "
                "and mask any padding. If each micro-batch is meant to stand alone, set "
                "train.micro_batches."
            )
            if self.pinned:
                self.notes.append(f"{why} The train.micro_batches that is set pins that.")
                return None
        return Finding("neighbours", ("workers",), f"{why} {evidence}", remedy)
