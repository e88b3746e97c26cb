"""Reading a table of millions of rows as Arrow columns, whether or not it has a header.

It makes no Python object for a cell, as `tables` does, and also takes `::` and blanks between them.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data.formats import UNCLOSED_QUOTE, is_json, is_parquet, reading_parquet
from raytrain.data.tables import HEADER_WITHIN, as_text, column_name, read_table, split_cells
from raytrain.data.text import MAX_LINE, read_text, too_long
from raytrain.errors import UsageError

MAX_BYTES = 2 << 30
MAX_COLUMNS = 1000
SEPARATORS = ("\t", "::", ",", ";", "|", " ")
"""In order of preference. A space stands for any run of blanks."""
SAMPLE_LINES = 200
BLOCK = 1 << 22
"""Characters that are split at once."""
BLANKS = " \t\n\u00a0\u2009\u202f\u3000\u200b\ufeff"

Numbers = NDArray[np.int64]
Block = tuple[pa.ListArray, Numbers]
"""The cells of some rows, and the rows' line numbers."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str] | None
    """The header, as it is written."""
    columns: list[pa.ChunkedArray]
    """Trimmed text, where an absent cell is empty. Parquet's columns keep their types."""
    lines: Numbers
    unit: str = "line"
    above: int = 0
    """Lines with text that were passed over above the table."""
    nested: Mapping[int, int] = field(default_factory=dict)
    """By column, the first row with a JSON list or object. Such cells hold their JSON text."""

    def error(self, row: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {self.unit} {self.lines[row]}: {problem}")


@dataclass(frozen=True)
class _Layout:
    separator: str
    first: int
    """Index of the line that holds the header, or else the first row."""
    names: list[str] | None


def plain_name(cell: str) -> str:
    """Return `column_name`, less the type of a cell like `user_id:token`."""
    return column_name(re.sub(r"(?i):\s*(token|float)(_seq)?\s*$", "", cell))


def as_texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column as trimmed text, in which 7.0 is `7` and an absent cell is empty."""
    if pa.types.is_floating(column.type):
        return pa.chunked_array([list(map(as_text, column.to_pylist()))], pa.string())
    return pc.utf8_trim(column.cast(pa.string()), BLANKS).fill_null("")


def read_sheet(
    path: Path, expected: Collection[str], header: bool | None = None, encoding: str | None = None
) -> Sheet:
    """Read delimited text, Parquet or JSON records, telling which from the contents.

    Unless `header` says, a header is a line that has `expected` names, or that has no digit above
    a column in which every cell has one.
    """
    if is_parquet(path):
        sheet = _parquet(path)
    elif is_json(text := read_text(path, MAX_BYTES, encoding), path):
        sheet = _json(path, encoding)
    else:
        sheet = _delimited(text, path, expected, header)
    if not len(sheet.lines):
        raise UsageError(f"{path} has no rows.")
    return sheet


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    with reading_parquet(path):
        table = pq.ParquetFile(path).read()
    table = table.select([n for n, name in enumerate(table.column_names) if name[:2] != "__"])
    return Sheet(path, table.column_names, table.columns, np.arange(1, len(table) + 1), "row")


def _json(path: Path, encoding: str | None) -> Sheet:
    table = read_table(path, (), encoding)
    _check_width(len(table.columns), path)
    columns = []
    nested: dict[int, int] = {}
    for column, name in enumerate(table.columns):
        cells = [row.cells.get(name) for row in table.rows]
        for row, cell in enumerate(cells):
            if isinstance(cell, list | dict):
                nested.setdefault(column, row)
                cells[row] = json.dumps(cell, ensure_ascii=False)
        columns.append(pa.chunked_array([list(map(as_text, cells))], pa.string()))
    lines = np.array([int(row.place.split()[1]) for row in table.rows])
    return Sheet(path, table.columns, columns, lines, table.rows[0].place.split()[0], nested=nested)


def _check_width(width: int, path: Path) -> None:
    if width > MAX_COLUMNS:
        raise UsageError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")


def _lines(text: str, start: int = 0) -> Iterator[str]:
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        start = end


def _cells(line: str, separator: str) -> list[str]:
    """Split one line, and drop the empty cells at its end."""
    if separator == "::":
        cells = line.split(separator)
    else:
        cells = split_cells(line.replace("\t", " ") if separator == " " else line, separator)
    cells = [cell.strip(BLANKS) for cell in cells[: MAX_COLUMNS + 1]]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _named_layout(head: dict[int, str], expected: Collection[str]) -> _Layout | None:
    """Find the line with the most expected names, if it is as wide as the rows below it."""
    best, most = None, (0, 0)
    for separator in SEPARATORS:
        rows = {number: _cells(line, separator) for number, line in head.items()}
        usual = Counter(map(len, rows.values())).most_common(1)[0][0]
        widths_above: set[int] = set()
        for number, cells in islice(rows.items(), HEADER_WITHIN):
            known = len({plain_name(cell) for cell in cells} & set(expected))
            filled = sum(map(bool, cells))
            # A title such as "Ratings by user and item" has known words, too.
            prose = separator == " " and (len(cells) != usual or _separator(head) != " ")
            lone = known == 1 and any(cell[:1].isdigit() for cell in cells)
            # One known word below a row of the same width is an id, like `book`.
            late = known == 1 and len(cells) in widths_above
            if not head[number].startswith("# "):
                widths_above.add(len(cells))
            if known and filled > 1 and not (prose or lone or late) and (known, filled) > most:
                best, most = _Layout(separator, number, cells), (known, filled)
    return best


def _separator(head: dict[int, str]) -> str:
    """Choose the sign that splits most lines, and of those the one that makes the most cells."""

    def merit(separator: str) -> tuple[bool, bool, int]:
        widths = [len(_cells(line, separator)) for line in head.values()]
        usual = 2 * sum(width > 1 for width in widths) > len(widths)
        return usual, usual and separator != " ", Counter(widths).most_common(1)[0][0]

    return max(SEPARATORS, key=merit)


def _find_layout(head: dict[int, str], expected: Collection[str], header: bool | None) -> _Layout:
    if header is not False and (layout := _named_layout(head, expected)):
        return layout
    separator = _separator(head)
    rows = {number: _cells(line, separator) for number, line in head.items()}
    usual = Counter(map(len, rows.values())).most_common(1)[0][0]

    def has_digit(text: str) -> bool:
        return any(map(str.isdigit, text))

    def is_title(cells: list[str]) -> bool:
        return len(cells) != usual and (len(cells) < 2 or not has_digit(cells[0]))

    first = next(number for number, cells in rows.items() if not is_title(cells))
    if header is None:
        below = [cells for number, cells in rows.items() if number > first and len(cells) == usual]
        numbered = any(all(map(has_digit, column)) for column in zip(*below, strict=True))
        header = numbered and not any(map(has_digit, rows[first]))
    return _Layout(separator, first, rows[first] if header else None)


def _plain_blocks(text: str, start: int, line: int, separator: str, path: Path) -> Iterator[Block]:
    while start < len(text):
        end = text.find("\n", start + BLOCK) + 1 or len(text)
        block = pa.array([text[start:end].removesuffix("\n")], pa.large_string())
        lines = pc.split_pattern(block, "\n").flatten()
        if (long := pc.index(pc.greater(pc.utf8_length(lines), MAX_LINE), True).as_py()) >= 0:
            raise too_long(path, line + long)
        lines = lines.cast(pa.string())
        if separator == " ":
            cells = pc.utf8_split_whitespace(pc.utf8_trim(lines, BLANKS))
        else:
            cells = pc.split_pattern(lines, separator)
        yield cells, np.arange(line, line + len(lines))
        start, line = end, line + len(lines)


def _quoted_blocks(text: str, start: int, line: int, separator: str, path: Path) -> Iterator[Block]:
    def records() -> Iterator[tuple[list[str], int]]:
        # Blanks after a closing quote would fail the strict reading that catches an open one.
        closing = re.compile(rf'(?<=[^"{separator}])" +(?=[{separator}\n]|$)')
        lines: Iterable[str] = _lines(text, start)
        if separator != " " and '" ' in text:
            lines = (closing.sub('"', each) for each in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        number = line
        try:
            for cells in reader:
                yield cells, number
                number = line + reader.line_num
        except csv.Error:
            raise UsageError(
                f"{path}, line {number}: {UNCLOSED_QUOTE}, or a cell is over the limit of "
                f"{MAX_LINE:,} characters."
            ) from None

    rest = records()
    while block := list(islice(rest, 1 << 16)):
        cells, numbers = zip(*block, strict=True)
        yield pa.array(cells, pa.list_(pa.string())), np.array(numbers)


def _blocks(text: str, start: int, line: int, separator: str, path: Path) -> Iterator[Block]:
    """Arrow splits ten times as fast as the csv module, but knows no quotes."""
    quoted = separator != "::" and '"' in text
    if quoted and separator == "\t":  # such text often has quotes of its own inside cells
        quoted = bool(re.search(r'(?m)(^|\t) *"([^"]|"")*" *(\t|$)', text))
    return (_quoted_blocks if quoted else _plain_blocks)(text, start, line, separator, path)


def _to_columns(
    block: Block, width: int, layout: _Layout, path: Path
) -> tuple[list[pa.Array], Numbers]:
    """Pad short rows. Drop empty ones, comments and repeats of the header."""
    rows, lines = block
    offsets = rows.offsets.to_numpy()
    sizes = np.diff(offsets)
    cells = pa.concat_arrays([pc.utf8_trim(rows.flatten(), BLANKS), pa.array([""])])
    before = np.append(0, np.cumsum(pc.binary_length(cells).to_numpy() > 0))
    filled = before[offsets[1:]] - before[offsets[:-1]]
    within = before[offsets[:-1] + np.minimum(sizes, width)] - before[offsets[:-1]]
    columns = [cells.take(np.where(n < sizes, offsets[:-1] + n, offsets[-1])) for n in range(width)]

    def flags(array: pa.Array) -> NDArray[np.bool_]:
        return np.asarray(array.to_numpy(zero_copy_only=False))

    comment = flags(pc.starts_with(columns[0], "# ")) | (
        flags(pc.starts_with(columns[0], "#")) & (filled == 1)
    )
    keep = (filled > 0) & ~comment
    if layout.names:
        repeats = [flags(pc.equal(*pair)) for pair in zip(columns, layout.names, strict=False)]
        keep &= ~np.all(repeats, axis=0)
    if len(wide := np.flatnonzero(keep & (filled > within))):
        raise UsageError(
            f"{path}, line {lines[wide[0]]}: {sizes[wide[0]]} cells in a table of {width} columns. "
            f"Put quotes around text that contains {layout.separator!r}."
        )
    return [column.filter(pa.array(keep)) for column in columns], lines[keep]


def _head(lines: Sequence[str], path: Path) -> dict[int, str]:
    """Return the lines that hold something, by index."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise too_long(path, number)
    filled = (pair for pair in enumerate(lines) if pair[1].strip(BLANKS + ',;|:"'))
    head = {number: line.rstrip("\n")[:20_000] for number, line in islice(filled, SAMPLE_LINES)}
    if not head:
        raise UsageError(f"{path} has no rows.")
    return head


def _delimited(text: str, path: Path, expected: Collection[str], header: bool | None) -> Sheet:
    csv.field_size_limit(MAX_LINE)
    lines = list(islice(_lines(text), 5 * SAMPLE_LINES))
    head = _head(lines, path)
    layout = _find_layout(head, expected, header)
    if layout.names:
        width = len(layout.names)
    else:
        below = (line for number, line in head.items() if number >= layout.first)
        width = Counter(len(_cells(line, layout.separator)) for line in below).most_common(1)[0][0]
    _check_width(width, path)
    skip = layout.first + bool(layout.names)
    blocks = _blocks(text, sum(map(len, lines[:skip])), skip + 1, layout.separator, path)
    parts = [_to_columns(block, width, layout, path) for block in blocks]
    columns = [pa.chunked_array([p[0][n] for p in parts], pa.string()) for n in range(width)]
    numbers = np.concatenate([np.zeros(0, np.int64), *(part[1] for part in parts)])
    return Sheet(path, layout.names, columns, numbers, above=sum(n < layout.first for n in head))
