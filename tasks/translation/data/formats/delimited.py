"""CSV, TSV and their kin, with or without a header.

Unlike the core's readers of tables, this one streams, so a corpus may be larger than memory, and it
keeps the quotes of sentences in tab-separated text.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from raytrain.data.formats import UNCLOSED_QUOTE
from raytrain.data.lines import stream_lines
from raytrain.data.tables import HEADER_WITHIN, as_text
from raytrain.data.text import MAX_LINE, open_bytes
from raytrain.errors import UsageError, quote

from ...config import ParallelData
from ..languages import SIDES, code, script
from .part import Pair, Part, find_sides, known_languages, languages_of, require_sides

SEPARATORS = ("\t", " ||| ", ",", ";", "|")
LOOKED_AT = 1000
"""Lines from which the layout is told."""
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    """Whether quotes enclose cells. In tab-separated corpora they are mostly the sentence's own."""

    def records(self, lines: Iterable[str], path: Path) -> Iterator[Record]:
        if self.quoted:
            yield from self._parsed(lines, path)
            return
        for number, line in enumerate(lines, 1):
            cells = line.split(self.separator)
            yield number, [_unquoted(cell) for cell in cells] if '""' in line else cells

    def _parsed(self, lines: Iterable[str], path: Path) -> Iterator[Record]:
        taken: list[str] = []

        def feed() -> Iterator[str]:
            for line in lines:
                taken.append(line.replace("\r", " ") + "\n")
                yield taken[-1]

        csv.field_size_limit(MAX_LINE)
        reader = partial(csv.reader, delimiter=self.separator, skipinitialspace=True)
        number = 1
        try:
            for cells in reader(feed()):
                if len(taken) > 1:  # a cell with line breaks, or a stray quote that swallows rows
                    list(reader(taken, strict=True))
                yield number, cells
                number += len(taken)
                taken.clear()
        except csv.Error:
            raise UsageError(f"{path}, line {number}: {UNCLOSED_QUOTE}.") from None


def _unquoted(cell: str) -> str:
    """Doubled quotes within enclosing ones are a spreadsheet's, and no sentence's."""
    match = _QUOTED.fullmatch(cell) if '""' in cell else None
    return match[1].replace('""', '"') if match else cell


def _quotes_enclose(lines: list[str]) -> bool:
    """Whether tab-separated text has quotes that only a CSV writer would have put there."""
    text = "\n".join(lines)
    cell = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)"(?![^\t\n])')
    inside, outside = cell.findall(text), cell.sub("", text)
    if not inside or '"' in outside.rpartition("\n")[0]:
        return False
    has_need = any(re.search('["\t\n]', each) for each in inside)
    for_commas = "," not in outside and all("," in each for each in inside)
    return has_need or for_commas or not re.search(r"[^\W\d]", outside)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _sample(lines: list[str], dialect: Dialect, path: Path) -> list[Record]:
    records = []
    with suppress(UsageError):  # the sample may end within a cell, or the dialect be wrong
        for number, cells in dialect.records(lines, path):
            if _filled(cells):
                records.append((number, [as_text(cell) for cell in cells]))
    return records


def _usual_width(records: list[Record]) -> tuple[int, float]:
    """Return the commonest number of cells in a row of pairs, and the share of rows with it."""
    widths = Counter(len(cells) for _, cells in records if _filled(cells) > 1)
    width, rows = widths.most_common(1)[0] if widths else (0, 0)
    return width, rows / max(1, len(records))


def _dialect(lines: list[str], path: Path) -> tuple[Dialect, list[Record]]:
    options = []
    for separator in SEPARATORS:
        quoted = _quotes_enclose(lines) if separator == "\t" else len(separator) == 1
        dialect = Dialect(separator, quoted)
        records = _sample(lines, dialect, path)
        share = _usual_width(records)[1]
        if separator in SEPARATORS[:2] and share >= 0.5:  # sentences have commas, and hardly these
            return dialect, records
        options.append((share, dialect, records))
    share, dialect, records = max(options, key=lambda option: option[0])
    if share < 0.5:
        for _ in Dialect(",", True).records(lines if ".csv" in path.name.lower() else [], path):
            pass  # a broken quote is the likelier cause, and raises its own error
        raise UsageError(
            f"{path} does not have a pair of sentences on most lines, divided by a tab, a comma "
            "or a semicolon. For files with one language each, give their folder as data.path."
        )
    return dialect, records


