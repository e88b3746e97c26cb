"""From the rows of a table to questions."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.data.tables import Row, Table, as_text
from raytrain.errors import UsageError, quote

from .columns import CHOICE_COLUMNS, Columns
from .words import plain

MAX_CHOICES = 100


@dataclass(frozen=True)
class Question:
    place: str
    """The file and line, for messages."""
    media: str
    file: Path | None
    text: str
    answer: str
    """In plain form. For multiple choice, once settled, the right choice's text."""
    choices: tuple[str, ...]
    kind: str
    flaw: str | None = None
    """Why the row cannot be used."""
    written: tuple[str, ...] = ()
    """The choices before they were made plain."""


Splits = Mapping[str, Sequence[Question]]


def no_choices(path: Path) -> UsageError:
    return UsageError(f"This model picks among choices, and {path} has no {CHOICE_COLUMNS}.")


def _listed(cell: Any) -> list[str]:
    """Read a list, its JSON or Python spelling, or text divided by | or ;."""
    if not isinstance(cell, list):
        text = as_text(cell)
        try:
            cell = ast.literal_eval(text) if text.startswith("[") else None
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            cell = None
        if not isinstance(cell, list):
            cell = text.split(next((sign for sign in "|;\n" if sign in text), ","))
    return [as_text(item) for item in cell]


def _choices(row: Row, columns: Columns) -> tuple[str, ...]:
    """Return a row's choices as they are written, without the empty ones at the end."""
    if columns.listed:
        written = _listed(row.cells.get(columns.listed))
    else:
        written = [as_text(row.cells.get(name)) for name in columns.choices]
    while written and not plain(written[-1]):
        written.pop()
    return tuple(written)


def read_question(
    row: Row, table: Table, columns: Columns, find: Callable[[str], tuple[str, Path | None]]
) -> Question:
    """`find` turns a media cell into a name to show and the file, if there is one."""
    cells, written = row.cells, _choices(row, columns)
    cell = next(filter(None, (as_text(cells.get(name)) for name in columns.media)), "")
    text, answer = as_text(cells.get(columns.question)), as_text(cells.get(columns.answer))
    required = {columns.media[0]: cell, columns.question: text, columns.answer: answer}
    empty = [name for name, value in required.items() if name and not value]
    flaw = f"the {empty[0]} is empty" if empty else None
    if columns.answer and isinstance(cells.get(columns.answer), list | dict):
        flaw = f"expected one answer, and found {quote(cells[columns.answer])}"
    if len(written) > MAX_CHOICES:
        flaw = f"{len(written):,} choices are over the limit of {MAX_CHOICES}"
    media, file = find(cell) if cell else ("", None)
    place, choices = f"{table.path.name}, {row.place}", tuple(map(plain, written))
    kind, flaw = as_text(cells.get(columns.kind)), row.fault or flaw
    return Question(place, media, file, text, plain(answer), choices, kind, flaw, written)
