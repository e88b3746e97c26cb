"""Telling which of a data set's files or folders is which split."""

import re
from collections.abc import Sequence
from pathlib import Path

from raytrain.data.splits import files_by_split, split_of
from raytrain.errors import UsageError, listing


def named_splits(paths: Sequence[Path]) -> dict[str, Path]:
    """Beside a val or a test and no train, the one path that names no split is for training."""
    named, others = files_by_split(paths), [path for path in paths if not split_of(path)]
    if not named or not others or "train" in named:
        return named
    if len(others) > 1 or re.search(r"(?<![a-z])test", others[0].name.lower()):
        raise UsageError(
            f"data.path: cannot tell which of these in {paths[0].parent} to train on:"
            f"{listing([path.name for path in paths])}\nPut train in the name of one."
        )
    return {"train": others[0], **named}


def by_split(files: Sequence[Path]) -> dict[str, Path]:
    """A file on its own is training data, whatever its name."""
    return {"train": files[0]} if len(files) == 1 else named_splits(files)
