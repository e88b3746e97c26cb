"""Finding tasks by name, through the `raytrain.tasks` entry points."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.resolve import resolve
from raytrain.task import AnyTask, Task

GROUP = "raytrain.tasks"


def names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def load(name: str) -> type[AnyTask]:
    points = entry_points(group=GROUP)
    if name not in points.names:
        known = sorted(points.names)
        raise UsageError(
            f"Unknown task {quote(name)}.{suggest(name, known)} The tasks are: {', '.join(known)}."
        )
    task = points[name].load()
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise RaytrainError(f"The entry point {points[name].value} is not a raytrain.task.Task.")
    return task


def configure(given: Mapping[str, Any]) -> AnyTask:
    """Return the task that these settings name, with its checked config."""
    if not given.get("task"):
        raise UsageError(f"Name a task, like task=NAME. The tasks are: {', '.join(names())}.")
    task = load(str(given["task"]))
    return task(resolve(task, given))
