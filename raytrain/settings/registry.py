"""Finding tasks: by name, through the `raytrain.tasks` entry points, or in a user's file."""

import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import EntryPoints, distribution, entry_points
from pathlib import Path
from typing import Any, cast

from raytrain.config import locations, values
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.settings import taskfile
from raytrain.settings.resolve import resolve
from raytrain.settings.taskfile import Code
from raytrain.storage import patterns
from raytrain.task import AnyTask, Task

GROUP = "raytrain.tasks"
CARRIED: dict[str, tuple[str, Code]] = {}
"""On a cluster, or in the queue: the path and the code that a job brought, by what was typed."""


@cache
def _scan(*path: str) -> EntryPoints:
    """Reads every installed package's metadata, so it is done once for each import path."""
    return entry_points(group=GROUP)


def names() -> list[str]:
    return sorted(_scan(*sys.path).names)


def built_in() -> list[str]:
    return sorted(distribution("raytrain").entry_points.select(group=GROUP).names)


def is_file(name: str) -> bool:
    return name.endswith(".py")


def short_name(name: str) -> str:
    """Return what a task's runs and experiment are called after."""
    return re.sub(r"[^\w.+=-]", "_", Path(name).stem).lstrip(".+=-")[:60] if is_file(name) else name


def _absolute(name: str) -> Path:
    file = Path(os.path.expanduser(name)).absolute()
    return file.parent.resolve() / file.name


def read_file(name: str, settings: Iterable[object] = ()) -> tuple[str, Code]:
    """Return the absolute path of a task's file, and its project as it is now. This runs the file.

    The values of `settings` may name modules that the task imports.
    """
    for typed, (path, code) in CARRIED.items():
        if name in (typed, path):
            return path, code
    return str(file := _absolute(name)), taskfile.read(file, Task, settings)


def read_for_cluster(name: str, settings: Iterable[object]) -> tuple[str, Code]:
    """The task may need what only the cluster has. Then its text must do, and the head checks."""
    try:
        return read_file(name, settings := list(settings))
    except taskfile.LoadError:
        return str(file := _absolute(name)), taskfile.gather(file, settings)


def load(name: str, code: Code | None = None) -> type[AnyTask]:
    """Return an installed task, or the one in a file, whose stored `code` may be given."""
    if is_file(name):
        path, code = (name, code) if code else read_file(name)
        found = taskfile.subclass(Path(path), code, Task)
        if CARRIED and (path, code) in CARRIED.values():
            taskfile.check_complete(found, code)
        return cast(type[AnyTask], found)
    points = _scan(*sys.path)
    if name not in points.names:
        known = sorted(points.names)
        hint = f" Did you mean {name}.py?" if os.path.isfile(f"{name}.py") else suggest(name, known)
        raise UsageError(f"Unknown task {quote(name)}.{hint} The tasks are: {', '.join(known)}.")
    task = points[name].load()
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise RaytrainError(f"The entry point {points[name].value} is not a raytrain.task.Task.")
    return task


def configs(name: str) -> dict[str, Path]:
    """Return the configs that a task ships in `configs/` beside its module, as TASK/NAME."""
    if is_file(name):
        return {}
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


def _build(task: type[AnyTask], given: Mapping[str, Any]) -> AnyTask:
    config = resolve(task, given)
    if not (project := taskfile.project_of(task)):
        return task(config)
    texts = {key: text for key, text in values(config).items() if isinstance(text, str)}
    originals = {key: taskfile.original(project, text) for key, text in texts.items()}
    if moved := {key: text for key, text in originals.items() if text != texts[key]}:
        config = resolve(task, {**given, **moved})  # a default that was made from `__file__`
    for path in map(patterns.root, locations(config).values()):
        beside = patterns.folder_of(path) != path and not project.file.is_relative_to(path.parent)
        project.reads.data.add(str(path.parent if beside else path))  # a table may name media
    return task(config)


def configure(
    given: Mapping[str, Any], code: Code | None = None, choices: Iterable[object] = ()
) -> AnyTask:
    """Return the task that these settings name, with its checked config.

    `choices` are the other values that a search gives them, whose modules must be stored too.
    """
    if not given.get("task"):
        raise UsageError(f"Name a task, like task=NAME. The tasks are: {', '.join(names())}.")
    if is_file(name := str(given["task"])) and not code:
        name, code = read_file(name, [*given.values(), *choices])
    task = _build(load(name, code), {**given, "task": name})
    task.unchosen = frozenset(values(task.config).keys() - {*given, *task.defaults_for(given)})
    return task


def as_recorded(task: type[AnyTask], recorded: Mapping[str, Any]) -> AnyTask:
    """Return the task of stored settings, which behaves as it did before later ones existed."""
    earlier = {"train.keep_eval_mode": False, "train.dropout_seed": "micro_batch"}
    return _build(task, {**earlier, **task.unrecorded, **recorded})


def amend(task: AnyTask, changes: Mapping[str, Any], without: str | None = None) -> AnyTask:
    """Return the same task, with these settings changed, and none that starts with `without`."""
    kept = {k: x for k, x in values(task.config).items() if not (without and k.startswith(without))}
    given = {**kept, **changes, "task": task.config.task}
    amended = _build(type(task), given)
    amended.unchosen = task.unchosen.difference(changes)
    return amended


def code_of(task: AnyTask) -> Code:
    """Return the code of a task from a file. An installed task has none."""
    return project.code if (project := taskfile.project_of(type(task))) else {}


def file_of(task: AnyTask) -> Path:
    """Return the file in which a task was written, and not any copy that it runs from."""
    project = taskfile.project_of(type(task))
    return project.file if project else Path(inspect.getfile(type(task)))


def undeclared(task: AnyTask) -> list[str]:
    """Return a warning for each file that the task has read here, and that would not travel."""
    return project.reads.warnings() if (project := taskfile.project_of(type(task))) else []


def package_of(task: AnyTask) -> str:
    """Return an installed task's package: `raytrain.tasks.NAME`, or else a top-level one."""
    parts = type(task).__module__.split(".")
    return ".".join(parts[: 3 if parts[0] == "raytrain" else 1])
