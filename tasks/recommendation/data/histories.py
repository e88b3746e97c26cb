"""Reading cells that hold several items, for training and for prediction alike."""

import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.table import Batch
from raytrain.data.values import as_text, as_texts
from raytrain.errors import UsageError, quote

_ELEMENT = r"""(-?[\d.]+|"[^"]*"|'[^']*')"""
_LIST = rf"^\[\s*{_ELEMENT}([,\s]+{_ELEMENT})+\s*\]$"
"""A list as JSON, Python or NumPy prints it. `[REC]` and `[1]` can be ids."""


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
