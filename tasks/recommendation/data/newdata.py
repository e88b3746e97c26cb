"""Caching other interactions for `raytrain evaluate`, as targets in a run's own catalogue.

They take the place of the run's own split, so a user's history is what the run has before that.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data.splits import pick_split
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.task import Assets, NewData

from ..config import RecommendationConfig
from ..prepare import FORMAT, protocol
from ..report import Account
from . import filters
from .build import labels_of
from .catalogue import CONTEXT, TEST, TRAIN, VAL, Catalogue
from .dataset import Examples, example_of
from .interactions import Interactions, Needs, read
from .lists import contains, distinct, spans
from .sources import Source, locate
from .splits import openings


def _rows(file: Path, presplit: bool, config: RecommendationConfig) -> tuple[Interactions, Account]:
    """Filter as training would, but for the k-core, which is a property of a whole data set."""
    unfiltered = {"min_per_user": 1, "min_per_item": 1, "max_per_user": None, "max_per_item": None}
    data = config.data.model_copy(update=unfiltered)
    needs = Needs.of(config, times=config.sequences)
    rows, account = read(Source({"test": file}, {}), data, needs)
    as_given = presplit or (rows.part == CONTEXT).any()
    rows = filters.apply(rows, {} if as_given else filters.chosen_steps(data, {}), account)
    return rows if rows.time is None else rows.take(np.argsort(rows.time, kind="stable")), account


def _places(ids: pa.Array, known: list[str]) -> NDArray[np.int32]:
    found = pc.index_in(ids, pa.array(known, ids.type)).fill_null(-1)
    return np.array(found.to_numpy(), np.int32)


def _numbered(
    rows: Interactions, old: Catalogue, sequences: bool, account: Account
) -> tuple[Interactions, list[str]]:
    """Return the rows that the model can be asked about, in its numbers, and all the users.

    A model that reads sequences needs no history from the run, so it takes new users too.
    """
    users, names = _places(rows.user_ids, old.user_ids), old.user_ids
    if (rows.part == CONTEXT).any():  # each visit brings its own history
        users[:] = -1
    if sequences:
        strangers = np.flatnonzero(users < 0)
        users[strangers] = old.users + np.arange(len(strangers))
        names = [*names, *rows.user_ids.take(strangers).to_pylist()]
    rows = replace(
        rows, user=users[rows.user], item=_places(rows.item_ids, old.item_ids)[rows.item]
    )
    known = (rows.user >= 0) & (rows.item >= 0)
    if lost := int((~known & (rows.part == TEST)).sum()):
        account.skipped += lost
        what = "an item" if sequences else "a user or an item"
        account.protocol["left_out"] = f"{lost:,} rows with {what} that the model does not know"
        account.warnings.append(f"Left out {account.protocol['left_out']}.")
    return rows.take(known), names


def _merged(
    old: Catalogue, rows: Interactions, split: str, config: RecommendationConfig, account: Account
) -> dict[str, bytes]:
    sequences = config.sequences
    new, names = _numbered(rows, old, sequences, account)
    user, row = spans(old.start(CONTEXT), old.end(VAL if split == "test" else TRAIN))
    part = sum((row >= old.start(each)[user] for each in (TRAIN, VAL)), np.int64(CONTEXT))
    if sequences and len(new):
        new.part[openings(new.user) & ~np.isin(new.user, user)] = CONTEXT
    if not (new.part == TEST).any():
        raise UsageError(
            "No new row can be scored: the model knows none of their users and items"
            f"{', or no user has an earlier item' * sequences}. Ids are compared as text."
        )
    pairs = distinct(user * old.items + old.item[row])
    asked = new.user.astype(np.int64) * old.items + new.item
    if repeats := int(contains(pairs, np.sort(asked)).sum()):
        account.warnings.append(
            f"{repeats:,} rows repeat a user and item that the run already has, which can flatter "
            "the scores."
        )
    columns = {"item": np.append(old.item[row], new.item).astype(np.int32)}
    if old.label is not None:
        columns["label"] = np.append(old.label[row], labels_of(new, config.data.threshold))
    users, parts = np.append(user, new.user), np.append(part, new.part)
    return Catalogue.pack(names, old.item_ids, users, parts, **columns)


def prepare_new(
    config: RecommendationConfig, path: Path, split: str, assets: Assets, root: Path
) -> NewData:
    old, source = Catalogue.from_assets(assets), locate(path, False)
    file = pick_split(source.files, split, path)
    if config.labelled != (old.label is not None):
        raise UsageError(
            "eval.mode cannot change to or from labelled: the model was trained with it."
        )

    def fill(folder: Path) -> None:
        rows, account = _rows(file, source.presplit, config)
        account.protocol["split"] = f"new rows in place of the run's {split} split"
        account.store(_merged(old, rows, split, config, account), folder)

    files = list(cache.asset_digests(assets).values())
    settings = config.data.model_dump(mode="json"), config.model.name
    key = FORMAT, files, split, settings, source.presplit, cache.stamps([file])
    folder = cache.entry(root, "recommendation-new", key, fill)
    account, merged = Account.from_folder(folder), Catalogue.from_folder(folder)
    return NewData(
        folder,
        len(Examples(merged, TEST, config)),
        account.skipped,
        [*account.notes, f"An example is {example_of(TEST, config)}."],
        account.warnings,
        account.protocol | protocol(config, merged),
    )
