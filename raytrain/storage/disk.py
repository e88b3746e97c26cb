"""Checks of free disk space, made before anything is written."""

import shutil
from pathlib import Path

from raytrain.errors import RaytrainError

REMEDY = "Make room (`raytrain clean` helps), or put RAYTRAIN_HOME on a larger disk."


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def free(path: Path) -> float:
    """Return the bytes that can be written at a path, which need not exist yet."""
    usage = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
    return usage.free if usage.total else float("inf")  # some network file systems tell nothing


def shortage(path: Path, needed: float, what: str) -> str | None:
    """Say that something does not fit, with both sizes. None if it does."""
    if needed <= (room := free(path)):
        return None
    return f"{what} needs {size(needed)}, and the disk of {path} has {size(room)} free."


def require_room(path: Path, needed: float, what: str) -> None:
    if problem := shortage(path, needed, what):
        raise RaytrainError(f"{problem} {REMEDY}")


def filled_by(partial: Path, what: str) -> RaytrainError:
    """Return the error for a folder that has filled the disk, and is about to be removed."""
    room = free(partial) + sum(each.lstat().st_size for each in partial.rglob("*"))
    problem = f"needs more than the {size(room)} that the disk of {partial.parent} has free."
    return RaytrainError(f"{what} {problem} {REMEDY}")
