"""Population-based training (Jaderberg et al., 2017): what happens between two generations."""

import math
import random
from collections.abc import Mapping
from typing import Any

from raytrain.errors import UsageError
from raytrain.runs.checkpoints import Checkpoint, adopt
from raytrain.runs.journal import curve, points
from raytrain.runs.run import RunDir
from raytrain.search.record import Search, Trial, parent_of
from raytrain.search.sampler import rng_for
from raytrain.search.space import Dimension

REPLACED = 0.25
"""The weakest share of the trials, which copy the strongest ones' weights and settings."""
REDRAWN = 0.25
FACTORS = (0.8, 1.25)


def explore(dimension: Dimension, value: Any, rng: random.Random) -> Any:
    """Return a value near the donor's, or sometimes any. It is always one of the space."""
    if rng.random() < REDRAWN:
        return dimension.at(rng.random())
    if dimension.listed:
        return value
    factor = FACTORS[rng.random() < 0.5]
    if dimension.kind == "int":  # or a small number would be rounded back
        return dimension.within((math.ceil if factor > 1 else math.floor)(value * factor))
    return dimension.within(value * factor)


def decide(search: Search, paused: Mapping[Trial, RunDir]) -> None:
    """Record which trial copies which, by the latest validation of the paused trials."""
    spec, changes = search.spec, {}
    rng = rng_for(spec.seeds[0], "generation", len(search.generations()))
    latest = {trial: curve(run.folder, spec.objective).popitem() for trial, run in paused.items()}
    ranked = sorted(latest, key=lambda trial: spec.cost(latest[trial][1]))
    count = min(math.ceil(len(ranked) * REPLACED), len(ranked) // 2)
    for weak in ranked[len(ranked) - count :]:
        strong = ranked[int(rng.random() * count)]
        if latest[weak] != latest[strong]:
            inherited = search.params(strong)
            params = {key: explore(each, inherited[key], rng) for key, each in spec.space.items()}
            changes[weak.name] = {"step": latest[weak][0], "from": strong.name, "params": params}
    search.add_generation(changes)


def settings_through(run: RunDir, step: int) -> dict[str, Any]:
    """Return the settings that led to a trial's weights at a step: its own, and its donors'.

    The earlier ones are `until` settings. A run that PBT has not changed gets none.
    """
    if not (parent := parent_of(run)):
        if any(key.startswith("setting/") for at, key in points(run.folder) if at):
            raise UsageError(
                f"PBT changed the settings of {run.name}, and the search that recorded them is "
                f"gone. Its last ones are in {run.folder.path / 'config.yaml'}."
            )
        return {}
    search = Search(parent)
    first = {trial.name: search.points()[trial.point - 1] for trial in search.trials()}
    settings: dict[str, Any] = {}
    name, prefix = run.name, ""
    while changes := [each for each in search.changes(name) if each["step"] < step]:
        settings |= {prefix + key: value for key, value in changes[-1]["params"].items()}
        name, step = changes[-1]["from"], changes[-1]["step"]
        prefix = f"until.{step}."
    changed = search.changes(run.name)
    return settings | {prefix + key: value for key, value in first[name].items() if changed}


def hand_over(search: Search) -> None:
    """Give the last generation's weak trials their donors' checkpoints. It can be repeated."""
    for generation in search.generations()[-1:]:
        for name, change in generation.items():
            weak, strong = search.open(name), search.open(change["from"])
            if weak and strong:
                adopt(weak.folder, Checkpoint.at(strong.folder, change["step"]))
