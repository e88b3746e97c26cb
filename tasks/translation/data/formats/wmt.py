"""WMT's XML since 2021: one file with the sources, the references and systems' outputs."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from raytrain.data.text import open_bytes
from raytrain.errors import UsageError

from ...config import ParallelData
from ..languages import matching
from .part import Pair, Part, languages_of, require_sides

Version = tuple[str, dict[str, str]]
"""A document in one language: the language, and its segments by id."""


def _version(element: ElementTree.Element) -> Version:
    texts = {seg.get("id", ""): "".join(seg.itertext()) for seg in element.iter("seg")}
    return element.get("lang", ""), texts


def _documents(path: Path) -> list[list[Version]]:
    """Return each document's source, and then its references."""
    with open_bytes(path) as file:
        try:
            root = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise UsageError(f"{path} is not valid XML: {error}.") from None
    return [
        [_version(each) for tag in ("src", "ref") for each in document.findall(tag)]
        for document in root.iter("doc")
    ]


def sources(path: Path, language: str) -> list[str]:
    """Return the segments of each document that is in this language, with or without references."""
    own = (
        [texts for name, texts in each if matching(language, [name])] for each in _documents(path)
    )
    if not (found := [text for versions in own if versions for text in versions[0].values()]):
        raise UsageError(f"{path} has no text in {language}.")
    return found


def wmt(path: Path, data: ParallelData) -> Part:
    found = _documents(path)
    names = list({language: None for versions in found for language, _ in versions})
    sides = require_sides(names, data, path)
    both = [[[texts for name, texts in own if name == side] for side in sides] for own in found]
    whole = [(ours[0], theirs) for ours, theirs in both if ours and theirs]

    def pairs() -> Iterator[Pair]:
        rows = ((text, key, targets) for source, targets in whole for key, text in source.items())
        for number, (text, key, targets) in enumerate(rows, 1):
            yield Pair(number, text, [each.get(key, "") for each in targets])

    def warnings() -> list[str]:
        lacking = f"{len(found) - len(whole):,} of {len(found):,} documents"
        told = f"{path}: left out {lacking}, which are not in both {sides[0]} and {sides[1]}."
        return [told] * (len(whole) < len(found))

    reading = f"the <src> and <ref> elements in {sides[0]} and {sides[1]}."
    return Part([path], languages_of(sides, data), pairs, reading, "segment", warnings)
