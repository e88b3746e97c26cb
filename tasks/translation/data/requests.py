"""Reading what `raytrain predict` is to translate: lines, segments, or a column of a table."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice, starmap
from pathlib import Path

from raytrain.data.delimited import HEADER_WITHIN
from raytrain.data.folders import is_table
from raytrain.data.header import column_name, names_in
from raytrain.data.loaded import stream_table
from raytrain.data.text import stream_lines
from raytrain.data.unusable import parse_rows
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput

from .formats import wmt
from .formats.columns import language_columns, row_languages
from .formats.detect import format_of, refuse_unread
from .formats.segments import segments
from .formats.table import LOOKED_AT, flattened
from .languages import matching

COLUMNS = ("text", "source", "src", "sentence")


def _text(cell: object) -> str:
    if isinstance(cell, list | dict):
        raise UsageError(f"{quote(cell)} is not a text.")
    return as_text(cell)


def _is_headed(path: Path, names: list[str], encoding: str | None) -> bool:
    """Text is a table only by its name and a header, because a sentence can look like anything."""
    name = path.name.lower().removesuffix(".gz")
    if not is_table(path) or name.endswith(".txt"):
        return False
    if not name.endswith((".csv", ".tsv", ".tab")):
        return True
    with closing(stream_lines(path, encoding)) as lines:
        top = islice(filter(str.strip, lines), HEADER_WITHIN)
        return any(names_in(line).intersection(names) for line in top)


def _by_language(
    path: Path, language: str, encoding: str | None
) -> Iterable[str | BadInput] | None:
    """Read lines like `deu⇥eng⇥Ja⇥Yes` by their own languages. Return None for any others."""
    with closing(stream_lines(path, encoding)) as lines:
        top = [line.split("\t") for line in islice(filter(str.strip, lines), LOOKED_AT)]
    if not top or len(top[0]) != 4 or not all(len(row) == 4 for row in top):
        return None
    if len(tags := language_columns(list(zip(*top, strict=True)))) != 2:
        return None

    def source(number: int, line: str) -> str | BadInput:
        cells = [*line.split("\t"), "", "", ""][:4]
        texts = (cell for place, cell in enumerate(cells) if place not in tags)
        for name, text in zip(row_languages([cells[n] for n in tags]), texts, strict=True):
            if matching(language, [name]):
                return text
        return BadInput(f"line {number}: it has no text in {language}.") if line.strip() else ""

    return starmap(source, enumerate(stream_lines(path, encoding), 1))


def read_sources(path: Path, language: str, encoding: str | None) -> Iterable[str | BadInput]:
    refuse_unread(path)
    if (form := format_of(path)) == "segments":
        return [segment.text for segment in segments(path, encoding)]
    if form == "WMT":
        return wmt.sources(path, language)
    names = [column_name(language), *COLUMNS]
    if not _is_headed(path, names, encoding):
        return _by_language(path, language, encoding) or stream_lines(path, encoding)
    table, rows = stream_table(path, [*names, "translation"], encoding)
    column = table.find(*names)
    keys = (key for row in table.rows[:LOOKED_AT] for key in flattened(row.cells))
    if not column and (nested := matching(language, keys)):
        return parse_rows(rows, lambda row: _text(flattened(row.cells).get(nested[0])))
    column = column or table.require("text")
    return parse_rows(rows, lambda row: _text(row.cells.get(column)))
