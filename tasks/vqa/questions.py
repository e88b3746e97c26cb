"""From the rows of a table to questions."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.data.tables import Row, Table, as_text
from raytrain.errors import UsageError, quote

from .words import plain

MEDIA = (
    *("video", "image", "video_path", "image_path", "video_file", "image_file", "gif_name"),
    *("video_name", "image_name", "gif", "clip", "media", "file", "filename", "file_name", "path"),
    *("video_id", "image_id"),
)
QUESTION = ("question", "questions")
ANSWER = ("answer", "answers", "label")
CHOICES = ("choices", "options", "candidates")
TYPE = ("answer_type", "question_type", "type")
COLUMNS = (*MEDIA, *QUESTION, *ANSWER, *CHOICES, *TYPE)
MAX_CHOICES = 100
CHOICE_COLUMNS = "'choices' column, or columns a1, a2, and so on"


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


def has_choices(table: Table) -> bool:
    return bool(table.find(*CHOICES) or _choice_columns(table))


def _choice_columns(table: Table) -> list[str]:
    numbered = {}
    for name in table.columns:
        if match := re.fullmatch(r"a_?(\d+)|(?:choice|option)_?(\d+|[a-z])", name):
            mark = match[1] or match[2]
            numbered[name] = int(mark) if mark.isdigit() else ord(mark)
    if len(numbered) >= 2:
        return sorted(numbered, key=numbered.__getitem__)
    letters = [name for name in "abcdefgh" if name in table.columns]
    return letters if letters[:2] == ["a", "b"] else []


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


def _choices(row: Row, list_column: str | None, columns: list[str]) -> tuple[str, ...]:
    """Return a row's choices as they are written, without the empty ones at the end."""
    if list_column:
        written = _listed(row.cells.get(list_column))
    else:
        written = [as_text(row.cells.get(name)) for name in columns]
    while written and not plain(written[-1]):
        written.pop()
    return tuple(written)


def read_questions(
    table: Table, find: Callable[[str], tuple[str, Path | None]], answered: bool = True
) -> list[Question]:
    """`find` turns a media cell into a name to show and the file, if there is one."""
    text_column = table.require(*QUESTION)
    answer_column = table.require(*ANSWER) if answered else ""
    if table.find(*MEDIA) is None:
        raise UsageError(f"{table.path} has no 'video' or 'image' column. {table.column_list()}")
    media_columns = [name for name in MEDIA if name in table.columns]
    list_column, choice_columns = table.find(*CHOICES), _choice_columns(table)
    type_column = table.find(*TYPE) or ""

    def read(row: Row) -> Question:
        cells = row.cells
        cell = next(filter(None, (as_text(cells.get(name)) for name in media_columns)), "")
        text, answer = as_text(cells.get(text_column)), as_text(cells.get(answer_column))
        written = _choices(row, list_column, choice_columns)
        choices = tuple(map(plain, written))
        required = {media_columns[0]: cell, text_column: text, answer_column: answer}
        flaw = next(
            (f"the {name} is empty" for name, value in required.items() if name and not value), None
        )
        if answered and isinstance(cells.get(answer_column), list | dict):
            flaw = f"expected one answer, and found {quote(cells[answer_column])}"
        if len(choices) > MAX_CHOICES:
            flaw = f"{len(choices):,} choices are over the limit of {MAX_CHOICES}"
        media, file = find(cell) if cell else ("", None)
        kind = as_text(cells.get(type_column))
        place, flaw = f"{table.path.name}, {row.place}", row.fault or flaw
        return Question(place, media, file, text, plain(answer), choices, kind, flaw, written)

    return [read(row) for row in table.rows]
