"""The files of an export or a logged model, as far as they need no torch."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from raytrain.runs import home
from raytrain.runs.attempt import Attempt
from raytrain.settings import project
from raytrain.settings.project import Code
from raytrain.storage.local import Folder
from raytrain.task import Assets, Field

ABOUT = "about.json"
IN_EXPORT = "data/model"
FORMAT = 2
AT_ROOT = "at_root"
"""In a logged model's ABOUT: the assets that lie at the model's root, as its weights do."""
INFO = "model.json"


def model_files(
    task_class: str,
    settings: Mapping[str, Any],
    steps: Sequence[int],
    assets: Assets,
    code: Code,
    at_root: Sequence[str] | None = None,
) -> dict[str, bytes]:
    """Return the files of IN_EXPORT, without the weights."""
    about = {"format": FORMAT, "class": "" if code else task_class, "steps": list(steps)}
    return {
        ABOUT: json.dumps(about | ({} if at_root is None else {AT_ROOT: at_root})).encode(),
        "config.yaml": yaml.safe_dump(dict(settings), sort_keys=False).encode(),
        **{f"assets/{name}": data for name, data in assets.items() if name not in (at_root or ())},
        **{f"task/{name}": source for name, source in code.items()},
    }


def _encoded(value: object) -> dict[str, str]:
    if not isinstance(value, bytes):
        raise TypeError(f"the task's example holds a {type(value).__name__}")
    return {"base64": base64.b64encode(value).decode()}


def _decoded(stored: dict[str, Any]) -> Any:
    return base64.b64decode(stored["base64"]) if stored.keys() == {"base64"} else stored


@dataclass
class ModelInfo:
    """The contents of a finished attempt's model.json: what only the task's code can tell."""

    task_class: str
    settings: dict[str, Any]
    """Without this machine's paths."""
    takes: list[Field] = field(default_factory=list)
    """Empty, like `gives`, where it is not known."""
    gives: list[Field] = field(default_factory=list)
    example: dict[str, Any] | None = None
    requires: list[str] = field(default_factory=list)
    unservable: str | None = None
    """Why the task cannot answer requests."""

    def write(self, attempt: Attempt) -> None:
        attempt.folder.write(INFO, json.dumps(asdict(self), default=_encoded).encode())

    @classmethod
    def read(cls, attempt: Attempt) -> Self | None:
        if not (data := attempt.folder.read(INFO)):
            return None
        stored = json.loads(data, object_hook=_decoded)
        fields = {name: [Field(*each) for each in stored[name]] for name in ("takes", "gives")}
        return cls(**stored | fields)


def is_export(reference: str) -> bool:
    return os.path.isfile(Path(os.path.expanduser(reference), IN_EXPORT, ABOUT))


def stored_code(reference: str) -> Code:
    """Return the project of a run or an export. An installed task has none."""
    if is_export(reference):
        return project.stored(Folder(Path(os.path.expanduser(reference))) / IN_EXPORT / "task")
    return home.find(reference).code()
