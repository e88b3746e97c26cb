"""Collecting a task's project from the disk: its modules, declared files and requirements."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from raytrain.errors import UsageError, listing, quote, suggest
from raytrain.settings import imports
from raytrain.settings.own_modules import OwnModules
from raytrain.settings.project import OUTSIDE, Code, Layout, with_layout
from raytrain.storage import disk
from raytrain.system import packages, requirements

MAX_BYTES = 90_000_000
"""Ray's dashboard takes 100 MiB, and raytrain goes along:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py"""
CONFIGS = (".yaml", ".yml", ".json", ".toml")
"""Declared files that may name modules, as Hydra's `_target_` does."""


@dataclass(frozen=True)
class Declared:
    """What a task's class says, and what running its file has shown."""

    files: Sequence[str] = ()
    requirements: Sequence[str] | None = None
    imported: Sequence[str] = ()
    places: Mapping[str, Path] = field(default_factory=dict)


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _matches(pattern: str, own: OwnModules) -> list[Path]:
    """A pattern counts from the task's folder, or else starts with a package that it imports."""
    top, _, rest = (text := os.path.expanduser(pattern)).partition("/")
    starts = [(place, rest) for place, name in own.places.items() if name == top and rest]
    for folder, inner in [(own.file.parent, text), *starts]:
        literal = [inner] if os.path.exists(folder / inner) else []
        found = literal or sorted(glob.glob(inner, root_dir=folder, recursive=True))  # noqa: PTH207
        if found := [each for each in found if "__pycache__" not in each]:
            return [Path(os.path.normpath(folder / each)) for each in found]
    beside = [each.name for each in own.file.parent.iterdir()]
    raise UsageError(
        f"`files` in {own.file} has {quote(pattern)}, which matches nothing in "
        f"{own.file.parent}.{suggest(pattern, beside)}"
    )


def _wheels(lines: Iterable[str]) -> Iterator[Path]:
    for path in map(Path, filter(None, map(requirements.local_path, lines))):
        archives = (each for each in path.glob("*") if each.name.endswith(requirements.ARCHIVES))
        yield from sorted(archives) if path.is_dir() else [path]


def _read(paths: Mapping[str, Path], task: Path) -> dict[str, bytes]:
    try:
        sizes = sorted(((path.stat().st_size, name) for name, path in paths.items()), reverse=True)
        if (total := sum(size for size, _ in sizes)) <= MAX_BYTES:
            return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    raise UsageError(
        f"{task} has {disk.size(total)} with its modules and files, and the limit is "
        f"{MAX_BYTES // 10**6} MB. Name data and weights by a setting such as data.path, and not "
        f"in `files`. The largest:{listing([f'{n}: {disk.size(size)}' for size, n in sizes], 3)}"
    )


def _from_pyproject(own: OwnModules, imported: set[str]) -> list[str]:
    """Return the project's dependencies that the task imports, and that raytrain does not bring."""
    lines = []
    with suppress(UsageError):  # there is none, or it is not written for pip
        lines = requirements.read(["pyproject.toml"], own.root, "")
    usual = requirements.of_raytrain()
    lines = [line for line in lines if not requirements.local_path(line)]
    named = {name: line for line in lines if (name := requirements.name_of(line)) not in usual}
    used = {*imported, *packages.distributions(imported)} if named else set()
    names = set(map(canonicalize_name, used))
    return [line for name, line in named.items() if name in names]


def _versions(own: OwnModules) -> dict[str, str]:
    found = {}
    for top in sorted(own.places.values()):
        with suppress(metadata.PackageNotFoundError):
            found[top] = metadata.version(top)
    return found


class _Names:
    """Gives each file its stored name, which keeps its place among the project's other files."""

    def __init__(self, own: OwnModules, files: Iterable[Path]) -> None:
        near = (own.root, own.roots[0])
        self.outside = {
            (place if place.is_dir() else Path(f"{place}.py")): (
                f"{OUTSIDE}/{top}{'' if place.is_dir() else '.py'}"
            )
            for place, top in own.places.items()
            if not any(map(place.is_relative_to, near))
        }
        inside = [
            *(place for place in own.places if any(map(place.is_relative_to, near))),
            own.file,
        ]
        inside += [file for file in files if not any(map(file.is_relative_to, self.outside))]
        self.root = Path(os.path.commonpath([each.parent for each in inside]))

    def __call__(self, path: Path | str) -> str:
        for place, name in self.outside.items():
            if Path(path).is_relative_to(place):
                return Path(name, Path(path).relative_to(place)).as_posix()
        return os.path.relpath(path, self.root)

    def relative(self, files: Iterable[Path]) -> dict[str, str]:
        """From an unrelated folder nobody opens a project's files by their relative paths."""
        here = Path.cwd()
        related = here.is_relative_to(self.root) or self.root.is_relative_to(here)
        paths = {path for file in files for path in (file, *file.parents)} if related else ()
        inner = (path for path in sorted(paths) if self.root in path.parents and path != here)
        return {os.path.relpath(path, here): self(path) for path in inner}


def collect(file: Path, declared: Declared, settings: Iterable[object] = ()) -> Code:
    """Read a project as it is now. The values of `settings` may name modules."""
    where = f"`requirements` in {file}"
    lines = requirements.read(declared.requirements or (), file.parent, where)
    elsewhere = {*requirements.of_raytrain(), *map(requirements.name_of, lines)}
    own = OwnModules(file, elsewhere, declared.places)
    own.add(declared.imported)
    own.add_named(settings := list(settings))
    matched = [path for pattern in declared.files for path in _matches(pattern, own)]
    folders = [path for path in matched if path.is_dir()]
    files = {*filter(Path.is_file, matched), *(f for each in folders for f in _files_under(each))}
    for each in sorted(files):
        if each.suffix == ".py":
            own.add_file(each)
        elif own.any_name and each.suffix in CONFIGS and each.stat().st_size < 100_000:
            names = imports.module_names([each.read_text(errors="replace")])
            settings += [name for name in names if "." in name]
    own.add_named(settings)

    wheels = sorted(set(_wheels(lines)))
    name = _Names(own, [*files, *wheels])
    code = _read({name(path): path for path in (file, *own.files.values(), *files, *wheels)}, file)
    layout = Layout(
        name(file),
        {module: name(path) for module, path in sorted(own.files.items())},
        own.module,
        {entry: str(place) for place, entry in sorted(name.outside.items())},
        _versions(own),
        tuple(sorted(map(name, files))),
        tuple(sorted(map(name, folders))),
        name.relative(files),
        tuple(requirements.relocated(line, name) for line in lines),
        tuple(map(name, wheels)),
    )
    if declared.requirements is None:
        imported = imports.dependencies(with_layout(code, layout))
        lines = _from_pyproject(own, imported)
        layout = replace(layout, requirements=tuple(lines), inferred=bool(lines))
    return with_layout(code, layout)
