"""Reading the cells that may hold several values: answers, choices and times."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.data.kinds import literal
from raytrain.data.values import Mark, as_text, parse

_ANSWER_KEYS = ("answer", "answers", "text", "value", "label")
_CHOICE_KEYS = ("choice", "text", "option", "answer", "value", "content", "label")
_MARK_KEYS = ("choice_id", "option_id", "id", "label", "key", "letter", "index")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d+)?)")


def _field(record: Mapping[Any, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def answers_in(cell: Any, separator: str | None = None, lists: bool = False) -> list[str] | None:
    """Read an answer, a list of them or of objects, or its spelling. None is for anything else.

    Text like `[3, 5]` may be an interval or a box. It is one answer unless the column has `lists`.
    """
    value = literal(cell)
    if isinstance(value, dict):  # Hugging Face stores a list of objects as an object of lists
        value = literal(_field(value, _ANSWER_KEYS))
        if value is None:
            return None
    if not isinstance(value, list):
        value = value.split(separator) if separator and isinstance(value, str) else [value]
    elif value and all(isinstance(each, int | float) for each in value):
        box = any(each % 1 > 0 for each in value) and 2 * len({*value}) > len(value) > 1
        if box or (isinstance(cell, str) and not lists):
            return [as_text(cell)] if isinstance(cell, str) else None
    given = (each for each in value if each is not None)
    members = [_field(each, _ANSWER_KEYS) if isinstance(each, dict) else each for each in given]
    if any(isinstance(each, list | dict | None) for each in members):
        return None
    return list(filter(None, map(as_text, members)))


def choices_in(cell: Any) -> tuple[list[str], list[str]]:
    """Return the choices, and their ids if they have any.

    They are a list of texts or of objects, an object like `{"A": …}`, the spelling of any of these,
    or text divided by | or ;.
    """
    value = literal(cell)
    if isinstance(value, dict):
        if isinstance(texts := _field(value, _CHOICE_KEYS), list):
            marks = _field(value, _MARK_KEYS)
            return [*map(as_text, texts)], [*map(as_text, marks if isinstance(marks, list) else [])]
        return [*map(_choice, value.values())], [*map(as_text, value)]
    if not isinstance(value, list):
        text = as_text(cell)
        value = text.split(next((sign for sign in "|;\n" if sign in text), ","))
    marks = [as_text(_field(each, _MARK_KEYS)) for each in value if isinstance(each, dict)]
    return [*map(_choice, value)], marks


def _choice(value: Any) -> str:
    return as_text(_field(value, _CHOICE_KEYS) if isinstance(value, dict) else value)


def _time(cell: Any, mark: Mark) -> float | None:
    if clock := _CLOCK.fullmatch(text := as_text(cell)):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return parse(text.removesuffix("s").strip(), mark if isinstance(cell, str) else "point")


def times_in(cell: Any, mark: Mark) -> list[float]:
    """Read `12.5`, `0:12.5`, `[12.5, 20]` or `12.5-20`. Anything else has no times."""
    if not isinstance(parts := literal(cell), list):
        parts = re.split(r"(?<=\d)\s*[-–]\s*(?=\d)", cell) if isinstance(cell, str) else [cell]
    times = [_time(part, mark) for part in parts]
    return [] if None in times else [each for each in times if each is not None]
