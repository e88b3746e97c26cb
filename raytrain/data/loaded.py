"""Holding a table in memory, whole or a part at a time, and refusing one that does not fit."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from raytrain.data.header import Header
from raytrain.data.structured import is_parquet, reading_parquet
from raytrain.data.table import Batch, Row, TableReader
from raytrain.data.values import Mark, decimal_mark
from raytrain.errors import UsageError
from raytrain.system.memory import free_memory

PART_CELLS, PART_BYTES = 1 << 18, 1 << 25
"""A part of a table that is being answered ends with the batch that reaches either."""


@dataclass(frozen=True)
class Table(Header):
    rows: list[Row]
    warnings: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(filter(None, self.keys))

    def error(self, row: Row, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {row.place}: {problem}")


def mark_in(
    table: Table,
    columns: Sequence[str],
    usual: Mark | None = None,
    rows: Iterable[Row] | None = None,
) -> Mark | None:
    """Return the `decimal_mark` of these columns, in `rows` if the table is only a part."""
    cells = (
        (f"{table.path}, {row.place}", cell)
        for row in (table.rows if rows is None else rows)
        for cell in map(row.cells.get, columns)
        if isinstance(cell, str) and ("," in cell or "." in cell)
    )
    return decimal_mark(cells, usual)


def _members(column: Any) -> int:
    """Count the values in a column's lists."""
    if pa.types.is_struct(column.type):
        return sum(map(_members, column.flatten()))
    if not hasattr(column, "value_lengths") or pa.types.is_map(column.type):
        return 0
    return len(inner := column.flatten()) + _members(inner)


def _stated_rows(batch: Batch) -> int:
    import pyarrow.parquet as pq

    with reading_parquet(batch.path):
        return int(pq.read_metadata(batch.path).num_rows) if is_parquet(batch.path) else 0


def within_memory(
    batches: Iterable[Batch], per_row: int, per_cell: int = 0, copies: float = 2
) -> Iterator[Batch]:
    """Pass batches on while what the caller will make of them fits: so many bytes, and copies."""
    free, rows, needed, stated = free_memory(), 0, 0.0, 0
    for batch in batches:
        rows += len(batch.lines)
        needed += len(batch.lines) * (per_row + per_cell * len(batch.columns))
        needed += copies * sum(column.nbytes for column in batch.columns)
        needed += 32 * sum(map(_members, batch.columns)) if per_cell else 0  # as Python's floats
        if batch.unit == "row" and needed > free / 50:  # enough of Parquet to judge all by
            stated = stated or _stated_rows(batch)
        if (whole := needed * max(1, stated / rows)) > free:
            size = f"its first {rows:,} rows alone would fill the"
            if stated:
                size = f"its {stated:,} rows need {whole / 2**30:,.1f} GB, more than the"
            raise UsageError(
                f"{batch.path} is too large: {size} {free / 2**30:,.1f} GB of free memory. Use a "
                "part of it, or a larger machine."
            )
        yield batch


def _names(batch: Batch) -> list[str]:
    return batch.names or [f"column_{n + 1}" for n in range(len(batch.columns))]


def read_table(
    path: Path,
    expected: Collection[str],
    encoding: str | None = None,
    *,
    lenient: bool = False,
    lighten: Callable[[Batch], Batch] = lambda batch: batch,
    header: bool = True,
) -> Table:
    """Read a table as rows of Python values. Without a `header`, they are column_1 and so on.

    A `lenient` reading keeps what needs an answer in its place: malformed rows, and empty records.
    `lighten` may take what is large out of each batch, before it is held.
    """
    reader = TableReader(path, expected, encoding, header, answering=lenient)
    batches = list(within_memory(map(lighten, reader.batches()), per_row=400, per_cell=100))
    names, rows = _names(batches[-1]), list[Row]()
    while batches:
        batch = batches.pop(0)
        if not lenient:
            batch.refuse_faults()
        rows += replace(batch, names=names).rows(empty=lenient)
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return Table(path, names, rows, reader.warnings())


def table_parts(
    path: Path,
    expected: Collection[str],
    encoding: str | None = None,
    *,
    lighten: Callable[[Batch], Batch] = lambda batch: batch,
    header: bool = True,
) -> Iterator[Table]:
    """Like a lenient `read_table`, for a file of any size. Each part has all the columns."""
    reader = TableReader(path, expected, encoding, header, answering=True)
    batches, names = reader.batches(), list[str]()
    while True:
        held, cells, size = list[Batch](), 0, 0
        for batch in batches:
            held.append(lighten(batch))
            cells += len(batch.lines) * max(4, len(batch.columns))
            size += sum(column.nbytes for column in batch.columns)
            if more := cells >= PART_CELLS or size >= PART_BYTES:
                break
        if not held:
            return
        if not names and more and reader.unit != "row" and not reader.layout:
            [last] = deque(reader.batches(), 1)  # of JSON, where any record may bring a key
            names = last.names
        names = names or _names(held[-1])
        rows = [row for each in held for row in replace(each, names=names).rows(empty=True)]
        yield Table(path, names, rows)


def stream_table(
    path: Path, expected: Collection[str], encoding: str | None = None, *, header: bool = True
) -> tuple[Table, Iterator[Row]]:
    """Return the first of the `table_parts`, to tell the columns by, and the rows of them all."""
    parts = table_parts(path, expected, encoding, header=header)
    first = next(parts)
    return first, chain(first.rows, (row for part in parts for row in part.rows))
