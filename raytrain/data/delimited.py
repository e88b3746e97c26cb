"""The table reader's delimited text: finding its separator and header, and parsing its blocks."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import ArrayLike

from raytrain.data.header import column_name
from raytrain.data.text import MAX_LINE, UNDECODABLE, mended, too_long, undecodable
from raytrain.data.values import BLANKS
from raytrain.errors import UsageError

SEPARATORS = ("\t", ",", ";", "|")
"""In order of preference. A task may add longer ones, and a space for any run of blanks."""
BLOCK = MAX_LINE
"""Characters that are parsed at once. No more than a line's limit, so only the last can pass it."""
HEAD, HEADER_WITHIN = 1000, 50
"""Lines from which the layout is told, and rows among which the header is."""
UNCLOSED_QUOTE = "a quote opens here and is not closed properly"
TOO_WIDE = "Put quotes around text that contains"
_ENCLOSED = re.compile(r'(?<![^\t\n]) *"((?:[^"]++|"")*+)" *(?![^\t\n])')
Rows = dict[int, list[str]]
"""Cells, by line."""
Chunk = tuple[list[str], list[pa.Array], ArrayLike, dict[int, str]]
"""Names, columns, the rows' numbers, and the faults of rows by their index."""


@dataclass(frozen=True)
class Layout:
    separator: str
    prose: bool
    """Whether cells are sentences, whose quotes and carriage returns may be their own."""
    head: Rows
    """The first rows that hold something, without the empty cells at their ends."""
    ends: dict[int, int]
    """The line after each of those, which may have line breaks in their cells."""
    first: int
    """The line of the header, or else of the first row."""
    names: list[str]
    width: int
    ragged: bool = False
    """Whether rows have any length. The second column then lists all cells after the first."""


def _read_block(file: IO[str], path: Path, line: int) -> str:
    """Return whole lines, each ended by `\\n`. `line` is the number of the first."""
    block = file.read(BLOCK) + file.readline(MAX_LINE + 3)
    if '"' in block and block.count('"') % 2:  # it may end within a cell
        for more in islice(iter(partial(file.readline, MAX_LINE + 3), ""), HEAD):
            block += more
            if more.count('"') % 2 or len(block) > 4 * MAX_LINE:
                break
    if len(block) - block.rfind("\n", 0, -1) > MAX_LINE + 2:
        raise too_long(path, line + block.count("\n", 0, -1))
    block = block.replace("\r\n", "\n").replace("\r", " ") if "\r" in block else block
    return block + "\n" if block[-1:] not in ("", "\n") else block


def _quoted(text: str, separator: str, prose: bool) -> bool:
    """Whether quotes enclose cells. Between tabs, they do if a CSV writer can have put them."""
    if separator != "\t" or '"' not in text:
        return len(separator) == 1 and '"' in text
    if prose and text[: text.index('"')].rstrip(" ")[-1:] not in ("", "\t", "\n"):
        return False  # the first is within a sentence, which spares the search
    outside = _ENCLOSED.sub("", text)
    if not prose or '"' in outside:
        return not prose and not re.search(r'(?<![^\t\n]) *"', outside)
    inside = _ENCLOSED.findall(text)
    needed = any(re.search('["\t\n]', each) for each in inside)
    for_commas = "," not in outside and all("," in each for each in inside)
    return needed or for_commas or not re.search(r"[^\W\d]", outside)


def split_records(
    block: str, line: int, separator: str, quoted: bool, rest: Callable[[], str], width: int = 0
) -> Iterator[tuple[int, int, list[str] | None]]:
    """Yield each record's line, the line after it, and its cells. A broken one has none."""
    lines, taken = deque(io.StringIO(block, newline="\n")), list[str]()
    parse = partial(csv.reader, delimiter=separator[0], skipinitialspace=True)

    def more() -> str:
        taken.append(lines.popleft() if lines else rest())
        return taken[-1]

    def enclosed(text: str) -> list[str] | None:
        with suppress(csv.Error):
            cells = next(parse(chain([text], islice(iter(more, ""), MAX_LINE)), strict=True))
            if not 0 < width < len(cells) or f'\\"{separator}' not in text:  # as in "7\", red"
                return cells
        lines.extendleft(filter(None, reversed(taken)))  # an open quote swallows no other row
        taken.clear()
        with suppress(csv.Error):
            return next(parse([text], strict=True, escapechar="\\"))
        with suppress(csv.Error):
            return None if (cells := next(parse([text])))[-1].endswith("\n") else cells
        return None

    while lines:
        if '"' not in (text := lines.popleft()):
            cells: list[str] | None = text.split(None if separator == " " else separator)
        elif quoted:
            cells = enclosed(text.replace("\t", " ") if separator == " " else text)
        else:  # doubled quotes within enclosing ones are a spreadsheet's, and no sentence's
            found = ((c, '""' in c and _ENCLOSED.fullmatch(c)) for c in text[:-1].split(separator))
            cells = [match[1].replace('""', '"') if match else cell for cell, match in found]
        yield line, (line := line + 1 + len(taken)), cells and [c.strip(BLANKS) for c in cells]
        taken.clear()


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)]


