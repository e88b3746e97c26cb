"""A project as it is stored: a task's file, its own modules and the files that it declares."""

import ast
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from raytrain.errors import RaytrainError
from raytrain.storage import disk
from raytrain.storage.local import Folder, to_json

Code: TypeAlias = Mapping[str, bytes]
"""A project's files, by their paths from the folder that holds them all."""
MANIFEST = "raytrain-project.json"
"""Has the `Layout`. A task with only modules beside it needs none, nor has a run of format 1."""
OUTSIDE = "_packages"
"""The folder for what was imported from outside the project, as through PYTHONPATH."""


@dataclass(frozen=True)
class Layout:
    task: str
    modules: Mapping[str, str]
    """The file of each module, by the name under which it is imported."""
    module: str = ""
    """The task's own name among these, if it is part of a package."""
    outside: Mapping[str, str] = field(default_factory=dict)
    """Where each entry of OUTSIDE came from."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of packages that were installed with `pip install -e`, and may ask for their own."""
    files: Sequence[str] = ()
    folders: Sequence[str] = ()
    """Those that were declared as a whole."""
    relative: Mapping[str, str] = field(default_factory=dict)
    """The files and their folders, by their paths from where the command was given."""
    requirements: Sequence[str] = ()
    """The lines of a requirements file. `system/requirements.py` has their form."""
    wheels: Sequence[str] = ()
    """The files that those lines refer to."""
    inferred: bool = False
    """Whether the requirements are pyproject.toml's, and not the task's own."""

    def origin(self, name: str, file: Path) -> Path:
        """Return where a stored file or folder came from, given where the task's file was."""
        for entry, place in self.outside.items():
            if Path(name).is_relative_to(entry):
                return Path(place, Path(name).relative_to(entry))
        return Path(os.path.normpath(file.parent / ("../" * self.task.count("/")) / name))


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def layout_of(code: Code, task: str = "") -> Layout:
    """`task` is the name of the task's file, which only code without a manifest does not know."""
    if MANIFEST not in code:
        return Layout(task, {module_name(name): name for name in sorted(code) if name != task})
    try:
        return Layout(**json.loads(code[MANIFEST]))
    except (ValueError, TypeError) as error:
        raise RaytrainError(f"The stored {MANIFEST} is damaged: {error}.") from None


def with_layout(code: Code, layout: Layout) -> Code:
    files = {name: code[name] for name in sorted(code) if name != MANIFEST}
    if "/" not in layout.task and layout == layout_of(files, layout.task):
        return files
    return {**files, MANIFEST: to_json(asdict(layout))}


def portable(code: Code) -> Code:
    """Return the project without this machine's paths."""
    return with_layout(code, replace(layout_of(code), outside={})) if MANIFEST in code else code


def stored(folder: Folder) -> Code:
    """Read a project from a run or an export."""
    present = folder.files()
    code = {name: folder.read(name) for name in present if name.endswith(".py") or name == MANIFEST}
    layout = layout_of(code)
    for name in (*layout.files, *layout.wheels):
        if name not in present and not folder.exists(name):
            raise RaytrainError(f"{folder.path / name} is missing, and the task declares it.")
        code[name] = folder.read(name)
    return code


def sources(code: Code) -> Code:
    return {name: text for name, text in code.items() if name.endswith(".py")}


@lru_cache(maxsize=256)
def _ast_digest(source: bytes) -> bytes:
    try:
        return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).digest()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source


def digest(code: Code) -> str:
    """Name a version of a project. In its modules, comments and layout are no difference."""
    digests = [
        (name, _ast_digest(data) if name.endswith(".py") else hashlib.sha256(data).digest())
        for name, data in sorted(code.items())
        if name != MANIFEST
    ]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:8]


def changed(code: Code, file: Path) -> list[Path]:
    """List the originals that are still there, and differ from their copies. No code is run."""
    layout = layout_of(code, file.name)
    origins = ((layout.origin(name, file), code[name]) for name in code if name != MANIFEST)
    return [
        path
        for path, data in origins
        if os.path.isfile(path) and os.access(path, os.R_OK)
        if path.stat().st_size != len(data) or path.read_bytes() != data
    ]


def contents(code: Code) -> dict[str, Any]:
    """Return what travels with a run, as JSON."""
    layout = layout_of(code)
    files = sorted({*layout.files, *layout.wheels})
    return {
        "modules": sorted(code.keys() - {MANIFEST, *files}),
        "files": files,
        "requirements": [line for line in layout.requirements if not line.startswith("-")],
        "bytes": sum(len(data) for name, data in code.items() if name != MANIFEST),
    }


def describe(code: Code, limit: int = 12) -> list[tuple[str, str]]:
    """Return what travels with a run, as labelled lines."""
    found, lines = contents(code), []
    for kind in ("modules", "files", "requirements"):
        if names := found[kind]:
            more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
            size = f" ({disk.size(sum(len(code[n]) for n in names))})" if kind == "files" else ""
            lines.append((kind.capitalize(), f"{', '.join(names[:limit])}{more}{size}"))
    return lines
