"""Building a catalogue from interactions, and merging new ones into a run's own."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.errors import UsageError
from raytrain.task import Indices

from ..config import InteractionData, RecommendationConfig
from ..models.base.catalogue import ATTRIBUTES, CONTEXT, TEST, TRAIN, VAL, Catalogue
from ..models.base.ragged import contains, distinct, spans
from . import filters, splits
from .attributes import read_attributes
from .candidates import read_negatives
from .interactions import DataSummary, Interactions, Needs, read, read_listed
from .sources import Source


def _renumber(codes: NDArray[np.int32], ids: pa.Array) -> tuple[NDArray[np.int32], list[str]]:
    """Close the gaps that removed ids have left."""
    used = np.zeros(len(ids), bool)
    used[codes] = True
    if used.all():
        return codes, ids.to_pylist()
    return (used.cumsum(dtype=np.int32) - 1)[codes], ids.filter(pa.array(used)).to_pylist()


def labels_of(rows: Interactions, threshold: float | None) -> NDArray[np.float32]:
    if rows.rating is None:
        raise UsageError(
            "eval.mode=labelled needs ratings or labels, and the data has none. "
            "Name their column with data.rating."
        )
    return (rows.rating if threshold is None else rows.rating >= threshold).astype(np.float32)


def _pack(
    rows: Interactions,
    negatives: dict[str, Path],
    data: InteractionData,
    labelled: bool,
    summary: DataSummary,
) -> dict[str, bytes]:
    user, user_ids = _renumber(rows.user, rows.user_ids)
    item, item_ids = _renumber(rows.item, rows.item_ids)
    more: dict[str, Any] = {"label": labels_of(rows, data.threshold)} if labelled else {}
    if negatives:
        ids, numbered = (user_ids, item_ids), (user, item, rows.part)
        more |= read_negatives(negatives, data.encoding, ids, numbered, summary, extend=True)
    names = {}
    if data.attributes:
        met = set(rows.item_ids.to_pylist())
        found = read_attributes(data.attributes, data, item_ids, met, summary)
        item_ids, more = item_ids + found.new_items, more | {"attributes": found.numbers}
        names = {ATTRIBUTES: json.dumps(found.names, ensure_ascii=False).encode()}
    return Catalogue.pack(user_ids, item_ids, user, rows.part, item=item, **more) | names


def _filter(
    rows: Interactions, source: Source | None, data: InteractionData, summary: DataSummary
) -> Interactions:
    lists = source.lists if source else {}
    listed = {role: read_listed(path, role, data) for role, path in lists.items()}
    steps = filters.chosen_steps(data, listed)
    if source and source.presplit:
        if data.listed_only or len(steps) > (data.dedupe != "none"):
            summary.warnings.append("Files that are already split are not filtered.")
        steps = {}
    summary.warnings += filters.placeholders(rows, filters.complete(rows))
    return filters.apply(rows, steps, summary)


def _repeats(pairs: Indices, earlier: Indices) -> int:
    """Count the pairs of a user and an item that are among the earlier ones."""
    return int(contains(distinct(earlier), np.sort(pairs)).sum())


def build(
    rows: Interactions,
    source: Source | None,
    data: InteractionData,
    needs: Needs,
    summary: DataSummary,
) -> dict[str, bytes]:
    """Return the catalogue's files. The rows of the built-in sample have no source."""
    given = set(source.files) if source else {"train"}
    if len(given) > 1 and data.split == "window":
        raise UsageError("data.split=window needs one table, and these files are already split.")
    if len(given) == 1 and (rows.part == CONTEXT).any():
        raise UsageError("A table of histories must come split, into train, val and test files.")
    if not needs.ratings and rows.rating is not None and not (rows.rating <= 0).any():
        rows = replace(rows, rating=None)  # so that the filters need not copy them
    rows = _filter(rows, source, data, summary)
    if not needs.ratings and rows.rating is not None and (low := int((rows.rating <= 0).sum())):
        summary.warnings.append(
            f"{low:,} rows have a rating of 0 or less, and count as interactions like any other. "
            "data.min_rating drops them, and eval.mode=labelled learns from them."
        )
    by_user = data.split == "leave_one_out" or (data.split == "temporal" and data.per_user)
    if needs.sequences or (by_user and len(given) < 3):
        summary.warnings += splits.ties(rows)
    timed, rows = bool(rows.clocks()), rows if needs.labels else replace(rows, rating=None)
    if data.split == "random":
        rows = replace(rows, time=None, order=None)
    before, rows = len(rows), splits.split(rows, data, needs.sequences, given)
    if data.split == "window":
        summary.notes.append(
            f"Removed {before - len(rows):,} rows as outside the window or new to its training."
        )
    if not (rows.part == TRAIN).any():
        raise UsageError("Nothing is left to train on: a sequence needs two interactions.")
    unchecked = not needs.sequences and (len(given) > 1 or data.dedupe == "none")
    held = rows.part > TRAIN
    if unchecked and (repeats := _repeats(rows.pairs()[held], rows.pairs()[~held])):
        summary.warnings.append(
            f"{repeats:,} held-out interactions repeat a user and item of training, which can "
            "flatter the scores."
        )
    summary.protocol["split"] = splits.describe(data, given, timed)
    return _pack(rows, source.negatives if source else {}, data, needs.labels, summary)


