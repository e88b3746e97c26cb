"""Pairs in a table: which of its columns, or of its nested keys, are the two sides."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.data.delimited import HEADER_WITHIN, TOO_WIDE, Layout
from raytrain.data.table import Batch, TableReader
from raytrain.data.text import UNDECODABLE
from raytrain.data.values import as_text, cells_of
from raytrain.errors import UsageError, quote

from ...config import ParallelData
from ..languages import SIDES, code, script
from .part import Pair, Part, find_sides, known_languages, languages_of, require_sides

SEPARATORS = ("\t", " ||| ", ",", ";", "|")
LOOKED_AT = 100
"""Records whose keys are looked at."""


def _with_header(layout: Layout, data: ParallelData, path: Path) -> Layout:
    """A header is the first row of several cells, if it names languages, or one with both sides."""
    rows = [(line, cells) for line, cells in layout.head.items() if sum(map(bool, cells)) > 1]
    if 2 * len(rows) < len(layout.head) or not rows:
        raise UsageError(
            f"{path} does not have a pair of sentences on most lines, divided by a tab, a comma "
            "or a semicolon. For files with one language each, give their folder as data.path."
        )
    for place, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
        languages = known_languages(cells)
        asked = data.source or not languages or place < 5
        if (asked and find_sides(cells, data, path)) or (place == 0 and languages[1:]):
            return replace(layout, first=line, names=cells, width=max(len(cells), layout.width))
    return replace(layout, first=rows[0][0])


def _by_position(layout: Layout, data: ParallelData, path: Path) -> tuple[int, int]:
    """Take the first two columns of text, in the order that the file's name or scripts show."""
    rows = [[*cells, *[""] * layout.width][: layout.width] for cells in layout.head.values()]
    columns = list(zip(*rows, strict=True))
    texts = [
        number
        for number, column in enumerate(columns)
        if 2 * sum(bool(re.search(r"[^\W\d_]", cell)) for cell in column) > len(column)
    ]
    first, second, *_ = texts if len(texts) > 1 else range(layout.width)
    wanted = [code(data.source or ""), code(data.target or "")]
    chinese = [script(columns[number]) == "han" for number in (first, second)]
    named = [code(word) for word in re.split(r"[\W_]+", path.name) if word]
    if "zh" in wanted and sum(chinese) == 1:
        swapped = chinese.index(True) != wanted.index("zh")
    else:
        swapped = all(wanted) and [each for each in named if each in wanted] == wanted[::-1]
    return (second, first) if swapped else (first, second)


def _flaw(batch: Batch, row: int) -> str:
    """Training can skip a bad row. Broken quotes or JSON, as in a file cut short, are an error."""
    if (fault := batch.faults.get(row, "")) not in ("", UNDECODABLE) and TOO_WIDE not in fault:
        raise batch.error(row, fault)
    return fault


def _delimited(reader: TableReader, layout: Layout, data: ParallelData) -> Part:
    path, sides = reader.path, SIDES
    reader.layout = layout = _with_header(layout, data, path)
    names = layout.names + [""] * (layout.width - len(layout.names))
    if data.columns:
        if max(data.columns) > layout.width:
            raise UsageError(f"data.columns: {path} has only {layout.width} columns.")
        columns = data.columns[0] - 1, data.columns[1] - 1
    elif layout.names:
        sides = require_sides(names, data, path)
        if twice := [name for name in sides if names.count(name) > 1]:
            raise UsageError(f"{path}, line {layout.first}: there are two {twice[0]!r} columns.")
        columns = names.index(sides[0]), names.index(sides[1])
    else:
        columns = _by_position(layout, data, path)
    reading = f"columns {columns[0] + 1} and {columns[1] + 1}"
    named = f" ({' and '.join(quote(names[column], 40) for column in columns)})"
    reading += named if layout.names else ", with no header (data.columns picks others)"

    def pairs() -> Iterator[Pair]:
        for batch in reader.batches():
            rows = zip(
                batch.lines.tolist(), *(cells_of(batch.columns[n]) for n in columns), strict=True
            )
            for row, (line, one, other) in enumerate(rows):
                yield Pair(line, one, other, _flaw(batch, row))

    return Part([path], languages_of(sides, data), pairs, reading, warnings=reader.warnings)


def _records(batch: Batch) -> Iterator[Mapping[str, Any]]:
    """Hugging Face has the languages in one object, whose keys count as the record's own."""
    for _, *cells in zip(batch.lines, *map(cells_of, batch.columns), strict=True):
        flat = {
            key: value for cell in cells if isinstance(cell, dict) for key, value in cell.items()
        }
        for name, cell in zip(batch.names, cells, strict=True):
            if not isinstance(cell, dict) and (cell is not None or name not in flat):
                flat[name] = cell
        yield flat


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else as_text(value)


def table(path: Path, data: ParallelData) -> Part:
    wanted = [each for each in (data.source, data.target) if each] or SIDES
    reader = TableReader(path, wanted, data.encoding, False, SEPARATORS, prose=True)
    if reader.layout:
        return _delimited(reader, reader.layout, data)
    first = next(reader.batches())
    names = list({key: None for each in islice(_records(first), LOOKED_AT) for key in each})
    sides = require_sides(names, data, path)

    def pairs() -> Iterator[Pair]:
        for batch in reader.batches():
            for row, (line, flat) in enumerate(
                zip(batch.lines.tolist(), _records(batch), strict=True)
            ):
                one, other = flat.get(sides[0]), flat.get(sides[1])
                nested = isinstance(one, list | dict) or isinstance(other, list | dict)
                flaw = _flaw(batch, row) or "a list, not text" * nested
                if flaw or any(map(as_text, flat.values())):
                    yield Pair(line, _text(one), _text(other), flaw)

    reading = f"{sides[0]} and {sides[1]}"
    return Part([path], languages_of(sides, data), pairs, reading, first.unit, reader.warnings)
