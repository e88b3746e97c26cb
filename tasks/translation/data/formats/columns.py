"""Which of a table's columns are the source, the references, and the languages of each row."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import ne
from pathlib import Path
from typing import Any
from unicodedata import normalize

from raytrain.data.kinds import MOST, Kind, kind_of, literal
from raytrain.data.usage import columns_note
from raytrain.data.values import as_text, is_number
from raytrain.errors import UsageError, quote

from ...config import ParallelData
from ..languages import SIDES, code, matching, pairs_in, script
from .part import find_sides, known_languages, languages_of, require_sides

_CODE = re.compile(r"[a-z]{2,3}([_-][A-Za-z]{2,4}){0,2}")
_NUMBERED = re.compile(r"(.+?)(?:[ _.:-]?\d\d?|[ _.:-][A-Za-z]|(?<=[a-z])[A-Z]|s)")


def _most(test: Callable[[str], object], cells: Sequence[Any], share: float = MOST) -> bool:
    texts = [text for text in map(as_text, cells) if text]
    return sum(bool(test(text)) for text in texts) > share * len(texts)


def _is_language(text: str) -> bool:
    word = len(text) < 4 and text.istitle()  # No and Ja
    return len(text) < 30 and not word and code(text) not in (None, *SIDES)


def language_columns(columns: Sequence[Sequence[Any]]) -> list[int]:
    """Return two columns like `deu` and `eng`, or one like `de-en`, in a table that has others."""
    if len(columns) < 3:
        return []
    tops = [column[:100] for column in columns]
    known = [n for n, top in enumerate(tops) if _most(_is_language, top, 0.6)]
    codes = [n for n, top in enumerate(tops) if n in known or _most(_CODE.fullmatch, top, 0.6)]
    if pairs := [n for n in codes if _most(lambda t: t.islower() and pairs_in(t), tops[n], 0.6)]:
        return pairs[:1]
    # A code that is not in the table of languages could as well be `dev` or `web`, further right.
    found = codes if known and codes == [0, 1] else known
    if len(found) != 2:
        return []
    return found if 2 * sum(map(ne, tops[found[0]], tops[found[1]])) > len(tops[0]) else []


def _base(name: str) -> str:
    """`ref1`, `ref_B` and `refs` are all `ref`."""
    found = _NUMBERED.fullmatch(name)
    return found[1] if found and not code(name) and code(found[1]) not in (None, "source") else name


def named_sides(names: Sequence[str], data: ParallelData, path: Path) -> tuple[str, str] | None:
    """Like `find_sides`, and the target may be what numbered columns have in common."""
    sides = find_sides(names, data, path) or find_sides(list(map(_base, names)), data, path)
    return sides if sides and sides[0] in names else None


def titles_numbers(columns: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is a header, as a word above numbers or languages shows."""
    tags = language_columns(columns)
    return any(
        len(column) > 3
        and re.search(r"[^\W\d_]", column[0])
        and (
            all(map(is_number, column[1:]))
            or (n in tags and not (_CODE.fullmatch(column[0]) or _is_language(column[0])))
        )
        for n, column in enumerate(columns)
        if len(columns) > 2
    )


@dataclass(frozen=True)
class Columns:
    texts: list[int]
    """The source, and then each reference."""
    tags: list[int]
    """What says the languages of the source and the target in each row, if rows are picked so."""
    lists: list[int]
    """The places in `texts` whose cells are lists of references."""
    languages: tuple[str, str]
    reading: str


