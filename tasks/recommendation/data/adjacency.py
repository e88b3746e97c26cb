"""Recognising text in which each line is a user and then their items, as LightGCN's data is."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from raytrain.data.delimited import Layout
from raytrain.data.table import TableReader
from raytrain.errors import UsageError, quote

from ..config import InteractionData
from .histories import several_numbers
from .schema import NAMES, plain_name

Rows = Sequence[Sequence[str]]
Form = Literal["table", "lines", "cells"]
"""A row is one interaction, a user and a cell for each item, or a user and a cell of items."""
TABLE_WIDTH, FEWEST_LINES = 4, 5
"""Columns of a table without a header, and lines that can show that they are something else."""
_RATED = re.compile(r"\w+[:,][\d.]+")
_NO_ITEMS: tuple[Callable[[str], object], ...] = (
    re.compile(r"-?(\d|10)([.,]\d+)?").fullmatch,  # ratings
    re.compile(r"[\d:./ T+Z-]{8,}").fullmatch,  # times
    re.compile(r"\D+").fullmatch,  # words among numbered items
)


def could_be_lists(rows: Rows) -> bool:
    """Whether hardly any user has two lines, and the later cells are of the first item's kind."""
    if len({cells[0] for cells in rows}) < 0.95 * len(rows):
        return False
    first, *later = ([cells[n] for cells in rows if cells[n:]] for n in range(1, TABLE_WIDTH))
    return not any(
        all(map(form, column)) and not all(map(form, first))
        for column in filter(None, later)
        for form in _NO_ITEMS
    )


def _rows(layout: Layout) -> Rows:
    first = layout.first + bool(layout.names)
    return [cells for line, cells in layout.head.items() if line >= first] or [[""]]


def _as_lines(layout: Layout) -> Layout:
    if layout.names:
        return replace(layout, ragged=True, width=2)
    head, separator = layout.head, layout.separator
    if layout.width == 1 and not any(cells[1:] for cells in head.values()):
        head, separator = {line: cells[0].split() for line, cells in head.items()}, " "
    # Lines of an unusual length are users like the others. Only words above numbers are a title.
    first = next((line for line, cells in head.items() if re.search(r"\d", cells[0])), min(head))
    first = first if first <= max(layout.first, min(head) + 2) else min(head)
    return replace(layout, separator=separator, head=head, first=first, ragged=True, width=2)


def _guess(path: Path, layout: Layout, usual: Form | None) -> Form:
    rows = _rows(layout)
    widths = Counter(map(len, rows))
    if not could_be_lists(rows):
        return "table"
    if max(widths) <= 2:
        several = several_numbers([cell for cells in rows for cell in cells[1:]])
        return "cells" if several else usual or "table"
    ragged = max(widths.values()) < 0.95 * len(rows)
    wide = 5 * sum(count for width, count in widths.items() if width > TABLE_WIDTH) >= len(rows)
    if usual == "lines" or (ragged and wide):
        return "lines"
    if len(rows) < FEWEST_LINES or (usual and not ragged):
        return "table"
    if ragged and layout.separator == " ":
        return "lines"
    raise UsageError(
        f"{path}: cannot tell whether a line is one interaction, or a user and their items. Set "
        "data.layout=table or data.layout=lists."
    )


def _form(path: Path, layout: Layout, data: InteractionData, usual: Form | None) -> Form:
    if data.layout == "lists":
        widest = max(map(len, _rows(_as_lines(layout))))
        named = any(plain_name(name) in tier for name in layout.names for tier in NAMES["item"])
        in_a_column = data.item or named or (widest <= 2 and usual != "lines")
        return "cells" if in_a_column and widest <= max(2, layout.width) else "lines"
    columns = (data.user, data.item, data.rating, data.time, data.order)
    if any(name and name.lower() != "none" for name in columns):
        return "table"
    # Below a header, only numbers that overflow it can be lists. Words may lack their quotes.
    over = [cells for cells in _rows(layout) if cells[layout.width :]]
    if layout.names and not (over[FEWEST_LINES - 1 :] and all("".join(c).isdigit() for c in over)):
        return "table"
    return _guess(path, _as_lines(layout), usual)


def choose_form(reader: TableReader, data: InteractionData, usual: Form | None) -> Form:
    """Tell what a row is, and set the reader to it.

    Lines of equal length could be anything. They have the `usual` form, which new data lacks.
    """
    if reader.layout is None or data.layout == "table":
        return "cells" if data.layout == "lists" else "table"
    if (form := _form(reader.path, reader.layout, data, usual)) != "lines":
        return form
    reader.layout = _as_lines(reader.layout)
    rows = _rows(reader.layout)
    if len(rows) >= FEWEST_LINES and all(cells[0] == str(len(cells) - 1) for cells in rows):
        raise UsageError(
            f"{reader.path}: each line starts with the number of its items. Put its user there."
        )
    items = [cell for cells in rows for cell in cells[1:]]
    if data.layout == "auto" and items and all(map(_RATED.fullmatch, items)):
        raise UsageError(
            f"{reader.path}: {quote(items[0])} looks like an item with a rating. Give each "
            "interaction a row of its own, or set data.layout=lists if it is an id."
        )
    return form
