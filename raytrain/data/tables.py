"""Reading a table from CSV, TSV, JSON, JSON lines or Parquet, as people really save them.

The table is held whole, as rows of Python values, which may be lists, and text has a header.
`columns` reads tables that are too long for that.
"""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.data.formats import UNCLOSED_QUOTE, is_json, is_parquet, json_fault, reading_parquet
from raytrain.data.text import MAX_LINE, read_text, split_lines
from raytrain.errors import UsageError, quote

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
MAX_BYTES = 1 << 30
HEADER_WITHIN = 50
"""Lines that may come above the header."""
SEPARATORS = "\t,;|"
UNCLOSED = [f"{UNCLOSED_QUOTE}."]
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
"""What programs and people write for an absent value, in lower case."""


@dataclass(frozen=True)
class Row:
    place: str
    """Such as "line 7", for messages."""
    cells: Mapping[str, Any]
    fault: str | None = None
    """Why a lenient reading could not make out the row, which then has no cells."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    """Names in the form that `column_name` gives."""
    rows: list[Row]

    def find(self, *names: str) -> str | None:
        """Return the first of these columns that the table has."""
        return next((name for name in names if name in self.columns), None)

    def require(self, *names: str) -> str:
        if (found := self.find(*names)) is None:
            raise UsageError(f"{self.path} has no {names[0]!r} column. {self.column_list()}")
        return found

    def column_list(self) -> str:
        return f"Its columns are: {', '.join(name[:40] for name in self.columns[:30])}."

    def error(self, row: Row, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {row.place}: {problem}")


def is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not name.startswith((".", "~$"))


def column_name(text: object) -> str:
    """`Video ID`, `videoId` and `video-id` are all `video_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", str(text)))
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def names_in(line: str) -> set[str]:
    """Return the column names that a line would give as a header, whatever its separator."""
    return set(map(column_name, re.split(rf"[{SEPARATORS}\r]", line)))


def as_text(value: Any) -> str:
    """Return a cell as trimmed text, the same from every format. An absent one is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    # JSON can spell half a surrogate pair, which no file can hold.
    text = str(value).encode(errors="replace").decode()
    return text.strip().strip("\0\u200b\ufeff").strip()


def read_table(
    path: Path, expected: Collection[str], encoding: str | None = None, *, lenient: bool = False
) -> Table:
    """Read a table, telling its format from its contents.

    In delimited text, the header is the line that has the most of the `expected` column names.
    A `lenient` reading keeps what needs an answer in its place: malformed rows, and empty records.
    """
    if is_parquet(path):
        table = _from_records(path, _parquet(path), lenient)
    elif is_json(text := read_text(path, MAX_BYTES, encoding), path):
        table = _from_records(path, (_json_or_lines if lenient else _json)(text, path), lenient)
    else:
        table = _delimited(split_lines(text, path), path, expected, lenient)
    if not table.rows:
        raise UsageError(f"{path} has no rows.")
    if faulty := next((row for row in table.rows if row.fault and not lenient), None):
        raise table.error(faulty, faulty.fault or "")
    return table


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet as pq

    with reading_parquet(path):
        records = pq.ParquetFile(path).read().to_pylist()
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _json(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the records of an array, of an object around one, or of one object after another."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*")
    values: list[tuple[int, Any]] = []
    line, position = 1, 0
    while (match := gap.match(text, position)) and (start := match.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise UsageError(f"{path}, {where}: {json_fault(error)}") from None
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{path}, line {line}: {json_fault(error)}") from None
        values.append((line, value))
        line += text.count("\n", start, position)
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict):
            lists = [
                v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)
            ]
            whole = lists[0] if len(lists) == 1 else whole
        if isinstance(whole, list):
            return ((f"record {number}", record) for number, record in enumerate(whole, 1))
    return ((f"line {line}", value) for line, value in values)


def _json_line(line: str) -> Any:
    try:
        return json.loads(line.strip("\ufeff, \t"), strict=False)
    except (RecursionError, ValueError) as error:
        return ValueError(json_fault(error))


def _json_or_lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Where most lines are whole objects, any other line yields its error in place of a record."""
    try:
        return _json(text, path)
    except UsageError:
        if text.lstrip().startswith("["):
            raise
        lines = enumerate(split_lines(text, path), 1)
        records = [(f"line {number}", _json_line(line)) for number, line in lines if line.strip()]
        if 2 * sum(isinstance(record, dict) for _, record in records) < len(records):
            raise
        return iter(records)


def _from_records(path: Path, records: Iterator[tuple[str, Any]], lenient: bool) -> Table:
    names: dict[str, str] = {}
    rows = []
    for place, record in records:
        if record is not None and not isinstance(record, dict):
            other = f"expected an object, and found {quote(record)}."
            rows.append(Row(place, {}, str(record) if isinstance(record, ValueError) else other))
            continue
        cells = {}
        for key, value in (record or {}).items():
            if isinstance(value, str) and len(value) > MAX_LINE:
                raise UsageError(
                    f"{path}, {place}: {quote(key)} is over the limit of {MAX_LINE:,} characters."
                )
            cells[names.get(key) or names.setdefault(key, column_name(key))] = value
        if lenient or any(map(as_text, cells.values())):
            rows.append(Row(place, cells))
    return Table(path, list(dict.fromkeys(names.values())), rows)


def split_cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """Return the header's line and separator: most known names, then most names, then first."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        number, sign = candidate
        names = set(map(column_name, split_cells(lines[number], sign))) - {""}
        return len(names & set(expected)), len(names)

    filled = (number for number, line in enumerate(lines) if line.strip(SEPARATORS + ' "'))
    numbers = list(islice(filled, HEADER_WITHIN)) or [0]
    return max(((number, sign) for number in numbers for sign in SEPARATORS), key=merit)


def _parse(
    lines: list[str], first: int, separator: str, **dialect: Any
) -> tuple[list[tuple[int, list[str]]], int | None]:
    """Return the records from index `first` with their line numbers, and the line of any error."""
    source = (lines[index] + "\n" for index in range(first, len(lines)))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, **dialect)
    records, number = [], first + 1
    try:
        for cells in reader:
            records.append((number, cells))
            number = first + reader.line_num + 1
    except csv.Error:
        return records, number
    return records, None


def _records(
    lines: list[str], first: int, separator: str, path: Path, lenient: bool
) -> list[tuple[int, list[str]]]:
    """Return the header and the rows. In a lenient reading, an unclosed quote's row is UNCLOSED."""
    records, broken = _parse(lines, first, separator, strict=True)
    if broken is None:
        return records
    # Blanks after a closing quote, or tab-separated text with quotes of its own, are safe to read
    # as long as no quote swallows the end of its line.
    for quoting in [csv.QUOTE_MINIMAL, *([csv.QUOTE_NONE] if separator == "\t" else [])]:
        loose, failed = _parse(lines, first, separator, quoting=quoting)
        if failed is None and not any("\n" in cell for _, cells in loose for cell in cells):
            return loose
    if not lenient or not records:
        raise UsageError(f"{path}, line {broken}: {UNCLOSED[0]}")
    while broken is not None:
        rest, after = _parse(lines, broken, separator, strict=True)
        records += [(broken, UNCLOSED), *rest]
        broken = after
    return records


def _delimited(lines: list[str], path: Path, expected: Collection[str], lenient: bool) -> Table:
    csv.field_size_limit(MAX_LINE)
    first, separator = _find_header(lines, expected)
    (_, header), *records = _records(lines, first, separator, path, lenient)
    names = [column_name(cell) for cell in header]
    table = Table(path, [name for name in names if name], [])
    if not table.columns:
        return table
    for name in expected:
        if names.count(name) > 1:
            raise UsageError(f"{path}, line {first + 1}: there are two {name!r} columns.")
    for number, cells in records:
        if cells is UNCLOSED:
            table.rows.append(Row(f"line {number}", {}, UNCLOSED[0]))
            continue
        cells = [as_text(cell) for cell in cells]
        filled = [cell for cell in cells if cell]
        comment = len(filled) == 1 < len(table.columns) and cells[0].startswith("#")
        repeated_header = (
            bool(cells)
            and column_name(cells[0]) == names[0]
            and ([column_name(cell) for cell in cells] == names)
        )
        if lenient:  # a row that is dropped would shift all later answers, so these need more
            comment = comment and bool(re.match(r"#+(\s|$)", cells[0]))
            repeated_header = repeated_header and len(names) > 1
        if not filled or comment or repeated_header:
            continue
        row = Row(f"line {number}", {n: cell for n, cell in zip(names, cells, strict=False) if n})
        if any(cells[len(names) :]):
            remedy = f"Put quotes around text that contains {separator!r}."
            row = Row(row.place, {}, f"{len(cells)} cells under a header of {len(names)}. {remedy}")
        table.rows.append(row)
    return table
