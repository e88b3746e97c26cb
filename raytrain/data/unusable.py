"""Telling the user of examples that cannot be used, which `data.on_bad` refuses or skips.

Where there may be millions, `problems` holds the first LISTED, and `count` says how many there are.
"""

from collections.abc import Sequence

from raytrain.errors import UsageError, listing

LISTED = 20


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
