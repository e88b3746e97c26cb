"""Sentiment140 (Go, Bhayani and Huang 2009): CSV without a header, in Latin-1."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raytrain.data.loaded import within_memory
from raytrain.data.table import TableReader
from raytrain.data.text import WESTERN, find_encoding, read_start
from raytrain.data.values import cells_of
from raytrain.errors import quote
from raytrain.task import OnProgress

from ...config import LabelledData
from .source import Files, Found, Source, Texts, found_in, sorted_into_splits, text_part

CLASSES = {"0": "negative", "4": "positive"}
NEUTRAL = "2"
DATE = re.compile(r"\w{3} \w{3} +\d+ \d+:")
# Polarity, id and date. A spreadsheet may have changed the separator, the quotes and the numbers.
ROW = re.compile(
    rf"""(?m)^ *"?[024](?:\.0)?"? *([,;\t|]) *"?[^"\n]{{1,30}}?"? *\1 *"?{DATE.pattern}"""
)


def matches(path: Path) -> bool:
    return ROW.search(read_start(path, 4096)) is not None


def rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's line, and its six cells or else what is wrong with it."""
    # Much of the training file is also valid UTF-8, so all of it has to be judged.
    encoding = encoding or find_encoding(path, (*WESTERN, "latin_1"), 1 << 28)
    reader = TableReader(path, (), encoding, header=False)
    if layout := reader.layout:  # what is above the first date is an added header
        dated = (line for line, cells in layout.head.items() if any(map(DATE.search, cells)))
        reader.layout = replace(layout, first=next(dated, 1), width=6)
    for batch in within_memory(reader.batches(), per_row=600):
        for row, (line, *cells) in enumerate(
            zip(batch.lines.tolist(), *map(cells_of, batch.columns), strict=True)
        ):
            polarity = cells[0].removesuffix(".0")
            if row not in batch.faults and cells[5] and polarity in (*CLASSES, NEUTRAL):
                yield line, [polarity, *cells[1:]]
            else:
                expected = "expected polarity (0, 2 or 4), id, date, query, user and text"
                yield line, batch.faults.get(row) or f"{expected}, and found {quote(cells)}"


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    parts, problems, neutral = {}, [], 0
    for split, files in splits.items():
        texts: Texts = []
        labels, users = [], []
        for path, (number, cells) in ((f, row) for f in files for row in rows(f, data.encoding)):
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
    return Source("Sentiment140", parts, classes, ["text"], False, neutral, problems)


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    tables = [file for file in files if file == path or ".csv" in file.name.lower()]
    ours = [file for file in tables if matches(file)]
    if len(ours) < 2:
        return found_in({"train": ours}, read) if ours else None
    return found_in(sorted_into_splits(ours, path), read)
