"""Recognising the kind of data at a path."""

import os
from pathlib import Path

from raytrain.errors import UsageError

from . import cifar, folders, idx, leaf, sentiment140, snli, table
from .listing import entries
from .source import Found

FINDERS = (idx.find, cifar.find, snli.find, sentiment140.find, leaf.find, folders.find, table.find)
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_DEPTH = 3


def locate(path: Path) -> Found:
    """Look at a file or a folder, or into the only folder in it, as archives unpack to."""
    if not os.path.exists(path):
        raise UsageError(f"data.path: there is no file or folder {path}.")
    if path.name.lower().endswith(ARCHIVES) and path.is_file():
        raise UsageError(f"{path} is an archive. Unpack it, and name its folder as data.path.")
    place = path
    for _ in range(MAX_DEPTH):
        files, inner = entries(place) if place.is_dir() else ([place], [])
        for find in FINDERS:
            if found := find(place, files, inner):
                return found
        if len(inner) != 1:
            break
        place = inner[0]
    raise UsageError(
        f"Found no data in {path}. data.path takes idx files, CIFAR batches, a folder of images "
        "for each class, SNLI, Sentiment140, LEAF JSON, a table, or a folder of tables with train, "
        "val and test in their names. Archives have to be unpacked."
    )
