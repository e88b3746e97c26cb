"""Paths with wildcards, like `shards/train-*.parquet`."""

import glob
import os
from itertools import takewhile
from pathlib import Path

from raytrain.storage.s3 import S3Path


def root(path: Path) -> Path:
    """Return the part before the first wildcard. What exists by that very name has none."""
    local = not isinstance(path, S3Path)
    for start in (path, *path.parents):
        if local and os.path.lexists(start):
            break
    rest = path.parts[len(start.parts) :]
    return start.joinpath(*takewhile(lambda part: not glob.has_magic(part), rest))


def is_pattern(path: Path) -> bool:
    return root(path) != path


def matches(path: Path) -> list[Path]:
    """Return the local files and folders that a path stands for, in order. `**` is any depth."""
    if (start := root(path)) == path:
        return [path] if os.path.exists(path) else []
    # Unlike `Path.glob`, this leaves hidden files out, and a final ** matches files too.
    found = glob.iglob(str(path.relative_to(start)), root_dir=start, recursive=True)  # noqa: PTH207
    return sorted({start / name for name in found})


def folder_of(path: Path) -> Path:
    """Return a folder itself, the folder of a file, or the one in which a pattern starts."""
    start = root(path)
    return start.parent if not isinstance(start, S3Path) and os.path.isfile(start) else start
