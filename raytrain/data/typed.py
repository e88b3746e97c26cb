"""Reading a `TableTask`'s rows by its fields, and storing them in Arrow."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from raytrain.data.kinds import SAMPLE, embedded, is_identifier, kind_of
from raytrain.data.records import absent, arrow_schema, checked, members, with_files
from raytrain.data.table import Row, TableReader
from raytrain.data.unusable import parse_rows
from raytrain.data.usage import Usage, columns_note
from raytrain.data.values import Mark, as_text, cells_of, decimal_mark
from raytrain.errors import UsageError
from raytrain.task import BadInput, Field

Record: TypeAlias = dict[str, Any]
"""Typed values. Media are bytes, or the `Path` that a table gives for them."""
ROWS, ROWS_BYTES, CHUNK_BYTES = 1024, 1 << 23, 1 << 25
"""Limits on the rows held as Python's values, and on those held as Arrow's."""
_NOT_TEXT = {
    "file paths": "To read the files, give its Field the kind bytes.",
    "URLs": "raytrain fetches none: download them, and give its Field the kind bytes.",
    "lists": "To read their members, give its Field many=True.",
    "objects": "Give each of their keys a column.",
}


def _locate(name: str, folders: Sequence[Path]) -> Path:
    places = [folder / name for folder in folders]
    return next(filter(os.path.isfile, places), places[0])


def _record(
    fields: Sequence[Field], keys: Mapping[str, str], folders: Sequence[Path], mark: Mark, row: Row
) -> Record:
    cells = {each.name: row.cells.get(keys.get(each.name, "")) for each in fields}
    files: Record = {}
    for field in (each for each in fields if each.kind == "bytes"):
        if not absent(cell := cells[field.name]):
            found = list(map(embedded, members(field, cell) if field.many else [cell]))
            if all(isinstance(each, str) for each in found):
                paths = [_locate(as_text(each).replace("\\", "/"), folders) for each in found]
                if gone := [each for each in paths if not os.path.isfile(each)]:
                    raise UsageError(f"there is no file {gone[0]}.")
                files[field.name] = paths if field.many else paths[0]
    return checked([each for each in fields if each.name not in files], cells, mark) | files


def _numeric_cells(reader: TableReader, fields: Sequence[Field]) -> Iterator[tuple[str, str]]:
    """Yield the cells of numbers that have a point or a comma, with their places."""
    names = [each.name for each in fields if each.kind in ("number", "integer") and not each.many]
    for batch in reader.batches() if names else ():
        columns = [batch.columns[batch.keys.index(key)] for key in batch.match(names).values()]
        texts = [
            each for each in columns if each.type in (pa.string(), pa.large_string(), pa.json_())
        ]
        for row, cells in enumerate(zip(*map(cells_of, texts), strict=True)):
            marked = (c for c in cells if isinstance(c, str) and ("," in c or "." in c))
            yield from ((batch.place(row), cell) for cell in marked if row not in batch.faults)


def open_table(
    path: Path, fields: Sequence[Field], encoding: str | None, answering: bool = False
) -> TableReader:
    return TableReader(path, [each.name for each in fields], encoding, answering=answering)


def mark_in(reader: TableReader, fields: Sequence[Field], usual: Mark | None = None) -> Mark:
    """`usual` is the mark of a table that does not show its own."""
    return decimal_mark(_numeric_cells(reader, fields), usual) or "point"


def column_usage(reader: TableReader, inputs: Sequence[Field], targets: Sequence[Field]) -> Usage:
    """Name the columns, and warn of those that seem to hold something else than their field."""
    batch, warnings = next(reader.batches()), []
    keys = batch.match(each.name for each in (*inputs, *targets))
    for field in (each for each in (*inputs, *targets) if each.name in keys and not each.many):
        cells = cells_of(batch.columns[batch.keys.index(keys[field.name])][:SAMPLE])
        told = f"{reader.path}: the column {field.name}"
        if field.kind == "text" and (kind := kind_of(cells)) in _NOT_TEXT:
            warnings.append(f"{told} holds {kind}, and is read as text. {_NOT_TEXT[kind]}")
        elif field in inputs and field.kind != "bytes" and is_identifier(field.name, cells):
            warnings.append(f"{told} only names each row. Take it out of the task's `inputs`.")
    roles = {
        role: [keys[each.name] for each in fields if each.name in keys]
        for role, fields in (("inputs", inputs), ("targets", targets))
    }
    return Usage([columns_note(batch.keys, roles)], warnings)


def records_of(
    reader: TableReader, fields: Sequence[Field], mark: Mark, also: Sequence[Path] = ()
) -> Iterator[Record | BadInput]:
    """Stream a table's rows. Media are bytes, or paths from its folder or from one of `also`."""
    for batch in reader.batches():
        keys = batch.match(each.name for each in fields)
        for field in (each for each in fields if each.required and each.name not in keys):
            batch.require(field.name)
        parse = partial(_record, fields, keys, [reader.path.parent, *also], mark)
        yield from parse_rows(batch.rows(empty=True), parse)


def read_rows(
    path: Path,
    fields: Sequence[Field],
    encoding: str | None,
    mark: Mark | None,
    usual: Mark | None = None,
    also: Sequence[Path] = (),
) -> Iterator[Record | BadInput]:
    """Stream the rows that are to be answered."""
    reader = open_table(path, fields, encoding, answering=True)
    yield from records_of(reader, fields, mark or mark_in(reader, fields, usual), also)


def as_table(records: Iterable[Mapping[str, Any]], fields: Sequence[Field]) -> pa.Table:
    return pa.Table.from_pylist(
        [with_files(fields, each) for each in records], arrow_schema(fields)
    )


class ArrowWriter:
    """Stores rows with their media, so that the workers need only this file."""

    def __init__(self, file: Path, fields: Sequence[Field]) -> None:
        self.fields, self.file = fields, pa.ipc.new_file(str(file), arrow_schema(fields))
        self.rows, self.size, self.tables = list[Mapping[str, Any]](), 0, list[pa.Table]()

    def add(self, row: Mapping[str, Any], size: int) -> None:
        self.rows.append(row)
        self.size += size
        if len(self.rows) >= ROWS or self.size >= ROWS_BYTES:
            self._flush(CHUNK_BYTES)

    def _flush(self, least: int) -> None:
        """A batch is gathered faster from a few large chunks than from many."""
        self.tables.append(as_table(self.rows, self.fields))
        self.rows, self.size = [], 0
        if (whole := pa.concat_tables(self.tables)).get_total_buffer_size() >= least:
            self.file.write_table(whole.combine_chunks())
            self.tables = []

    def close(self) -> None:
        self._flush(0)
        self.file.close()
