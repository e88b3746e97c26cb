"""Reading what `raytrain predict` is to translate: lines, or a column of a table."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

from raytrain.data.lines import stream_lines
from raytrain.data.tables import (
    HEADER_WITHIN,
    Row,
    as_text,
    column_name,
    is_table,
    names_in,
    read_table,
)
from raytrain.errors import quote
from raytrain.task import BadInput

COLUMNS = ("text", "source", "src", "sentence")


def _text(row: Row, column: str) -> str | BadInput:
    cell = row.cells.get(column)
    if row.fault or isinstance(cell, list | dict):
        return BadInput(f"{row.place}: {row.fault or f'{quote(cell)} is not a text.'}")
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


def read_sources(path: Path, language: str, encoding: str | None) -> Iterable[str | BadInput]:
    names = [column_name(language), *COLUMNS]
    if not _is_headed(path, names, encoding):
        return stream_lines(path, encoding)
    table = read_table(path, names, encoding, lenient=True)
    column = table.find(*names) or table.require("text")
    return (_text(row, column) for row in table.rows)
