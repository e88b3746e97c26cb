"""A user's own tables: a label, inputs of text, numbers or images, and perhaps a user."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data import values
from raytrain.data.folders import tables_among
from raytrain.data.header import column_name
from raytrain.data.loaded import Table, mark_in, read_table
from raytrain.data.splits import SPLITS, likely_split
from raytrain.data.table import Row
from raytrain.data.usage import columns_note, some
from raytrain.data.values import MISSING, as_text
from raytrain.errors import UsageError, listing, quote
from raytrain.task import OnProgress

from ...config import LabelledData
from .cells import Columns, inputs_of, name_of, values_of
from .clients import owners
from .columns import KNOWN, Layout, layout_of, required
from .image_paths import REMEDY, ImageFinder
from .images import decoded, undecoded
from .source import NO_TEST, Files, Found, Part, Source, by_split, found_in, join, text_part


def _starts_with_data(table: Table) -> bool:
    """Whether the names are like the cells below them. pandas numbers its columns from 0."""
    names, rows = table.names, table.rows[:1000]
    if not rows[0].place.startswith("line") or names[1:] == [str(n) for n in range(len(names) - 1)]:
        return False
    if names == [str(n) for n in range(len(names))]:
        return False
    recurring = []
    for name, key in zip(names, table.keys, strict=True):
        cells = {as_text(row.cells.get(key)) for row in rows}
        recurring.append(bool(name) and name in cells)
        word = not values.is_number(name) and name.lower() not in MISSING and name not in cells
        if word and (key in KNOWN or 2 * sum(map(values.is_number, cells)) > len(cells)):
            return False
    return any(recurring) or all(map(values.is_number, names))


def open_table(path: Path, expected: Collection[str], data: LabelledData) -> Table:
    table = read_table(path, expected, data.encoding, header=data.header is not False)
    if data.header is None and _starts_with_data(table):
        raise UsageError(
            f"{path} seems to have no header: its first row is {quote(', '.join(table.names))}. "
            f"Set data.header=false, which names the columns column_1 to column_{len(table.names)}"
            " and takes the last for data.label. If that row is the header, set data.header=true."
        )
    return table


def label_key(label: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"(?<=\w)\.$", "", folded)


def _spellings(parts: Iterable[Part]) -> dict[str, str]:
    """Map each label to the commonest of those that have its `label_key`."""
    chosen: dict[str, str] = {}
    counts = Counter(label for part in parts for label in part.labels)
    return {label: chosen.setdefault(label_key(label), label) for label, _ in counts.most_common()}


def decimal_mark(
    table: Table,
    columns: list[str],
    data: LabelledData,
    usual: values.Mark | None = None,
    rows: Iterable[Row] | None = None,
) -> values.Mark | None:
    """`usual` is the training table's mark. It stands unless a cell of this one decides."""
    return mark_in(table, columns, usual, rows) if data.decimal == "auto" else data.decimal


def with_keys(table: Table, names: list[str], rows: Iterable[Row] | None = None) -> Iterator[Row]:
    """Yield the rows with cells by these names, which the table may spell otherwise."""
    rows = table.rows if rows is None else rows
    if (keys := required(table, names)) == names:
        return iter(rows)
    pairs = list(zip(names, keys, strict=True))
    return (r._replace(cells={n: r.cells.get(key) for n, key in pairs}) for r in rows)


class _Reader:
    """Reads tables by one layout, and keeps their problems."""

    def __init__(self, train: Table, data: LabelledData) -> None:
        self.data, self.finder, self.problems = data, ImageFinder(data), list[str]()
        self.layout = layout = layout_of(train, data, self.finder)
        self.mark = layout.columns and decimal_mark(train, layout.columns.numbers, data)

    def _inputs(self, row: Row, table: Table, mark: values.Mark) -> Any:
        if self.layout.columns:
            return values_of(row.cells, self.layout.columns, mark)
        if self.layout.images:
            return self.finder.find(row.cells.get(self.layout.inputs[0]), table.path)
        return inputs_of(row, self.layout.inputs, None)

    def part(self, table: Table, owner: str | None) -> Part:
        layout, mark = self.layout, None
        named = [layout.label, *([layout.user] if layout.user and not owner else [])]
        if layout.columns:
            numbers = required(table, layout.columns.numbers)
            mark = decimal_mark(table, numbers, self.data, self.mark)
        rows, inputs = [], []
        for row in with_keys(table, [*named, *layout.inputs]):
            empty = next((f"{n} is empty" for n in named if not name_of(row.cells.get(n))), None)
            if isinstance(own := empty or self._inputs(row, table, mark or "point"), str):
                self.problems.append(f"{table.path}, {row.place}: {own}")
            else:
                rows.append(row)
                inputs.append(own)
        labels, *users = ([name_of(row.cells.get(name)) for row in rows] for name in named)
        users.append([owner] * len(rows) if owner else [])
        if layout.text:
            return text_part(inputs, labels, users[0])
        origins = [f"{owner or table.path.name}, {row.place}" for row in rows]
        return Part(
            undecoded(inputs) if layout.images else np.array(inputs), labels, origins, users[0]
        )


