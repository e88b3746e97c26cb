"""A user's own table: a label, inputs of text or numbers, and perhaps a user."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data import values
from raytrain.data.folders import tables_among
from raytrain.data.header import column_name
from raytrain.data.loaded import Table, mark_in, read_table
from raytrain.data.table import Row
from raytrain.data.values import MISSING, as_text
from raytrain.errors import UsageError, listing, quote

from ...config import LabelledData
from .source import NO_TEST, Files, Found, Part, Source, by_split, found_in, text_part

LABELS = ("label", "gold_label", "class", "target", "category", "sentiment", "y")
USERS = ("user", "user_id", "client", "client_id")
TEXTS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text1", "text2"),
    ("text",),
    ("sentence",),
)
ROW_NAMES = ("id", "index", "idx", "unnamed_0", "index_level_0")
"""The last two are how pandas stores its index, in CSV and in Parquet."""
SURVEYED = 200
"""Rows whose cells decide whether a column holds numbers."""
FEW_CLASSES = 10
"""So many labels are plausible in a table of any length."""


@dataclass(frozen=True)
class Layout:
    label: str
    user: str | None
    inputs: list[str]
    text: bool
    left_out: list[str]
    """Columns that would be inputs, were they not named like labels."""


def _cell(row: Row, column: str) -> str:
    return as_text(row.cells.get(column))


def _holds_numbers(table: Table, column: str) -> bool | None:
    """None for a column that is empty."""
    cells = [_cell(row, column) for row in table.rows[:: max(1, len(table.rows) // SURVEYED)]]
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(map(values.is_number, filled)) > len(filled) if filled else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + f" and {len(names) - 10:,} more" * (len(names) > 10)


def required(table: Table, names: Sequence[str]) -> list[str]:
    """Return the keys of these columns, each of which the table must have."""
    keys = table.match(names)
    return [keys.get(name) or table.require(name) for name in names]


def _inputs(
    table: Table, data: LabelledData, taken: set[str | None], suspects: list[str]
) -> tuple[list[str], bool, list[str]]:
    """Return the inputs, whether they are text, and the `suspects` that a guess passed over."""
    names = required(table, data.inputs)
    if clash := taken.intersection(names):
        raise UsageError(f"data.inputs names {clash.pop()!r}, which is the label or the user.")
    free = [name for name in table.columns if name not in taken and name not in suspects]
    plain = set(map(column_name, free))
    if not names and (known := next((each for each in TEXTS if set(each) <= plain), None)):
        return [table.find(name) or name for name in known], True, []
    kinds = {name: _holds_numbers(table, name) for name in names or free}
    # Sorted, so that the order of a table's columns does not change the model.
    guessed = (n for n in free if column_name(n) not in ROW_NAMES and kinds.get(n) is not None)
    names = names or required(table, sorted(guessed))
    if not names:
        raise UsageError(
            f"{table.path} has no column of inputs beside its labels and users. "
            "Name them with data.inputs."
        )
    texts = [name for name in names if kinds[name] is False]
    if not texts or len(texts) == len(names) <= 2:
        return names, bool(texts), [] if data.inputs else suspects
    numeric = [name for name in names if name not in texts]
    raise UsageError(
        f"{table.path}: the inputs must be one or two columns of text, or any number of columns "
        f"of numbers. Choose with data.inputs=NAME,NAME.\n  Text: {_some(texts)}\n"
        f"  Numbers: {_some(numeric) or 'none'}"
    )


def _named_like_labels(table: Table, user: str | None) -> list[str]:
    names = set(map(column_name, table.columns))
    return [name for name in LABELS if name != user and name in names]


def _guess_label(table: Table, data: LabelledData, user: str | None) -> str:
    names, inputs = _named_like_labels(table, user), set(map(column_name, data.inputs))
    names = [name for name in names if name not in inputs] or names
    if len(names) > 1 and "x" in table.columns:  # y is a coordinate
        names = [name for name in names if name != "y"]
    columns = table.column_list()
    if not names:
        raise UsageError(
            f"{table.path} has no column named label. Name the one with the classes, like "
            f"data.label={table.columns[-1][:40]}. {columns}"
        )
    label = table.find(names[0]) or names[0]
    if len(names) > 1 and not inputs:
        raise UsageError(
            f"{table.path} has several columns named like labels: {', '.join(names)}. As an "
            f"input, one could give away another. Name the classes, like data.label={label}, or "
            "the inputs with data.inputs."
        )
    distinct = len({_cell(row, label) for row in table.rows})
    if distinct > max(FEW_CLASSES, len(table.rows) // 2):
        raise UsageError(
            f"{table.path}: {label!r} has {distinct:,} different values in {len(table.rows):,} "
            "rows, so it does not look like classes. Name the column that does with data.label, "
            f"or insist with data.label={label}. {columns}"
        )
    return label


def _layout(table: Table, data: LabelledData) -> Layout:
    user = usual_user = table.find(*USERS, exact=bool(data.user))
    if data.user:
        user = None if data.user.lower() == "none" else table.require(data.user)
    label = table.require(data.label) if data.label else _guess_label(table, data, user)
    taken = {label, user, None if data.inputs else usual_user}
    coordinate = "y" if "x" in table.columns else None
    suspects = [name for name in _named_like_labels(table, user) if name not in (label, coordinate)]
    return Layout(label, user, *_inputs(table, data, taken, suspects))


def _name(row: Row, column: str) -> str:
    """Return a label or a user. A spreadsheet writes 3 as `3.0` or `3,00`."""
    text = unicodedata.normalize("NFC", _cell(row, column))
    return re.sub(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", text)


def label_key(label: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"(?<=\w)\.$", "", folded)


def _spellings(parts: Iterable[Part]) -> dict[str, str]:
    """Map each label to the commonest of those that have its `label_key`."""
    chosen: dict[str, str] = {}
    counts = Counter(label for part in parts for label in part.labels)
    return {label: chosen.setdefault(label_key(label), label) for label, _ in counts.most_common()}


def decimal_mark(
    table: Table, columns: list[str], data: LabelledData, usual: values.Mark | None = None
) -> values.Mark | None:
    """`usual` is the training table's mark. It stands unless a cell of this one decides."""
    return mark_in(table, columns, usual) if data.decimal == "auto" else data.decimal


