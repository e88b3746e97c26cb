"""SNLI (Bowman et al. 2015): its JSON lines, their tab-separated twins, or aligned text files."""

import re
from collections.abc import Iterator
from pathlib import Path

from raytrain.data.loaded import within_memory
from raytrain.data.splits import files_by_split
from raytrain.data.table import TableReader
from raytrain.data.text import read_text, split_lines
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote
from raytrain.task import OnProgress

from ...config import LabelledData
from .source import Files, Found, Source, Texts, found_in, room, text_part

CLASSES = ["entailment", "neutral", "contradiction"]
FIELDS = ("gold_label", "sentence1", "sentence2")
NAMES = (r"snli_.*\.jsonl(\.gz)?", r"snli_.*\.txt(\.gz)?", r"labels\.(train|dev|test)")
UNDECIDED = "-"
Row = tuple[int, list[object]]
"""A line's number, and its FIELDS."""


def _lines(path: Path, data: LabelledData) -> list[str]:
    return split_lines(read_text(path, room(8), data.encoding).rstrip(), path)


def _distributed(path: Path, data: LabelledData) -> Iterator[Row]:
    """The quotation marks of the tab-separated form are the sentences' own."""
    reader = TableReader(path, FIELDS, data.encoding, separators="\t", prose=True)
    for batch in within_memory(reader.batches(), per_row=600, copies=0):
        if len(batch.match(FIELDS)) < len(FIELDS):
            raise UsageError(
                f"{path} is not as SNLI is distributed: its first line should name "
                f"{', '.join(FIELDS)}. Rename it to have it read as any other table."
            )
        for line, row in zip(batch.lines.tolist(), batch.rows(empty=True), strict=True):
            yield line, [row.cells.get(name) for name in FIELDS]


def _aligned_files(labels: Path) -> list[Path]:
    files = [labels, *(labels.with_name(f"s{n}{labels.suffix}") for n in (1, 2))]
    for file in files:
        if not file.is_file():
            raise UsageError(f"{labels} has no {file.name} beside it.")
    return files


def _aligned(files: list[Path], data: LabelledData) -> Iterator[Row]:
    columns = [_lines(file, data) for file in files]
    if len(set(map(len, columns))) > 1:
        sizes = ", ".join(f"{f.name} has {len(c):,}" for f, c in zip(files, columns, strict=True))
        raise UsageError(f"The files in {files[0].parent} need equally many lines: {sizes}.")
    return ((number, list(row)) for number, row in enumerate(zip(*columns, strict=True), 1))


def matches(path: Path) -> bool:
    return any(re.fullmatch(pattern, path.name) for pattern in NAMES)


def _rows(files: list[Path], data: LabelledData) -> Iterator[tuple[Path, Row]]:
    for file in (file for file in files if file.stem not in ("s1", "s2")):
        aligned = file.stem == "labels"
        rows = _aligned(_aligned_files(file), data) if aligned else _distributed(file, data)
        yield from ((file, row) for row in rows)


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    parts, problems, undecided = {}, [], 0
    names = {name: name for name in CLASSES} | {str(n): name for n, name in enumerate(CLASSES)}
    for split, files in splits.items():
        texts: Texts = []
        labels = []
        for file, (number, row) in _rows(files, data):
            label, *pair = list(map(as_text, row)) or [""]
            if len(pair) != 2 or not all(pair):
                problems.append(f"{file}, line {number}: expected {', '.join(FIELDS)}")
            elif label == UNDECIDED:
                undecided += 1
            elif label.lower() not in names:
                problems.append(f"{file}, line {number}: {quote(label)} is not an SNLI label")
            else:
                texts.append(tuple(pair))
                labels.append(names[label.lower()])
        parts[split] = text_part(texts, labels)
    return Source("SNLI", parts, CLASSES, list(FIELDS[1:]), unlabelled=undecided, problems=problems)


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    for pattern in NAMES:
        if named := files_by_split(file for file in files if re.fullmatch(pattern, file.name)):
            splits = {
                split: _aligned_files(file) if file.stem == "labels" else [file]
                for split, file in named.items()
            }
            return found_in(splits, read)
    return None
