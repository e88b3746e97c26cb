"""Splitting and caching the labelled table of a `TableTask`."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal

import numpy as np
from pydantic import create_model

from raytrain.config import Config, DataConfig, Encoding, FileData, setting
from raytrain.data import unusable
from raytrain.data.files import Files, find_splits
from raytrain.data.loaded import within_memory
from raytrain.data.records import checked, with_files
from raytrain.data.splits import SPLITS, held_out, hold_out_order, pick_split
from raytrain.data.summary import Summary
from raytrain.data.table import TableReader
from raytrain.data.typed import ArrowWriter, Record, column_usage, mark_in, open_table, records_of
from raytrain.data.usage import account
from raytrain.data.values import Mark
from raytrain.errors import UsageError, listing
from raytrain.storage import cache, disk
from raytrain.task import BadInput, Field, NewData

VERSION = 4
MAX_SAMPLE = 10_000_000
SPLITTING_BYTES = 48
"""Memory for each row, while the held-out ones are chosen."""
Read = Callable[[str], Iterable[Record]]
"""Streams the usable rows of a split that is given, anew at each call."""


class TableData(FileData):
    encoding: Encoding = setting(None, "Encoding of the tables. Absent: as found.")
    decimal: Literal["auto", "point", "comma"] = setting("auto", "The tables' decimal mark.")
    on_bad: Literal["error", "skip"] = setting("error", "What to do with a row that is unusable.")


def with_table_settings(settings: type[Config]) -> type[Config]:
    """Return a task's settings, with those of `TableData` added to its own section `data`."""
    own: Any = settings.model_fields["data"].annotation
    if issubclass(own, TableData):
        return settings
    data = TableData if own is DataConfig else create_model("Data", __base__=(own, TableData))
    return create_model(settings.__name__, __base__=settings, data=(data, data()))


def reading(data: TableData) -> tuple[str | None, Mark | None]:
    return data.encoding, None if data.decimal == "auto" else data.decimal


@dataclass
class TableSummary(Summary):
    fingerprint: str
    examples: dict[str, int]
    comma: bool = False
    """Whether the training table has decimal commas."""


class _Tables:
    """The files of the splits. They are read once for each pass, so that none is held whole."""

    def __init__(
        self,
        files: Files,
        fields: Sequence[Field],
        data: TableData,
        usual: Mark | None = None,
    ) -> None:
        self.files, self.fields, self.data, self.usual = files, fields, data, usual
        self.opened = once(self._open)
        self.bad: dict[Path, tuple[int, list[str]]] = {}
        """By file, how many rows are unusable, and what is wrong with the first."""
        self.media = self._media()

    def _open(self, file: Path) -> tuple[TableReader, Mark]:
        encoding, mark = reading(self.data)
        reader = open_table(file, self.fields, encoding)
        for _ in within_memory(reader.batches(), SPLITTING_BYTES, copies=0):
            pass
        return reader, mark or mark_in(reader, self.fields, self.usual)

    def read(self, split: str) -> Iterator[Record]:
        for file in self.files[split]:
            yield from self._read(file)

    def _read(self, file: Path) -> Iterator[Record]:
        (reader, mark), good, bad, problems = self.opened(file), 0, 0, []
        for row in records_of(reader, self.fields, mark):
            if not isinstance(row, BadInput):
                good += 1
                yield row
            elif (bad := bad + 1) <= unusable.LISTED:
                problems.append(f"{reader.path}, {row.reason}")
        if not good:
            raise UsageError(f"No row of {reader.path} can be used:{listing(problems)}")
        self.bad[file] = bad, problems

    def _media(self) -> list[Path]:
        names = [each.name for each in self.fields if each.kind == "bytes"]
        rows = (row for split in (self.files if names else ()) for row in self.read(split))
        cells = (row.get(name) for row in rows for name in names)
        values = (one for cell in cells for one in (cell if isinstance(cell, list) else [cell]))
        return sorted(one for one in values if isinstance(one, Path))

    def key(self) -> object:
        """It changes with the tables and with the media that they name."""
        tables = {split: cache.stamps(files) for split, files in self.files.items()}
        return tables, self.usual, cache.stamps(dict.fromkeys(self.media))

    def require_room(self, folder: Path) -> None:
        size = sum(file.stat().st_size for file in self.media)
        disk.require_room(folder.parent, size, "The cache of the table's media")

    def account(self, summary: Summary) -> None:
        """Refuse or report the unusable rows that have been read so far."""
        summary.skipped = sum(count for count, _ in self.bad.values())
        problems = [each for _, first in self.bad.values() for each in first]
        summary.warnings = unusable.check(problems, "rows", self.data.on_bad, "", summary.skipped)
        summary.warnings += [each for f in self.bad for each in self.opened(f)[0].warnings()]


def _spelled(row: Mapping[str, Any], fields: Sequence[Field]) -> bytes:
    return repr([row.get(each.name) for each in fields]).encode()


def _content(row: Record, fields: Sequence[Field]) -> str:
    return hashlib.sha256(_spelled(with_files(fields, row), fields)).hexdigest()