def _placeholders(parts: Mapping[str, Part], layout: Layout) -> Iterator[str]:
    """Warn, and drop nothing: NA may be North America, and `none` a class."""
    labels = (label for part in parts.values() for label in part.labels)
    users = (user for part in parts.values() for user in part.users if layout.user)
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
    yield from layout.warnings
    yield from _placeholders(parts, layout)


def _together(tables: list[Table]) -> Table:
    """Return the training tables as one, with the columns that they all have."""
    first = tables[0]
    for other in tables[1:]:
        if odd := set(first.columns).symmetric_difference(other.columns) - {"unnamed_0"}:
            raise UsageError(
                f"{other.path} does not have the columns of {first.path}: only one has "
                f"{some(sorted(odd))}. Leave those out with data.ignore, or name the training "
                "files with data.train_files."
            )
    return replace(first, rows=[row for table in tables for row in table.rows])


def _by_column(tables: dict[str, list[Table]], column: str) -> dict[str, list[Table]]:
    """Move the rows of the training tables to the splits that they name."""
    found = {split: [] if split == "train" else tables.get(split, []) for split in SPLITS}
    for table in tables["train"]:
        told = {name: likely_split(name) for name in {name_of(r.cells[column]) for r in table.rows}}
        for split in SPLITS:
            if rows := [row for row in table.rows if told[name_of(row.cells[column])] == split]:
                found[split].append(replace(table, rows=rows))
    return {split: each for split, each in found.items() if each}


def _columns_note(tables: Iterable[Table], layout: Layout, by_file: bool) -> str:
    columns = layout.columns or Columns([])
    roles: dict[str, Any] = {
        "label": layout.label,
        "user": [] if by_file else layout.user or [],
        "split": layout.split or [],
        "text": layout.inputs * layout.text,
        "image": layout.inputs * layout.images,
        "numbers": columns.numbers,
        "categories": [name for name in columns.names if name in columns.categories],
        "vectors": [*columns.vectors],
    }
    pairs = (pair for t in tables for pair in zip(t.keys, t.names, strict=True))
    return columns_note([*{key or name or "(unnamed)": 0 for key, name in pairs}], roles)


def _in_all(tables: list[Table], data: LabelledData) -> list[Table]:
    """Hide the columns that the settings leave out and that only some of the tables have."""
    common = set.intersection(*(set(table.columns) for table in tables))
    ignored, inputs = (set(map(column_name, each)) for each in (data.ignore, data.inputs))

    def hidden(key: str) -> bool:
        unused = column_name(key) not in inputs if inputs else column_name(key) in ignored
        return key not in common and unused

    extra = [key for table in tables for key in table.columns if hidden(key)]
    return [replace(t, names=[*t.names, *(set(extra) - set(t.keys))]) for t in tables]


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    given = (data.label, data.user, *data.inputs, *data.categories)
    expected = {*KNOWN, *(column_name(name) for name in given if name)}
    tables = {key: [open_table(f, expected, data) for f in files] for key, files in splits.items()}
    every, clients = [table for each in tables.values() for table in each], owners(splits, data)
    first = tables.get("train") or next(iter(tables.values()))
    reader = _Reader(_together(_in_all(first, data)), data)
    layout = reader.layout
    for test in tables.get("test", ()):
        if not test.find(layout.label, exact=True):
            raise UsageError(
                f"{test.path} has no {layout.label!r} column to be scored by. {NO_TEST}"
            )
    if layout.split and "train" in tables:
        tables = _by_column(tables, layout.split)
    if clients:
        reader.layout = layout = replace(layout, user=None)
    parts = {
        split: join({str(t.path): reader.part(t, clients.get(t.path)) for t in each})
        for split, each in tables.items()
    }
    usual = _spellings(parts.values())
    parts = {key: replace(p, labels=[usual[each] for each in p.labels]) for key, p in parts.items()}
    name = f"a table{' for each client,' * bool(clients)} labelled by {layout.label!r}"
    worded = any(problem.endswith("not a number") for problem in reader.problems)
    source = Source(
        name + (f", with users in {layout.user!r}" if layout.user else ""),
        parts,
        columns=[] if layout.images else layout.inputs,
        problems=reader.problems,
        warnings=[*(w for t in every for w in t.warnings), *_warnings(parts, layout, usual)],
        decimal=reader.mark,
        notes=[_columns_note(every, layout, bool(clients))],
        hint=REMEDY * layout.images + "data.categories names columns of categories." * worded,
        media=[*reader.finder.found] * layout.images,
        unlabelled_row=[k for k in first[0].keys if k != layout.label] * (data.header is False),
    )
    return decoded(source, data, progress) if layout.images else source


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    splits = by_split([path] if path in files else tables_among(files))
    return found_in(splits, read) if splits else None
