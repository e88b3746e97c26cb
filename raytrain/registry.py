"""Finding tasks by name, through the `raytrain.tasks` entry points."""

import inspect
import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any

from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.resolve import resolve
from raytrain.task import AnyTask, Task

GROUP = "raytrain.tasks"


@cache
def _scan(*path: str) -> EntryPoints:
    """Reads every installed package's metadata, so it is done once for each import path."""
    return entry_points(group=GROUP)


def names() -> list[str]:
    return sorted(_scan(*sys.path).names)


def load(name: str) -> type[AnyTask]:
    points = _scan(*sys.path)
    if name not in points.names:
        known = sorted(points.names)
        raise UsageError(
            f"Unknown task {quote(name)}.{suggest(name, known)} The tasks are: {', '.join(known)}."
        )
    task = points[name].load()
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise RaytrainError(f"The entry point {points[name].value} is not a raytrain.task.Task.")
    return task


def configs(name: str) -> dict[str, Path]:
    """Return the configs that a task ships in `configs/` beside its module, as TASK/NAME."""
    folder = Path(inspect.getfile(load(name))).parent / "configs"
    return {f"{name}/{path.stem}": path for path in sorted(folder.glob("*.yaml"))}


def config_file(reference: str) -> Path:
    """Return a user's file, or else the shipped config that has this name."""
    path, task = Path(os.path.expanduser(reference)), reference.partition("/")[0]
    if os.path.exists(path) or path.suffix in (".yaml", ".yml") or task not in names():
        return path
    if reference not in (shipped := configs(task)):
        raise UsageError(
            f"{quote(reference)} is neither a file nor a config that comes with the task."
            f"{suggest(reference, shipped)} It has: {', '.join(shipped) or 'none'}."
        )
    return shipped[reference]


def configure(given: Mapping[str, Any]) -> AnyTask:
    """Return the task that these settings name, with its checked config."""
    if not given.get("task"):
        raise UsageError(f"Name a task, like task=NAME. The tasks are: {', '.join(names())}.")
    task = load(str(given["task"]))
    return task(resolve(task, given))
