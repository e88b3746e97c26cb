"""Escaping text against CSV injection, so that a spreadsheet runs none of it as a formula."""

import re
import unicodedata


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. A plain number stays as it is."""
    start = unicodedata.normalize("NFKC", text[:1] + text.lstrip()[:1])
    risky = re.search(r"^[\t\r]|[=+\-@]", start)
    return f"'{text}" if risky and not re.fullmatch(r"[+-]?\d*\.?\d+(e[+-]?\d+)?", text) else text
