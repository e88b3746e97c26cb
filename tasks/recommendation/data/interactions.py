"""Reading files into arrays with one row for each interaction."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data import unusable
from raytrain.data.columns import Sheet, as_texts, plain_name, read_sheet
from raytrain.data.splits import SPLITS
from raytrain.data.summary import Summary
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import disk
from raytrain.task import Assets

from ..config import InteractionData, RecommendationConfig
from ..models.base.catalogue import CONTEXT
from . import values
from .histories import first_list, read_visits
from .schema import EXPECTED, HISTORY, NAMES, describe, find_roles, untimed
from .sources import Source


@dataclass(frozen=True)
class Interactions:
    user_ids: pa.Array
    item_ids: pa.Array
    user: NDArray[np.int32]
    """A place in `user_ids`."""
    item: NDArray[np.int32]
    part: NDArray[np.int8]
    rating: values.Floats | None = None
    time: values.Floats | None = None

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: NDArray[Any]) -> Self:
        names = ("user", "item", "part", "rating", "time")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v[rows] for k, v in columns.items() if v is not None})

    def pairs(self) -> NDArray[np.int64]:
        """Return one number for each row's user and item."""
        return self.user.astype(np.int64) * len(self.item_ids) + self.item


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
    split: str
    table: pa.Table
    histories: tuple[Sheet, int] | None
    """The sheet and its column of histories, if it has one."""


def _ids(sheet: Sheet, column: int, role: str) -> pa.ChunkedArray:
    remedy = f"Give each interaction a row of its own, or name another column with data.{role}."
    try:
        ids = as_texts(sheet.columns[column])
    except pa.ArrowException:
        kind = sheet.columns[column].type
        raise UsageError(
            f"{sheet.path}: the {role} column holds {kind}, and ids are text or numbers. {remedy}"
        ) from None
    if (row := sheet.nested.get(column, first_list(ids))) is not None:
        raise sheet.error(row, f"the {role} {quote(ids[row].as_py())} is not one id. {remedy}")
    return ids


def _measures(
    sheet: Sheet, roles: dict[str, int], data: InteractionData
) -> dict[str, values.Floats]:
    found = {}
    try:
        if "rating" in roles:
            found["rating"] = values.numbers(sheet, roles["rating"], "rating")
        if "time" in roles:
            found["time"] = values.times(sheet, roles["time"], data.day_first)
    except pa.ArrowException as error:
        raise UsageError(
            f"{sheet.path}: cannot read the ratings or times ({error}). Name other columns with "
            "data.rating and data.time, or set them to none."
        ) from None
    return found


def _without_bad_rows(
    sheet: Sheet,
    table: pa.Table,
    roles: dict[str, int],
    data: InteractionData,
    needs: Needs,
    summary: DataSummary,
) -> tuple[Sheet, pa.Table]:
    """Refuse or skip the rows whose rating or time is unreadable, or is needed and absent."""
    whole = pc.and_(pc.not_equal(table["user"], ""), pc.not_equal(table["item"], "")).to_numpy()
    bad, problems, hints = np.zeros(len(table), bool), {}, []
    for role, needed in (("rating", needs.ratings), ("time", needs.times)):
        if role not in roles:
            continue
        cells, found = sheet.columns[roles[role]], table[role].to_numpy()
        own = whole & (values.unreadable(cells, found) | (np.isnan(found) & needed))
        for row in np.flatnonzero(own)[: unusable.LISTED].tolist():
            problems[row] = str(sheet.error(row, values.fault(cells, row, found[row], role)))
        if own.any():
            bad |= own
            hints.append(f"data.{role} picks another column, and data.{role}=none does without.")
    if not (count := int(bad.sum())):
        return sheet, table
    first, hint = [problems[row] for row in sorted(problems)], " ".join(hints)
    if count == whole.sum():
        raise UsageError(f"No row of {sheet.path} can be used:{listing(first[:3])}\n{hint}")
    summary.warnings += unusable.check(first, "rows", data.on_bad, hint, count)
    summary.skipped += count
    columns = [column.filter(~bad) for column in sheet.columns]
    return replace(sheet, columns=columns, lines=sheet.lines[~bad]), table.filter(~bad)


def _unfold(file: _File, items: pa.Array) -> pa.Table:
    """Make each row of a history and its next item a visit, in which only that item is a target."""
    if file.histories is None:
        return file.table
    (sheet, column), table, split = file.histories, file.table, file.split
    lists = read_visits(sheet, column, table["item"], items)
    visit = pc.list_parent_indices(lists).to_numpy()
    last = np.append(visit[1:] != visit[:-1], True)
    lines = pa.array(sheet.lines).cast(pa.string())
    users = pc.binary_join_element_wise(table["user"], split, lines, ":").take(visit)
    part = np.where(last, SPLITS.index(split), CONTEXT).astype(np.int8)
    return pa.table({"user": users, "item": lists.flatten(), "part": part})


def _read_file(
    path: Path, split: str, data: InteractionData, needs: Needs, summary: DataSummary
) -> _File:
    sheet = read_sheet(path, EXPECTED, data.header, data.encoding)
    roles = find_roles(sheet, data)
    ids = {role: _ids(sheet, roles[role], role) for role in ("user", "item")}
    part = np.full(len(sheet.lines), SPLITS.index(split), np.int8)
    table = pa.table({**ids, "part": part, **_measures(sheet, roles, data)})
    sheet, table = _without_bad_rows(sheet, table, roles, data, needs, summary)
    if HISTORY in (names := [plain_name(name) for name in sheet.names or ()]):
        if not needs.sequences:
            raise UsageError(f"{path} holds histories, in {HISTORY}. Choose a sequential model.")
        roles["history"] = names.index(HISTORY)
    elif needs.times and data.time is None and "time" not in roles:
        summary.warnings.append(untimed(sheet, roles))
    if (note := describe(sheet, roles)) not in summary.notes:
        summary.notes.append(note)
    return _File(split, table, (sheet, roles["history"]) if "history" in roles else None)


def _encode(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def read(source: Source, data: InteractionData, needs: Needs) -> tuple[Interactions, DataSummary]:
    """Return the rows, with a summary of the columns taken and of the bad rows skipped.

    A missing id is the empty text. Ratings or times that only other files have are NaN.
    """
    summary = DataSummary()
    files = [_read_file(path, split, data, needs, summary) for split, path in source.files.items()]
    tables = [file.table for file in files]
    if any(file.histories for file in files):
        items = pc.unique(pa.chunked_array([c for each in tables for c in each["item"].chunks]))
        tables = [_unfold(file, items) for file in files]
    unrated = [file.split for file in files if "rating" not in file.table.column_names]
    if needs.labels and 0 < len(unrated) < len(files):
        raise UsageError(
            f"{source.files[unrated[0]]} has no ratings or labels, and eval.mode=labelled needs "
            "them in every file. Add the column, or name it with data.rating."
        )
    table = pa.concat_tables(tables, promote_options="default")
    (user_ids, user), (item_ids, item) = _encode(table["user"]), _encode(table["item"])
    others = {name: table[name].to_numpy() for name in table.column_names[2:]}
    return Interactions(user_ids, item_ids, user, item, **others), summary


def read_listed(path: Path, role: str, data: InteractionData) -> pa.Array:
    """Return the ids of a .user or .item file: its column of that role, or else its first."""
    sheet = read_sheet(path, EXPECTED, encoding=data.encoding)
    known = NAMES[role][0] | {plain_name(getattr(data, role) or role)}
    column = next((n for n, name in enumerate(sheet.names or ()) if plain_name(name) in known), 0)
    return _ids(sheet, column, role).combine_chunks()
