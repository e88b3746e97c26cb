"""Keeping the columns of a table that have a role, while the others stream past."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.delimited import TOO_WIDE
from raytrain.data.loaded import within_memory
from raytrain.data.table import Batch, TableReader
from raytrain.data.unusable import LISTED
from raytrain.data.values import as_texts, cells_of
from raytrain.errors import UsageError, quote

from .histories import first_list, read_lists
from .schema import EXPECTED, HINT, Roles

SEPARATORS = ("\t", "::", ",", ";", "|", " ")
MAX_COLUMNS = 1000
ROW_BYTES = 80
"""Memory that filtering and splitting take for each interaction."""


@dataclass
class KeptColumns:
    rows: Batch
    """Those that are well formed, with a column for each role. Ids are text, or else int32."""
    roles: list[str]
    rejected: int = 0
    problems: dict[int, str] = field(default_factory=dict)
    """What is wrong with the first rejected rows, by line."""
    warnings: list[str] = field(default_factory=list)
    without_items: int = 0
    """Rows whose list of items is empty."""

    def __getitem__(self, role: str) -> pa.ChunkedArray:
        return self.rows.columns[self.roles.index(role)]


def _ids(batch: Batch, cells: pa.Array, role: str, trimmed: bool) -> pa.Array:
    remedy = f"Give each interaction a row of its own, or name another column with data.{role}."
    remedy += f" {HINT}" * (role == "item")
    try:
        ids = cells if trimmed else as_texts(cells)
    except pa.ArrowException:
        raise UsageError(
            f"{batch.path}: the {role} column holds {cells.type}, and ids are text or numbers. "
            f"{remedy}"
        ) from None
    values = enumerate(cells_of(cells) if cells.type == pa.json_() else ())
    nested = (row for row, value in values if isinstance(value, list | dict))
    if (row := next(nested, first_list(ids))) is not None:
        raise batch.error(row, f"the {role} {quote(ids[row].as_py())} is not one id. {remedy}")
    return ids


def _are_small_numbers(ids: pa.Array) -> bool:
    """Whether all ids are whole numbers of up to seven digits, with no zeros in front."""
    if not pc.all(pc.ascii_is_decimal(ids)).as_py() or pc.max(pc.binary_length(ids)).as_py() > 7:
        return False
    return bool(pc.all(pc.equal(ids.filter(pc.starts_with(ids, "0")), "0"), min_count=0).as_py())


def _column(batch: Batch, role: str, cells: pa.Array, delimited: bool) -> pa.Array:
    """Whole numbers are kept as such, since touching less memory is most of what saves time."""
    if role in ("user", "item"):
        ids = _ids(batch, cells, role, delimited)
        return ids.cast(pa.int32()) if _are_small_numbers(ids) else ids
    if not delimited:  # the type of a JSON column may change from batch to batch
        return cells if batch.unit == "row" else as_texts(cells)
    with suppress(pa.ArrowInvalid):
        for kind in () if role == "history" else ("int64", "int8" if role == "rating" else "int32"):
            cells = cells.cast(kind)
    return cells


def _well_formed(batch: Batch, kept: KeptColumns) -> Batch:
    if not batch.faults:
        return batch
    kept.rejected += len(batch.faults)
    for row, fault in islice(batch.faults.items(), LISTED - len(kept.problems)):
        kept.problems[batch.lines[row]] = str(batch.error(row, fault))
    good = np.delete(np.arange(len(batch.lines)), list(batch.faults))
    columns = [column.take(good) for column in batch.columns]
    return replace(batch, columns=columns, lines=batch.lines[good], faults={})


def _row_for_each_item(batch: Batch, column: int, kept: KeptColumns) -> Batch:
    lists = read_lists(batch, column)
    rows = pc.list_parent_indices(lists).to_numpy()
    kept.without_items += int((pc.list_value_length(lists).to_numpy() == 0).sum())
    columns = [
        lists.flatten() if n == column else c.take(rows) for n, c in enumerate(batch.columns)
    ]
    return replace(batch, columns=columns, lines=batch.lines[rows])


def joined(chunks: Sequence[pa.Array]) -> pa.ChunkedArray:
    """Return one column, of a type that holds all the chunks."""
    if len(types := {chunk.type for chunk in chunks}) > 1:
        common = pa.int64() if all(map(pa.types.is_integer, types)) else pa.string()
        chunks = [chunk.cast(common) for chunk in chunks]
    return pa.chunked_array(chunks)


def open_table(path: Path, header: bool | None, encoding: str | None) -> TableReader:
    return TableReader(path, EXPECTED, encoding, header, SEPARATORS)


def read_columns(
    reader: TableReader, choose: Callable[[Batch], Roles], lists: bool = False
) -> KeptColumns:
    """`choose` gets the first rows, and gives the roles. With `lists`, a row has many items."""
    path, delimited = reader.path, bool(reader.layout)
    kept = KeptColumns(Batch(path, [], [], np.zeros(0, np.int64)), [])
    batches = (b for each in reader.batches() if len((b := _well_formed(each, kept)).lines))
    if (first := next(batches, None)) is None:
        problem = kept.problems[min(kept.problems)]
        raise UsageError(problem + f" {HINT}" * (TOO_WIDE in problem))
    if len(first.columns) > MAX_COLUMNS:
        raise UsageError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    roles = choose(first)

    def selected() -> Iterator[Batch]:
        for batch in chain([first], batches):
            batch = replace(batch, columns=[batch.columns[n] for n in roles.values()])
            if lists:
                batch = _row_for_each_item(batch, list(roles).index("item"), kept)
            if len(batch.lines):
                pairs = zip(roles, batch.columns, strict=True)
                own = [_column(batch, *each, delimited) for each in pairs]
                yield replace(batch, columns=own, lines=batch.lines.astype(np.uint32))

    if not (held := list(within_memory(selected(), ROW_BYTES, copies=1))):
        raise UsageError(f"{path} lists no items.")
    columns = list(map(joined, zip(*(batch.columns for batch in held), strict=True)))
    lines = np.concatenate([batch.lines for batch in held])
    rows = replace(first, names=list(roles), columns=columns, lines=lines)
    return replace(kept, rows=rows, roles=list(roles), warnings=reader.warnings())
