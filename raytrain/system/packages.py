"""Installed packages: their versions, and copies of their source for a cluster job or an export."""

import importlib
import shutil
from collections.abc import Container
from importlib import metadata
from pathlib import Path

PARTS = ("raytrain", "raytrain.tasks", "raytrain.tune_spaces", "raytrain.cluster")
"""In an editable install these are four separate folders."""
SHIPPED = (".py", ".yaml", ".j2", ".typed")
"""The suffixes of raytrain's own files, among whatever else a developer keeps beside them."""


def version(package: str) -> str:
    """Return the installed version without a label like +cpu, which PyPI does not have."""
    return metadata.version(package).partition("+")[0]


def copy(name: str, target: Path, suffixes: Container[str] | None = None) -> None:
    """Copy a package or module to where it imports from `target`, without caches and dot files."""
    module = importlib.import_module(name)
    if not hasattr(module, "__path__"):
        file = Path(module.__file__ or "")
        shutil.copyfile(file, target / file.name)
        return
    for folder in filter(Path.is_dir, map(Path, module.__path__)):
        for file in filter(Path.is_file, folder.rglob("*")):
            inner = file.relative_to(folder)
            hidden = any(part.startswith((".", "__pycache__")) for part in inner.parts)
            if not hidden and (suffixes is None or file.suffix in suffixes):
                copied = target.joinpath(*name.split("."), inner)
                copied.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copied)


def copy_raytrain(target: Path) -> None:
    """Copy this raytrain as it would be installed."""
    for part in PARTS:
        copy(part, target, SHIPPED)
