"""Looking at folders and files, before any is read in full."""

import re
from collections.abc import Sequence
from pathlib import Path

from raytrain.data.splits import files_by_split, split_of
from raytrain.data.tables import is_table
from raytrain.data.text import guess_encoding, open_bytes
from raytrain.errors import UsageError, listing

from .source import MAX_BYTES


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's files and folders, in order, without those that systems hide there."""
    try:
        found = sorted(
            p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "~$"))
        )
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    return [each for each in found if each.is_file()], [each for each in found if each.is_dir()]


def tables_among(files: Sequence[Path]) -> list[Path]:
    """Leave out the notes that come with a data set, whose suffix may be a table's."""
    notes = re.compile(r"(readme|licen[cs]e)\.txt", re.IGNORECASE)
    return [file for file in files if is_table(file) and not notes.match(file.name)]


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


def head(path: Path, size: int = 1 << 16) -> str:
    """Return the start of a file, well enough decoded to recognise it. Empty if it is not text."""
    with open_bytes(path) as file:
        start = file.read(size)
    try:
        return start.decode(guess_encoding(start[:4096], path), "replace")
    except UsageError:
        return ""


def read_bytes(path: Path) -> bytes:
    chunks: list[bytes] = []
    size = path.stat().st_size
    with open_bytes(path) as file:
        while max(size, len(chunks) << 24) <= MAX_BYTES and (chunk := file.read(1 << 24)):
            chunks.append(chunk)
    if max(size, len(chunks) << 24) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 20:,} MB.")
    return b"".join(chunks)
