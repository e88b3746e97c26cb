"""What every format gives: a stream of pairs, and how its two sides were chosen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raytrain.errors import UsageError, quote

from ...config import ParallelData
from ..languages import SIDES, code, matching


class Pair(NamedTuple):
    number: int
    """Of its line, row or unit."""
    source: str
    target: str | list[str]
    """A list has several references."""
    flaw: str = ""
    """Why the row cannot be told apart into two sentences."""


@dataclass(frozen=True)
class Part:
    """One table, or aligned files."""

    files: Sequence[Path]
    languages: tuple[str, str]
    pairs: Callable[[], Iterator[Pair]]
    reading: str
    """How it is read, for the user and for the cache's key."""
    unit: str = "line"
    warnings: Callable[[], list[str]] = list
    """What the reader guessed or left out, once the pairs have been read."""

    @property
    def name(self) -> str:
        return " and ".join(file.name for file in self.files)


def one_of(wanted: str, names: Sequence[str], path: Path) -> str | None:
    found = matching(wanted, names)
    if len(found) > 1:
        raise UsageError(f"{path}: {wanted} could be {' or '.join(found)}. Name one of them.")
    return found[0] if found else None


def find_sides(names: Sequence[str], data: ParallelData, path: Path) -> tuple[str, str] | None:
    """Return the source and the target among a table's names, or None if they are not there."""
    for wanted in [(data.source, data.target), SIDES]:
        source, target = (one_of(each, names, path) if each else None for each in wanted)
        if source and target and source != target:
            return source, target
    languages = known_languages(names)
    if len(languages) == 2 and not data.source:
        return languages[0], languages[1]
    return None


def known_languages(names: Sequence[str]) -> list[str]:
    languages = [name for name in dict.fromkeys(names) if code(name) not in (None, *SIDES)]
    # Beside two other languages, these are row numbers and not Indonesian or Norwegian.
    others = [name for name in languages if name.casefold() not in ("id", "no")]
    return others if len(others) >= 2 else languages


def require_sides(names: Sequence[str], data: ParallelData, path: Path) -> tuple[str, str]:
    if sides := find_sides(names, data, path):
        return sides
    have = ", ".join(quote(name, 40) for name in names[:30] if name) or "nothing"
    problem = f"does not have both {data.source} and {data.target}"
    raise UsageError(
        f"{path} {problem if data.source else 'does not show what to translate'}. It has: {have}. "
        "Name two of those with data.source and data.target."
    )


def languages_of(sides: tuple[str, str], data: ParallelData) -> tuple[str, str]:
    """Return the user's names for the two sides, or else their codes."""
    if data.source and data.target:
        return data.source, data.target
    source, target = (code(name) or name for name in sides)
    return (source, target) if source != target else sides
