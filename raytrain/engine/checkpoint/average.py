"""The weights that a run ends with: its best checkpoint, or the mean of its best."""

import torch

from raytrain.engine.session import Session
from raytrain.errors import RaytrainError, listing
from raytrain.runs import weights
from raytrain.runs.checkpoints import (
    FROZEN,
    MEAN,
    WEIGHTS,
    Checkpoint,
    checkpoints,
    stored,
    write_manifest,
)
from raytrain.storage import disk
from raytrain.task import Weights


def choose(session: Session) -> list[int]:
    """Return the steps to test, best first, after storing their mean if there are several. Rank 0.

    Only whole weights count. Without validation, the last checkpoint is the best.
    """
    progress, wanted = session.progress, session.task.config.checkpoint.average
    found = {each.step: each for each in checkpoints(session.run.folder)}
    ranking = list(dict.fromkeys([*progress.ranking(), progress.step]))
    whole: list[Checkpoint] = []
    problems: list[str] = []
    for each in (found[step] for step in ranking if step in found and len(whole) < wanted):
        if damage := each.damage(WEIGHTS):
            problems.append(damage)
        else:
            whole.append(each)
    if not whole:
        raise RaytrainError(f"No intact checkpoint is left to test.{listing(problems)}")
    steps = [each.step for each in whole]
    told = f"step {steps[0]}"
    if len(steps) > 1:
        told = f"the mean of steps {', '.join(map(str, sorted(steps)))}"
        _store_mean(session, whole)
    else:
        (session.run.folder / MEAN).remove()  # of an earlier end
    if missed := [step for step in ranking[:wanted] if step not in steps]:
        rank = "The best checkpoint" if wanted == 1 else "One of the best checkpoints"
        lost = " ".join(problems) or f"{rank}, of step {missed[0]}, is gone."
        session.note(f"{lost} Testing {told} instead.", "warning")
    elif len(steps) > 1:
        session.note(f"Testing {told}.")
    return steps


def _mean(members: list[Checkpoint]) -> Weights:
    """Of all but the frozen weights. Counters, and buffers that grow, stay those of the first."""
    own = {name for each in members for name in weights.read(each.folder.local(WEIGHTS))}
    first = {name: value for name, value in members[0].load().items() if name in own}
    names = {id(value): name for name, value in first.items() if value.is_floating_point()}
    sums = {name: first[name].to(torch.float64, copy=True) for name in names.values()}
    for each in members[1:]:
        theirs = each.load()
        sums = {
            k: total.add_(theirs[k]) for k, total in sums.items() if theirs[k].shape == total.shape
        }
    means = {id(first[k]): (total / len(members)).to(first[k].dtype) for k, total in sums.items()}
    return {name: means.get(id(value), value) for name, value in first.items()}


def _store_mean(session: Session, members: list[Checkpoint]) -> None:
    steps, mean = [each.step for each in members], _mean(members)
    frozen = next(filter(None, (each.manifest().get(FROZEN) for each in members)), None)
    target = stored(session.run.folder, steps).folder
    with target.staged() as directory:
        disk.require_room(directory, weights.size(mean), "The mean of the best checkpoints")
        weights.write(mean, directory / WEIGHTS)
        write_manifest(
            directory, {"steps": steps, FROZEN: frozen, "changing": session.progress.changing}
        )
        session.attempt.check_current()
        target.remove()
