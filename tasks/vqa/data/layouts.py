"""Bringing a table to one question a row: conversations, nested questions, and answers apart."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from raytrain.data.header import column_name
from raytrain.data.kinds import literal
from raytrain.data.loaded import Table
from raytrain.data.splits import likely_split
from raytrain.data.table import Row
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote

from ..config import VideoData
from .cells import answers_in
from .columns import IDS, first_cells, names_of

Cells: TypeAlias = Mapping[str, Any]
Members: TypeAlias = Callable[[Cells], Iterable[Cells]]
"""Gives the questions of a row, each as the cells that it adds."""
_ASKER, _ANSWERER = ("human", "user"), ("gpt", "assistant", "model", "bot")
_PLACEHOLDER = re.compile(r"<\|?(image|video)(_\d+)?\|?>")
_INLINE = re.compile(r"(?:Picture \d+: *)?<img>(.*?)</img>")
_name = cache(column_name)


def _list_in(cell: Any) -> list[Any]:
    return value if isinstance(value := literal(cell), list) else []


def _objects(cell: Any) -> list[Cells]:
    found = (each for each in _list_in(cell) if isinstance(each, dict))
    return [{_name(key): value for key, value in each.items()} for each in found]


def _speaker(turn: Cells) -> str:
    return as_text(turn.get("from") or turn.get("role")).lower()


def _said(turn: Cells) -> tuple[str, list[Any]]:
    """Return a turn's text, and the media that it names."""
    content = turn.get("value", turn.get("content"))
    parts = _objects(content) if isinstance(content, list) else []
    text = " ".join(as_text(part.get("text")) for part in parts) if parts else as_text(content)
    media = [part[key] for part in parts for key in ("image", "video") if part.get(key)]
    return _PLACEHOLDER.sub("", _INLINE.sub("", text)).strip(), media + _INLINE.findall(text)


def _turns(turns: Sequence[Cells]) -> list[Cells]:
    """Pair each of the user's turns with the reply to it."""
    pairs: list[dict[str, Any]] = []
    shown: dict[str, Any] = {}
    for turn in turns:
        text, media = _said(turn)
        if "user" in turn:
            pairs.append({"question": _said({"value": turn["user"]})[0]})
            pairs[-1]["answer"] = turn.get("assistant")
        elif _speaker(turn) in _ASKER:
            shown = {"media": media} if media else shown
            pairs.append({"question": text, **shown})
        elif _speaker(turn) in _ANSWERER and pairs:
            pairs[-1]["answer"] = text
    return list(pairs)


def _exploded(table: Table, column: str, members: Members) -> Table:
    rows, names = [], dict.fromkeys(key for key in table.columns if key != column)
    for row in table.rows:
        found = list(members(row.cells)) or [{}]
        outer = {key: cell for key, cell in row.cells.items() if key != column}
        for number, cells in enumerate(found, 1):
            place = f"{row.place}, question {number}" if len(found) > 1 else row.place
            rows.append(Row(place, {**outer, **cells}, row.fault))
            names |= dict.fromkeys(cells)
    return replace(table, names=list(names), rows=rows)


def _by_key(table: Table, cells: Cells) -> Iterator[Cells]:
    """`{"v1": [questions], …}` has a list for each video, and `{"train": […], …}` each split."""
    keys = {n: k for n, k in zip(table.names, table.keys, strict=True) if _objects(cells.get(k))}
    role = "split" if all(map(likely_split, keys)) else "key"
    return ({role: name, **each} for name, key in keys.items() for each in _objects(cells[key]))


def _side_by_side(table: Table, column: str) -> Members:
    """A list of questions goes with the other lists of its length, such as its answers."""

    def members(cells: Cells) -> Iterator[Cells]:
        lists = {key: _list_in(cells.get(key)) for key in table.columns}
        count = len(lists[column])
        return ({k: v[n] for k, v in lists.items() if len(v) == count} for n in range(count))

    return members


def flattened(table: Table, data: VideoData) -> tuple[Table, str]:
    """Give each question a row. Also returns how they were laid out, if they had none."""
    asks = names_of("question", data)
    first = {key: literal(next(first_cells(table, key), None)) for key in table.columns}
    if column := next((key for name in asks for key in first if _name(key) == name), None):
        if not isinstance(first[column], list) or not first[column]:
            return table, ""
        if not _objects(first[column]):
            return _exploded(table, column, _side_by_side(table, column)), f"lists in {column}"
    inner = {key: each[0] for key, cell in first.items() if (each := _objects(cell))}
    nested = [key for key, each in inner.items() if not each.keys().isdisjoint(asks)]
    if len(nested) > 1 and len(table.rows) == 1 and not column:
        [row] = table.rows
        alone = replace(table, names=[], rows=[Row(row.place, {})])
        return _exploded(alone, "", lambda _: _by_key(table, row.cells)), "lists under their keys"
    for key in [column] if column else nested:
        return _exploded(table, key, lambda c: _objects(c.get(key))), f"objects in {key}"  # noqa: B023
    for key in (key for key, each in inner.items() if _speaker(each) or "user" in each):
        told = f"the user's turns in {key}, each asked alone"
        return _exploded(table, key, lambda c: _turns(_objects(c.get(key)))), told  # noqa: B023
    return table, ""


def with_answers(table: Table, others: Sequence[Table], data: VideoData) -> tuple[Table, str, int]:
    """Join answers by their question's id. Several rows of one id are several answers.

    Also returns the id's column, and how many ids no question has.
    """
    shared = [key for key in IDS if all(key in each.columns for each in (table, *others))]
    if not shared:
        raise UsageError(
            f"{table.path} has no answers, and shares no column such as question_id with "
            f"{others[0].path}. {table.column_list()}"
        )
    key, found = shared[0], dict[str, list[Cells]]()
    for row in (row for other in others for row in other.rows):
        found.setdefault(as_text(row.cells.get(key)), []).append(row.cells)
    added = [*dict.fromkeys(n for each in others for n in each.columns if n not in table.columns)]
    answer = next((name for name in names_of("answer", data) if name in added), "")
    rows, seen = [], set()
    for row in table.rows:
        if (name := as_text(row.cells.get(key))) in seen and name:
            raise table.error(row, f"the {key} {quote(name)} is repeated, so no answer fits it.")
        seen.add(name)
        if not name or not (given := found.get(name)):
            fault = f"{others[0].path.name} has no answer for the {key} {quote(name)}"
            rows.append(row._replace(fault=fault))
            continue
        every = (answers_in(each.get(answer), data.answer_separator) or () for each in given)
        several = {answer: [each for own in every for each in own]} if given[1:] else {}
        rows.append(row._replace(cells={**given[0], **row.cells, **several}))
    return replace(table, names=[*table.names, *added], rows=rows), key, len(found.keys() - seen)
