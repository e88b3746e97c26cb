"""Bootstrap intervals, a paired randomisation test and Holm's correction, from sums by unit.

The test is that of Riezler and Maxwell (2005), which sacreBLEU has as `--paired-ar`. A system is
one or more seeds, and its score is their mean. Where seeds differ by more than the units' own
noise explains, that excess joins the intervals and the test, as a t variate.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from raytrain.runs.terms import TIE, score_of, scores_of
from raytrain.task import Formula

Floats = NDArray[np.float64]
RESAMPLES, TRIALS, AT_ONCE = 2_000, 10_000, 250
LEVEL = 0.05


def _draws(count: int, draw: Callable[[np.random.Generator], Floats]) -> Iterator[Floats]:
    """The seed is fixed, so that a table repeats, and all systems get the same resamples."""
    generator = np.random.default_rng(0)
    return (draw(generator) for _ in range(count // AT_ONCE))


def _seed_noise(variance: float, freedom: float, count: int) -> Floats:
    if variance <= 0:
        return np.zeros(count)
    return np.asarray(variance**0.5 * np.random.default_rng(1).standard_t(freedom, count))


def _interval(values: Floats) -> tuple[float, float]:
    low, high = np.nanquantile(values, [LEVEL / 2, 1 - LEVEL / 2]).tolist()
    return low, high


class System:
    """One score of one recipe: for each seed, a row of sums for each unit."""

    def __init__(self, seeds: Sequence[sparse.csr_array], formula: Formula) -> None:
        self.seeds, self.formula, self.units = seeds, formula, seeds[0].shape[0]
        self.scores = np.array([score_of(each, formula) for each in seeds])

    @cached_property
    def resampled(self) -> Floats:
        """[resamples, seeds]"""
        units = self.units

        def counts(generator: np.random.Generator) -> Floats:
            picks = generator.integers(units, size=(AT_ONCE, units))
            return np.stack([np.bincount(row, minlength=units) for row in picks]).astype(float)

        return np.concatenate(
            [
                np.stack([scores_of(weights @ each, self.formula) for each in self.seeds], 1)
                for weights in _draws(RESAMPLES, counts)
            ]
        )

    @cached_property
    def seed_variances(self) -> tuple[float, float]:
        """Of the mean: all that the seeds' spread shows, and the part that the units don't."""
        if (count := len(self.seeds)) == 1:
            return 0.0, 0.0
        apart = self.resampled - self.resampled.mean(1, keepdims=True)
        noise = np.nanvar(apart, 0).sum() / (count - 1)
        spread = self.scores.var(ddof=1)
        return float(spread / count), float((spread - noise) / count)

    def interval(self) -> tuple[float, float]:
        noise = _seed_noise(self.seed_variances[1], len(self.seeds) - 1, RESAMPLES)
        return _interval(self.resampled.mean(1) + noise)

    def _noise_beside(self, other: "System", count: int) -> Floats:
        several = [each for each in (self, other) if len(each.seeds) > 1]
        if (excess := sum(each.seed_variances[1] for each in several)) <= 0:
            return np.zeros(count)
        spreads = np.array([each.seed_variances[0] for each in several])
        freedoms = np.array([len(each.seeds) - 1 for each in several])
        return _seed_noise(excess, spreads.sum() ** 2 / (spreads**2 / freedoms).sum(), count)

    def gain_interval(self, baseline: "System") -> tuple[float, float]:
        gains = self.resampled.mean(1) - baseline.resampled.mean(1)
        return _interval(gains + self._noise_beside(baseline, RESAMPLES))

    def p_value(self, baseline: "System") -> float:
        """Two-sided: how often swapping units between the systems gives as large a difference."""
        ours, theirs = (sum(e.seeds[1:], e.seeds[0]) / len(e.seeds) for e in (self, baseline))
        totals, change = (ours.sum(0), theirs.sum(0)), theirs - ours

        def gains(swapped: Floats) -> Floats:
            moved = swapped @ change
            one, other = totals[0] + moved, totals[1] - moved
            return scores_of(one, self.formula) - scores_of(other, self.formula)

        def swaps(generator: np.random.Generator) -> Floats:
            return generator.integers(2, size=(AT_ONCE, self.units), dtype=bool).astype(float)

        seen = abs(gains(np.zeros((1, self.units)))[0])
        chance = np.concatenate([*map(gains, _draws(TRIALS, swaps))])
        smaller = abs(chance + self._noise_beside(baseline, TRIALS)) < seen * (1 - TIE) - TIE**2
        return float((TRIALS - smaller.sum() + 1) / (TRIALS + 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust them, so that any false rejection among all has at most the level's chance."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    steps = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(steps), 1)
    return list(map(float, adjusted))
