"""Two files with one sentence a line, or with WMT's `<seg>` lines."""

import html
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from raytrain.data.text import stream_lines
from raytrain.errors import UsageError

from .part import Pair, Part


def _sentences(path: Path, encoding: str | None) -> Iterator[str]:
    lines = stream_lines(path, encoding)
    if ".sgm" in path.name.lower():
        segments = (re.search(r"<seg\b[^>]*>(.*)</seg>", line, re.IGNORECASE) for line in lines)
        # Only whole entities: html.unescape alone would also read `&copy=1` as one.
        entity = re.compile(r"&#?\w+;")
        yield from (entity.sub(lambda m: html.unescape(m[0]), each[1]) for each in segments if each)
        return
    first, second = next(lines, None), next(lines, None)
    if first is not None and second is None and first.count("\r") > 1:
        raise UsageError(f"{path} ends its lines with \\r alone. Save it with \\n or \\r\\n.")
    yield from (line for line in (first, second) if line is not None)
    yield from lines


def _pairs(source: Path, target: Path, encoding: str | None) -> Iterator[Pair]:
    both = zip_longest(_sentences(source, encoding), _sentences(target, encoding))
    counts, uneven, blanks = [0, 0], False, 0
    for number, (one, other) in enumerate(both, 1):
        counts[0] += one is not None
        counts[1] += other is not None
        if not (one or "").strip() and not (other or "").strip():
            blanks += 1  # held back: at the end of a file, these are an editor's and not sentences
        elif one is None or other is None:
            uneven = True
        else:
            for back in range(blanks, 0, -1):
                yield Pair(number - back, "", "")
            blanks = 0
            yield Pair(number, one, other)
    if uneven:
        raise UsageError(
            f"{source} has {counts[0]:,} lines, and {target} has {counts[1]:,}. Each line of one "
            "must translate the same line of the other."
        )


def aligned(source: Path, target: Path, languages: tuple[str, str], encoding: str | None) -> Part:
    return Part([source, target], languages, lambda: _pairs(source, target, encoding), "by line")
