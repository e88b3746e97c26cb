"""From `data.path` to a catalogue: read, filter, split and number."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.errors import UsageError

from ..config import InteractionData
from ..report import Account
from ..sample import sample
from . import filters, splits
from .catalogue import CONTEXT, TRAIN, Catalogue
from .interactions import Interactions, Needs, read, read_listed
from .lists import contains, distinct
from .sources import Source


def _renumber(codes: NDArray[np.int32], ids: pa.Array) -> tuple[NDArray[np.int32], list[str]]:
    """Close the gaps that removed ids have left."""
    used = np.bincount(codes, minlength=len(ids)) > 0
    return (used.cumsum(dtype=np.int32) - 1)[codes], ids.filter(pa.array(used)).to_pylist()


def labels_of(rows: Interactions, threshold: float | None) -> NDArray[np.float32]:
    if rows.rating is None:
        raise UsageError(
            "eval.mode=labelled needs ratings or labels, and the data has none. "
            "Name their column with data.rating."
        )
    return (rows.rating if threshold is None else rows.rating >= threshold).astype(np.float32)


def _pack(rows: Interactions, data: InteractionData, labelled: bool) -> dict[str, bytes]:
    user, user_ids = _renumber(rows.user, rows.user_ids)
    item, item_ids = _renumber(rows.item, rows.item_ids)
    labels = {"label": labels_of(rows, data.threshold)} if labelled else {}
    return Catalogue.pack(user_ids, item_ids, user, rows.part, item=item, **labels)


def _filter(
    rows: Interactions, source: Source | None, data: InteractionData, account: Account
) -> Interactions:
    lists = source.lists if source else {}
    listed = {role: read_listed(path, role, data) for role, path in lists.items()}
    steps = filters.chosen_steps(data, listed)
    if source and source.presplit:
        if data.listed_only or len(steps) > (data.dedupe != "none"):
            account.warnings.append("Files that are already split are not filtered.")
        steps = {}
    account.warnings += filters.placeholders(rows, filters.complete(rows))
    return filters.apply(rows, steps, account)


def _repeats_of_training(rows: Interactions) -> int:
    pairs, held = rows.pairs(), rows.part > TRAIN
    return int(contains(distinct(pairs[~held]), np.sort(pairs[held])).sum())


def build(
    source: Source | None, data: InteractionData, needs: Needs
) -> tuple[dict[str, bytes], Account]:
    """Return the catalogue's files. Without a source, they are those of the built-in sample."""
    given = set(source.files) if source else {"train"}
    if source:
        rows, account = read(source, data, needs)
    else:
        rows, account = sample(data.sample_users, data.seed), Account()
    if len(given) > 1 and data.split == "window":
        raise UsageError("data.split=window needs one table, and these files are already split.")
    if len(given) == 1 and (rows.part == CONTEXT).any():
        raise UsageError("A table of histories must come split, into train, val and test files.")
    rows = _filter(rows, source, data, account)
    if not needs.ratings and rows.rating is not None and (low := int((rows.rating <= 0).sum())):
        account.warnings.append(
            f"{low:,} rows have a rating of 0 or less, and count as interactions like any other. "
            "data.min_rating drops them, and eval.mode=labelled learns from them."
        )
    before, rows = len(rows), splits.split(rows, data, needs.sequences, given)
    if data.split == "window":
        account.notes.append(
            f"Removed {before - len(rows):,} rows as outside the window or new to its training."
        )
    if not (rows.part == TRAIN).any():
        raise UsageError("Nothing is left to train on: a sequence needs two interactions.")
    unchecked = not needs.sequences and (len(given) > 1 or data.dedupe == "none")
    if unchecked and (repeats := _repeats_of_training(rows)):
        account.warnings.append(
            f"{repeats:,} held-out interactions repeat a user and item of training, which can "
            "flatter the scores."
        )
    account.protocol["split"] = splits.describe(data, given, timed=rows.time is not None)
    return _pack(rows, data, needs.labels), account
