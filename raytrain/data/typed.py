"""Finding a `TableTask`'s tables, reading their rows by its fields, and storing them in Arrow."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from raytrain.data import numbers
from raytrain.data.folders import entries, require_data, tables_among
from raytrain.data.records import absent, arrow_schema, checked, members, with_files
from raytrain.data.splits import SPLITS, files_by_split
from raytrain.data.tables import Row, Table, as_text, column_name, read_table
from raytrain.data.unusable import parse_rows
from raytrain.errors import UsageError, listing
from raytrain.task import BadInput, Field

Record: TypeAlias = dict[str, Any]
"""Typed values. Media are bytes, or the `Path` that a table gives for them."""
ROWS = 1024


def find_tables(path: Path) -> dict[str, Path]:
    """Return a folder's tables by split. A table on its own is for training."""
    require_data(path)
    if not path.is_dir():
        return {"train": path}
    tables = tables_among(entries(path)[0])
    named = {"train": tables[0]} if len(tables) == 1 else files_by_split(tables)
    if not named:
        raise UsageError(
            f"{path} needs one table, or tables with train, val and test in their names. It has "
            f"{len(tables)}.{listing([file.name for file in tables])}"
        )
    return {split: named[split] for split in SPLITS if split in named}


def _locate(name: str, folders: Sequence[Path]) -> Path:
    places = [folder / name for folder in folders]
    return next(filter(os.path.isfile, places), places[0])


def _record(
    row: Row, fields: Sequence[Field], folders: Sequence[Path], mark: numbers.Mark
) -> Record:
    cells = {each.name: row.cells.get(column_name(each.name)) for each in fields}
    files: Record = {}
    for field in (each for each in fields if each.kind == "bytes"):
        if not absent(cell := cells[field.name]):
            found = members(field, cell) if field.many else [cell]
            if all(isinstance(each, str) for each in found):
                paths = [_locate(as_text(each).replace("\\", "/"), folders) for each in found]
                if gone := [each for each in paths if not os.path.isfile(each)]:
                    raise UsageError(f"there is no file {gone[0]}.")
                files[field.name] = paths if field.many else paths[0]
    return checked([each for each in fields if each.name not in files], cells, mark) | files


def _table(path: Path, fields: Sequence[Field], encoding: str | None) -> Table:
    return read_table(path, [column_name(each.name) for each in fields], encoding, lenient=True)


def _mark(table: Table, fields: Sequence[Field], usual: numbers.Mark | None) -> numbers.Mark:
    numeric = [each for each in fields if each.kind in ("number", "integer") and not each.many]
    return numbers.mark_in(table, [column_name(each.name) for each in numeric], usual) or "point"


def mark_of(path: Path, fields: Sequence[Field], encoding: str | None) -> numbers.Mark:
    return _mark(_table(path, fields, encoding), fields, None)


def read_rows(
    path: Path,
    fields: Sequence[Field],
    encoding: str | None,
    mark: numbers.Mark | None,
    usual: numbers.Mark | None = None,
    also: Sequence[Path] = (),
) -> Iterator[Record | BadInput]:
    """Yield a table's rows. Media are named by paths from its folder, or are bytes in Parquet.

    `usual` is the mark of a table that does not show its own, and `also` more folders for media.
    """
    table = _table(path, fields, encoding)
    for field in (each for each in fields if each.required):
        table.require(column_name(field.name))
    found, folders = mark or _mark(table, fields, usual), [path.parent, *also]
    yield from parse_rows(table.rows, lambda row: _record(row, fields, folders, found))


def as_table(records: Iterable[Mapping[str, Any]], fields: Sequence[Field]) -> pa.Table:
    return pa.Table.from_pylist(
        [with_files(fields, each) for each in records], arrow_schema(fields)
    )


def write_arrow(records: Iterable[Record], fields: Sequence[Field], file: Path) -> None:
    """Media are read a few at a time, and stored, so that the workers need only this file."""
    rest = iter(records)
    size = ROWS if any(each.kind == "bytes" for each in fields) else None
    with pa.ipc.new_file(str(file), arrow_schema(fields)) as writer:
        while some := list(islice(rest, size)):
            writer.write_table(as_table(some, fields))
