"""Reporting bad rows and examples, which `data.on_bad` refuses or skips.

Where there may be millions, `problems` holds the first LISTED, and `count` says how many there are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from raytrain.data.table import Row
from raytrain.errors import UsageError, listing
from raytrain.task import BadInput

LISTED = 20
T = TypeVar("T")


def _first(problems: Sequence[str], count: int, limit: int) -> str:
    more = [f"and {count - limit:,} more"] if count > limit else []
    return listing([*problems[:limit], *more], limit + 1)


def refusal(problems: Sequence[str], things: str, hint: str = "", count: int = 0) -> UsageError:
    count = count or len(problems)
    remedy = f"{hint} Fix these, or skip them with data.on_bad=skip.".lstrip()
    return UsageError(
        f"{count:,} of the {things} cannot be used:{_first(problems, count, LISTED)}\n{remedy}"
    )


def skipped(problems: Sequence[str], things: str, count: int = 0) -> list[str]:
    """Return a warning, if there are any problems."""
    count = count or len(problems)
    return [f"Skipped {count:,} of the {things}:{_first(problems, count, 5)}"] if count else []


def check(
    problems: Sequence[str], things: str, on_bad: str, hint: str = "", count: int = 0
) -> list[str]:
    """Refuse any problems or return their warning, as `data.on_bad` says."""
    if problems and on_bad == "error":
        raise refusal(problems, things, hint, count)
    return skipped(problems, things, count)


def parse_rows(rows: Iterable[Row], parse: Callable[[Row], T]) -> Iterator[T | BadInput]:
    """Yield each row parsed, or a BadInput if it is malformed or `parse` raises UsageError."""
    for row in rows:
        try:
            yield BadInput(f"{row.place}: {row.fault}") if row.fault else parse(row)
        except UsageError as error:
            yield BadInput(f"{row.place}: {error}")
