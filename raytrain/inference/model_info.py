"""Recording what serving a finished run's model needs, while a worker has the task at hand.

Whatever sends the run to MLflow later then needs no torch, and runs none of the task's code.
"""

from contextlib import suppress

from torch import nn

from raytrain.data.records import plain
from raytrain.data.writing import NOTES
from raytrain.engine.monitor.failures import first_line
from raytrain.errors import UsageError
from raytrain.inference.model import class_name, portable_settings
from raytrain.runs.attempt import Attempt
from raytrain.runs.exports import ModelInfo
from raytrain.runs.journal import note
from raytrain.runs.run import RunDir
from raytrain.task import AnyTask, Task


def _ask_predictor(info: ModelInfo, task: AnyTask, model: nn.Module, run: RunDir) -> None:
    predictor = task.predictor(model.eval(), run.assets())
    if not predictor.takes:
        raise UsageError("The task's predictor does not say what it `takes`.")
    info.takes, info.requires = list(predictor.takes), list(predictor.requires)
    if predictor.gives:
        gives = {each.name: each for each in (*predictor.gives, *NOTES)}
        info.gives = [each._replace(required=False) for each in gives.values()]
    with suppress(UsageError):  # it is served without one
        info.example = {name: plain(value) for name, value in predictor.example().items()}


def record(attempt: Attempt, task: AnyTask, model: nn.Module | None) -> None:
    """Rank 0 calls it last. A sharded model is None, since one rank alone must not use it."""
    try:
        info = ModelInfo(class_name(task), portable_settings(task))
        try:
            if model is not None:
                _ask_predictor(info, task, model, RunDir(attempt.run.path))
            elif type(task).predictor is Task.predictor:
                raise UsageError("The task cannot predict for new inputs.")
        except UsageError as error:
            info.unservable = str(error)
        info.write(attempt)
    except Exception as error:  # noqa: BLE001 (a user's code, which must not fail a trained run)
        text = f"MLflow gets the best weights, but no model: {first_line(error)}"
        with suppress(OSError):
            note(attempt.run, text, "warning")
