"""Word vectors in GloVe's text form: on each line a token and its numbers."""

import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raytrain.data.text import stream_lines
from raytrain.errors import UsageError, quote
from raytrain.task import OnProgress


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Stream the lines that are not blank: the largest of these files has several gigabytes."""
    for number, line in enumerate(stream_lines(path), 1):
        if line := line.replace("\t", " ").strip(" "):
            yield number, line


def _fields(line: str) -> list[str]:
    return [field for field in line.split(" ") if field]  # tokens may hold other kinds of space


def _vector(fields: list[str]) -> NDArray[np.float32] | None:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(fields, np.float32)
    except ValueError:
        return None
    return vector if len(vector) and np.isfinite(vector).all() else None


def read_vectors(
    path: Path, wanted: Collection[str], progress: OnProgress
) -> dict[str, NDArray[np.float32]]:
    """Return the vectors of the wanted words. The first line sets their width."""
    vectors: dict[str, NDArray[np.float32]] = {}
    width = 0
    for number, line in _lines(path):
        word = unicodedata.normalize("NFC", line.partition(" ")[0])
        if width and (word not in wanted or word in vectors):
            continue
        fields = _fields(line)
        if not width and len(fields) == 2 and "".join(fields).isdigit():
            continue  # word2vec and fastText start with the count and the width
        width = width or len(fields) - 1
        vector = _vector(fields[-width:]) if len(fields) > width > 0 else None
        # More fields than that are a token with spaces, like ". . .", unless all are numbers.
        if vector is None or (len(fields) > width + 1 and _vector(fields[1:]) is not None):
            raise UsageError(
                f"{path}, line {number}: expected a word and {width or 'its'} numbers, and found "
                f"{quote(line)}. data.vectors takes a GloVe text file."
            )
        if word in wanted and len(fields) == width + 1:
            vectors[word] = vector
            progress("Reading word vectors", len(vectors), len(wanted))
    return vectors
