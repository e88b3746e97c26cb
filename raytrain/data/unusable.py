"""Telling the user of examples that cannot be used, which `data.on_bad` refuses or skips."""

from collections.abc import Sequence

from raytrain.errors import UsageError, listing


def refusal(problems: Sequence[str], things: str, hint: str = "") -> UsageError:
    remedy = f"{hint} Mend these, or skip them with data.on_bad=skip.".lstrip()
    return UsageError(
        f"{len(problems):,} of the {things} cannot be used:{listing(problems, 20)}\n{remedy}"
    )


def skipped(problems: Sequence[str], things: str) -> list[str]:
    """Return a warning, if there are any problems."""
    return [f"Skipped {len(problems):,} {things}:{listing(problems, 5)}"] if problems else []
