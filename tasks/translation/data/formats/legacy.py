"""Release 0.1.0's readers of pairs, on today's reader. Only `raytrain.moved` leads here."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raytrain.data.delimited import HEAD, UNCLOSED_QUOTE, split_records
from raytrain.errors import UsageError

from . import table
from .part import Pair

SEPARATORS, LOOKED_AT, delimited = table.SEPARATORS, HEAD, table.table
Record = tuple[int, list[str]]
Records = Generator[tuple[int, Mapping[str, Any]]]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool

    def records(self, lines: Iterable[str], path: Path) -> Iterator[Record]:
        ended, after = (line.replace("\r", " ") + "\n" for line in lines), 1
        for line in ended:
            found = split_records(
                line, after, self.separator, self.quoted, partial(next, ended, "")
            )
            for number, after, cells in found:  # noqa: B007
                if cells is None:
                    raise UsageError(f"{path}, line {number}: {UNCLOSED_QUOTE}.")
                yield number, cells


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: tuple[int, int]
    width: int
    first_line: int
    header: list[str] | None = None

    def pairs(self, lines: Iterable[str], path: Path) -> Iterator[Pair]:
        for number, cells in self.dialect.records(lines, path):
            comment = not any(cells[1:]) and "".join(cells).startswith(("#", "```"))
            if number >= self.first_line and any(cells) and not comment and cells != self.header:
                one, other = ((cells + [""] * self.width)[column] for column in self.columns)
                flaw = f"{len(cells)} cells, where rows have {self.width}"
                yield Pair(number, one, other, flaw * any(cells[self.width :]))
