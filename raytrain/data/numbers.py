"""Parsing numbers as people and spreadsheets write them, with either decimal mark."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from raytrain.data.tables import Table
from raytrain.errors import UsageError, quote

Mark = Literal["point", "comma"]
LARGEST = 1e30
_FULL_WIDTH = {code + 0xFEE0: chr(code) for code in b"+,-.0123456789"}
_TIDY = _FULL_WIDTH | str.maketrans({"−": "-", **dict.fromkeys(" \u00a0\u202f\u2009'’$€£%")})
_FORM = r"[+-]?(([1-9]\d{0,2}(G\d{3})+|\d+)(P\d*)?|P\d+)([eE][+-]?\d+)?"
"""P stands for the decimal mark, and G for the sign between groups of digits."""
_FORMS = {
    "point": re.compile(_FORM.replace("P", "[.]").replace("G", ","), re.ASCII),
    "comma": re.compile(_FORM.replace("P", ",").replace("G", "[.]"), re.ASCII),
}
_TRUTH = {"true": 1.0, "false": 0.0}


def parse(text: str, mark: Mark) -> float | None:
    """Return None for what is not a number."""
    tidy = text.translate(_TIDY)
    if tidy.startswith("(") and tidy.endswith(")"):  # an accountant's minus
        tidy = "-" + tidy[1:-1]
    elif tidy.endswith("-"):
        tidy = "-" + tidy[:-1]
    if not _FORMS[mark].fullmatch(tidy):
        return _TRUTH.get(text.lower())
    bare = tidy.replace(",", "") if mark == "point" else tidy.replace(".", "").replace(",", ".")
    return float(bare) / (100 if text.endswith("%") else 1)


def plain(cells: list[Any]) -> NDArray[np.float32] | None:
    """Read a whole row at once, if it is all as a program writes numbers."""
    try:
        row = np.array(cells, np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    return row.astype(np.float32) if row.ndim == 1 and abs(row).max() <= LARGEST else None


def is_number(text: str) -> bool:
    return parse(text, "point") is not None or parse(text, "comma") is not None


def decimal_mark(cells: Iterable[tuple[str, str]], usual: Mark | None = None) -> Mark | None:
    """Tell the mark from the first cell that only one of them can read, given with its place.

    Without such a cell it is `usual`. None means that nothing speaks against a point.
    """
    doubt = None
    for place, text in cells:
        point, comma = parse(text, "point"), parse(text, "comma")
        if (point is None) != (comma is None):
            return "comma" if point is None else "point"
        if point != comma and "," in text:
            doubt = doubt or f"{place}: {quote(text)} could be {point:g} or {comma:g}"
    if doubt and not usual:
        raise UsageError(f"{doubt}. Set data.decimal=point or data.decimal=comma.")
    return usual


def mark_in(table: Table, columns: Sequence[str], usual: Mark | None = None) -> Mark | None:
    """Like `decimal_mark`, for these columns of a table."""
    cells = (
        (f"{table.path}, {row.place}", cell)
        for row in table.rows
        for cell in map(row.cells.get, columns)
        if isinstance(cell, str) and ("," in cell or "." in cell)
    )
    return decimal_mark(cells, usual)
