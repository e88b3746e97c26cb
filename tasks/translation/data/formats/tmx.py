"""Translation memories in TMX."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

from raytrain.data.text import open_bytes
from raytrain.errors import UsageError

from ...config import ParallelData
from ..languages import matching
from .part import Pair, Part, languages_of, require_sides

LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
CODES = ("bpt", "ept", "it", "ph", "ut")
"""Inline elements that hold the original document's markup, and not its text."""
LOOKED_AT = 1000


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _text(element: ElementTree.Element) -> str:
    parts = [element.text or ""]
    for child in element:
        parts += ["" if _tag(child) in CODES else _text(child), child.tail or ""]
    return "".join(parts)


def _units(path: Path) -> Generator[dict[str, str]]:
    """Yield each unit's text by language, the memory's source language first."""
    body, source = None, ""
    with open_bytes(path) as file:
        try:
            # Expat fetches no external entity, and limits how far internal ones expand.
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                tag = _tag(element)
                if event == "start":
                    body = element if tag == "body" else body
                    source = element.get("srclang", "").lower() if tag == "header" else source
                elif tag == "tu":
                    unit = {
                        variant.get(LANGUAGE, variant.get("lang", "")).lower(): _text(segment)
                        for variant in element
                        for segment in variant
                        if _tag(segment) == "seg"
                    }
                    yield {source: unit[source]} | unit if source in unit else unit
                    (element if body is None else body).clear()
        except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TMX: {error}.") from None


def tmx(path: Path, data: ParallelData) -> Part:
    with closing(_units(path)) as stream:
        names = list({name: None for unit in islice(stream, LOOKED_AT) for name in unit})
    if not names:
        raise UsageError(f"{path} is XML without TMX's units. Export it as TMX or CSV.")
    sides = require_sides(names, data, path)

    def side(unit: dict[str, str], name: str, other: str) -> str:
        if name in unit:
            return unit[name]
        return next((unit[each] for each in matching(name, unit) if each != other), "")

    def pairs() -> Iterator[Pair]:
        for number, unit in enumerate(_units(path), 1):
            yield Pair(number, side(unit, *sides), side(unit, *sides[::-1]))

    return Part([path], languages_of(sides, data), pairs, f"{sides[0]} and {sides[1]}.", "unit")
