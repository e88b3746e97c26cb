"""Listing a folder of data, without what systems and authors leave in it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from raytrain.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
_HIDDEN = (".", "~$", "__MACOSX")
_NOTES = re.compile(r"readme.*|licen[cs]e(\..*|.*\.txt)?", re.IGNORECASE)


def require_data(path: Path) -> None:
    if not os.path.exists(path):
        raise UsageError(f"data.path: there is no file or folder {path}.")


def visible(folder: Path) -> list[Path]:
    """Return all in a folder that is not hidden, in order. Broken links are among them."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(_HIDDEN))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's visible files, and its folders."""
    found = visible(folder)
    return [each for each in found if each.is_file()], [each for each in found if each.is_dir()]


def is_notes(path: Path) -> bool:
    """Whether it is a read-me or a licence, whose suffix may be a table's."""
    return _NOTES.fullmatch(path.name) is not None


def is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not name.startswith((".", "~$"))


def tables_among(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if is_table(file) and not is_notes(file)]
