"""Files of one language each, aligned by line or by segment: a source and its references."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from raytrain.data.text import read_start, stream_lines
from raytrain.errors import UsageError

from .part import Pair, Part
from .segments import has_segments, references, segments

_TALKS = re.compile(r"^\s*<(url>http|talkid>\d|doc docid=)", re.M)
_TAG = re.compile(
    r"\s*</?(url|keywords|speaker|talkid|title|description|reviewer|translator|transcript|doc)"
    r"[\s/>]"
)
"""What IWSLT's training files say about each talk, on lines of their own."""


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    lines = stream_lines(path, encoding)
    first, second = next(lines, None), next(lines, None)
    if first is not None and second is None and first.count("\r") > 1:
        raise UsageError(f"{path} ends its lines with \\r alone. Save it with \\n or \\r\\n.")
    yield from (line for line in (first, second) if line is not None)
    yield from lines


class _Files:
    def __init__(self, files: Sequence[Path], encoding: str | None) -> None:
        self.files, self.encoding = files, encoding
        self.marked = list(map(has_segments, files))
        self.talks = not any(self.marked) and any(
            ".tags." in file.name or _TALKS.search(read_start(file, 1 << 16, encoding))
            for file in files
        )
        self.tags = Counter[Path]()
        """The tag lines that have been left out so far."""

    def _untagged(self, file: Path) -> Iterator[str]:
        for line in _lines(file, self.encoding):
            if _TAG.match(line):
                self.tags[file] += 1
            else:
                yield line

    def _streams(self) -> Iterator[tuple[Path, Iterable[str]]]:
        """Yield the source's sentences, and those of each reference."""
        sources = segments(self.files[0], self.encoding) if self.marked[0] else []
        for number, (file, marked) in enumerate(zip(self.files, self.marked, strict=True)):
            if not marked:
                yield file, self._untagged(file) if self.talks else _lines(file, self.encoding)
            elif number == 0:
                yield file, [each.text for each in sources]
            else:
                yield from (
                    (file, own) for own in references(sources, segments(file, self.encoding))
                )

    def pairs(self) -> Iterator[Pair]:
        self.tags.clear()
        files, streams = zip(*self._streams(), strict=True)
        ends, uneven, blanks, number, tags = dict[int, int](), False, 0, 0, self.tags
        for number, row in enumerate(zip_longest(*streams), 1):
            line = number + tags[files[0]] if tags else number
            if ended := None in row:
                ends = {n: number - 1 for n, text in enumerate(row) if text is None} | ends
            if not (row[0] or "").strip() and not "".join(filter(None, row)).strip():
                blanks += 1  # held back: at the end of a file, these are an editor's
            elif ended:
                uneven = True
            else:
                for back in range(blanks, 0, -1):
                    yield Pair(line - back, "", "")
                blanks = 0
                yield Pair(line, row[0], row[1] if len(row) == 2 else list(row[1:]))
        if uneven:
            first, *counts = (ends.get(n, number) for n in range(len(files)))
            file, count = next(
                each for each in zip(files[1:], counts, strict=True) if each[1] != first
            )
            raise UsageError(
                f"{files[0]} has {first:,} {self.unit}s{' without its tags' * self.talks}, and "
                f"{file} has {count:,}. Each {self.unit} of one must translate the same "
                f"{self.unit} of the other."
            )

    @property
    def unit(self) -> str:
        return "segment" if self.marked[0] else "line"

    def warnings(self) -> list[str]:
        told = " and ".join(f"{count:,} of {file.name}" for file, count in self.tags.items())
        return [f"Left out the lines that are tags, like <url> and <title>: {told}."] * bool(told)


def aligned(
    source: Path,
    target: Path,
    languages: tuple[str, str],
    encoding: str | None,
    others: Sequence[Path] = (),
) -> Part:
    """`others` are further references."""
    files = _Files([source, target, *others], encoding)
    return Part(files.files, languages, files.pairs, f"by {files.unit}", files.unit, files.warnings)
