"""Reading what `raytrain predict` is to translate: lines, or a column of a table."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

from raytrain.data.delimited import HEADER_WITHIN
from raytrain.data.folders import is_table
from raytrain.data.header import column_name, names_in
from raytrain.data.loaded import read_table
from raytrain.data.text import stream_lines
from raytrain.data.unusable import parse_rows
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput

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


def read_sources(path: Path, language: str, encoding: str | None) -> Iterable[str | BadInput]:
    names = [column_name(language), *COLUMNS]
    if not _is_headed(path, names, encoding):
        return stream_lines(path, encoding)
    table = read_table(path, names, encoding, lenient=True)
    column = table.find(*names) or table.require("text")
    return parse_rows(table.rows, lambda row: _text(row.cells.get(column)))
