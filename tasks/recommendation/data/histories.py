"""Reading cells that hold several items, for training and for prediction alike."""

import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.kinds import MOST, literal
from raytrain.data.table import Batch
from raytrain.data.values import as_text, as_texts, cells_of
from raytrain.errors import UsageError, quote

_ELEMENT = r"""(-?[\d.]+|"[^"]*"|'[^']*')"""
_LIST = rf"^\[\s*{_ELEMENT}([,\s]+{_ELEMENT})+\s*\]$"
"""A list as JSON, Python or NumPy prints it. `[REC]` and `[1]` can be ids."""
_SEVERAL = re.compile(r"\d+(\s*[ ,;|]\s*\d+)+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([ ,]\d{3})+|\d+,\d")


def several_numbers(cells: Sequence[str]) -> str | None:
    """Return a cell like `4 17 9`, if many are. `1,024` and `4,5` are one number."""
    found = list(filter(_SEVERAL.fullmatch, cells))
    single = sum(map(str.isdecimal, cells))
    many = 4 * len(found) > len(cells) and len(found) + single >= MOST * len(cells)
    return found[0] if many and not all(map(_GROUPED.fullmatch, found)) else None


def first_list(text: pa.ChunkedArray) -> int | None:
    """Return the first row whose text spells a list."""
    if not pc.any(pc.starts_with(text, "[")).as_py():
        return None
    row: int = pc.index(pc.match_substring_regex(text, _LIST), True).as_py()
    return row if row >= 0 else None


def parse_history(cell: Any, items: Container[str]) -> list[str] | None:
    """Return a cell's ids, or None if it is empty. Text that is one of `items` is not split.

    Raises UsageError if the cell holds something other than ids.
    """
    if isinstance(cell, str) and cell.startswith(("[", "{")) and cell not in items:
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    members = cell if isinstance(cell, list) else [cell]
    if any(isinstance(each, list | tuple | dict) for each in members):
        raise UsageError(f"a history is a flat list of ids, and this is {quote(cell)}.")
    if isinstance(cell, list):
        return [as_text(each) for each in cell]
    if not (text := as_text(cell)) or text in items:
        return [text] if text else None
    separator = next((sign for sign in "|;," if sign in text), None)
    parts = (part.strip() for part in text.split(separator))
    return [part if part in items else part.strip("[]'\"") for part in parts if part]


def read_lists(batch: Batch, column: int) -> pa.ListArray:
    """Return the ids that each cell of a column lists."""
    if (cells := batch.columns[column]).type == pa.list_(pa.string()) and not cells.null_count:
        return pa.ListArray.from_arrays(cells.offsets, as_texts(cells.values))
    lists = []
    for row, cell in enumerate(cells_of(cells)):
        try:
            lists.append(parse_history(literal(cell), ()) or [])
        except UsageError as error:
            raise batch.error(row, str(error)) from None
    return pa.array(lists, pa.list_(pa.string()))


def read_visits(
    batch: Batch, column: int, targets: pa.ChunkedArray, items: pa.Array
) -> pa.ListArray:
    """Return each row's history with its target at the end. `items` are the ids known so far."""
    cells = batch.columns[column]
    if pa.types.is_string(cells.type):
        marked = pc.any(pc.match_substring_regex(cells, r"[\[\]{|;,'\"]")).as_py()
        if not marked and not pc.any(pc.match_substring_regex(items, r"\s")).as_py():
            # RecBole's form, which can have millions of rows, needs no loop.
            joined = pc.binary_join_element_wise(as_texts(cells), targets, " ")
            return pc.utf8_split_whitespace(pc.utf8_ltrim(joined, " ").combine_chunks())
    known, visits = set(items.to_pylist()), []
    for row, (cell, target) in enumerate(zip(cells.to_pylist(), targets.to_pylist(), strict=True)):
        try:
            visits.append([*(parse_history(cell, known) or ()), target])
        except UsageError as error:
            raise batch.error(row, str(error)) from None
    return pa.array(visits, pa.list_(pa.string()))
