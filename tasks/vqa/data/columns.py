"""Finding which columns hold the media, question, answer, choices and times, and checking them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeAlias

from raytrain.data.header import column_name
from raytrain.data.kinds import SAMPLE, Kind, kind_of
from raytrain.data.loaded import Table, mark_in
from raytrain.data.usage import columns_note
from raytrain.data.values import Mark, as_text
from raytrain.errors import UsageError, quote

from ..config import VideoData
from .cells import answers_in, choices_in, times_in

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
    "start": (),
    "end": (),
}
"""The usual names of each role, whose own name is also the setting that gives another."""
RARE = {
    "video": (
        *("images", "videos", "img", "img_name", "img_path", "img_id", "image_filename", "vid"),
        *("vid_name", "video_filename", "image_file_name", "video_file_name", "frames"),
        *("frame_dir", "clip_id", "image_url", "video_url", "key"),
    ),
    "question": ("question_text", "query", "q"),
    "answer": (
        *("answer_idx", "answer_index", "answer_id", "correct_choice_idx", "correct_answer"),
        *("direct_answers", "multiple_choice_answer"),
    ),
}
"""Names that count if a table has none of the usual ones."""
IDS = ("question_id", "qid", "q_id", "q_uid", "qa_id", "key", "id")
"""What joins questions to the answers in another file."""
CHOICE_COLUMNS = "'choices' column (data.choices names another), or columns a1, a2, and so on"
Unit: TypeAlias = Literal["seconds", "milliseconds", "frames"]
_START = re.compile(
    r"((clip|segment|video|time|frame|ts|t)_?)?(start|begin)"
    r"(_?(time(stamp)?|s|secs?|seconds?|ms|frame))*"
)
_SPANS = ("ts", "timestamp", "timestamps", "span", "segment")
"""Columns that may hold both times."""
_FILES: tuple[Kind, ...] = ("bytes", "file paths", "URLs", "markup")
_WRONG: dict[str, tuple[Kind, ...]] = {
    "question": (*_FILES, "lists", "objects", "dates", "numbers"),
    "answer": _FILES,
    "choices": _FILES,
}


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
    times: tuple[str, str] = ("", "")
    """The start and the end. One column may hold both."""
    unit: Unit = "seconds"
    mark: Mark = "point"
    separator: str | None = None
    """Between the answers in a cell."""
    lists: bool = False
    """Whether most answers are lists."""

    def note(self, names: Sequence[str], more: Mapping[str, Sequence[str]]) -> str:
        roles = {"video": self.media, "question": self.question, "answer": self.answer}
        roles |= {"choices": self.listed or self.choices, "type": self.kind}
        roles |= {f"start in {self.unit}": self.times[0], "end": self.times[1], **more}
        return columns_note(names, {role: each for role, each in roles.items() if each})


def _given(data: VideoData) -> dict[str, str]:
    return {role: name for role in USUAL if (name := getattr(data, role))}


def names_of(role: str, data: VideoData) -> list[str]:
    """Return all that a role's column may be called."""
    return [*map(column_name, filter(None, [getattr(data, role)])), *USUAL[role], *RARE[role]]


def expected(data: VideoData) -> list[str]:
    """Return the names by which the header is found."""
    usual = (name for names in (*USUAL.values(), *RARE.values()) for name in names)
    return [*_given(data).values(), *usual]


def first_cells(table: Table, column: str) -> Iterator[Any]:
    cells = (row.cells.get(column) for row in table.rows)
    return islice((cell for cell in cells if cell is not None and cell != ""), SAMPLE)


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


def _usual(table: Table, names: Sequence[str], free: Collection[str]) -> list[str]:
    """Two free columns of one usual name are an error."""
    keys = [key for name in names for key in sorted(free) if column_name(key) == name]
    for key in keys:
        if sum(column_name(each) == column_name(key) for each in table.columns if each in free) > 1:
            table.find(column_name(key))
    return keys


def _holds_times(table: Table, column: str, count: int) -> bool:
    """Whether most cells have so many times. The dates of an annotation's work have none."""
    cells = list(first_cells(table, column))
    fit = (any(len(times_in(cell, mark)) == count for mark in ("point", "comma")) for cell in cells)
    return 2 * sum(fit) > len(cells)


