"""Reading texts from plain files and tables, and caching them as windows of tokens."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raytrain.config import Encoding, FileData, Int, Names, setting
from raytrain.data import structured, unusable
from raytrain.data.folders import is_data_table, is_notes, is_table
from raytrain.data.header import Header
from raytrain.data.kinds import SAMPLE, kind_of
from raytrain.data.summary import Summary
from raytrain.data.table import Batch, TableReader
from raytrain.data.text import UNDECODABLE, find_encoding, read_start, stream_lines, undecodable
from raytrain.data.usage import columns_note
from raytrain.data.values import as_text, cells_of
from raytrain.errors import UsageError
from raytrain.storage import cache

VERSION = 1
PLAIN = (".txt", ".text", ".raw", ".tokens", ".md")
USUAL = (("text",), ("prompt", "completion"), ("content",), ("sentence",), ("document",))
CHARACTERS = 1 << 20
"""About so many are tokenized at once."""
Encode = Callable[[list[str]], Sequence[Sequence[int]]]


class TextData(FileData):
    columns: Names = setting(
        (),
        "A table's columns of text, which are joined by line breaks. Absent: text, prompt and "
        "completion, content, sentence, document, or its only one.",
    )
    document: Literal["line", "paragraph", "file"] = setting(
        "line", "What one text is in a plain file. Each ends with the end token."
    )
    max_length: Int = setting(256, "Tokens in an example. A longer text becomes several.", ge=2)
    encoding: Encoding = setting(None, "Encoding of the files. Absent: as found.")
    on_bad: Literal["error", "skip"] = setting("error", "What to do with a text that is unusable.")


def _plain(file: Path) -> bool:
    return file.name.lower().removesuffix(".gz").endswith(PLAIN)


def may_hold_text(file: Path) -> bool:
    return is_data_table(file) or (_plain(file) and not is_notes(file))


def holds_table(file: Path) -> bool:
    """A file's name tells, or else its start. Prose has commas too, so CSV needs its suffix."""
    if _plain(file):
        return False
    binary = structured.is_parquet(file) or structured.is_arrow(file)
    return is_table(file) or binary or structured.is_json(read_start(file, 1 << 16), file)


@dataclass
class CorpusSummary(Summary):
    texts: int = 0
    tokens: int = 0
    fingerprint: str = ""


class _Reader:
    def __init__(self, data: TextData, summary: Summary) -> None:
        self.data, self.summary, self.problems = data, summary, list[str]()

    def texts(self, files: Sequence[Path]) -> Iterator[str]:
        for file in files:
            yield from self._table(file) if holds_table(file) else self._plain(file)
        self.summary.warnings += unusable.check(
            self.problems, "texts", self.data.on_bad, "", self.summary.skipped
        )

    def _bad(self, problem: str) -> None:
        self.summary.skipped += 1
        if len(self.problems) < unusable.LISTED:
            self.problems.append(problem)

    def _lines(self, file: Path) -> Iterator[str]:
        encoding = self.data.encoding or find_encoding(file)
        if encoding == "cp1252" and not self.data.encoding:
            self.summary.warnings.append(
                f"{file} is not UTF-8, and is read as Windows-1252. data.encoding names another."
            )
        for number, line in enumerate(stream_lines(file, encoding), 1):
            if undecodable(line):
                self._bad(f"{file}, line {number}: {UNDECODABLE}")
            else:
                yield line

    def _plain(self, file: Path) -> Iterator[str]:
        unit, lines = self.data.document, self._lines(file)
        others = " or ".join(each for each in ("line", "paragraph", "file") if each != unit)
        self.summary.notes.append(f"Each {unit} is one text. data.document may be {others}.")
        if unit == "paragraph":
            lines = ("\n".join(part) for _, part in groupby(lines, lambda line: not line.strip()))
        yield from filter(str.strip, ["\n".join(lines)] if unit == "file" else lines)

    def _keys(self, header: Header) -> list[str]:
        if self.data.columns:
            return [header.require(name) for name in self.data.columns]
        for names in USUAL:
            if len(found := header.match(names)) == len(names):
                return list(found.values())
        if len(header.keys) == 1:
            return header.keys
        raise UsageError(
            f"Cannot tell which column of {header.path} is the text. {header.column_list()} "
            "Name it with data.columns, or several to be joined."
        )

    def _check(self, batch: Batch, keys: Sequence[str]) -> None:
        self.summary.notes.append(columns_note(batch.keys, {"text": keys}))
        for key in keys:
            kind = kind_of(cells_of(batch.columns[batch.keys.index(key)][:SAMPLE]))
            if kind in ("lists", "objects", "bytes", "file paths", "URLs"):
                told = f"{batch.path}: the column {key} holds {kind}"
                if not self.data.columns:
                    raise UsageError(f"{told}. Name a column of text with data.columns.")
                self.summary.warnings.append(f"{told}, and is read as text.")

    def _table(self, file: Path) -> Iterator[str]:
        expected = self.data.columns or [name for names in USUAL for name in names]
        reader = TableReader(file, expected, self.data.encoding, prose=True)
        for number, batch in enumerate(reader.batches()):
            keys = self._keys(batch)
            if number == 0:
                self._check(batch, keys)
            for row in batch.rows():
                cells = [row.cells.get(key) for key in keys]
                if row.fault or any(isinstance(each, list | dict) for each in cells):
                    self._bad(f"{file}, {row.place}: {row.fault or 'a list or object, not text.'}")
                elif parts := [_as_written(each) for each in cells if as_text(each)]:
                    yield "\n".join(parts)
                else:
                    self._bad(f"{file}, {row.place}: no text in {', '.join(keys)}.")
        self.summary.warnings += reader.warnings()


