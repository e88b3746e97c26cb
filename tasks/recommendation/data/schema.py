"""Telling which columns hold the user, the item, the rating and the time."""

import re
import shlex
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.header import column_name
from raytrain.data.table import Batch
from raytrain.data.usage import columns_note
from raytrain.data.values import looks_like_dates, numbers, present, unreadable
from raytrain.errors import UsageError, quote

from ..config import InteractionData

Roles = dict[str, int]


def _ids(*stems: str) -> set[str]:
    return {stem + ending for stem in stems for ending in ("_id", "id")}


_PEOPLE = ("user", "customer", "client", "member", "visitor", "reviewer", "account", "person")
_THINGS = ("item", "movie", "product", "book", "song", "track", "article", "video", "game", "anime")
NAMES: dict[str, list[set[str]]] = {
    "user": [
        _ids(*_PEOPLE) | {"uid"},
        {*_PEOPLE, "users", "username", "user_name"},
        _ids("session", "visit") | {"session", "visit", "sid"},
    ],
    "item": [
        _ids(*_THINGS, "business") | {"iid", "asin", "isbn", "sku", "stock_code"},
        {*_THINGS, "items", "parent_asin"},
        _ids("artist") | {"artist", "title"},
    ],
    "rating": [{"rating", "ratings"}, {"stars", "score", "overall", "book_rating"}, {"label"}],
    "time": [
        {"timestamp", "time_stamp", "unix_review_time"},
        {"time", "datetime", "date_time", "date", "ts", "created_at", "rated_at", "unix_time"}
        | {"event_time", "event_date", "eventdate", "invoice_date", "order_date"},
    ],
}
"""The usual names of each role. A name of an earlier set wins; two of one set are ambiguous."""
_ORDERS = re.compile(
    r"timeframe|(time(stamp)?|ts)_(ms(ec)?|millis|us|ns)|(event|click)_(order|index|seq|number)"
    r"|seq(uence)?(_n(o|um|umber))?|step|time_of_day|hourmin"
)
"""Names of columns that order the rows of one day or second."""
HINT = "If each row is a user and then their items, set data.layout=lists."
HISTORY = "item_id_list"
_USUAL = {name for tiers in NAMES.values() for tier in tiers for name in tier}
EXPECTED = {name + kind for name in _USUAL for kind in ("", "_token", "_float")}
LARGEST_RATING, EARLIEST_TIME = 100, 10_000_000
"""An unnamed column of numbers between these could be either."""


def plain_name(cell: str) -> str:
    """Return `column_name`, less the type of a cell like `user_id:token`."""
    return column_name(re.sub(r"(?i):\s*(token|float)(_seq)?\s*$", "", cell))


def label(batch: Batch, column: int) -> str:
    named = batch.names and batch.names[column]
    return quote(named, 40) if named else f"column {column + 1}"


def _unclear(batch: Batch, problem: str, *roles: str) -> UsageError:
    have = ", ".join(label(batch, n) for n in range(min(30, len(batch.columns))))
    keys = " and ".join(f"data.{role}" for role in roles)
    return UsageError(
        f"{batch.path}: {problem}. Set {keys} to a column's name or number. It has: {have}."
    )


def _given(batch: Batch, names: list[str], role: str, wanted: str) -> int:
    if batch.names.count(wanted) == 1:
        return batch.names.index(wanted)
    if plain_name(wanted) and names.count(plain_name(wanted)) == 1:
        return names.index(plain_name(wanted))
    if wanted in map(str, range(1, len(names) + 1)):
        return int(wanted) - 1
    raise _unclear(batch, f"data.{role}={quote(wanted)} is not exactly one of its columns", role)


def _by_name(batch: Batch, names: dict[int, str], role: str) -> int | None:
    for tier in NAMES[role]:
        found = [column for column, name in names.items() if name in tier]
        if len(found) > 1:
            both = " and ".join(label(batch, column) for column in found[:2])
            raise _unclear(batch, f"both {both} could be the {role}", role)
        if found:
            return found[0]
    return None


def _by_content(batch: Batch, column: int) -> str | None:
    if pa.types.is_nested(batch.columns[column].type):
        return None
    if looks_like_dates(batch.columns[column]):
        return "time"
    try:
        found = numbers(batch.columns[column], batch.place)
    except UsageError:
        return None
    if (bad := unreadable(batch.columns[column], found)).mean() > 0.05:
        return None
    largest = np.nanmax(np.abs(found[~bad]), initial=0)
    return "rating" if largest <= LARGEST_RATING else "time" if largest >= EARLIEST_TIME else None


