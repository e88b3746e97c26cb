"""The one reader of tables: it streams Arrow batches from delimited text, JSON and Parquet."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data import delimited, structured
from raytrain.data.header import Header, column_name
from raytrain.data.text import MAX_LINE, WESTERN, find_encoding, open_text, read_start
from raytrain.data.values import as_text, cells_of
from raytrain.errors import UsageError, quote


class Row(NamedTuple):
    place: str
    """Such as "line 7", for messages."""
    cells: Mapping[str, Any]
    """By the header's `keys`."""
    fault: str | None = None


@dataclass(frozen=True)
class Batch(Header):
    columns: list[Any]
    """Arrow arrays. Delimited text is trimmed, and an absent cell of it is empty."""
    lines: NDArray[np.int64]
    unit: str = "line"
    faults: Mapping[int, str] = field(default_factory=dict)
    """By index, why a row is rejected. It keeps its place, and whatever cells could be made out."""

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def error(self, row: int, problem: str) -> UsageError:
        return UsageError(f"{self.place(row)}: {problem}")

    def refuse_faults(self) -> None:
        for row, fault in self.faults.items():
            raise self.error(row, fault)

    def rows(self, empty: bool = False) -> Iterator[Row]:
        """Yield Python values. Records that hold nothing are left out, unless `empty`."""
        named = {key: each for key, each in zip(self.keys, self.columns, strict=False) if key}
        for key, column in (pair for pair in named.items() if pair[1].type == pa.string()):
            if (row := pc.index(pc.greater(pc.utf8_length(column), MAX_LINE), True).as_py()) >= 0:
                raise self.error(row, f"{quote(key)} is over the limit of {MAX_LINE:,} characters.")
        records = zip(self.lines.tolist(), *map(cells_of, named.values()), strict=True)
        for row, (line, *cells) in enumerate(records):
            if fault := self.faults.get(row):
                yield Row(f"{self.unit} {line}", {}, fault)
            elif empty or any(map(as_text, cells)):
                yield Row(f"{self.unit} {line}", dict(zip(named, cells, strict=True)))


@dataclass
class TableReader:
    """Reads a file, whose format its contents tell. Nothing is read until it is asked for."""

    path: Path
    expected: Collection[str] = ()
    """Names of columns, by which the header is found below any title."""
    encoding: str | None = None
    header: bool | None = True
    """Whether delimited text has one. None: as it looks."""
    separators: Sequence[str] = delimited.SEPARATORS
    prose: bool = False
    """Whether cells are sentences, whose quotes between tabs may be their own."""
    answering: bool = False
    """Whether each row is owed an answer, so that none is left out for looking like a comment."""
    layout: delimited.Layout | None = field(default=None, init=False)
    """Of delimited text. A caller that knows better may replace it before it reads."""
    unit: str = field(default="line", init=False)
    skipped: dict[str, tuple[int, int]] = field(default_factory=dict, init=False)
    """By kind, how many lines that are no rows the last reading met, and the first of them."""

    def __post_init__(self) -> None:
        self.expected, self._codec = set(map(column_name, self.expected)), ""
        if structured.is_parquet(self.path) or structured.is_arrow(self.path):
            self.unit = "row"
            return
        self._codec = self.encoding or find_encoding(self.path)
        start = read_start(self.path, 1 << 16, self._codec)
        self._newline = "\n" if self.prose and "\n" in start else None
        if not structured.is_json(start, self.path):
            with open_text(self.path, self._codec, self._newline) as file:
                self.layout = delimited.find_layout(
                    file, self.path, self.expected, self.header, self.separators, self.prose
                )

    @property
    def above(self) -> int:
        """How many lines with text, such as a title, come before the table."""
        return sum(line < self.layout.first for line in self.layout.head) if self.layout else 0

    def _skip(self, kind: str, line: int) -> None:
        count, first = self.skipped.get(kind, (0, line))
        self.skipped[kind] = count + 1, first

    def _chunks(self) -> Iterator[delimited.Chunk]:
        if self.unit == "row":
            arrow = structured.is_arrow(self.path)
            yield from (structured.arrow_chunks if arrow else structured.parquet_chunks)(self.path)
            return
        with open_text(self.path, self._codec, self._newline) as file:
            if self.layout:
                yield from delimited.chunks(
                    file, self.path, self.layout, self.answering, self._skip
                )
                return
            values = structured.json_values(file, self.path)
            records = structured.unwrapped(values, self.path, self.expected)
            for first in records:
                self.unit = "record" if first.number < 0 else "line"
                yield from structured.json_chunks(chain([first], records))

    def batches(self) -> Iterator[Batch]:
        """Yield all rows in order, a few megabytes at a time. A table without any is an error."""
        self.skipped, batch = {}, None
        for names, columns, lines, faults in self._chunks():
            if len(numbers := np.asarray(lines, np.int64)):
                batch = Batch(self.path, names, columns, numbers, self.unit, faults)
                if not columns:  # not one record could be made out
                    batch.refuse_faults()
                yield batch
        if batch is None:
            raise UsageError(f"{self.path} has no rows.")

    def warnings(self) -> list[str]:
        """Tell what the last reading guessed or left out."""
        found = [
            f"{self.path}: left out {count:,} line{'s' * (count > 1)} as {kind}, "
            f"the first being line {first}."
            for kind, (count, first) in self.skipped.items()
        ]
        if not self.encoding and self._codec in WESTERN:
            found.append(
                f"{self.path} is not UTF-8, and is read as Windows-1252. If its language is not "
                "a Western one, set data.encoding."
            )
        return found


def joined(readers: Sequence[TableReader]) -> Iterator[Batch]:
    """Yield several files as one table, with their columns in the order of the first."""
    first = None
    for batch in chain.from_iterable(reader.batches() for reader in readers):
        first = batch if first is None or first.path == batch.path else first
        if (sorted(batch.keys), len(batch.columns)) != (sorted(first.keys), len(first.columns)):
            raise UsageError(
                f"{batch.path} does not have the columns of {first.path}. {batch.column_list()}"
            )
        if batch.keys != first.keys:
            order = [batch.keys.index(key and batch.require(key)) for key in first.keys]
            batch = replace(batch, names=first.names, columns=[batch.columns[n] for n in order])
        yield batch
