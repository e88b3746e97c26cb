"""Telling which columns of a table hold the media, the question, its answer and its choices."""

import re
from dataclasses import dataclass

from raytrain.data.tables import Table, column_name
from raytrain.errors import UsageError, quote

from ..config import VideoData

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
    return {role: column_name(name) for role in USUAL if (name := getattr(data, role))}


def expected(data: VideoData) -> list[str]:
    """Return the names by which the header is found."""
    return [*_given(data).values(), *(name for names in USUAL.values() for name in names)]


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


def require_given(table: Table, data: VideoData) -> None:
    """A training table must have every column that a setting names."""
    for role, name in _given(data).items():
        if name not in table.columns:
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
        if name not in table.columns
    ]


def find_columns(table: Table, data: VideoData, answered: bool) -> Columns:
    """A setting wins. New tables may have the usual names, although the training table had not."""
    given = {role: name for role, name in _given(data).items() if name in table.columns}
    free = set(table.columns) - set(given.values())
    found = {
        role: [given[role]] if role in given else [name for name in names if name in free]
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
