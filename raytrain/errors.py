"""Errors that are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class RaytrainError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class UsageError(RaytrainError):
    """A mistake in the call, the config or the data."""

    exit_status = 2


def suggest(wrong: str, options: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest option, or nothing if none is near."""
    nearest = difflib.get_close_matches(wrong.lower()[:200], list(options), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def quote(value: object, limit: int = 80) -> str:
    """Return a user's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def listing(items: Sequence[str], limit: int = 10) -> str:
    """Return the first items as indented lines, and how many more there are."""
    more = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return "".join(f"\n  {item}" for item in [*items[:limit], *more])
