"""A finished run's task and data, for a peer that must have the same."""

from pathlib import Path

from raytrain.engine.prepare import prepare
from raytrain.runs.run import RunDir
from raytrain.task import AnyTask, Prepared


def of_run(folder: str) -> tuple[AnyTask, Prepared]:
    task = RunDir(Path(folder)).task()
    return task, prepare(task, lambda *_: None)
