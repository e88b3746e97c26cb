"""Reading a table of questions: which columns hold the media, question, answer and choices."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.data.header import column_name
from raytrain.data.loaded import Table
from raytrain.data.table import Row
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote

from ..config import VideoData
from .vocabulary import plain

USUAL = {
    "video": (
        *("video", "image", "video_path", "image_path", "video_file", "image_file", "gif_name"),
        *("video_name", "image_name", "gif", "clip", "media", "file", "filename", "file_name"),
        *("path", "video_id", "image_id"),
    ),
    "question": ("question", "questions"),
    "answer": ("answer", "answers", "label"),
    "choices": ("choices", "options", "candidates"),
    "type": ("answer_type", "question_type", "type"),
}
"""The usual names of each role, whose own name is also the setting that gives another."""
CHOICE_COLUMNS = "'choices' column (data.choices names another), or columns a1, a2, and so on"
MAX_CHOICES = 100


@dataclass(frozen=True)
class Columns:
    """An absent column is the empty text."""

    media: list[str]
    """A row's first that is filled counts."""
    question: str
    answer: str
    listed: str
    """Holds all of a row's choices."""
    choices: list[str]
    """Otherwise, each holds one."""
    kind: str


def _given(data: VideoData) -> dict[str, str]:
    return {role: name for role in USUAL if (name := getattr(data, role))}


def expected(data: VideoData) -> list[str]:
    """Return the names by which the header is found."""
    return [*_given(data).values(), *(name for names in USUAL.values() for name in names)]


def _choice_columns(table: Table) -> list[str]:
    numbered = {}
    for name in table.columns:
        if match := re.fullmatch(r"a_?(\d+)|(?:choice|option)_?(\d+|[a-z])", name):
            mark = match[1] or match[2]
            numbered[table.require(name)] = int(mark) if mark.isdigit() else ord(mark)
    if len(numbered) >= 2:
        return sorted(numbered, key=numbered.__getitem__)
    letters = [name for name in "abcdefgh" if name in table.columns]
    return letters if letters[:2] == ["a", "b"] else []


def require_given(table: Table, data: VideoData) -> None:
    """A training table must have every column that a setting names."""
    for role, name in _given(data).items():
        if not table.find(name, exact=True):
            raise UsageError(
                f"data.{role}={quote(getattr(data, role))} is no column of {table.path}. "
                f"{table.column_list()}"
            )


def passed_over(table: Table, data: VideoData) -> list[str]:
    """Return a warning for each setting that names no column of a later table."""
    return [
        f"{table.path} has no column {quote(getattr(data, role))} (data.{role}), so the usual "
        "names count."
        for role, name in _given(data).items()
        if not table.find(name, exact=True)
    ]


def _usual(table: Table, names: Sequence[str], free: set[str]) -> list[str]:
    """Two free columns of one usual name are an error."""
    keys = [key for name in names for key in sorted(free) if column_name(key) == name]
    for key in keys:
        if sum(column_name(each) == column_name(key) for each in table.columns if each in free) > 1:
            table.find(column_name(key))
    return keys


def find_columns(table: Table, data: VideoData, answered: bool) -> Columns:
    """A setting wins. New tables may have the usual names, although the training table had not."""
    named = {role: table.find(name, exact=True) for role, name in _given(data).items()}
    given = {role: key for role, key in named.items() if key}
    free = set(table.columns) - set(given.values())
    found = {
        role: [given[role]] if role in given else _usual(table, names, free)
        for role, names in USUAL.items()
    }
    needed = ("video", "question", "answer") if answered else ("video", "question")
    if missing := [role for role in needed if not found[role]]:
        names = ["'video' or 'image'" if role == "video" else repr(role) for role in missing]
        raise UsageError(
            f"{table.path} has no {' column, no '.join(names)} column. {table.column_list()} "
            f"Say which to use: {' '.join(f'data.{role}=NAME' for role in missing)}."
        )
    first = {role: names[0] if names else "" for role, names in found.items()}
    answer, choices = first["answer"] * answered, [n for n in _choice_columns(table) if n in free]
    return Columns(
        found["video"], first["question"], answer, first["choices"], choices, first["type"]
    )


@dataclass(frozen=True)
class Question:
    place: str
    """The file and line, for messages."""
    media: str
    file: Path | None
    text: str
    answer: str
    """In plain form. For multiple choice, once resolved, the right choice's text."""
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
