"""Helpers for `Task.score_terms`: means, AUC, and any other score by the jackknife."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raytrain.task import Formula, Indices, ScoreTerms, Terms

Floats = NDArray[np.float64]
GROUPS = 50


def mean_of(totals: ArrayLike, counts: ArrayLike = 1, formula: Formula = "mean") -> Terms:
    """The sum of the totals, divided by that of the counts."""
    return Terms(np.stack(np.broadcast_arrays(np.asarray(totals, float), counts), 1), formula)


def _below(values: Floats, others: Floats) -> Floats:
    """The share of the others that are below each value. A tie counts half."""
    others = np.sort(others)
    places = others.searchsorted(values, "left") + others.searchsorted(values, "right")
    return np.asarray(places / (2 * len(others)))


def auc_terms(positive: NDArray[np.bool_], estimates: Floats) -> tuple[float, Floats]:
    """Return the area under the ROC curve, and rows for it by DeLong's method (1988).

    The area is the mean share of the negatives that a positive beats, and also the other way round.
    """
    wins = _below(estimates[positive], estimates[~positive])
    losses = 1 - _below(estimates[~positive], estimates[positive])
    area, rows = float(wins.mean()), np.zeros((len(positive), 4))
    rows[positive, 0], rows[~positive, 2] = 2 * wins - area, 2 * losses - area
    rows[:, 1], rows[:, 3] = positive, ~positive
    return area, rows


def jackknife(
    score: Callable[[Indices], Mapping[str, float]], sizes: Indices, unit: str
) -> ScoreTerms:
    """Find what each of `GROUPS` groups adds to any score, by scoring all rows but its own.

    `score` takes the numbers of rows, and `sizes` are their examples. For a mean this is exact.
    """
    numbers = np.arange(len(sizes))
    groups = numbers % GROUPS
    own = np.bincount(groups, sizes)
    without = [score(numbers[groups != each]) for each in range(len(own))] if len(own) > 1 else []
    terms = {}
    for name, value in score(numbers).items():
        rest = np.array([float(each.get(name, math.nan)) for each in without] or [value])
        totals = own.sum() * float(value) - (own.sum() - own) * rest
        if np.isfinite(totals).all():
            terms[name] = mean_of(totals + own * (float(value) - totals.sum() / own.sum()), own)
    return ScoreTerms(terms, unit, digest=f"{len(sizes)} rows")
