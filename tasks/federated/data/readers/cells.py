"""Reading a row's inputs: texts, or numbers with categories, vectors and missing values."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain.data import values
from raytrain.data.kinds import literal
from raytrain.data.table import Row
from raytrain.data.values import MISSING, as_text
from raytrain.errors import quote

_NO_CATEGORY = set(MISSING) - {"none", "-"}
_SPACED = re.compile(r"\S+([ ,;]+\S+){7}")
"""Eight or more, as FER-2013 has its pixels. Fewer may be the groups of one number."""


class Columns(NamedTuple):
    """The inputs of a table that are not text. Those not named otherwise are single numbers."""

    names: list[str]
    categories: Collection[str] = ()
    vectors: Mapping[str, int] = {}
    """With their lengths."""
    optional: Collection[str] = ()
    """Those that may be missing."""

    @property
    def mixed(self) -> bool:
        return bool(self.categories or self.vectors)

    @property
    def numbers(self) -> list[str]:
        return [n for n in self.names if n not in self.categories and n not in self.vectors]


def name_of(cell: Any) -> str:
    """Return a label, a user or a category. A spreadsheet writes 3 as `3.0` or `3,00`."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    text = unicodedata.normalize("NFC", as_text(cell))
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", text)


def category_of(cell: Any) -> str:
    return "" if (name := name_of(cell)).lower() in _NO_CATEGORY else name


def text_of(cell: Any) -> str:
    """A list of words is one text."""
    words = isinstance(cell, list) and all(isinstance(each, str) for each in cell)
    return as_text(" ".join(cell) if words else cell)


def vector_of(cell: Any) -> NDArray[np.float32] | None:
    """Return a list of numbers, of any depth and spelling, as one row."""
    if isinstance(cell := literal(cell), str) and _SPACED.match(cell):
        cell = re.split(r"[\s,;]+", cell.strip())
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(cell, list) and (row := np.array(cell, np.float64).ravel()).size:
            return row.astype(np.float32) if abs(row).max() <= values.LARGEST else None
    return None


def _value(name: str, stored: Any, columns: Columns, mark: values.Mark) -> Any:
    """Raises ValueError with the cell's fault."""
    if length := columns.vectors.get(name):
        if (vector := vector_of(stored)) is None or len(vector) != length:
            raise ValueError(f"{name} is {quote(stored)}, not a list of {length:,} numbers")
        return vector
    cell, optional = as_text(stored), name in columns.optional
    if not cell and not optional:
        raise ValueError(f"{name} is empty")
    if name in columns.categories:
        return category_of(stored)
    if optional and cell.lower() in MISSING:
        return np.nan
    # JSON and Parquet hold real numbers, which have no comma.
    if (number := values.parse(cell, mark if isinstance(stored, str) else "point")) is None:
        raise ValueError(f"{name} is {quote(cell)}, not a number")
    if abs(number) > values.LARGEST:
        raise ValueError(f"{name} is {quote(cell)}, over the limit of {values.LARGEST:g}")
    return number


def values_of(cells: Mapping[str, Any], columns: Columns, mark: values.Mark) -> NDArray[Any] | str:
    """Return a row of `features.Cells`, or else its fault."""
    stored = list(map(cells.get, columns.names))
    if mark == "point" and not columns.mixed and (row := values.plain_numbers(stored)) is not None:
        return row
    try:
        found = [_value(*pair, columns, mark) for pair in zip(columns.names, stored, strict=True)]
    except ValueError as fault:
        return str(fault)
    return np.fromiter(found, object if columns.mixed else np.float32, len(found))


def inputs_of(row: Row, columns: list[str], mark: values.Mark | None) -> Any:
    """Return a row's texts, or its numbers if there is a decimal mark, or a string: its fault."""
    if mark:
        return values_of(row.cells, Columns(columns), mark)
    texts = tuple(text_of(row.cells.get(name)) for name in columns)
    return texts if all(texts) else f"{columns[texts.index('')]} is empty"
