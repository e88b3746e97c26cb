"""Listing a folder of data, without what systems and authors leave in it."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from raytrain.errors import UsageError
from raytrain.storage import patterns

SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson"),
    *(".parquet", ".pq", ".arrow", ".feather"),
)
_HIDDEN = (".", "~$", "__MACOSX")
_NOTES = re.compile(
    r"readme.*|licen[cs]e(\..*|.*\.txt)?|(_about|citation)(\..*)?|_success"
    r"|(dataset_(dict|infos?)|state)\.json",
    re.IGNORECASE,
)
"""What authors, Tatoeba, Spark and Hugging Face put beside their data."""


def require_data(path: Path) -> None:
    if patterns.is_pattern(path) and not patterns.matches(path):
        raise UsageError(f"data.path: nothing matches {path}.")
    if not os.path.exists(patterns.root(path)):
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


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the visible files at any depth. A link that leads back up is not followed."""
    if (real := os.path.realpath(folder)) not in above and os.access(folder, os.R_OK):
        for entry in visible(folder):
            if entry.is_dir():
                yield from walk(entry, (*above, real))
            else:
                yield entry


def is_notes(path: Path) -> bool:
    """Whether it is a read-me, a licence or the like, whose suffix may be a table's."""
    return _NOTES.fullmatch(path.name) is not None


def is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not name.startswith((".", "~$"))


def is_data_table(path: Path) -> bool:
    return is_table(path) and not is_notes(path)


def tables_among(files: Iterable[Path]) -> list[Path]:
    return list(filter(is_data_table, files))