def inputs_of(row: Row, columns: list[str], mark: values.Mark | None) -> Any:
    """Return a row's texts, or its numbers if there is a decimal mark, or a string: its fault."""
    stored = list(map(row.cells.get, columns))
    if mark == "point" and (plain := values.plain_numbers(stored)) is not None:
        return plain
    found: list[Any] = []
    for name, value in zip(columns, stored, strict=True):
        if not (cell := as_text(value)):
            return f"{name} is empty"
        # JSON and Parquet hold real numbers, which have no comma.
        found.append(
            values.parse(cell, mark if isinstance(value, str) else "point") if mark else cell
        )
        if found[-1] is None:
            return f"{name} is {quote(cell)}, not a number"
        if mark and abs(found[-1]) > values.LARGEST:
            return f"{name} is {quote(cell)}, over the limit of {values.LARGEST:g}"
    return tuple(found)


def _part(
    table: Table,
    layout: Layout,
    data: LabelledData,
    usual: values.Mark | None,
    problems: list[str],
) -> Part:
    named = required(table, [layout.label, *([layout.user] if layout.user else [])])
    layout = replace(layout, inputs=required(table, layout.inputs))
    mark = None if layout.text else decimal_mark(table, layout.inputs, data, usual) or "point"
    rows, inputs = [], []
    for row in table.rows:
        empty = next((f"{name} is empty" for name in named if not _cell(row, name)), None)
        if isinstance(own := empty or inputs_of(row, layout.inputs, mark), str):
            problems.append(f"{table.path}, {row.place}: {own}")
        else:
            rows.append(row)
            inputs.append(own)
    labels = [_name(row, named[0]) for row in rows]
    users = [_name(row, named[1]) for row in rows] if layout.user else []
    if layout.text:
        return text_part(inputs, labels, users)
    origins = [f"{table.path.name}, {row.place}" for row in rows]
    return Part(np.array(inputs, np.float32), labels, origins, users)


def _placeholders(parts: Mapping[str, Part], layout: Layout) -> Iterator[str]:
    """Warn, and drop nothing: NA may be North America, and `none` a class."""
    labels = (label for part in parts.values() for label in part.labels)
    users = (user for part in parts.values() for user in part.users)
    for column, kind, cells in ((layout.label, "class", labels), (layout.user, "user", users)):
        for value, count in Counter(each for each in cells if each.lower() in MISSING).items():
            yield (
                f"{column} is {quote(value)} in {count:,} rows, which is read as a {kind}. If it "
                "means missing, empty those cells and set data.on_bad=skip."
            )


def _warnings(parts: Mapping[str, Part], layout: Layout, usual: Mapping[str, str]) -> Iterator[str]:
    if merged := [
        f"{quote(own)} as {quote(other)}" for own, other in usual.items() if own != other
    ]:
        yield f"Case, spacing and a full stop do not tell labels apart. Read:{listing(merged)}"
    if layout.left_out:
        yield (
            f"Columns named like labels are not used as inputs: {', '.join(layout.left_out)}. "
            "To use one, list it with the others in data.inputs."
        )
    yield from _placeholders(parts, layout)


def _read(splits: Files, data: LabelledData) -> Source:
    given = [column_name(name) for name in (data.label, data.user, *data.inputs) if name]
    expected = {*LABELS, *USERS, *(name for names in TEXTS for name in names), *given}
    tables = {split: read_table(path, expected, data.encoding) for split, [path] in splits.items()}
    train = tables.get("train") or tables["val"]
    layout = _layout(train, data)
    if (test := tables.get("test")) and not test.find(layout.label, exact=True):
        raise UsageError(f"{test.path} has no {layout.label!r} column to be scored by. {NO_TEST}")
    mark = None if layout.text else decimal_mark(train, layout.inputs, data)
    problems: list[str] = []
    parts = {split: _part(table, layout, data, mark, problems) for split, table in tables.items()}
    usual = _spellings(parts.values())
    parts = {key: replace(p, labels=[usual[each] for each in p.labels]) for key, p in parts.items()}
    name = f"a table labelled by {layout.label!r}"
    name += f", with users in {layout.user!r}" if layout.user else ""
    return Source(
        name,
        parts,
        columns=layout.inputs,
        problems=problems,
        warnings=[
            *(w for t in tables.values() for w in t.warnings),
            *_warnings(parts, layout, usual),
        ],
        files=splits,
        decimal=mark,
    )


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    return found_in(by_split([path] if path in files else tables_among(files)), _read)
