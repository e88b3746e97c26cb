"""The weights that a run ends with: its best checkpoint, or the mean of its best."""

import torch
from safetensors.torch import load_file, save_file

from raytrain.engine.session import Session
from raytrain.errors import RaytrainError, listing
from raytrain.runs.checkpoints import (
    MANIFEST,
    WEIGHTS,
    Checkpoint,
    checkpoints,
    describe_files,
    manifest_bytes,
    stored,
)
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
        raise RaytrainError(f"No whole checkpoint is left to test.{listing(problems)}")
    steps = [each.step for each in whole]
    told = f"step {steps[0]}"
    if len(steps) > 1:
        told = f"the mean of steps {', '.join(map(str, sorted(steps)))}"
        _store_mean(session, whole)
    if missed := [step for step in ranking[:wanted] if step not in steps]:
        rank = "The best checkpoint" if wanted == 1 else "One of the best checkpoints"
        lost = " ".join(problems) or f"{rank}, of step {missed[0]}, is gone."
        session.note(f"{lost} Testing {told} instead.", "warning")
    elif len(steps) > 1:
        session.note(f"Testing {told}.")
    return steps


def _mean(members: list[Checkpoint]) -> Weights:
    """Counters and other whole numbers stay those of the first."""
    first = load_file(members[0].weights)
    sums = {
        key: value.to(torch.float64, copy=True)
        for key, value in first.items()
        if value.is_floating_point()
    }
    for each in members[1:]:
        weights = load_file(each.weights)
        for key, total in sums.items():
            total += weights[key]
    return first | {key: (total / len(members)).to(first[key].dtype) for key, total in sums.items()}


def _store_mean(session: Session, members: list[Checkpoint]) -> None:
    steps = [each.step for each in members]
    target = stored(session.run.folder, steps).folder
    with target.staged() as directory:
        save_file(_mean(members), directory / WEIGHTS)
        contents = {"files": describe_files(directory), "steps": steps}
        (directory / MANIFEST).write_bytes(manifest_bytes(contents))
        session.attempt.check_current()
        target.remove()