def _time_columns(table: Table, start: str, end: str, free: Collection[str]) -> tuple[str, str]:
    if start or end:
        return start, end or start * _holds_times(table, start, 2)
    pairs = [
        (name, other)
        for name in table.columns
        if name in free and _START.fullmatch(name) and _holds_times(table, name, 1)
        for word in ("end", "stop")
        if (other := re.sub("start|begin", word, name)) in free
    ]
    spans = [(name, name) for name in _SPANS if name in free and _holds_times(table, name, 2)]
    return min(pairs or spans, key=lambda pair: "frame" in pair[0], default=("", ""))


def _unit(column: str, data: VideoData) -> Unit:
    if data.time_unit != "auto":
        return data.time_unit
    name = column_name(column)
    return "frames" if "frame" in name else "milliseconds" if name.endswith("_ms") else "seconds"


def find_columns(
    table: Table, data: VideoData, answered: bool, embedded: Sequence[str] = ()
) -> Columns:
    """A setting wins. New tables may have the usual names, although the training table had not.

    The only column with `embedded` media needs no name.
    """
    named = {role: table.find(name, exact=True) for role, name in _given(data).items()}
    given = {role: key for role, key in named.items() if key}
    free = set(table.columns) - set(given.values())
    found = {
        role: [given[role]] if role in given else _usual(table, names, free)
        for role, names in USUAL.items()
    }
    if len(embedded) == 1 and "video" not in given:
        ids = [name for name in found["video"] if name.endswith("_id")]
        found["video"] = list(
            dict.fromkeys([*(n for n in found["video"] if n not in ids), *embedded])
        )
    found |= {r: _usual(table, names, free)[:1] for r, names in RARE.items() if not found[r]}
    needed = ("video", "question", "answer") if answered else ("video", "question")
    if missing := [role for role in needed if not found[role]]:
        names = ["'video' or 'image'" if role == "video" else repr(role) for role in missing]
        raise UsageError(
            f"{table.path} has no {' column, no '.join(names)} column. {table.column_list()} "
            f"Say which to use: {' '.join(f'data.{role}=NAME' for role in missing)}."
            + " For answers in another file, set data.answer_files."
            * (missing == ["answer"])
        )
    first = {role: names[0] if names else "" for role, names in found.items()}
    times = _time_columns(table, first["start"], first["end"], free) if data.segments else ("", "")
    mark = mark_in(table, times) if data.decimal == "auto" and any(times) else data.decimal
    return Columns(
        media=found["video"],
        question=first["question"],
        answer=first["answer"] * answered,
        listed=first["choices"],
        choices=[name for name in _choice_columns(table) if name in free],
        kind=first["type"],
        times=times,
        unit=_unit(times[0] or times[1], data),
        mark="comma" if mark == "comma" else "point",
        separator=data.answer_separator,
        lists=answered and kind_of(first_cells(table, first["answer"])) == "lists",
    )


def check_kinds(table: Table, columns: Columns, data: VideoData, embedded: Collection[str]) -> None:
    """Refuse a column that holds something else than its role needs, unless a setting names it."""
    taken = {"question": columns.question, "answer": columns.answer, "choices": columns.listed}
    for role, column in taken.items():
        if column in embedded:
            raise UsageError(
                f"{table.path}: the column {quote(column)} holds bytes. Name one of text with "
                f"data.{role}. {table.column_list()}"
            )
        if not column or getattr(data, role):
            continue
        cells = list(first_cells(table, column))
        if role == "answer":
            cells = [each for cell in cells for each in answers_in(cell) or ()]
        elif role == "choices":
            cells = [each for cell in cells for each in choices_in(cell)[0]]
        if (kind := kind_of(cells)) in _WRONG[role]:
            raise UsageError(
                f"{table.path}: the column {quote(column)} holds {kind}, like {quote(cells[0])}. "
                f"Name the right one with data.{role}, or set data.{role}={column} to read it as "
                f"text. {table.column_list()}"
            )


def answer_warnings(table: Table, columns: Columns) -> list[str]:
    """A cell like `yes|yes|no` is one answer, unless a setting divides it."""
    cells = [cell for cell in first_cells(table, columns.answer) if isinstance(cell, str)]
    for sign in "|;," if not columns.separator and kind_of(cells) == "text" else ():
        parts = [[*map(as_text, cell.split(sign))] for cell in cells]
        if 2 * sum(len(set(each)) < len(each) for each in parts) > len(cells):
            return [
                f"{table.path}: a cell like {quote(cells[0])} is read as one answer. If it lists "
                f"several, set data.answer_separator='{sign}'."
            ]
    return []
