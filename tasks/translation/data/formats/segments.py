"""One language's `<seg>` elements, in the SGML of WMT and NIST or the XML of IWSLT.

Neither is parsed as XML: published sets have a bare `&` or `<` in their text.
"""

import html
import re
from pathlib import Path
from typing import NamedTuple

from raytrain.data.text import read_start, stream_lines
from raytrain.errors import UsageError

_START = re.compile(r"\s*<(\?xml|!DOCTYPE|mteval|(src|ref|tst)set|doc|seg)\b", re.I)
_ELEMENT = re.compile(
    r"<doc\b([^>]*)>|<seg\b([^>]*?)(?:/>|>(.*?)(</seg\s*>|<seg\b|\Z))", re.I | re.S
)
_ENTITY = re.compile(r"<!\[CDATA\[(.*?)\]\]>|&#?\w+;", re.S)
"""Only whole entities: `html.unescape` alone would also read `&copy=1` as one."""


class Segment(NamedTuple):
    key: tuple[str, str]
    """The ids of its document and of itself."""
    text: str


def has_segments(path: Path, start: str | None = None) -> bool:
    start = read_start(path, 1 << 16) if start is None else start
    marked = _START.match(start) and re.search(r"<seg\b", start, re.I)
    return bool(marked) or ".sgm" in path.name.lower()


def _attribute(name: str, attributes: str) -> str:
    found = re.search(rf"""\b{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes, re.I)
    return found[1].strip("\"'") if found else ""


def segments(path: Path, encoding: str | None) -> list[Segment]:
    found, document, whole = [], "", "\n".join(stream_lines(path, encoding))
    for match in _ELEMENT.finditer(whole):
        if match[1] is not None:
            document = _attribute("docid", match[1])
        elif match[4] is not None and not match[4].startswith("</"):
            line = whole.count("\n", 0, match.start()) + 1
            raise UsageError(f"{path}, line {line}: a <seg> opens here and is not closed.")
        else:
            text = _ENTITY.sub(
                lambda m: html.unescape(m[0]) if m[1] is None else m[1], match[3] or ""
            )
            found.append(Segment((document, _attribute("id", match[2])), text))
    return found


def references(sources: list[Segment], theirs: list[Segment]) -> list[list[str]]:
    """Return the references that one file holds, each in the order of the sources.

    With the sources' ids, it may have them in any order and several times over, as NIST's do.
    """
    texts: dict[tuple[str, str], list[str]] = {each.key: [] for each in sources}
    if len(texts) < len(sources) or texts.keys() != {each.key for each in theirs}:
        return [[each.text for each in theirs]]
    for key, text in theirs:
        texts[key].append(text)
    most = max(map(len, texts.values()), default=1)
    return [[own[n] if n < len(own) else "" for own in texts.values()] for n in range(most)]
