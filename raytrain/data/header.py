"""Finding a table's columns by name, whatever their case and punctuation."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from raytrain.errors import UsageError, quote


def column_name(text: object) -> str:
    """`Video ID`, `videoId` and `video-id` are all `video_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", str(text)))
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def names_in(line: str) -> set[str]:
    """Return the column names that a line would give as a header, whatever its separator."""
    return set(map(column_name, re.split(r"[\t,;|\r]", line)))


@dataclass(frozen=True)
class Header:
    path: Path
    names: list[str]
    """As they are written. Empty if the table has no header."""

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(column_name(name), []).append(name)
        return {plain: names for plain, names in groups.items() if plain}

    @cached_property
    def keys(self) -> list[str]:
        """Each column's `column_name`, or its own name where two would share that."""
        pairs = zip(self.names, map(column_name, self.names), strict=True)
        return [name if self._alike.get(plain, [])[1:] else plain for name, plain in pairs]

    def find(self, *names: str, exact: bool = False) -> str | None:
        """Return the key of the first of these columns that the table has.

        Two columns of that name are an error, unless `exact` and one is spelled just so.
        """
        for name in names:
            alike = self._alike.get(column_name(name), [])
            if len(found := [each for each in alike if exact and each == name] or alike) > 1:
                raise UsageError(
                    f"{self.path}: there are two {name!r} columns, {quote(found[0])} and "
                    f"{quote(found[1])}. Rename one."
                )
            if found:
                return found[0] if alike[1:] else column_name(name)
        return None

    def require(self, *names: str) -> str:
        if (found := self.find(*names, exact=True)) is None:
            raise UsageError(f"{self.path} has no {names[0]!r} column. {self.column_list()}")
        return found

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """Return the key of each name that has a column. No two names may share one."""
        owners: dict[str, str] = {}
        for name in names:
            if (key := self.find(name, exact=True)) and owners.setdefault(key, name) != name:
                raise UsageError(f"{self.path} has one column for {owners[key]!r} and {name!r}.")
        return {name: key for key, name in owners.items()}

    def column_list(self) -> str:
        return f"Its columns are: {', '.join([key[:40] for key in self.keys if key][:30])}."