def read_new(
    files: list[Path], presplit: bool, config: RecommendationConfig
) -> tuple[Interactions, DataSummary]:
    """Filter as training would, but for the k-core, which is a property of a whole data set."""
    unfiltered = {"min_per_user": 1, "min_per_item": 1, "max_per_user": None, "max_per_item": None}
    data = config.data.model_copy(update=unfiltered)
    needs = Needs.of(config, times=config.sequences)
    rows, summary = read(Source.of({"test": files}), data, needs)
    as_given = presplit or (rows.part == CONTEXT).any()
    rows = filters.apply(rows, {} if as_given else filters.chosen_steps(data, {}), summary)
    summary.warnings += splits.ties(rows) if config.sequences else []
    return splits.in_time_order(rows), summary


def _places(ids: pa.Array, known: list[str]) -> NDArray[np.int32]:
    found = pc.index_in(ids, pa.array(known, ids.type)).fill_null(-1)
    return np.array(found.to_numpy(), np.int32)


def _numbered(
    rows: Interactions, old: Catalogue, sequences: bool, summary: DataSummary
) -> tuple[Interactions, list[str]]:
    """Return the rows that the model can be asked about, in its numbers, and all the users.

    A model that reads sequences needs no history from the run, so it takes new users too.
    """
    users, names = _places(rows.user_ids, old.user_ids), old.user_ids
    if (rows.part == CONTEXT).any():  # each visit brings its own history
        users[:] = -1
    if sequences:
        new_users = np.flatnonzero(users < 0)
        users[new_users] = old.users + np.arange(len(new_users))
        names = [*names, *rows.user_ids.take(new_users).to_pylist()]
    rows = replace(
        rows, user=users[rows.user], item=_places(rows.item_ids, old.item_ids)[rows.item]
    )
    known = (rows.user >= 0) & (rows.item >= 0)
    if lost := int((~known & (rows.part == TEST)).sum()):
        summary.skipped += lost
        what = "an item" if sequences else "a user or an item"
        summary.protocol["left_out"] = f"{lost:,} rows with {what} that the model does not know"
        summary.warnings.append(f"Left out {summary.protocol['left_out']}.")
    return rows.take(known), names


def merge_new(
    old: Catalogue,
    rows: Interactions,
    split: str,
    negatives: Path | None,
    config: RecommendationConfig,
    summary: DataSummary,
) -> dict[str, bytes]:
    """Return the files of a catalogue in which new rows take the place of the run's own split.

    A user's history is then what the run has before that split.
    """
    sequences = config.sequences
    new, names = _numbered(rows, old, sequences, summary)
    user, row = spans(old.start(CONTEXT), old.end(VAL if split == "test" else TRAIN))
    part = sum((row >= old.start(each)[user] for each in (TRAIN, VAL)), np.int64(CONTEXT))
    if sequences and len(new):
        new.part[splits.first_rows(new.user) & ~np.isin(new.user, user)] = CONTEXT
    if not (new.part == TEST).any():
        raise UsageError(
            "No new row can be scored: the model knows none of their users and items"
            f"{', or no user has an earlier item' * sequences}. Ids are compared as text."
        )
    asked = new.user.astype(np.int64) * old.items + new.item
    if repeats := _repeats(asked, user * old.items + old.item[row]):
        summary.warnings.append(
            f"{repeats:,} rows repeat a user and item that the run already has, which can flatter "
            "the scores."
        )
    columns = {"item": np.append(old.item[row], new.item).astype(np.int32)}
    if old.label is not None:
        columns["label"] = np.append(old.label[row], labels_of(new, config.data.threshold))
    users, parts = np.append(user, new.user), np.append(part, new.part)
    if negatives:
        ids, numbered = (names, old.item_ids), (users, columns["item"], parts)
        columns |= read_negatives(
            {"test": negatives}, config.data.encoding, ids, numbered, summary, extend=False
        )
    return Catalogue.pack(names, old.item_ids, users, parts, **columns)
