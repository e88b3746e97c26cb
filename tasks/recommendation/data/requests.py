"""Reading what `raytrain predict` is asked: one user a line, or a table of users and histories."""

import json
import re
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from raytrain.data.delimited import HEADER_WITHIN
from raytrain.data.header import names_in
from raytrain.data.kinds import MOST
from raytrain.data.loaded import read_table
from raytrain.data.structured import is_parquet, starts_with_records
from raytrain.data.table import Row
from raytrain.data.text import read_start, read_text, split_lines
from raytrain.data.unusable import parse_rows
from raytrain.data.values import BLANKS, as_text
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput

from ..config import RecommendationConfig
from .adjacency import could_be_lists
from .histories import parse_history
from .schema import HISTORY, NAMES, plain_name

MAX_BYTES = 1 << 30
"""Of a list of users, which is read whole."""
HISTORIES = ("history", HISTORY, f"{HISTORY}_token_seq", "items")


class Request(NamedTuple):
    user: str | None
    history: list[str] | None = None
    """Oldest first. It stands in for the history that the run has."""


def _request(row: Row, user: str, history: str, items: Container[str]) -> Request:
    if isinstance(name := row.cells.get(user), list | dict):
        raise UsageError(f"a user is text or a number, and this is {quote(name)}.")
    request = Request(as_text(name) or None, parse_history(row.cells.get(history), items))
    if request == (None, None):
        raise UsageError("there is neither a user nor a history.")
    return request


def _from_table(
    path: Path, names: list[str], encoding: str | None, items: Container[str]
) -> Iterator[Request | BadInput]:
    table = read_table(path, [*names, *HISTORIES], encoding, lenient=True)
    user, history = table.find(*names), table.find(*HISTORIES)
    if user is None and history is None:
        table.require("user")
    return parse_rows(table.rows, lambda row: _request(row, user or "", history or "", items))


def _lone_id(line: str, users: Container[str]) -> str:
    """Take off what a spreadsheet puts around a single column, unless it is part of a known id."""
    if (text := line.strip(BLANKS)) in users:
        return text
    text = text.rstrip(BLANKS + ",;")
    if quoted := re.fullmatch(r'"(.*)"', text):
        return quoted[1].replace('""', '"').strip(BLANKS)
    return "" if text.startswith("# ") else text


def _as_lists(lines: list[str], users: Container[str], items: Container[str]) -> list[Request]:
    """Return a request for each line, if they are a user and then items that the model knows."""
    if any(line in users for line in lines):
        return []
    sign = next((sign for sign in "\t,;|" if any(sign in line for line in lines)), None)
    rows = [[c for cell in line.split(sign) if (c := cell.strip(BLANKS))] or [""] for line in lines]
    if all(len(cells) <= 2 for cells in rows):
        rows = [[cells[0], *(parse_history("".join(cells[1:]), items) or ())] for cells in rows]
    known = [cell in items for cells in rows for cell in cells[1:]]
    if sum(known) <= MOST * len(known) or not could_be_lists(rows):
        return []
    return [Request(user, history or None) for user, *history in rows]


def read_requests(
    path: Path, config: RecommendationConfig, users: Container[str], items: Container[str]
) -> list[Request | BadInput]:
    """A text file is a table if it is JSON, or if a line near its top names a column of users."""
    encoding, own = config.predict.encoding, [plain_name(config.data.user or "user")]
    names = [*own, *(name for tier in NAMES["user"] for name in sorted(tier)), "users_id", "id"]
    names = [name + kind for name in names if not name.isdigit() for kind in ("", "_token")]
    if is_parquet(path) or starts_with_records(read_start(path, 1 << 16, encoding)):
        return list(_from_table(path, names, encoding, items))
    text = read_text(path, MAX_BYTES, encoding)
    if re.match(r'\s*\[\s*("|\d+\s*[,\]])', text) and text.split("\n", 1)[0] not in users:
        try:
            return [Request(as_text(each)) for each in json.loads(text)]
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}: not valid JSON: {error}.") from None
    lines = split_lines(text, path)
    for line in islice(filter(str.strip, lines), HEADER_WITHIN):
        if _lone_id(line, users) in users:
            break
        if names_in(line) & {*names, *HISTORIES}:
            return list(_from_table(path, names, encoding, items))
    for number, line in enumerate(lines, 1):
        if re.match(r'\s*\{\s*"', line) and line.strip() not in users:
            raise UsageError(f"{path}, line {number} is JSON, and the file's first line is not.")
    if not (ids := [name for line in lines if (name := _lone_id(line, users))]):
        raise UsageError(f"{path} names no user.")
    return [*(_as_lists(ids, users, items) or map(Request, ids))]
