"""Reading what `raytrain predict` is asked: one user a line, or a table of users and histories."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from raytrain.data.delimited import HEADER_WITHIN
from raytrain.data.header import names_in
from raytrain.data.kinds import MOST
from raytrain.data.loaded import stream_table
from raytrain.data.structured import is_parquet, starts_with_records
from raytrain.data.table import Row
from raytrain.data.text import checked_lines, read_start, read_text
from raytrain.data.unusable import parse_rows
from raytrain.data.values import BLANKS, as_text
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput

from ..config import RecommendationConfig
from .adjacency import could_be_lists
from .histories import parse_history
from .schema import HISTORY, NAMES, plain_name

MAX_BYTES = 1 << 30
"""Of a JSON array of users, which is read whole."""
LINES = 100_000
"""So many of the first tell whether lines are users or lists."""
SIMILAR = "similar_to"
NOTHING_ASKED = f"there is neither a user nor a history, nor {SIMILAR}."
HISTORIES = ("history", HISTORY, f"{HISTORY}_token_seq", "items")


class Request(NamedTuple):
    user: str | None
    history: list[str] | None = None
    """Oldest first. It stands in for the history that the run has."""
    similar_to: str | None = None
    """An item whose like are wanted, in place of a user's items."""


def _request(row: Row, user: str, history: str, items: Container[str]) -> Request:
    if isinstance(name := row.cells.get(user), list | dict):
        raise UsageError(f"a user is text or a number, and this is {quote(name)}.")
    if isinstance(item := row.cells.get(SIMILAR), list | dict):
        raise UsageError(f"{SIMILAR} is one item, and this is {quote(item)}.")
    listed = parse_history(row.cells.get(history), items)
    request = Request(as_text(name) or None, listed, as_text(item) or None)
    if request == Request(None):
        raise UsageError(NOTHING_ASKED)
    return request


def _from_table(
    path: Path, names: list[str], encoding: str | None, items: Container[str]
) -> Iterator[Request | BadInput]:
    table, rows = stream_table(path, [*names, *HISTORIES, SIMILAR], encoding)
    user, history = table.find(*names), table.find(*HISTORIES)
    if user is None and history is None and not table.find(SIMILAR):
        table.require("user")
    return parse_rows(rows, lambda row: _request(row, user or "", history or "", items))


def _lone_id(line: str, users: Container[str]) -> str:
    """Take off what a spreadsheet puts around a single column, unless it is part of a known id."""
    if (text := line.strip(BLANKS)) in users:
        return text
    text = text.rstrip(BLANKS + ",;")
    if quoted := re.fullmatch(r'"(.*)"', text):
        return quoted[1].replace('""', '"').strip(BLANKS)
    return "" if text.startswith("# ") else text


def _list_reader(
    lines: list[str], users: Container[str], items: Container[str]
) -> Callable[[str], list[str]] | None:
    """Return what splits a line, if these are each a user and then items that the model knows."""
    if any(line in users for line in lines):
        return None
    sign = next((sign for sign in "\t,;|" if any(sign in line for line in lines)), None)

    def cells_in(line: str) -> list[str]:
        return [c for cell in line.split(sign) if (c := cell.strip(BLANKS))] or [""]

    packed = all(len(cells_in(line)) <= 2 for line in lines)

    def split(line: str) -> list[str]:
        user, *rest = cells_in(line)
        return [user, *(parse_history(rest[0], items) or () if packed and len(rest) == 1 else rest)]

    rows = list(map(split, lines))
    known = [cell in items for cells in rows for cell in cells[1:]]
    return split if sum(known) > MOST * len(known) and could_be_lists(rows) else None


def _ids(path: Path, encoding: str | None, users: Container[str]) -> Iterator[str]:
    for number, line in enumerate(checked_lines(path, encoding), 1):
        if re.match(r'\s*\{\s*"', line) and line.strip() not in users:
            raise UsageError(f"{path}, line {number} is JSON, and the file's first line is not.")
        if name := _lone_id(line, users):
            yield name


def stream_requests(
    path: Path, config: RecommendationConfig, users: Container[str], items: Container[str]
) -> Iterable[Request | BadInput]:
    """A text file is a table if it is JSON, or if a line near its top names a column of users."""
    encoding, own = config.predict.encoding, [plain_name(config.data.user or "user")]
    names = [*own, *(name for tier in NAMES["user"] for name in sorted(tier)), "users_id", "id"]
    names = [name + kind for name in names if not name.isdigit() for kind in ("", "_token")]
    if is_parquet(path) or starts_with_records(start := read_start(path, 1 << 16, encoding)):
        return _from_table(path, names, encoding, items)
    if re.match(r'\s*\[\s*("|\d+\s*[,\]])', start) and start.splitlines()[0] not in users:
        try:
            listed = json.loads(read_text(path, MAX_BYTES, encoding))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}: not valid JSON: {error}.") from None
        return (Request(as_text(each)) for each in listed)
    with closing(checked_lines(path, encoding)) as lines:
        top = list(islice(filter(str.strip, lines), HEADER_WITHIN))
    for line in top:
        if _lone_id(line, users) in users:
            break
        if names_in(line) & {*names, *HISTORIES, SIMILAR}:
            return _from_table(path, names, encoding, items)
    if not (first := list(islice(ids := _ids(path, encoding, users), LINES))):
        raise UsageError(f"{path} names no user.")
    if split := _list_reader(first, users, items):
        return (Request(user, history or None) for user, *history in map(split, chain(first, ids)))
    return map(Request, chain(first, ids))


def read_requests(
    path: Path, config: RecommendationConfig, users: Container[str], items: Container[str]
) -> list[Request | BadInput]:
    return list(stream_requests(path, config, users, items))
