"""Splitting and caching the labelled table of a `TableTask`."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path
from typing import Any, Literal

from pydantic import create_model

from raytrain.config import Config, DataConfig, Encoding, setting
from raytrain.data import numbers, unusable
from raytrain.data.records import checked, with_files
from raytrain.data.splits import complete_splits, pick_split
from raytrain.data.summary import Summary
from raytrain.data.typed import Record, find_tables, mark_of, read_rows, write_arrow
from raytrain.errors import UsageError, listing
from raytrain.storage import cache, disk
from raytrain.task import BadInput, Field, NewData

VERSION = 2
MAX_SAMPLE = 10_000_000
Splits = Mapping[str, Sequence[Record]]
Read = Callable[[], tuple[Splits, list[str]]]
"""Returns the rows of each split that is given, and what is wrong with the others."""


class TableData(DataConfig):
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


def reading(data: TableData) -> tuple[str | None, numbers.Mark | None]:
    return data.encoding, None if data.decimal == "auto" else data.decimal


@dataclass
class TableSummary(Summary):
    fingerprint: str
    examples: dict[str, int]
    comma: bool = False
    """Whether the training table has decimal commas."""


def _media_files(splits: Splits, fields: Sequence[Field]) -> Iterator[Path]:
    media = [each.name for each in fields if each.kind == "bytes"]
    cells = (row.get(name) for name in media for rows in splits.values() for row in rows)
    values = (one for cell in cells for one in (cell if isinstance(cell, list) else [cell]))
    return (one for one in values if isinstance(one, Path))


def _from_files(
    files: Mapping[str, Path],
    fields: Sequence[Field],
    data: TableData,
    usual: numbers.Mark | None = None,
) -> tuple[Read, object]:
    """Return the reading, and a key that changes with the tables and the media that they name."""

    @once
    def read() -> tuple[Splits, list[str]]:
        splits: dict[str, list[Record]] = {}
        problems: list[str] = []
        for split, file in files.items():
            rows = list(read_rows(file, fields, *reading(data), usual))
            splits[split] = [row for row in rows if not isinstance(row, BadInput)]
            problems += [f"{file}, {row.reason}" for row in rows if isinstance(row, BadInput)]
            if not splits[split]:
                raise UsageError(f"No row of {file} can be used:{listing(problems)}")
        unusable.check(problems, "rows", data.on_bad)
        return splits, problems

    has_media = any(each.kind == "bytes" for each in fields)
    named = sorted(set(_media_files(read()[0], fields))) if has_media else []
    return read, (list(files), usual, cache.stamps([*files.values(), *named]))


def _content(row: Record, fields: Sequence[Field]) -> str:
    whole = with_files(fields, row)
    return hashlib.sha256(repr([whole.get(each.name) for each in fields]).encode()).hexdigest()


def _from_sample(
    drawn: Iterable[Mapping[str, Any]], fields: Sequence[Field]
) -> tuple[Read, object]:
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
    return lambda: ({"train": rows}, []), cache.digest([_content(row, fields) for row in rows])


def _store(
    splits: Splits,
    fields: Sequence[Field],
    problems: list[str],
    notes: list[str],
    folder: Path,
    comma: bool = False,
) -> None:
    size = sum(file.stat().st_size for file in _media_files(splits, fields))
    disk.require_room(folder.parent, size, "The cache of the table's media")
    for split, rows in splits.items():
        if rows:
            write_arrow(rows, fields, folder / f"{split}.arrow")
    contents = {split: [_content(row, fields) for row in rows] for split, rows in splits.items()}
    sizes = {split: len(rows) for split, rows in splits.items()}
    summary = TableSummary(cache.digest(contents), sizes, comma, skipped=len(problems), notes=notes)
    summary.warnings = unusable.skipped(problems, "rows")
    summary.write(folder)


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
    if data.path is None:
        origin, (read, key) = "the task's synthetic sample", _from_sample(drawn or (), fields)
    else:
        files = find_tables(data.path)
        if "train" not in files:
            raise UsageError(f"{data.path} has no table with train in its name.")
        if data.test == "none":  # it may have no labels
            files.pop("test", None)
        origin = ", ".join(f"{split} from {file}" for split, file in files.items())
        read, key = _from_files(files, fields, data)

    def build(folder: Path) -> None:
        given, problems = read()
        named = {split: [(_content(r, inputs), r) for r in rows] for split, rows in given.items()}
        splits, held = complete_splits(named, lambda pair: pair[0], data, "distinct inputs")
        rows = {split: [row for _, row in pairs] for split, pairs in splits.items()}
        found = (
            data.path and data.decimal == "auto" and mark_of(files["train"], fields, data.encoding)
        )
        _store(rows, fields, problems, [f"Data: {origin}.", *held], folder, found == "comma")

    return _entry(root, (key, inputs, targets), data, build)


def new(
    path: Path,
    split: str,
    data: TableData,
    fields: Sequence[Field],
    root: Path,
    usual: numbers.Mark | None = None,
) -> NewData:
    file = pick_split(find_tables(path), split, path)
    read, key = _from_files({"test": file}, fields, data, usual)

    def build(folder: Path) -> None:
        splits, problems = read()
        _store(splits, fields, problems, [], folder)

    folder, found = _entry(root, ("new", key, fields), data, build)
    return NewData(folder, found.examples["test"], found.skipped, warnings=found.warnings)
