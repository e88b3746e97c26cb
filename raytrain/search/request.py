"""Finding the search space, and merging it with config files and the command line."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from raytrain.data.text import read_text
from raytrain.errors import UsageError, quote, suggest
from raytrain.search.space import Dimension, Params, separate
from raytrain.settings import registry
from raytrain.settings.resolve import MAX_BYTES, parse_yaml

FIRST, GENERAL = "recommendation", "general"
"""The task of a bare `raytrain tune`, and the space of a task that has none."""


@dataclass
class Request:
    """What a user asked to search, not yet checked."""

    fixed: Params = field(default_factory=dict)
    space: dict[str, Dimension] = field(default_factory=dict)
    source: str = "the command line"
    suggested: set[str] = field(default_factory=set)
    """Searched keys that the user did not write, which may be left out where they do not fit."""
    notes: list[str] = field(default_factory=list)
    _overridden: Params = field(default_factory=dict)

    def leave_out(self, key: str) -> None:
        del self.space[key]
        if key in self._overridden:
            self.fixed[key] = self._overridden[key]

    def overlay(self, given: Mapping[str, Any]) -> None:
        fixed, space = separate(given)
        self._overridden |= {key: self.fixed[key] for key in space if key in self.fixed}
        self.fixed = {k: value for k, value in self.fixed.items() if k not in space} | fixed
        self.space = {k: value for k, value in self.space.items() if k not in fixed} | space
        self.suggested -= {*fixed, *space}


def shipped() -> dict[str, Path]:
    folder = Path(str(resources.files("raytrain.tune_spaces")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _named(reference: str) -> Path:
    path, known = Path(os.path.expanduser(reference)), shipped()
    if reference in known and not os.path.isfile(path):
        return known[reference]
    if not os.path.exists(path):
        raise UsageError(
            f"--space {quote(reference)} is neither a file nor a space that comes with raytrain."
            f"{suggest(reference, known)} Those are: {', '.join(known)}."
        )
    return path


def _default_space(fixed: Params) -> Path:
    """Return the space for the model, or the task's own, or the one shipped for it."""
    known = shipped()
    task = registry.configure(fixed | {"task": fixed.get("task") or FIRST})
    name, own = task.config.task, registry.file_of(task).with_name("space.yaml")
    for_task = own if own.exists() else known.get(name, known[GENERAL])
    return known.get(f"{name}-{task.model_family()}", for_task)


def gather(config: Params, space: str | None, typed: Params) -> Request:
    """Settings come from `config`, then the space, then what was typed."""
    request = Request()
    request.overlay(config)
    request.overlay(typed)
    task = request.fixed.get("task")
    if space is not None or not request.space:
        path = _named(space) if space is not None else _default_space(request.fixed)
        ours = path in shipped().values()
        request = Request(source=path.stem if ours else str(path))
        request.overlay(config)
        written = parse_yaml(read_text(path, MAX_BYTES), request.source)
        if task and written.get("task", task) != task:
            raise UsageError(
                f"The space {request.source} is for task={written['task']}, not {task}."
            )
        try:
            request.overlay(written)
        except UsageError as error:
            raise UsageError(f"{request.source}: {error}") from None
        request.suggested = set(request.space) if ours or space is None else set()
        request.overlay(typed)
    if not task and space is None and request.fixed.get("task"):
        request.notes.append(
            f"No task is named, so this searches task={request.fixed['task']}. "
            f"The tasks are: {', '.join(registry.names())}."
        )
    if not request.space:
        raise UsageError(
            f"Nothing is left to search in {request.source}: every setting is fixed. Give one a "
            "range, like optim.lr=loguniform:1e-4,1e-2, or train once with `raytrain submit`."
        )
    return request