@dataclass(frozen=True)
class Head:
    """The start of a table."""

    path: Path
    names: list[str]
    """Empty where a column has none."""
    columns: Sequence[Sequence[Any]]
    data: ParallelData
    delimited: bool

    @cached_property
    def _tags(self) -> list[int]:
        return language_columns(self.columns)

    def _title(self, number: int) -> str:
        return self.names[number] or str(number + 1)

    def _kind(self, number: int) -> Kind | str:
        if (kind := kind_of(cells := self.columns[number][:200])) != "text":
            return kind
        texts = list(map(as_text, self.columns[number]))
        if any(" " in text for text in texts) or not all(map(str.isascii, texts)):
            return kind
        if len(set(texts)) <= len(texts) / 3 and _most(_is_language, cells):
            return "languages"
        if len(set(texts)) <= len(texts) / 20:
            return "labels"
        return "ids" if _most(re.compile(r"\d").search, cells) else kind

    def _by_position(self) -> list[int]:
        """Take the first two columns of text, in the order that the file's name or scripts show."""
        columns, data = self.columns, self.data
        worded = [
            number
            for number, column in enumerate(columns)
            if 2 * sum(bool(re.search(r"[^\W\d_]", as_text(c))) for c in column) > len(column)
            and number not in self._tags
        ]
        texts = [n for n in worded if self._kind(n) in ("text", "markup")] if worded[2:] else worded
        first, second, *_ = next(c for c in (texts, worded, range(len(columns))) if len(c) > 1)
        wanted = [code(data.source or ""), code(data.target or "")]
        chinese = [script(map(as_text, columns[number])) == "han" for number in (first, second)]
        named = [code(word) for word in re.split(r"[\W_]+", self.path.name) if word]
        if "zh" in wanted and sum(chinese) == 1:
            swapped = chinese.index(True) != wanted.index("zh")
        else:
            swapped = all(wanted) and [each for each in named if each in wanted] == wanted[::-1]
        return [second, first] if swapped and not self._tags else [first, second]

    def _by_name(self, names: list[str], sides: tuple[str, str]) -> list[int]:
        if twice := [name for name in sides if names.count(name) > 1]:
            raise UsageError(f"{self.path}: there are two {twice[0]!r} columns.")
        source = names.index(sides[0])
        others = [
            number
            for number, name in enumerate(names)
            if name != _base(name) and _base(sides[1]) == sides[1] and number != source
            if matching(sides[1], [_base(name)])
            if sides[1] not in names or self._kind(number) in ("text", "lists")
        ]
        return [source, *(n for n, name in enumerate(names) if name == sides[1]), *others]

    def _tags_of(self, texts: list[int]) -> list[int]:
        """Return the language columns of these two: by their names, or else in the same order."""
        if len(tags := self._tags) < 2:
            return tags
        roles = [code(re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", self.names[n])[0]) for n in tags]
        if set(roles) == set(SIDES) and code(self.names[texts[0]]) in SIDES:
            return tags if roles[0] == code(self.names[texts[0]]) else tags[::-1]
        return tags if texts[0] < texts[1] else tags[::-1]

    def _languages(self, tags: list[int]) -> tuple[str, str]:
        if self.data.source and self.data.target:
            return self.data.source, self.data.target
        rows = zip(*(self.columns[n] for n in tags), strict=True)
        found = list(dict.fromkeys(pair for row in rows if all(pair := row_languages(row))))
        if len({frozenset(code(name) or name for name in pair) for pair in found}) > 1:
            raise UsageError(
                f"{self.path} has several pairs of languages: "
                f"{', '.join(map('-'.join, found[:20]))}. Pick one, like data.source={found[0][0]} "
                f"data.target={found[0][1]}. data.source=source data.target=target takes all rows."
            )
        return languages_of(found[0], self.data)

    def _check(self, texts: list[int], asked: bool) -> list[int]:
        """Refuse a guess that holds no sentences. Return the places of lists of references."""
        kinds = list(map(self._kind, texts))
        lists = [place for place, kind in enumerate(kinds) if place and kind == "lists"]
        refused = ["lists", "objects"] + ["URLs", "file paths", "bytes", "languages"] * (not asked)
        if not asked and len(self.columns) > 2 and "text" in kinds:  # or it may be a word list
            refused += ["labels", "ids"]
        spaced = any(" " in as_text(cell) for cell in self.columns[texts[0]])
        for place, (number, kind) in enumerate(zip(texts, kinds, strict=True)):
            if place in lists:
                cells = (
                    cell for cell in map(literal, self.columns[number]) if isinstance(cell, list)
                )
                members = [as_text(each) for cell in cells for each in cell]
                if not spaced or script(members) != "spaced" or " " in "".join(members):
                    continue
                kind = "lists of words"
            elif kind not in refused:
                continue
            setting = "data.source and data.target" if any(self.names) else "data.columns"
            example = next(filter(as_text, self.columns[number]), "")
            raise UsageError(
                f"{self.path}: column {self._title(number)} holds {kind}, like "
                f"{quote(example, 60)}, and not sentences. Name the two columns with {setting}."
            )
        return lists

    def choose(self) -> Columns:
        data, path, sides = self.data, self.path, SIDES
        names = ["" if n in self._tags else name for n, name in enumerate(self.names)]
        asked = bool(data.source and matching(data.source, names))
        if data.columns and self.delimited:
            if max(data.columns) > len(names):
                raise UsageError(f"data.columns: {path} has only {len(names)} columns.")
            texts, asked = [number - 1 for number in data.columns], True
        elif found := named_sides(names, data, path):
            texts = self._by_name(names, sides := found)
        elif known_languages(names)[1:] or not (self.delimited or self._tags):
            texts = self._by_name(names, sides := require_sides(names, data, path))
        else:
            texts = self._by_position()
        lists = self._check(texts, asked)
        # A column that is named for a language, or by the user, needs no other to tell it.
        settled = known_languages(sides) or (
            data.source and (code(data.source) in SIDES or matching(data.source, names))
        )
        tags = [] if settled or {*texts} & {*self._tags} else self._tags_of(texts)
        titles = list(map(self._title, range(len(names))))
        roles = {"source": texts[:1], "target": texts[1:], "languages": tags}
        title = "columns" if any(names) else "columns, with no header (data.columns picks others)"
        reading = columns_note(titles, {k: [titles[n] for n in v] for k, v in roles.items()}, title)
        languages = self._languages(tags) if tags else languages_of(sides, data)
        return Columns(texts, tags, lists, languages, reading)


def row_languages(cells: Sequence[Any]) -> tuple[str, str]:
    """Return the two languages that a row's language columns give."""
    names = [normalize("NFKC", as_text(cell)).rstrip(".") for cell in cells]
    one, other, *_ = names if names[1:] else [*re.split(r"[-2]|_(?=[a-z]+$)", names[0]), ""]
    return one, other
