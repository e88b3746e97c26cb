"""Telling what a column holds, so that it is not taken for something else."""

import ast
import datetime
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, Literal, TypeAlias

from raytrain.data.header import column_name
from raytrain.data.values import ABSENT, as_text, is_number

Kind: TypeAlias = Literal[
    "bytes", "lists", "objects", "file paths", "URLs", "markup", "dates", "numbers", "text"
]
"""Each completes "the column holds …"."""
SAMPLE, MOST = 1000, 0.8
MAX_LITERAL = 1 << 20
_SUFFIXES = "jpe?g|png|bmp|webp|tiff?|gif|dcm|nii|mp4|avi|webm|mov|mkv|wav|flac|mp3|ogg|np[yz]|pdf"
_FORMS: dict[Kind, re.Pattern[str]] = {
    "URLs": re.compile(r"([a-z][a-z0-9+]*://|www\.)\S+", re.I),
    "bytes": re.compile(r"b['\"].*\\x.*|data:[\w/+.-]+;base64,.*|[\w+/]{200,}=*", re.S | re.A),
    "file paths": re.compile(
        rf"(\S+ ){{0,3}}\S+\.({_SUFFIXES})(\.gz)?|[\w.:~ -]*([/\\][\w. -]+)+\.[a-z]\w{{0,4}}", re.I
    ),
    "markup": re.compile(r"<[a-z?!][^<>]*>.*(</[\w:]+|/)>", re.S | re.I),
    "dates": re.compile(
        r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d{4}|\d\d))([T ]\d\d?:\d\d\S*( \S+)?)?"
    ),
}
_ID_NAME = re.compile(
    r"(.*_)?(id|uu?id|guid|key)|index(_level_\d+)?|idx|unnamed_0|row(_n(o|um\w*))?"
)
_TEXT_OR_GAP = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=['"\d.\]])\s+(?=['"\d\[-])"""
)
_HASH = re.compile(r"[0-9a-f-]{16,}", re.I)


def _python(text: str) -> Any:
    """NumPy prints an array without commas, and Python would join its texts into one."""
    return ast.literal_eval(_TEXT_OR_GAP.sub(lambda found: found[1] or ", ", text))


def literal(cell: Any) -> Any:
    """Return the list or the object that a cell spells in JSON or Python, or else the cell."""
    if isinstance(cell, str) and len(cell) <= MAX_LITERAL and re.match(r"\s*[\[{]", cell):
        for read in (json.loads, _python):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                if isinstance(value := read(cell.strip()), list | dict):
                    return value
    return cell


def embedded(cell: Any) -> Any:
    """Return the bytes, or else the path, of Hugging Face's `{"bytes": …, "path": …}`."""
    if isinstance(cell, Mapping) and cell and cell.keys() <= {"bytes", "path"}:
        return cell.get("bytes") or cell.get("path")
    return cell


def _kind(cell: Any) -> Kind:
    cell = literal(embedded(cell))
    if isinstance(cell, bytes):
        return "bytes"
    if isinstance(cell, list | tuple | Mapping):
        return "objects" if isinstance(cell, Mapping) else "lists"
    if isinstance(cell, datetime.date):
        return "dates"
    text = as_text(cell)
    text = text if len(text) < 400 else text[:200] + text[-200:]
    if is_number(text):
        return "numbers"
    return next((kind for kind, form in _FORMS.items() if form.fullmatch(text)), "text")


def _first(cells: Iterable[Any]) -> list[Any]:
    filled = (
        c
        for c in cells
        if not isinstance(c, str | float | None) or as_text(c).lower() not in ABSENT
    )
    return list(islice(filled, SAMPLE))


def kind_of(cells: Iterable[Any]) -> Kind:
    """Return what most of the first cells hold. Absent ones do not count, and a mixture is text."""
    kinds = Counter(map(_kind, _first(cells)))
    return next((kind for kind, n in kinds.items() if n >= MOST * kinds.total()), "text")


def is_identifier(name: str, cells: Iterable[Any]) -> bool:
    """Whether a column names its rows: no value repeats, and it counts, is hashes or says so."""
    values = list(map(as_text, _first(cells)))
    if len(set(values)) < max(10, len(values)):
        return False
    if _ID_NAME.fullmatch(column_name(name)) or not name:
        return True
    if all(value.isdecimal() and len(value) < 20 for value in values):
        return all(int(b) - int(a) == 1 for a, b in pairwise(values))
    return all(_HASH.fullmatch(value) for value in values)
