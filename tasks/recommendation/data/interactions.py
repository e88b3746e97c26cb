"""Reading files into arrays with one row for each interaction."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data import unusable, values
from raytrain.data.delimited import TOO_WIDE
from raytrain.data.splits import SPLITS
from raytrain.data.summary import Summary
from raytrain.data.table import Batch
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import disk
from raytrain.task import Assets

from ..config import InteractionData, RecommendationConfig
from ..models.base.catalogue import CONTEXT
from .adjacency import Form, choose_form
from .candidates import read_targets
from .columns import KeptColumns, joined, open_table, read_columns
from .histories import read_visits
from .ids import check_ids
from .schema import (
    HINT,
    HISTORY,
    NAMES,
    Roles,
    describe,
    find_roles,
    finer_time,
    plain_name,
    untimed,
)
from .sources import Source, holds_negatives


@dataclass(frozen=True)
class Interactions:
    user_ids: pa.Array
    item_ids: pa.Array
    user: NDArray[np.int32]
    """A place in `user_ids`."""
    item: NDArray[np.int32]
    part: NDArray[np.int8]
    rating: NDArray[Any] | None = None
    """Like the times, floats or small integers."""
    time: NDArray[Any] | None = None
    order: NDArray[Any] | None = None
    """It orders rows of equal time."""

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: NDArray[Any]) -> Self:
        names = ("user", "item", "part", "rating", "time", "order")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v[rows] for k, v in columns.items() if v is not None})

    def clocks(self) -> list[NDArray[Any]]:
        """Return what orders the rows, the finest first."""
        return [each for each in (self.order, self.time) if each is not None]

    def pairs(self) -> NDArray[np.int64]:
        """Return one number for each row's user and item."""
        pairs = np.multiply(self.user, len(self.item_ids), dtype=np.int64)
        pairs += self.item
        return pairs


@dataclass(frozen=True)
class Needs:
    """What the run does with the data."""

    sequences: bool
    labels: bool
    ratings: bool
    """Every row must have a rating."""
    times: bool
    """Where there are times, every row must have one."""

    @classmethod
    def of(cls, config: RecommendationConfig, times: bool) -> Self:
        ranged = (config.data.min_rating, config.data.max_rating) != (None, None)
        return cls(config.sequences, config.labelled, config.labelled or ranged, times)


@dataclass
class DataSummary(Summary):
    """What was done to the data, for the user and for the record."""

    file: ClassVar[str] = "account.json"
    protocol: dict[str, str] = field(default_factory=dict)

    def store(self, files: Assets, folder: Path) -> None:
        """Write a catalogue's files, with this summary of them."""
        disk.require_room(folder.parent, sum(map(len, files.values())), "The data's cache")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        self.write(folder)


@dataclass(frozen=True)
class _File:
    path: Path
    split: str
    form: Form
    table: pa.Table
    histories: tuple[Batch, int] | None
    """The rows and their column of histories, if it has one."""


