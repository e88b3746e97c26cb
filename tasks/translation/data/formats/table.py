"""Pairs in a table: finding its header, and reading the chosen columns or nested keys."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.data.delimited import HEADER_WITHIN, TOO_WIDE, Layout
from raytrain.data.kinds import literal
from raytrain.data.table import Batch, TableReader
from raytrain.data.text import UNDECODABLE
from raytrain.data.usage import some
from raytrain.data.values import as_text, cells_of
from raytrain.errors import UsageError

from ...config import ParallelData
from ..languages import SIDES, matching
from .columns import Columns, Head, language_columns, named_sides, row_languages, titles_numbers
from .part import Pair, Part, known_languages

SEPARATORS = ("\t", " ||| ", ",", ";", "|")
LOOKED_AT = 100
"""Records whose keys are looked at."""
Rows = Iterator[tuple[int, Sequence[Any], str]]
"""A row's number, its cells in the chosen columns, and its flaw."""


def _transposed(rows: Sequence[list[str]], width: int) -> list[tuple[str, ...]]:
    return [tuple(row[n] if n < len(row) else "" for row in rows) for n in range(width)]


def _with_header(layout: Layout, data: ParallelData, path: Path) -> Layout:
    """A header is the first row of several cells, if it names languages, or one with both sides."""
    rows = [(line, cells) for line, cells in layout.head.items() if sum(map(bool, cells)) > 1]
    if 2 * len(rows) < len(layout.head) or not rows:
        raise UsageError(
            f"{path} does not have a pair of sentences on most lines, divided by a tab, a comma "
            "or a semicolon. For files with one language each, give their folder as data.path."
        )
    columns = _transposed([cells for _, cells in rows], layout.width)
    tags, header = language_columns(columns), rows[0] if titles_numbers(columns) else None
    for place, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
        names = ["" if number in tags else cell for number, cell in enumerate(cells)]
        languages = known_languages(names)
        asked = data.source or not languages or place < 5
        if (asked and named_sides(names, data, path)) or (place == 0 and languages[1:]):
            header = line, cells
            break
    line, names = header or (rows[0][0], [])
    return replace(layout, first=line, names=names, width=max(len(names), layout.width))


def _flaw(batch: Batch, row: int) -> str:
    """Training can skip a bad row. Broken quotes or JSON, as in a file cut short, are an error."""
    if (fault := batch.faults.get(row, "")) not in ("", UNDECODABLE) and TOO_WIDE not in fault:
        raise batch.error(row, fault)
    return fault


def flattened(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Hugging Face has the languages in one object, whose keys count as the record's own."""
    inner = (cell for cell in cells.values() if isinstance(cell, dict))
    flat = {key: value for cell in inner for key, value in cell.items()}
    for name, cell in cells.items():
        if not isinstance(cell, dict) and (cell is not None or name not in flat):
            flat[name] = cell
    return flat


def _records(batch: Batch) -> Iterator[Mapping[str, Any]]:
    for _, *cells in zip(batch.lines, *map(cells_of, batch.columns), strict=True):
        yield flattened(dict(zip(batch.names, cells, strict=True)))


def _decoded(value: Any) -> Any:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _text(value: Any) -> str:
    return value if isinstance(value := _decoded(value), str) else as_text(value)


def _pair(line: int, cells: Sequence[Any], flaw: str, lists: Sequence[int]) -> Pair:
    source, *targets = cells
    if lists:
        targets = []
        for place, cell in enumerate(cells[1:], 1):
            if place in lists and isinstance(members := literal(cell), list):
                targets += [each for each in members if each not in targets[:1]]
            else:
                targets.append(cell)
    nested = any(isinstance(cell, list | dict) for cell in (source, *targets))
    return Pair(line, _text(source), list(map(_text, targets)), flaw or "a list, not text" * nested)


def _part(reader: TableReader, columns: Columns, rows: Callable[[], Rows], unit: str) -> Part:
    """A row in the other direction is turned round, and one in other languages is left out."""
    count, others, wanted = len(columns.texts), Counter[str](), columns.languages

    @cache
    def way(*found: str) -> int:
        """Return 1 for the wanted languages, -1 for those in the other order, and else 0."""
        fits = (all(map(matching, wanted, ([name] for name in found[::n]))) and n for n in (1, -1))
        return next(filter(None, fits), 0)

    def pairs() -> Iterator[Pair]:
        others.clear()
        total = 0
        for line, cells, flaw in rows():
            total += 1
            if columns.tags and not flaw:
                if not (step := way(*(found := row_languages(cells[count:])))):
                    others["-".join(found)] += 1
                    continue
                cells = cells[:count] if step > 0 else cells[1::-1]
            if len(cells) == 2 and type(cells[0]) is type(cells[1]) is str and not columns.lists:
                yield Pair(line, cells[0], cells[1], flaw)
            else:
                yield _pair(line, cells[:count], flaw, columns.lists)
        if total == others.total() > 0:
            raise UsageError(
                f"{reader.path} has no row in {wanted[0]} and {wanted[1]}. It has: "
                f"{some(list(others))}. Name two of those with data.source and data.target."
            )

    def warnings() -> list[str]:
        told = f"{reader.path}: left out {others.total():,} rows in other languages: "
        return reader.warnings() + [f"{told}{some(list(others))}."] * bool(others)

    return Part([reader.path], wanted, pairs, columns.reading, unit, warnings)


def _delimited(reader: TableReader, layout: Layout, data: ParallelData) -> Part:
    reader.layout = layout = _with_header(layout, data, reader.path)
    names = layout.names + [""] * (layout.width - len(layout.names))
    top = [cells for line, cells in layout.head.items() if line >= layout.first + any(names)]
    columns = Head(reader.path, names, _transposed(top, layout.width), data, True).choose()

    def rows() -> Rows:
        for batch in reader.batches():
            chosen = (cells_of(batch.columns[n]) for n in columns.texts + columns.tags)
            numbered = zip(batch.lines.tolist(), zip(*chosen, strict=True), strict=True)
            yield from ((line, cells, _flaw(batch, n)) for n, (line, cells) in enumerate(numbered))

    return _part(reader, columns, rows, "line")


def table(path: Path, data: ParallelData) -> Part:
    wanted = [each for each in (data.source, data.target) if each] or SIDES
    reader = TableReader(path, wanted, data.encoding, False, SEPARATORS, prose=True)
    if reader.layout:
        return _delimited(reader, reader.layout, data)
    first = next(reader.batches())
    top = list(islice(_records(first), LOOKED_AT))
    names = list({key: None for each in top for key in each})
    cells = [[_decoded(each.get(name)) for each in top] for name in names]
    columns = Head(path, names, cells, data, False).choose()
    keys = [names[number] for number in columns.texts + columns.tags]

    def rows() -> Rows:
        for batch in reader.batches():
            for row, flat in enumerate(_records(batch)):
                if (flaw := _flaw(batch, row)) or any(map(as_text, flat.values())):
                    yield int(batch.lines[row]), list(map(flat.get, keys)), flaw

    return _part(reader, columns, rows, first.unit)
