"""Sampling a search's next point, by grid, at random or with Optuna, from its record alone."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.search.space import Dimension, Params, Space

RANDOM_FIRST = 8
"""Points drawn at random before Optuna's model is asked."""
REDRAWS = 10_000


def rng_for(*key: object) -> random.Random:
    """Python keeps `random()` the same in every release, for a seed of text."""
    return random.Random(repr(key))


def gridded(space: Space, method: str) -> Space:
    return {key: each for key, each in space.items() if method == "grid" or each.kind == "grid"}


def size(space: Space) -> float:
    return math.prod(each.size for each in space.values())


def _cell(grid: Space, number: int) -> Params:
    cell = {}
    for key in reversed(list(grid)):
        number, index = divmod(number, int(grid[key].size))
        cell[key] = grid[key].option(index)
    return cell


def _distribution(dimension: Dimension) -> Any:
    from optuna import distributions

    if dimension.listed:  # by index, since Optuna takes no lists as values
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    low, high = dimension.values
    if dimension.kind == "int":
        return distributions.IntDistribution(low, high)
    return distributions.FloatDistribution(low, high, log=dimension.kind == "loguniform")


def _modelled(space: Space, known: Sequence[tuple[Params, float]], seed: int) -> Params:
    """Ask Optuna's tree-structured Parzen estimator (Bergstra et al., 2011)."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=0))
    kinds = {key: _distribution(each) for key, each in space.items()}
    for point, cost in known:
        params = {k: d.values.index(point[k]) if d.listed else point[k] for k, d in space.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=kinds, value=cost))
    asked = study.ask(kinds).params
    return {k: d.values[asked[k]] if d.listed else d.within(asked[k]) for k, d in space.items()}


def next_point(
    space: Space, method: str, seed: int, past: Sequence[Params], costs: Mapping[int, float]
) -> Params:
    """Return a point that is not among `past`. `costs` are those known, by index in `past`.

    The points go round the grid. All its cells get the same random draws, so that they compare
    fairly, and Optuna models each cell by itself.
    """
    grid = gridded(space, method)
    free = {key: each for key, each in space.items() if key not in grid}
    cells = int(size(grid))
    sweep, index = divmod(len(past), cells)
    own = range(index, len(past), cells)
    tried = [{key: past[n][key] for key in free} for n in own]
    known = [(past[n], costs[n]) for n in own if n in costs]
    drawn = None
    if method == "optuna" and free and sweep >= RANDOM_FIRST and known:
        drawn = _modelled(free, known, int(rng_for(seed, len(past)).random() * 2**31))
    for again in range(REDRAWS):
        if drawn is not None and drawn not in tried:
            break
        drawn = {
            key: each.at(rng_for(seed, sweep, again, key).random()) for key, each in free.items()
        }
    point = _cell(grid, index) | (drawn or {})
    return {key: point[key] for key in space}