def _dated(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put times of day, like 9:30, on one day."""
    if column.type != pa.string() and not pa.types.is_time(column.type):
        return column
    return pc.replace_substring_regex(values.as_texts(column), r"^(\d\d?:\d\d)", r"1970-01-01 \1")


def _exact(column: pa.ChunkedArray) -> bool:
    """Whether all cells are small whole numbers, which need no reading and no check."""
    return column.type in (pa.int8(), pa.int32()) and not column.null_count


def _measures(kept: KeptColumns, data: InteractionData) -> dict[str, Any]:
    found, place = dict[str, Any](), kept.rows.place
    mark = None if data.decimal == "auto" else data.decimal
    try:
        for role in (role for role in ("rating", "time", "order") if role in kept.roles):
            if _exact(cells := kept[role]):
                found[role] = cells
            elif role == "rating":
                found[role] = values.numbers(cells, place, mark)
            else:
                cells = _dated(cells) if role == "order" else cells
                found[role] = values.times(cells, place, mark, data.day_first)
    except pa.ArrowException as error:
        raise UsageError(
            f"{kept.rows.path}: cannot read the ratings or times ({error}). Name other columns "
            "with data.rating and data.time, or set them to none."
        ) from None
    return found


def fault(column: pa.ChunkedArray, row: int, value: float, role: str) -> str:
    """Say why a row has no usable rating or time."""
    if not (cell := values.present(column[row : row + 1])[0]).is_valid:
        return f"no {role}, and this run needs one"
    kind = "date" if role == "time" and values.looks_like_dates(column) else "number"
    problem = f"is not a {kind}" if np.isnan(value) else "is too large"
    return f"the {role} {quote(cell.as_py())} {problem}"


def _without_bad_rows(
    kept: KeptColumns, table: pa.Table, data: InteractionData, needs: Needs, summary: DataSummary
) -> tuple[Batch, pa.Table]:
    """Refuse or skip the malformed rows, and those without a rating or time that they need."""
    rows, hints, problems = kept.rows, [], dict(kept.problems)
    whole, bad = np.ones(len(table), bool), np.zeros(len(table), bool)
    for ids in (table[role] for role in ("user", "item") if table[role].type == pa.string()):
        whole &= pc.not_equal(ids, "").to_numpy()
    for role, needed in (("rating", needs.ratings), ("time", needs.times), ("order", False)):
        if role not in kept.roles or _exact(kept[role]):
            continue
        cells, found = kept[role], table[role].to_numpy()
        own = whole & (values.unreadable(cells, found) | (np.isnan(found) & needed))
        for row in np.flatnonzero(own)[: unusable.LISTED].tolist():
            problems[rows.lines[row]] = str(rows.error(row, fault(cells, row, found[row], role)))
        if own.any():
            bad |= own
            hints.append(f"data.{role} picks another column, and data.{role}=none does without.")
    if not (count := int(bad.sum()) + kept.rejected):
        return rows, table
    hints += [HINT] * any(TOO_WIDE in problem for problem in problems.values())
    first, hint = [problems[line] for line in sorted(problems)], " ".join(hints)
    if bad.sum() == whole.sum():
        raise UsageError(f"No row of {rows.path} can be used:{listing(first[:3])}\n{hint}".strip())
    summary.warnings += unusable.check(first, "rows", data.on_bad, hint, count)
    summary.skipped += count
    columns = [column.filter(~bad) for column in rows.columns]
    return replace(rows, columns=columns, lines=rows.lines[~bad]), table.filter(~bad)


def _unfold(file: _File, shard: int, items: pa.Array) -> pa.Table:
    """Make each row of a history and its next item a visit, in which only that item is a target."""
    if file.histories is None:
        return file.table
    (rows, column), table, split = file.histories, file.table, file.split
    name = f"{split}{shard or ''}"
    lists = read_visits(rows, column, table["item"], items)
    visit = pc.list_parent_indices(lists).to_numpy()
    last = np.append(visit[1:] != visit[:-1], True)
    lines = pa.array(rows.lines).cast(pa.string())
    users = pc.binary_join_element_wise(table["user"], name, lines, ":").take(visit)
    part = np.where(last, SPLITS.index(split), CONTEXT).astype(np.int8)
    return pa.table({"user": users, "item": lists.flatten(), "part": part})


def _roles(
    first: Batch, above: int, split: str, data: InteractionData, needs: Needs, summary: DataSummary
) -> Roles:
    roles = find_roles(first, data)
    if HISTORY in (names := list(map(plain_name, first.names))):
        roles["history"] = names.index(HISTORY)
    elif needs.times and data.order is None:
        if "time" in roles:
            roles |= finer_time(first, roles)
        elif data.time is None and data.layout != "lists":
            summary.warnings.append(untimed(first, roles))
    ids = {role: roles[role] for role in ("user", "item")[: 1 if data.layout == "lists" else 2]}
    summary.warnings += check_ids(first, ids, data, split == "train")
    summary.notes.append(describe(first, roles, above))
    return roles


def _columns(
    path: Path,
    split: str,
    usual: Form | None,
    data: InteractionData,
    needs: Needs,
    summary: DataSummary,
) -> tuple[KeptColumns, Form]:
    if holds_negatives(path) and split != "train":
        return read_targets(path, data.encoding), "table"
    reader = open_table(path, data.header, data.encoding)
    if (form := choose_form(reader, data, usual)) != "table":
        data = data.model_copy(update={"layout": "lists"})
        summary.notes.append(
            "Each row is a user and then their items, whose order stands for time."
        )

    def choose(first: Batch) -> Roles:
        if form != "lines":
            return _roles(first, reader.above, split, data, needs, summary)
        summary.warnings += check_ids(first, {"user": 0}, data, False)
        summary.notes += [f"Lines passed over above the lists: {reader.above}."] * bool(
            reader.above
        )
        return {"user": 0, "item": 1}

    kept = read_columns(reader, choose, form != "table")
    if kept.without_items:
        summary.notes.append(f"{kept.without_items:,} users in {path.name} have no items.")
    summary.warnings += kept.warnings
    return kept, form


def _read_file(
    path: Path,
    split: str,
    usual: Form | None,
    data: InteractionData,
    needs: Needs,
    summary: DataSummary,
) -> _File:
    kept, form = _columns(path, split, usual, data, needs, summary)
    ids = {role: kept[role] for role in ("user", "item")}
    if "history" in kept.roles:
        ids = {role: column.cast(pa.string()) for role, column in ids.items()}
    part = np.full(len(kept.rows.lines), SPLITS.index(split), np.int8)
    table = pa.table({**ids, "part": part, **_measures(kept, data)})
    rows, table = _without_bad_rows(kept, table, data, needs, summary)
    if "history" not in kept.roles:
        return _File(path, split, form, table, None)
    if not needs.sequences:
        raise UsageError(f"{path} holds histories, in {HISTORY}. Choose a sequential model.")
    return _File(path, split, form, table, (rows, kept.roles.index("history")))


def _read_files(
    source: Source, data: InteractionData, needs: Needs, summary: DataSummary
) -> list[_File]:
    files, sizes = list[_File](), dict.fromkeys(source.files, 0)
    usual: Form | None = "table" if "train" in source.files else None
    for split, paths in source.tables.items():
        for shard, path in enumerate(paths):
            files.append(file := _read_file(path, split, usual, data, needs, summary))
            usual, sizes[split] = files[0].form, sizes[split] + len(file.table)
            roles = [", ".join(sorted({*f.table.column_names} - {"part"})) for f in files[-2:]]
            if shard and roles[0] != roles[1]:
                raise UsageError(
                    f"{files[-2].path} has {roles[0]}, and {path} has {roles[1]}. The files of a "
                    f"split need the same columns; name them with data.{split}_files."
                )
    summary.notes[:] = dict.fromkeys(summary.notes)
    if source.presplit:
        told = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        summary.notes.append(f"Rows in the files: {told}.")
    return files


def _ids(tables: list[pa.Table], role: str) -> pa.ChunkedArray:
    return joined([chunk for table in tables for chunk in table[role].chunks])


def _encode(ids: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the distinct ids in the order of their first rows, and each row's place in those."""
    if ids.type == pa.string():
        encoded = ids.dictionary_encode().combine_chunks()
        return encoded.dictionary, encoded.indices.to_numpy()
    # A table indexed by the number stays in the CPU's cache, where a hash table of text does not.
    chunks = [chunk.to_numpy() for chunk in ids.chunks if len(chunk)]
    codes = np.full(max(chunk.max() for chunk in chunks) + 1, -1, np.int32)
    found, count, places = [], 0, np.empty(len(ids), np.int32)
    ends = np.cumsum([len(chunk) for chunk in chunks])
    for chunk, own in zip(chunks, np.split(places, ends[:-1]), strict=True):
        found.append(new := pc.unique(chunk[codes[chunk] < 0]).to_numpy())
        codes[new] = np.arange(count, count := count + len(new))
        codes.take(chunk, out=own, mode="clip")
    return pa.array(np.concatenate(found)).cast(pa.string()), places


def read(
    source: Source, data: InteractionData, needs: Needs, summary: DataSummary | None = None
) -> tuple[Interactions, DataSummary]:
    """Return the rows, with a summary of the columns taken and of the bad rows skipped.

    A missing id is the empty text. Ratings or times that only other files have are NaN.
    """
    summary = summary or DataSummary()
    files = _read_files(source, data, needs, summary)
    tables = [file.table for file in files]
    if any(file.histories for file in files):
        items = pc.unique(_ids(tables, "item"))
        tables = [_unfold(f, source.tables[f.split].index(f.path), items) for f in files]
    unrated = [file.path for file in files if "rating" not in file.table.column_names]
    if needs.labels and 0 < len(unrated) < len(files):
        raise UsageError(
            f"{unrated[0]} has no ratings or labels, and eval.mode=labelled needs "
            "them in every file. Add the column, or name it with data.rating."
        )
    (user_ids, user), (item_ids, item) = (_encode(_ids(tables, role)) for role in ("user", "item"))
    tables = [each.drop_columns(["user", "item"]) for each in tables]
    table = pa.concat_tables(tables, promote_options="permissive")
    others = {name: table[name].to_numpy() for name in table.column_names}
    del files, tables, table
    pa.default_memory_pool().release_unused()  # the ids' text, before NumPy needs the room
    return Interactions(user_ids, item_ids, user, item, **others), summary


def read_listed(path: Path, role: str, data: InteractionData) -> pa.Array:
    """Return the ids of a .user or .item file: its column of that role, or else its first."""
    known = NAMES[role][0] | {plain_name(getattr(data, role) or role)}

    def choose(first: Batch) -> Roles:
        return {role: next((n for n, h in enumerate(first.names) if plain_name(h) in known), 0)}

    kept = read_columns(open_table(path, None, data.encoding), choose)
    if kept.problems:
        raise UsageError(kept.problems[min(kept.problems)])
    return kept[role].cast(pa.string()).combine_chunks()