def _from_sample(drawn: Iterable[Mapping[str, Any]], fields: Sequence[Field]) -> list[Record]:
    rows = []
    for number, row in enumerate(drawn, 1):
        try:
            rows.append(checked(fields, row))
        except UsageError as error:
            raise UsageError(f"Row {number} of the task's sample: {error}") from None
        if number > MAX_SAMPLE:
            raise UsageError(f"The task's sample is over the limit of {MAX_SAMPLE:,} rows.")
    if not rows:
        raise UsageError("The task's sample has no rows.")
    return rows


def _assigned(
    read: Read, given: Sequence[str], ranks: Any, data: TableData, notes: list[str]
) -> Iterator[tuple[str, Record]]:
    """Yield each row with its split. `ranks` order the training rows by their inputs."""
    groups, places = np.unique(ranks, return_inverse=True)
    held, told = held_out(given, len(groups), data, "distinct inputs")
    notes += told
    parts = np.zeros(len(groups), np.int8)
    for split, taken in held.items():
        parts[taken] = SPLITS.index(split)
    yield from zip((SPLITS[part] for part in parts[places]), read("train"), strict=True)
    for split in given[1:]:
        yield from (
            ("train" if split == "val" and data.val == "none" else split, row)
            for row in read(split)
        )


def _fingerprint(contents: Mapping[str, IO[bytes]]) -> str:
    """Return `cache.digest` of each split's list of hashes, whose JSON the files hold."""
    digest = hashlib.sha256()
    for number, (split, file) in enumerate(contents.items()):
        digest.update(f'{"], " if number else "[{"}"{split}": ['.encode())
        file.seek(len(", "))
        while block := file.read(1 << 20):
            digest.update(block)
    digest.update(b"]}]")
    return digest.hexdigest()[:16]


def _store(
    rows: Iterable[tuple[str, Record]], fields: Sequence[Field], folder: Path
) -> TableSummary:
    sizes, writers = Counter(dict.fromkeys(SPLITS, 0)), dict[str, ArrowWriter]()
    with ExitStack() as stack:
        contents = {split: stack.enter_context(TemporaryFile(dir=folder)) for split in SPLITS}
        for split, row in rows:
            if split not in writers:
                writer = ArrowWriter(folder / f"{split}.arrow", fields)
                writers[split] = stack.enter_context(closing(writer))
            spelled = _spelled(whole := with_files(fields, row), fields)
            writers[split].add(whole, len(spelled))
            contents[split].write(f', "{hashlib.sha256(spelled).hexdigest()}"'.encode())
            sizes[split] += 1
        return TableSummary(_fingerprint(contents), dict(sizes))


def _entry(
    root: Path, key: object, data: TableData, build: Callable[[Path], None]
) -> tuple[Path, TableSummary]:
    settings = data.model_dump(mode="json", include=set(TableData.model_fields))
    folder = cache.entry(root, "table", (VERSION, key, settings), build)
    return folder, TableSummary.read(folder)


def training(
    data: TableData,
    inputs: Sequence[Field],
    targets: Sequence[Field],
    drawn: Iterable[Mapping[str, Any]] | None,
    root: Path,
) -> tuple[Path, TableSummary]:
    """Cache `data.path`, or else the rows `drawn`. Rows with equal inputs stay in one split."""
    fields = [*inputs, *targets]
    tables, given = None, ["train"]
    if data.path is None:
        sample = _from_sample(drawn or (), fields)
        read: Read = lambda split: sample  # noqa: E731
        key: object = cache.digest([_content(row, fields) for row in sample])
    else:
        files = find_splits(data.path, data)
        if data.test == "none":  # it may have no labels
            files.pop("test", None)
        tables = _Tables(files, fields, data)
        read, key, given = tables.read, tables.key(), list(files)

    def build(folder: Path) -> None:
        orders = (hold_out_order(_content(row, inputs), data.seed) for row in read("train"))
        ranks = np.fromiter((int.from_bytes(each[:8]) for each in orders), np.uint64)
        if tables:
            tables.account(Summary())  # before the rows are split and stored
            tables.require_room(folder)
        notes = [] if tables else ["Data: the task's synthetic sample."]
        summary = _store(_assigned(read, given, ranks, data, notes), fields, folder)
        summary.notes = notes
        if tables:
            tables.account(summary)
            reader, mark = tables.opened(tables.files["train"][0])
            summary.comma = data.decimal == "auto" and mark == "comma"
            column_usage(reader, inputs, targets).add_to(summary)
        summary.write(folder)

    folder, summary = _entry(root, (key, inputs, targets), data, build)
    if tables and data.path:
        account(data.path, tables.files, data, quiet=tables.media).add_to(summary)
    return folder, summary


def new(
    path: Path,
    split: str,
    data: TableData,
    fields: Sequence[Field],
    root: Path,
    usual: Mark | None = None,
) -> NewData:
    tables = _Tables({"test": pick_split(find_splits(path), split, path)}, fields, data, usual)

    def build(folder: Path) -> None:
        tables.require_room(folder)
        summary = _store((("test", row) for row in tables.read("test")), fields, folder)
        tables.account(summary)
        summary.write(folder)

    folder, found = _entry(root, ("new", tables.key(), fields), data, build)
    account(path, {"scored": tables.files["test"]}, quiet=tables.media).add_to(found)
    examples = found.examples["test"]
    return NewData(folder, examples, found.skipped, notes=found.notes, warnings=found.warnings)
