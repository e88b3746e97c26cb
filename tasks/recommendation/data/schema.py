"""Telling which columns hold the user, the item, the rating and the time."""

import shlex

import numpy as np
import pyarrow as pa

from raytrain.data.columns import Sheet, plain_name
from raytrain.errors import UsageError, quote

from ..config import InteractionData
from .values import looks_like_dates, mostly_dates, numbers, unreadable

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
HISTORY = "item_id_list"
EXPECTED = {name for tiers in NAMES.values() for tier in tiers for name in tier}
LARGEST_RATING, EARLIEST_TIME = 100, 10_000_000
"""An unnamed column of numbers between these could be either."""


def _label(sheet: Sheet, column: int) -> str:
    named = sheet.names and sheet.names[column]
    return quote(named, 40) if named else f"column {column + 1}"


def _unclear(sheet: Sheet, problem: str, *roles: str) -> UsageError:
    have = ", ".join(_label(sheet, n) for n in range(min(30, len(sheet.columns))))
    keys = " and ".join(f"data.{role}" for role in roles)
    return UsageError(
        f"{sheet.path}: {problem}. Set {keys} to a column's name or number. It has: {have}."
    )


def _given(sheet: Sheet, names: list[str], role: str, wanted: str) -> int:
    if plain_name(wanted) and names.count(plain_name(wanted)) == 1:
        return names.index(plain_name(wanted))
    if wanted in map(str, range(1, len(names) + 1)):
        return int(wanted) - 1
    raise _unclear(sheet, f"data.{role}={quote(wanted)} is not exactly one of its columns", role)


def _by_name(sheet: Sheet, names: dict[int, str], role: str) -> int | None:
    for tier in NAMES[role]:
        found = [column for column, name in names.items() if name in tier]
        if len(found) > 1:
            both = " and ".join(_label(sheet, column) for column in found[:2])
            raise _unclear(sheet, f"both {both} could be the {role}", role)
        if found:
            return found[0]
    return None


def _by_content(sheet: Sheet, column: int) -> str | None:
    if pa.types.is_nested(sheet.columns[column].type):
        return None
    if looks_like_dates(sheet.columns[column]):
        return "time"
    try:
        found = numbers(sheet, column, "rating")
    except UsageError:
        return None
    if (bad := unreadable(sheet.columns[column], found)).mean() > 0.05:
        return None
    largest = np.nanmax(np.abs(found[~bad]), initial=0)
    return "rating" if largest <= LARGEST_RATING else "time" if largest >= EARLIEST_TIME else None


def _by_position(sheet: Sheet, roles: Roles, free: list[int], unsettled: list[str]) -> None:
    """The first free columns are the user and the item, and the others are what they look like."""
    missing = [role for role in ("user", "item") if role not in roles]
    optional = [role for role in ("rating", "time") if role in unsettled]
    half_named = len(missing) == 1 and sheet.names and len(free) > 1
    if len(free) < len(missing) or half_named or (missing and len(sheet.columns) > 4):
        raise _unclear(sheet, f"cannot tell the {' and the '.join(missing)}", *missing)
    roles.update(zip(missing, free, strict=False))
    if not optional or (sheet.names and not missing):
        return
    for column in free[len(missing) :]:
        role = _by_content(sheet, column)
        if role in roles or role is None:
            problem = f"cannot tell whether {_label(sheet, column)} is the rating or the time"
            raise _unclear(sheet, f"{problem} (none does without)", *optional)
        if role in optional:
            roles[role] = column


def find_roles(sheet: Sheet, data: InteractionData) -> Roles:
    """Settings come first, then the usual names, then positions."""
    names = [plain_name(name) for name in sheet.names or [""] * len(sheet.columns)]
    wanted = {role: getattr(data, role) for role in NAMES}
    roles = {
        role: _given(sheet, names, role, name)
        for role, name in wanted.items()
        if name is not None and (name.lower() != "none" or role in ("user", "item"))
    }
    if len(set(roles.values())) < len(roles):
        raise _unclear(sheet, "two settings name one column", *roles)
    # A column with no name under a header is the row number that pandas and R write.
    free = {n: name for n, name in enumerate(names) if name or not sheet.names}
    free = {n: name for n, name in free.items() if n not in roles.values()}
    for role in NAMES:
        if wanted[role] is None and (column := _by_name(sheet, free, role)) is not None:
            roles[role] = column
            del free[column]
    unsettled = [role for role in NAMES if wanted[role] is None and role not in roles]
    _by_position(sheet, roles, list(free), unsettled)
    return {role: roles[role] for role in NAMES if role in roles}


def untimed(sheet: Sheet, roles: Roles) -> str:
    """Warn that no column is taken for the times, and point to one that may hold them."""
    remedy = "If a column holds them, name it with data.time."
    for column, cells in enumerate(sheet.columns):
        if column not in roles.values() and mostly_dates(cells):
            name = shlex.quote((sheet.names and sheet.names[column]) or str(column + 1))
            remedy = f"To use the dates in {_label(sheet, column)}, set data.time={name}."
            break
    return (
        f"{sheet.path} has no times under a usual name, so the order of its rows stands for them. "
        f"{remedy}"
    )


def describe(sheet: Sheet, roles: Roles) -> str:
    chosen = ", ".join(f"{role} = {_label(sheet, column)}" for role, column in roles.items())
    unused = [_label(sheet, n) for n in range(len(sheet.columns)) if n not in roles.values()]
    text = f"Columns{'' if sheet.names else ' (no header)'}: {chosen}."
    if unused:
        text += f" Not used: {', '.join(unused[:10])}{', …' * (len(unused) > 10)}."
    return text + (f" Lines passed over above the table: {sheet.above}." if sheet.above else "")