def _as_written(cell: object) -> str:
    """Code keeps its indentation."""
    return cell if isinstance(cell, str) and not undecodable(cell) else as_text(cell)


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text)) >= CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _store(
    texts: Iterable[str], encode: Encode, length: int, folder: Path, summary: CorpusSummary
) -> None:
    """Windows overlap by one token, so that each but a text's first is predicted exactly once."""
    digest = hashlib.sha256()
    with (folder / "tokens").open("wb") as tokens, (folder / "windows").open("wb") as windows:
        for ids in (each for chunk in _chunks(texts) for each in encode(chunk)):
            starts = np.arange(0, len(ids) - 1, length - 1, dtype=np.int64)
            bounds = np.stack([starts, np.minimum(starts + length, len(ids))], 1) + summary.tokens
            for file, data in ((tokens, np.asarray(ids, np.int32)), (windows, bounds)):
                file.write(data.tobytes())
                digest.update(data.tobytes())
            summary.texts, summary.tokens = summary.texts + 1, summary.tokens + len(ids)
    summary.fingerprint, summary.notes = digest.hexdigest()[:16], [*dict.fromkeys(summary.notes)]


class Corpus:
    """A data set of token ids, mapped from the cache."""

    def __init__(self, folder: Path) -> None:
        self.summary = CorpusSummary.read(folder)
        self.tokens = np.memmap(folder / "tokens", np.int32, "r")
        self.windows = np.memmap(folder / "windows", np.int64, "r").reshape(-1, 2)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        start, stop = self.windows[index]
        return {"input_ids": np.array(self.tokens[start:stop], np.int64)}


def cached(
    source: list[Path] | list[str], data: TextData, encode: Encode, tokenizer: object, root: Path
) -> Corpus:
    """Tokenize some files, or the texts of a sample. `tokenizer` identifies what `encode` does."""
    files = [each for each in source if isinstance(each, Path)]

    def build(folder: Path) -> None:
        summary = CorpusSummary()
        texts = _Reader(data, summary).texts(files) if files else map(str, source)
        _store(texts, encode, data.max_length, folder, summary)
        if summary.tokens == summary.texts:
            raise UsageError(f"{files[0] if files else 'The sample'} holds no text.")
        summary.write(folder)

    settings = data.model_dump(exclude=set(FileData.model_fields))
    key = VERSION, cache.stamps(files) or source, settings, tokenizer
    return Corpus(cache.entry(root, "corpus", key, build))
