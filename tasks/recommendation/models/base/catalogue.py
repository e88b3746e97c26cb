"""The prepared interactions that a model is built on: who had which item, in which split."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from raytrain.task import Assets, Indices

from .ragged import Lists, spans, stable_order

CONTEXT, TRAIN, VAL, TEST = -1, 0, 1, 2
"""The parts. A context row of a sequence is read by the model, and is never a target."""
ARRAYS, USERS, ITEMS = FILES = "interactions.safetensors", "users.json", "items.json"
ATTRIBUTES = "attributes.json"
"""Their names, where the items have any."""


def read_files(folder: Path) -> dict[str, bytes]:
    names = [*FILES, *[ATTRIBUTES] * (folder / ATTRIBUTES).exists()]
    return {name: (folder / name).read_bytes() for name in names}


@dataclass(frozen=True)
class Catalogue:
    """Rows are sorted by user, then by part, then in the split's order. Numbers count from 0."""

    assets: Assets
    users: int
    items: int
    edges: Indices
    """(users, 5): where a user's context, training, validation and test rows start, and end."""
    item: NDArray[np.int32]
    label: NDArray[np.float32] | None
    negatives: NDArray[np.int32] | None = None
    """The items among which the data set has its held-out rows ranked."""
    given: Indices | None = None
    """(rows, 2): where a row's `negatives` start and end."""
    attributes: NDArray[np.int32] | None = None
    """(items, most): numbers from 1, and then zeros."""

    @staticmethod
    def pack(
        user_ids: list[str],
        item_ids: list[str],
        user: NDArray[Any],
        part: NDArray[Any],
        negatives: NDArray[Any] | None = None,
        attributes: NDArray[Any] | None = None,
        **columns: NDArray[Any],
    ) -> dict[str, bytes]:
        """Return the files for some rows. `columns` are `item`, and perhaps `label` or `given`."""
        group = user * 4 + (part - CONTEXT)
        order = stable_order(group)
        starts = np.append(0, np.bincount(group, minlength=4 * len(user_ids)).cumsum())
        arrays = {name: column[order] for name, column in columns.items()}
        arrays |= {} if negatives is None else {"negatives": negatives}
        arrays |= {} if attributes is None else {"attributes": attributes}
        arrays["edges"] = np.column_stack([starts[:-1].reshape(-1, 4), starts[4::4]])
        return {
            ARRAYS: safetensors.numpy.save({**arrays, "items": np.array([len(item_ids)])}),
            USERS: json.dumps(user_ids, ensure_ascii=False).encode(),
            ITEMS: json.dumps(item_ids, ensure_ascii=False).encode(),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        arrays = safetensors.numpy.load(assets[ARRAYS])
        edges, items = arrays["edges"], int(arrays["items"][0])
        optional = (arrays.get(name) for name in ("label", "negatives", "given", "attributes"))
        return cls(assets, len(edges), items, edges, arrays["item"], *optional)

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls.from_assets(read_files(folder))

    @cached_property
    def attribute_names(self) -> list[str]:
        """By their numbers, so the first is empty."""
        return ["", *json.loads(self.assets.get(ATTRIBUTES, b"[]"))]

    @cached_property
    def user_ids(self) -> list[str]:
        return list(json.loads(self.assets[USERS]))

    @cached_property
    def item_ids(self) -> list[str]:
        return list(json.loads(self.assets[ITEMS]))

    def start(self, part: int) -> Indices:
        return self.edges[:, part + 1]

    def end(self, part: int) -> Indices:
        return self.edges[:, part + 2]

    def rows(self, part: int) -> tuple[Indices, Indices]:
        """Return the user and the row of each interaction of a part."""
        return spans(self.start(part), self.end(part))

    def given_counts(self, part: int) -> Indices:
        """Return how many negatives the data gives for each row of a part that has any."""
        if self.given is None:
            return np.zeros(0, np.int64)
        counts = np.diff(self.given[self.rows(part)[1]]).ravel()
        return counts[counts > 0]

    def trained(self) -> tuple[Indices, Indices]:
        """Like `rows`, for all that training reads: its targets, and the context before them."""
        end = self.end(TRAIN)
        return spans(np.where(end > self.start(TRAIN), self.start(CONTEXT), end), end)

    def graph(self) -> tuple[Indices, Indices]:
        """Return the distinct users and items that meet in training, sorted."""
        user, rows = self.trained()
        pairs = Lists(self.users, user, self.item[rows].astype(np.int64)).as_sets()
        return pairs.owner, pairs.item

    def lists(self, first: Indices, end: Indices) -> Lists:
        """Return the items of each range of rows."""
        owner, rows = spans(first, end)
        return Lists(len(first), owner, self.item[rows].astype(np.int64))

    @cached_property
    def repeats(self) -> bool:
        """Whether any user has an item twice."""
        return len(self.lists(self.start(CONTEXT), self.end(TEST)).as_sets().item) < len(self.item)

    @cached_property
    def counts(self) -> Indices:
        """How often training has each item."""
        return np.bincount(self.item[self.trained()[1]], minlength=self.items)

    @cached_property
    def drawable(self) -> NDArray[np.bool_]:
        """The items that can be negatives in training. New ones would spoil their attributes."""
        return (self.counts > 0) | (self.attributes is None)

    @cached_property
    def by_popularity(self) -> Indices:
        return np.argsort(-self.counts, kind="stable")

    @cached_property
    def binary(self) -> bool:
        """Whether the training labels are all 0 or 1."""
        return self.label is not None and bool(np.isin(self.label[self.trained()[1]], (0, 1)).all())

    @cached_property
    def mean_label(self) -> float:
        return 0.0 if self.label is None else float(self.label[self.trained()[1]].mean(dtype=float))

    @cached_property
    def item_means(self) -> NDArray[np.float64]:
        """Each item's mean training label, with the mean of all as one more label."""
        rows = self.trained()[1]
        labels = None if self.label is None else self.label[rows]
        sums = np.bincount(self.item[rows], labels, self.items)
        return np.asarray((sums + self.mean_label) / (self.counts + 1))