def _usual(rows: Rows) -> tuple[int, float]:
    """Return the commonest number of cells and its share of the rows, if most have several."""
    widths = Counter(len(cells) for cells in rows.values() if cells[1:])
    if 2 * widths.total() < max(1, len(rows)):
        return 1, 0
    width = max(widths, key=lambda each: (widths[each], each))
    return width, widths[width] / len(rows)


def _merit(separator: str, rows: Rows) -> tuple[int, float, int]:
    """Text has blanks of its own, then commas, and hardly any tabs or longer separators."""
    width, share = _usual(rows)
    rarity = 1 + (separator != " ") + (separator == "\t" or len(separator) > 1)
    return rarity * (width > 1), round(share, 1), width


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _named(rows: Rows, expected: Collection[str], sure: bool) -> tuple[int, bool, int, int]:
    """Rank the likeliest header: its expected names, whether it fits, its width and -line."""
    usual, above, best = _usual(rows)[0], set[int](), (0, False, 0, 0)
    for line, cells in islice(rows.items(), HEADER_WITHIN):
        known = len({column_name(cell) for cell in cells}.intersection(expected))
        # Where there may be no header, one known word among numbers or below a row is an id.
        is_id = known == 1 and (len(cells) in above or any(c[:1].isdigit() for c in cells))
        if known and (sure or (cells[1:] and not is_id)):
            best = max(best, (known, len(cells) == usual, len(cells), -line))
        above |= set() if cells[0].startswith("# ") else {len(cells)}
    return best


def find_layout(
    file: IO[str],
    path: Path,
    expected: Collection[str],
    header: bool | None,
    separators: Sequence[str],
    prose: bool,
) -> Layout:
    """Unless `header` says, one has `expected` names, or no digit above a column of digits."""
    csv.field_size_limit(MAX_LINE)
    block, parsed = _read_block(file, path, 1), {}
    if not block.strip(BLANKS):
        raise UsageError(f"{path} is empty.")
    if not block.strip(BLANKS + ',;|:"'):
        raise UsageError(f"{path} has no rows.")
    for sign in separators:
        records = split_records(block, 1, sign, _quoted(block, sign, prose), lambda: "")
        parsed[sign] = [(n, end, c) for n, end, c in islice(records, HEAD) if c and any(c)]
    heads = {sign: {n: _trimmed(cells) for n, _, cells in parsed[sign]} for sign in separators}
    separator = max(separators, key=lambda sign: _merit(sign, heads[sign]))
    signs = [sign for sign in separators if sign != " " or separator == " "]
    named = {sign: _named(heads[sign], expected, bool(header)) for sign in signs}
    if found := header is not False and max(named.values())[0]:
        separator = max(signs, key=named.__getitem__)
    rows, whole = heads[separator], {line: cells for line, _, cells in parsed[separator]}
    usual = _usual(rows)[0]
    # Among blanks, a title such as "Ratings by user and item" has known words, too.
    if found and (separator != " " or named[separator][1]):
        first, header = -named[separator][3], True
    else:
        fitting = (n for n, c in rows.items() if len(c) == usual or (c[1:] and _has_digit(c[0])))
        first = next(fitting, 1)
    below = [cells for line, cells in rows.items() if line > first]
    if header is None:
        columns = zip(*(cells for cells in below if len(cells) == usual), strict=True)
        numbered = any(all(map(_has_digit, column)) for column in columns)
        header = numbered and not any(map(_has_digit, rows.get(first, ())))
    written = [len(whole[line]) for line in rows if line == first or (line > first and not header)]
    filled = max(map(len, [rows.get(first, []), *below]))
    width = min(Counter(written or [1]).most_common(1)[0][0], filled)
    names = list(map(mended, whole.get(first, [])[:width])) if header else []
    ends = {line: end for line, end, _ in parsed[separator]}
    return Layout(separator, prose, rows, ends, first, names, width)


