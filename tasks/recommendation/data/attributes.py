"""Reading `data.attributes`: what describes each item, such as its genres or its brand."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from raytrain.data.loaded import stream_table
from raytrain.data.structured import is_arrow, is_json, is_parquet, json_values
from raytrain.data.text import find_encoding, open_text, read_start
from raytrain.data.unusable import check
from raytrain.data.values import MISSING, as_text
from raytrain.errors import UsageError, quote

from ..config import InteractionData
from .interactions import DataSummary
from .schema import NAMES, plain_name

MOST = 100
"""Attributes of one item."""
Described = Iterator[tuple[str, list[str]]]


class Attributes(NamedTuple):
    new_items: list[str]
    names: list[str]
    numbers: NDArray[np.int32]
    """A row for each item, the new ones last. Names count from 1, and 0 fills a row."""


def _values(cell: Any, separator: str = r"\|") -> list[str]:
    if isinstance(cell, list):  # Amazon's categories are lists of lists
        return [value for each in cell for value in _values(each, separator)]
    if isinstance(cell, dict):
        return [f"{key}={value}" for key in cell for value in _values(cell[key], separator)]
    parts = map(as_text, re.split(separator, normalize("NFKC", as_text(cell)).casefold()))
    return [each.rstrip(".") or each for each in parts if each not in MISSING]


def _mapping(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """Return the file's only JSON object, if that has a list or an object for each item."""
    if is_parquet(path) or is_arrow(path) or not is_json(read_start(path, 4096, encoding), path):
        return None
    with open_text(path, encoding or find_encoding(path)) as file:
        top = list(islice(json_values(file, path), 2))
    one = top[0].value if len(top) == 1 and not top[0].fault else None
    nested = isinstance(one, dict) and all(isinstance(x, list | dict | None) for x in one.values())
    return one if nested and len(one or ()) > 1 else None


def _rows(path: Path, data: InteractionData, problems: list[str]) -> Described:
    own = [plain_name(data.item)] if data.item and not data.item.isdigit() else []
    ids = [*own, *(name for tier in NAMES["item"][:2] for name in sorted(tier)), "id"]
    ids = [name + kind for name in ids for kind in ("", "_token")]
    table, rows = stream_table(path, [*ids, *data.attribute_columns], data.encoding)
    item = table.find(*ids) or table.require("item")
    written = dict(zip(table.keys, table.names, strict=True))
    chosen = [
        table.require(name, f"{name}_token", f"{name}_token_seq") for name in data.attribute_columns
    ]
    columns = {
        key: r"\s+" if written[key].endswith(":token_seq") else r"\|"
        for key in chosen or table.columns
        if key != item
    }
    names = {key: plain_name(written[key]) for key in columns}
    for row in rows:
        if row.fault or not (name := as_text(row.cells.get(item))):
            problems.append(f"{path}, {row.place}: {row.fault or 'there is no item.'}")
        else:
            cells = ((names[key], _values(row.cells.get(key), columns[key])) for key in columns)
            yield name, [f"{column}={value}" for column, values in cells for value in values]


def read_attributes(
    path: Path, data: InteractionData, items: list[str], met: Container[str], summary: DataSummary
) -> Attributes:
    """An item is new if no interaction has `met` it. One that a filter has removed stays out."""
    problems: list[str] = []
    if (mapping := _mapping(path, data.encoding)) is None:
        described = _rows(path, data, problems)
    else:
        described = ((as_text(name), _values(cell)) for name, cell in mapping.items())
    found: dict[str, set[str]] = {name: set() for name in items}
    for name, values in described:
        if name in found or name not in met:
            found.setdefault(name, set()).update(values)
    summary.warnings += check(problems, "rows of attributes", data.on_bad)
    counts = Counter(value for values in found.values() for value in values)
    names = sorted({value for name in items for value in found[name] if counts[value] > 1})
    if not names:
        raise UsageError(
            f"{path} gives no item of the interactions, such as {quote(items[0])}, an attribute "
            "that another item has too. Ids are compared as text."
        )
    places = {name: number for number, name in enumerate(names, 1)}
    rows = {name: sorted(places[x] for x in own if x in places) for name, own in found.items()}
    new = [name for name in islice(rows, len(items), None) if rows[name]]
    if len(rows[fullest := max(rows, key=lambda name: len(rows[name]))]) > MOST:
        raise UsageError(
            f"{path}: item {quote(fullest)} has {len(rows[fullest]):,} attributes, over the limit "
            f"of {MOST}. Choose fewer with data.attribute_columns."
        )
    numbers = np.zeros((len(items) + len(new), len(rows[fullest])), np.int32)
    for row, name in zip(numbers, [*items, *new], strict=True):
        row[: len(rows[name])] = rows[name]
    bare, lost = sum(not rows[name] for name in items), len(rows) - len(numbers)
    summary.notes.append(
        f"Attributes: {len(names):,}, such as {quote(names[0], 40)}; {len(counts) - len(names):,} "
        f"more are left out, as those of one item or of new items alone. {bare:,} items have none. "
        f"{len(new):,} new items join the catalogue"
        f"{f', and {lost:,} without a usable attribute do not' * bool(lost)}."
    )
    return Attributes(new, names, numbers)
