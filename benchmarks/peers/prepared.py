"""A finished run's task and data, for a peer that must have the same."""

from pathlib import Path

from raytrain.engine.preparing import prepare
from raytrain.runs.run import Run
from raytrain.task import AnyTask, Prepared


def of_run(folder: str) -> tuple[AnyTask, Prepared]:
    task = Run(Path(folder)).task()
    return task, prepare(task, lambda *_: None)
