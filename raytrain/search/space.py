"""The values that a search may give to each setting, and how users write them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from raytrain.errors import UsageError, quote, suggest

Params: TypeAlias = dict[str, Any]
KINDS = ("uniform", "loguniform", "int", "choice", "grid")
SPELLINGS = {"integer": "int", "log": "loguniform"}
MAX_VALUES = 1000
DIGITS = 4
"""Of a drawn number, so that it can be read and typed."""
_CALL = re.compile(r"\s*([a-z][\w.-]*)\s*(?:\((.*)\)|:(.*))\s*", re.IGNORECASE | re.DOTALL)
_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|[^,]*?)\s*(?:,|$)""", re.DOTALL)


@dataclass(frozen=True)
class Dimension:
    kind: str
    values: tuple[Any, ...]
    """The options of a choice or a grid, or both ends of a range."""

    @property
    def listed(self) -> bool:
        return self.kind in ("choice", "grid")

    @property
    def size(self) -> float:
        if self.kind == "int":
            return int(self.values[1] - self.values[0]) + 1
        return len(self.values) if self.listed else math.inf

    def option(self, number: int) -> Any:
        """Return one of the `size` values of a dimension that is not continuous."""
        return self.values[number] if self.listed else self.values[0] + number

    def at(self, share: float) -> Any:
        """Return the value that a uniform draw from [0, 1) stands for."""
        if self.size < math.inf:
            return self.option(int(share * self.size))
        low, high = self.values
        if self.kind == "loguniform":
            return self.within(math.exp(math.log(low) * (1 - share) + math.log(high) * share))
        return self.within(low * (1 - share) + high * share)

    def within(self, number: float) -> float:
        """Round a number, and keep it in the range."""
        low, high = self.values
        if self.kind == "int":
            return int(min(max(round(number), low), high))
        narrow = math.log10(max(abs(low), abs(high)) / (high - low))
        digits = DIGITS + max(0, int(narrow))
        return float(min(max(float(f"{number:.{digits}g}"), low), high))

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(shown, self.values))})"


Space: TypeAlias = Mapping[str, Dimension]


def shown(value: object) -> str:
    """Return a setting's value as a user would type it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(shown, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def listed(params: Mapping[str, object]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in params.items())


def _kind(word: str) -> str | None:
    word = re.sub(r"[_-]", "", word.lower())
    word = SPELLINGS.get(word, word)
    return word if word in KINDS else None


def _items(text: str) -> list[str]:
    text = text.strip()
    if re.fullmatch(r"\[[^\[\]]*\]", text):  # choice([a, b]), as in Python
        text = text[1:-1]
    items = (item for item in _ITEM.findall(text) if item)
    return [item[1:-1] if item[0] + item[-1] in ('""', "''") else item for item in items]


def _dimension(key: str, kind: str, items: list[Any]) -> Dimension:
    setting = f"{key}={quote(str(Dimension(kind, tuple(items))))}"
    if any(isinstance(item, dict) for item in items):
        raise UsageError(f"{setting}: expected plain values.")
    if kind in ("choice", "grid"):
        if not 0 < len(items) <= MAX_VALUES:
            raise UsageError(f"{setting}: expected 1 to {MAX_VALUES:,} values.")
        return Dimension(kind, tuple(items))
    try:
        low, high = map(float, items)
    except (TypeError, ValueError):
        raise UsageError(f"{setting}: expected two numbers, the lowest and the highest.") from None
    if not -1e300 < low < high < 1e300:
        raise UsageError(f"{setting}: the first number must be below the second, and both finite.")
    if kind == "loguniform" and low <= 0:
        raise UsageError(f"{setting}: a logarithmic range must start above 0.")
    if kind != "int":
        return Dimension(kind, (low, high))
    if not (low.is_integer() and high.is_integer()):
        raise UsageError(f"{setting}: expected whole numbers.")
    return Dimension(kind, (int(low), int(high)))


def _read(key: str, value: Any) -> tuple[str, Dimension | None]:
    """YAML's `lr: {uniform: [0, 1]}` arrives as the key `lr.uniform` with a list."""
    parent, _, last = key.rpartition(".")
    if parent and isinstance(value, list) and (kind := _kind(last)):
        return parent, _dimension(parent, kind, value)
    if not (isinstance(value, str) and (call := _CALL.fullmatch(value))):
        return key, None
    word, enclosed, bare = call.groups()
    if kind := _kind(word):
        return key, _dimension(key, kind, _items(enclosed or bare or ""))
    if (hint := suggest(word, KINDS)) and "," in value:
        raise UsageError(f"{key}={quote(value)}: the kinds are {', '.join(KINDS)}.{hint}")
    return key, None


def separate(given: Mapping[str, Any]) -> tuple[Params, dict[str, Dimension]]:
    """Tell fixed settings from searched ones."""
    fixed, space = {}, {}
    for written, value in given.items():
        key, dimension = _read(written, value)
        if key in fixed or key in space:
            raise UsageError(f"{key} is set twice.")
        if dimension:
            space[key] = dimension
        else:
            fixed[key] = value
    return fixed, space