def _header(records: list[Record], data: ParallelData, path: Path) -> Record | None:
    """The first row of several cells, if it names languages, or a later one with both sides."""
    rows = [record for record in records[:HEADER_WITHIN] if _filled(record[1]) > 1]
    for place, (number, cells) in enumerate(rows):
        asked = data.source or not known_languages(cells) or place < 5
        if asked and find_sides(cells, data, path):
            return number, cells
        if place == 0 and len(known_languages(cells)) >= 2:
            return number, cells
    return None


def _by_position(records: list[Record], data: ParallelData, path: Path) -> tuple[int, int]:
    """Take the first two columns of text, in the order that the file's name or scripts show."""
    width = _usual_width(records)[0]
    columns = list(zip(*(cells for _, cells in records if len(cells) == width), strict=True))
    texts = [
        number
        for number, column in enumerate(columns)
        if 2 * sum(bool(re.search(r"[^\W\d_]", cell)) for cell in column) > len(column)
    ]
    first, second, *_ = texts if len(texts) > 1 else range(width)
    wanted = [code(data.source or ""), code(data.target or "")]
    chinese = [script(columns[number]) == "han" for number in (first, second)]
    named = [code(word) for word in re.split(r"[\W_]+", path.name) if word]
    if "zh" in wanted and sum(chinese) == 1:
        swapped = chinese.index(True) != wanted.index("zh")
    else:
        swapped = all(wanted) and [each for each in named if each in wanted] == wanted[::-1]
    return (second, first) if swapped else (first, second)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: tuple[int, int]
    width: int
    first_line: int
    header: list[str] | None = None

    def pairs(self, lines: Iterable[str], path: Path) -> Iterator[Pair]:
        source, target = self.columns
        names = self.header and (self.header[source], self.header[target])
        for number, cells in self.dialect.records(lines, path):
            if number < self.first_line:
                continue
            if len(cells) < self.width:
                cells += [""] * (self.width - len(cells))
            one, other = cells[source], cells[target]
            if not (one.strip() and other.strip()):
                filled = _filled(cells)
                if not filled or (filled == 1 and cells[0].startswith(("#", "```"))):
                    continue
            if names and (one.strip(), other.strip()) == names:
                continue  # joined files repeat it
            extra = len(cells) > self.width and _filled(cells[self.width :])
            flaw = f"{len(cells)} cells, where rows have {self.width}" if extra else ""
            yield Pair(number, one, other, flaw)


def delimited(path: Path, data: ParallelData) -> Part:
    with open_bytes(path) as file:
        head = file.read(1 << 16)
    newline = "\r" if b"\r" in head and b"\n" not in head else "\n"  # as a Mac's Excel may save
    with closing(stream_lines(path, data.encoding, newline)) as stream:
        lines = list(islice(stream, LOOKED_AT))
    dialect, records = _dialect(lines, path)
    width = _usual_width(records)[0]
    first_line = next(number for number, cells in records if _filled(cells) > 1)
    layout = Layout(dialect, (0, 1), width, first_line)
    sides = SIDES
    if header := _header(records, data, path):
        number, names = header
        layout = replace(layout, width=len(names), first_line=number + 1, header=names)
    if data.columns:
        if max(data.columns) > layout.width:
            raise UsageError(f"data.columns: {path} has only {layout.width} columns.")
        columns = data.columns[0] - 1, data.columns[1] - 1
    elif header:
        sides = require_sides(names, data, path)
        if twice := [name for name in sides if names.count(name) > 1]:
            raise UsageError(f"{path}, line {number}: there are two {twice[0]!r} columns.")
        columns = names.index(sides[0]), names.index(sides[1])
    else:
        columns = _by_position(records, data, path)
    layout = replace(layout, columns=columns)
    reading = f"columns {columns[0] + 1} and {columns[1] + 1}"
    if header:
        reading += f" ({' and '.join(quote(names[column], 40) for column in columns)})"
    else:
        reading += ", with no header (data.columns picks others)"
    return Part(
        [path],
        languages_of(sides, data),
        lambda: layout.pairs(stream_lines(path, data.encoding, newline), path),
        reading,
    )
