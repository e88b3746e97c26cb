"""Checkpoint averaging: a run ends with its best checkpoint, or with the mean of its best."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain.engine.checkpoint.files import read_weights, write_weights
from raytrain.engine.checkpoint.shards import own_weights
from raytrain.engine.monitor.logger import RunLogger
from raytrain.engine.state import TrainState
from raytrain.engine.strategy.layout import Layout
from raytrain.errors import RaytrainError, listing
from raytrain.runs.attempt import Attempt
from raytrain.runs.checkpoints import (
    FROZEN,
    MEAN,
    SHARDS,
    WEIGHTS,
    Checkpoint,
    checkpoints,
    prune_linked,
    write_manifest,
)
from raytrain.task import Weights


def choose(logger: RunLogger, state: TrainState, wanted: int) -> list[int]:
    """Return the steps to test, best first. Rank 0.

    Only intact weights count. Without validation, the last checkpoint is the best.
    """
    found = {each.step: each for each in checkpoints(logger.attempt.run)}
    ranking = list(dict.fromkeys([*state.ranking(), state.step]))
    intact: list[Checkpoint] = []
    problems: list[str] = []
    for each in (found[step] for step in ranking if step in found and len(intact) < wanted):
        if damage := each.damage(WEIGHTS):
            problems.append(damage)
        else:
            intact.append(each)
    if not intact:
        raise RaytrainError(f"No intact checkpoint is left to test.{listing(problems)}")
    steps = [each.step for each in intact]
    told = f"step {steps[0]}"
    if len(steps) > 1:
        told = f"the mean of steps {', '.join(map(str, sorted(steps)))}"
    else:
        (logger.attempt.run / MEAN).remove()  # of an earlier end
    if missed := [step for step in ranking[:wanted] if step not in steps]:
        rank = "The best checkpoint" if wanted == 1 else "One of the best checkpoints"
        lost = " ".join(problems) or f"{rank}, of step {missed[0]}, is gone."
        logger.warn(f"{lost} Testing {told} instead.")
    elif len(steps) > 1:
        logger.note(f"Testing {told}.")
    return steps


def mean_of(members: list[Checkpoint], layout: Layout | None) -> Weights:
    """Of this rank's weights, but for those that the members' `frozen` folder has.

    Counters, and buffers that grow, stay those of the first.
    """
    own = {name for each in members for name in read_weights(each.folder.local(WEIGHTS))}
    own |= {name for each in members for name in each.manifest().get(SHARDS, {}).get(WEIGHTS, ())}
    own |= set(layout.shapes if layout else ())
    first = {k: value for k, value in own_weights(layout, members[0]).items() if k in own}
    names = {id(value): name for name, value in first.items() if value.is_floating_point()}
    sums = {name: first[name].to(torch.float64, copy=True) for name in names.values()}
    for each in members[1:]:
        theirs = own_weights(layout, each)
        sums = {
            k: total.add_(theirs[k]) for k, total in sums.items() if theirs[k].shape == total.shape
        }
    means = {id(first[k]): (total / len(members)).to(first[k].dtype) for k, total in sums.items()}
    return {name: means.get(id(value), value) for name, value in first.items()}


def store_mean(
    attempt: Attempt, members: list[Checkpoint], mean: Weights, about: Mapping[str, Any]
) -> None:
    """Rank 0. `about` joins the manifest."""
    steps, target = [each.step for each in members], attempt.run / MEAN
    frozen = next(filter(None, (each.manifest().get(FROZEN) for each in members)), None)
    with target.staged() as directory:
        write_weights(mean, directory, "The mean of the best checkpoints")
        write_manifest(directory, {"steps": steps, FROZEN: frozen, **about})
        attempt.check_current()
        target.remove()
    prune_linked(attempt.run / "checkpoints")
