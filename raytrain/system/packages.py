"""Installed packages: their versions, and copies of their source for a cluster job or an export."""

import shutil
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

PARTS = ("raytrain", "raytrain.tasks", "raytrain.tune_spaces", "raytrain.cluster")
"""In an editable install these are four separate folders."""
SHIPPED = (".py", ".yaml", ".j2", ".txt", ".typed")
"""The suffixes of raytrain's own files, among whatever else a developer keeps beside them."""


def version(package: str) -> str:
    """Return the installed version without a label like +cpu, which PyPI does not have."""
    return metadata.version(package).partition("+")[0]


@cache
def _providers(*path: str) -> Mapping[str, list[str]]:
    """Reads every installed package's list of files, so it is done once for each import path."""
    return metadata.packages_distributions()


def _provides(name: str) -> bool:
    """Whether the distribution of this name has the module of this name, as most do."""
    found = next(iter(metadata.distributions(name=name)), None)
    return bool(found) and f"\n{name}/__init__.py," in f"\n{found and found.read_text('RECORD')}"


def distributions(modules: Iterable[str]) -> set[str]:
    """Return the installed distributions that these top-level modules come from."""
    return {
        each
        for name in modules
        for each in ([name] if _provides(name) else _providers(*sys.path).get(name, ()))
    }


def files(name: str, suffixes: Container[str] | None = None) -> Iterator[tuple[Path, Path]]:
    """Yield each file of a package or module with its path from the import root. None is run.

    Caches and dot files are left out.
    """
    if (spec := find_spec(name)) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    if spec.submodule_search_locations is None:
        yield (file := Path(spec.origin or "")), Path(file.name)
    for folder in filter(Path.is_dir, map(Path, spec.submodule_search_locations or ())):
        for file in filter(Path.is_file, folder.rglob("*")):
            inner = file.relative_to(folder)
            hidden = any(part.startswith((".", "__pycache__")) for part in inner.parts)
            if not hidden and (suffixes is None or file.suffix in suffixes):
                yield file, Path(*name.split("."), inner)


def copy(name: str, target: Path, suffixes: Container[str] | None = None) -> None:
    """Copy a package or module to where it imports from `target`."""
    for file, inner in files(name, suffixes):
        (target / inner).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / inner)


def copy_raytrain(target: Path) -> None:
    """Copy this raytrain as it would be installed."""
    for part in PARTS:
        copy(part, target, SHIPPED)
