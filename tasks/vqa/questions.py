"""From the rows of a table to questions."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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


def has_choices(table: Table) -> bool:
    return bool(table.find(*CHOICES) or _choice_columns(table))


def _choice_columns(table: Table) -> list[str]:
    numbered = {}
    for name in table.columns:
        if match := re.fullmatch(r"a_?(\d+)|(?:choice|option)_?(\d+|[a-z])", name):
            mark = match[1] or match[2]
            numbered[name] = int(mark) if mark.isdigit() else ord(mark)
    if len(numbered) < 2:
        return (
            [name for name in "abcdefgh" if name in table.columns]
            if {"a", "b"} <= set(table.columns)
            else []
        )
    return sorted(numbered, key=numbered.__getitem__)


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


def read_questions(
    table: Table, find: Callable[[str], tuple[str, Path | None]], answered: bool = True
) -> list[Question]:
    """`find` turns a media cell into a name to show and the file, if there is one."""
    text_column, answer_column = (
        table.require(*QUESTION),
        table.require(*ANSWER) if answered else "",
    )
    if table.find(*MEDIA) is None:
        raise UsageError(
            f"{table.path} has no 'video' or 'image' column. "
            f"Its columns are: {', '.join(table.columns[:30])}."
        )
    media_columns = [name for name in MEDIA if name in table.columns]
    list_column, choice_columns = table.find(*CHOICES), _choice_columns(table)
    type_column = table.find(*TYPE) or ""

    def read(row: Row) -> Question:
        cells = row.cells
        cell = next(filter(None, (as_text(cells.get(name)) for name in media_columns)), "")
        text, answer = as_text(cells.get(text_column)), as_text(cells.get(answer_column))
        if list_column:
            written = _listed(cells.get(list_column))
        else:
            written = [as_text(cells.get(name)) for name in choice_columns]
        while written and not plain(written[-1]):
            written.pop()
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
        place = f"{table.path.name}, {row.place}"
        return Question(
            place,
            media,
            file,
            text,
            plain(answer),
            choices,
            kind,
            row.fault or flaw,
            tuple(written),
        )

    return [read(row) for row in table.rows]


def settle_choices(
    questions: Sequence[Question], train: Sequence[Question], first: int | None
) -> tuple[list[Question], str]:
    """Turn each answer into the text of its choice, and say how the answers were read.

    They may be that text, a letter or a number. The training rows decide for all.
    """
    usable = [each for each in train if not each.flaw]

    def by_number(start: int) -> Callable[[Question], int]:
        return lambda q: int(q.answer) - start if re.fullmatch(r"[0-9]{1,9}", q.answer) else -1

    readings: dict[str, Callable[[Question], int]] = {
        "the text of a choice": lambda q: (
            q.choices.index(q.answer) if q.answer in q.choices else -1
        ),
        "letters": lambda q: ord(q.answer) - ord("a") if len(q.answer) == 1 else -1,
        "numbers from 0": by_number(0),
        "numbers from 1": by_number(1),
    }
    fits = {
        name: sum(0 <= read(each) < len(each.choices) for each in usable)
        for name, read in readings.items()
    }
    best = max(fits, key=fits.__getitem__) if first is None else f"numbers from {first}"
    if first is None and best == "numbers from 0" and fits[best] == fits["numbers from 1"]:
        raise UsageError(
            "The answers are numbers of choices, and could count from 0 or from 1. "
            "Set data.first_choice=0 or data.first_choice=1."
        )

    def settle(question: Question) -> Question:
        if question.flaw:
            return question
        if len(question.choices) < 2:
            return replace(question, flaw="there are fewer than two choices")
        if not 0 <= (number := readings[best](question)) < len(question.choices):
            flaw = (
                f"the answer {quote(question.answer)} is none of the choices (answers are {best})"
            )
            return replace(question, flaw=flaw)
        return replace(question, answer=question.choices[number])

    return [settle(each) for each in questions], best
