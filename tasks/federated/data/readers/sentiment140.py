"""Sentiment140 (Go, Bhayani and Huang 2009): CSV without a header, in Latin-1."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from raytrain.data.splits import split_of
from raytrain.data.text import read_start, read_text, split_lines
from raytrain.errors import UsageError, quote

from ...config import LabelledData
from .source import MAX_BYTES, Files, Found, Source, Texts, by_split, found_in, text_part

CLASSES = {"0": "negative", "4": "positive"}
NEUTRAL = "2"
DATE = re.compile(r"\w{3} \w{3} +\d+ \d+:")
# Polarity, id and date. A spreadsheet may have changed the separator, the quotes and the numbers.
ROW = re.compile(
    rf"""(?m)^ *"?[024](?:\.0)?"? *([,;\t|]) *"?[^"\n]{{1,30}}?"? *\1 *"?{DATE.pattern}"""
)


def _text(path: Path, encoding: str | None) -> str:
    try:
        return read_text(path, MAX_BYTES, encoding)
    except UsageError:  # any fault but the encoding is raised again
        return read_text(path, MAX_BYTES, encoding or "latin-1")


def _cells(line: str, separator: str) -> list[str]:
    """Lines are parsed one by one, so that a stray quote cannot swallow the next."""
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def matches(path: Path) -> bool:
    return ROW.search(read_start(path, 4096)) is not None


def rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each line's number, and its six cells or else what is wrong with it."""
    text = _text(path, encoding)
    match = ROW.search(text, endpos=4096)
    separator, above = (match[1], text.count("\n", 0, match.start())) if match else (",", 0)
    for number, line in enumerate(split_lines(text, path), 1):
        cells = _cells(line, separator)
        if len(cells) == 6 and (polarity := cells[0].removesuffix(".0")) in (*CLASSES, NEUTRAL):
            yield number, [polarity, *cells[1:]]
        elif cells and (number > above or DATE.search(line)):  # not an added header
            expected = "polarity (0, 2 or 4), id, date, query, user and text"
            yield number, f"expected {expected}, and found {quote(line)}"


def _read(splits: Files, data: LabelledData) -> Source:
    parts, problems, neutral = {}, [], 0
    for split, [path] in splits.items():
        texts: Texts = []
        labels, users = [], []
        for number, cells in rows(path, data.encoding):
            if isinstance(cells, str):
                problems.append(f"{path}, line {number}: {cells}")
            elif cells[0] == NEUTRAL:
                neutral += 1
            else:
                texts.append((cells[5],))
                labels.append(CLASSES[cells[0]])
                users.append(cells[4])
        parts[split] = text_part(texts, labels, users)
    classes = list(CLASSES.values())
    return Source("Sentiment140", parts, classes, ["text"], False, neutral, problems, files=splits)


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    tables = [file for file in files if file == path or ".csv" in file.name.lower()]
    ours = [file for file in tables if matches(file)]
    tests = [file for file in ours if file.name.lower().startswith("testdata")]
    named = by_split(ours) if len(ours) < 2 else by_split([f for f in ours if f not in tests])
    if len(ours) > 1 and tests and not any(split_of(file) == "test" for file in ours):
        named["test"] = tests[:1]
    return found_in(named, _read)