def _regular(block: str, layout: Layout, quoted: bool) -> list[pa.Array] | None:
    """Parse a block with Arrow, if every line is a whole row. It is ten times as fast as `csv`."""
    sign, names = layout.separator, [str(n) for n in range(layout.width)]
    odd = ([' "', '\\"'] if quoted else ['""'] * ('"' in block)) + ["  ", "\t"] * (sign == " ")
    if any(each in block for each in odd):
        return None
    if len(sign) > 1:
        block, sign = block.replace(sign, "\x1f"), "\x1f"
    data = (block + "\n" * quoted).encode(errors="surrogatepass")  # an open quote swallows that
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pyarrow.csv.ParseOptions(
                delimiter=sign, quote_char=quoted and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=not block.isascii()
            ),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and len(table.column(0).chunk(0)) != data.count(b"\n"):
        return None
    columns = [column.chunk(0)[: -1 if quoted else None] for column in table.columns]
    if any(blank in block for blank in BLANKS if blank not in (sign, "\n")) or quoted:
        columns = [pc.utf8_trim(column, BLANKS) for column in columns]
    if pc.all(pc.ascii_is_decimal(columns[0])).as_py():
        return columns
    starts = "|".join(["#", "```", "$", *(f"{re.escape(name)}$" for name in layout.names[:1])])
    suspect = pc.any(pc.match_substring_regex(columns[0], f"(?i)^(?:{starts})")).as_py()
    return None if suspect else columns


def _not_data(cells: list[str], layout: Layout, answering: bool) -> str | None:
    first, width = cells[0], layout.width
    if first.startswith(("#", "```")):
        alone, spaced = not any(cells[1:]), re.match(r"#+(\s|$)", first) and width > 1
        misfit = len(cells) < width or any(cells[width:]) or layout.separator == " "
        bare = first == "```" or (len(cells) == 1 < width)
        if (alone and bare) or (spaced and (misfit or (alone and not answering))):
            return "comments"
    if layout.names[1:] and first.lower() == layout.names[0].lower():
        same = list(map(column_name, cells[:width])) == list(map(column_name, layout.names))
        return "repeats of the header" if same else None
    return None


def _columns(rows: Collection[list[str]], layout: Layout) -> list[pa.Array]:
    own = islice(zip(*rows, strict=False), 1 if layout.ragged else layout.width)
    columns = [pa.array(column, pa.string()) for column in own]
    if layout.ragged:
        rest = [list(filter(None, cells[1:])) for cells in rows]
        columns.append(pa.array(rest, pa.list_(pa.string())))
    return columns


def chunks(
    file: IO[str], path: Path, layout: Layout, answering: bool, skip: Callable[[str, int], None]
) -> Iterator[Chunk]:
    sign, width = layout.separator, layout.width
    line = layout.ends[layout.first] if layout.names else layout.first
    rest = partial(file.readline, MAX_LINE + 2)
    for _ in range(line - 1):
        rest()
    while block := _read_block(file, path, line):
        quoted = _quoted(block, sign, layout.prose)
        if not layout.ragged and (columns := _regular(block, layout, quoted)):
            yield layout.names, columns, np.arange(line, line := line + len(columns[0])), {}
            continue
        rows, faults, damaged = Rows(), {}, undecodable(block)
        records = split_records(block, line, sign, quoted, rest, width)
        for number, line, cells in records:
            if cells is None:
                faults[len(rows)], cells = f"{UNCLOSED_QUOTE}.", []
            elif not any(cells):
                continue
            elif kind := _not_data(cells, layout, answering):
                skip(kind, number)
                continue
            elif any(cells[width:]) and not layout.ragged:
                faults[len(rows)] = (
                    f"{len(cells)} cells in a table of {width} columns. {TOO_WIDE} {sign!r}."
                )
            if (damaged or line > number + 1) and any(map(undecodable, cells)):
                faults[len(rows)], cells = UNDECODABLE, list(map(mended, cells))
            rows[number] = cells + [""] * (width - len(cells))
        yield layout.names, _columns(rows.values(), layout), list(rows), faults