def _by_position(batch: Batch, roles: Roles, free: list[int], unsettled: list[str]) -> None:
    """The first free columns are the user and the item, and the others are what they look like."""
    missing = [role for role in ("user", "item") if role not in roles]
    optional = [role for role in ("rating", "time") if role in unsettled]
    half_named = len(missing) == 1 and batch.names and len(free) > 1
    if len(free) < len(missing) or half_named or (missing and len(batch.columns) > 4):
        error = _unclear(batch, f"cannot tell the {' and the '.join(missing)}", *missing)
        raise UsageError(f"{error} {HINT}") if len(free) > 2 else error
    roles.update(zip(missing, free, strict=False))
    if not optional or (batch.names and not missing):
        return
    for column in free[len(missing) :]:
        role = _by_content(batch, column)
        if role in roles or role is None:
            problem = f"cannot tell whether {label(batch, column)} is the rating or the time"
            raise _unclear(batch, f"{problem} (none does without)", *optional)
        if role in optional:
            roles[role] = column


def find_roles(batch: Batch, data: InteractionData) -> Roles:
    """Settings come first, then the usual names, then positions."""
    names = [plain_name(name) for name in batch.names or [""] * len(batch.columns)]
    wanted = {role: getattr(data, role) for role in (*NAMES, "order")}
    roles = {
        role: _given(batch, names, role, name)
        for role, name in wanted.items()
        if name is not None and (name.lower() != "none" or role in ("user", "item"))
    }
    if len(set(roles.values())) < len(roles):
        raise _unclear(batch, "two settings name one column", *roles)
    # A column with no name under a header is the row number that pandas and R write.
    free = {n: name for n, name in enumerate(names) if name or not batch.names}
    index = {n for n, name in enumerate(batch.names) if name.startswith("__")}  # in Parquet
    free = {n: name for n, name in free.items() if n not in (*roles.values(), *index)}
    for role in NAMES:
        if wanted[role] is None and (column := _by_name(batch, free, role)) is not None:
            roles[role] = column
            del free[column]
    parents = [column for column, name in free.items() if name == "parent_asin"]
    if parents and wanted["item"] is None and names[roles["item"]] == "asin":
        roles["item"] = parents[0]  # Amazon Reviews 2023 has an asin for each colour and size
    unsettled = [role for role in NAMES if wanted[role] is None and role not in roles]
    _by_position(batch, roles, list(free), unsettled)
    return {role: roles[role] for role in wanted if role in roles}


def finer_time(batch: Batch, roles: Roles) -> Roles:
    """Return the `order`, if a column of numbers has one of its names."""
    for column, name in enumerate(map(plain_name, batch.names)):
        if _ORDERS.fullmatch(name) and column not in roles.values():
            with suppress(pa.ArrowException):
                pc.cast(present(batch.columns[column]), pa.float64())
                return {"order": column}
    return {}


def mostly_dates(column: pa.Array) -> bool:
    return not pa.types.is_binary(column.type) and looks_like_dates(column, share=0.5)


def untimed(batch: Batch, roles: Roles) -> str:
    """Warn that no column is taken for the times, and point to one that may hold them."""
    remedy = "If a column holds them, name it with data.time."
    for column, cells in enumerate(batch.columns):
        named = batch.names and _ORDERS.fullmatch(plain_name(batch.names[column]))
        if column not in roles.values() and (named or mostly_dates(cells)):
            name = shlex.quote((batch.names and batch.names[column]) or str(column + 1))
            held = f"{'' if named else 'the dates in '}{label(batch, column)}"
            remedy = f"To use {held}, set data.time={name}."
            break
    return (
        f"{batch.path} has no times under a usual name, so the order of its rows stands for them. "
        f"{remedy}"
    )


def describe(batch: Batch, roles: Roles, above: int = 0) -> str:
    labels = [label(batch, n) for n in range(len(batch.columns))]
    chosen = {role: labels[column] for role, column in roles.items()}
    text = columns_note(labels, chosen, "Columns" if batch.names else "Columns (no header)")
    if {"'parent_asin'", "'asin'"} <= set(labels) and chosen["item"] == "'parent_asin'":
        text += " A product's variants are one item; data.item=asin keeps them apart."
    return text + (f" Lines passed over above the table: {above}." if above else "")
