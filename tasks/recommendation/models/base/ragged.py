"""Ragged arrays: a list of items for each query, stored flat."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from raytrain.task import Indices


def spans(first: Indices, end: Indices) -> tuple[Indices, Indices]:
    """Return every position of the ranges, in order, and before them the range that each is in."""
    sizes = end - first
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) + (first - (sizes.cumsum() - sizes)).repeat(sizes)


def distinct(keys: Indices) -> Indices:
    """`np.unique`, whose hash table is many times slower on large arrays than this sort."""
    keys = np.sort(keys)
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def stable_order(keys: NDArray[np.integer], minor: NDArray[np.uint64] | None = None) -> Indices:
    """A stable argsort of numbers from 0, and then of `minor`, several times as fast as NumPy's.

    Its vectorised sort takes one word for each row: as much of the keys as fits, and the place.
    """
    if minor is None and (keys[1:] >= keys[:-1]).all():
        return np.arange(len(keys))
    place, spare = len(keys).bit_length(), 64 - int(keys.max(initial=1)).bit_length()
    words = keys.astype(np.uint64)
    words <<= np.uint64(spare)
    if minor is not None:
        words |= minor >> np.uint64(64 - spare)
    words >>= np.uint64(place)
    words <<= np.uint64(place)
    words |= np.arange(len(keys), dtype=np.uint32)
    words.sort()
    cut = minor is not None or spare < place  # so rows may tie in the bits that fitted
    same = np.flatnonzero((words[1:] ^ words[:-1]) < 1 << place) if cut else ()
    words &= np.uint64((1 << place) - 1)
    order = words.view(np.int64)
    if len(same):
        rows = order[tied := np.union1d(same, np.add(same, 1))]
        order[tied] = rows[np.lexsort([keys[rows]] if minor is None else [minor[rows], keys[rows]])]
    return order


def contains(ordered: Indices, keys: Indices) -> NDArray[np.bool_]:
    return np.asarray(np.append(ordered, -1)[np.searchsorted(ordered, keys)] == keys)


@dataclass(frozen=True)
class Lists:
    count: int
    owner: Indices
    """The list that each item is in, ascending."""
    item: Indices

    @classmethod
    def of(cls, lists: Sequence[Indices]) -> Self:
        owner = np.arange(len(lists)).repeat([len(each) for each in lists])
        return cls(len(lists), owner, np.concatenate([owner[:0], *lists]))

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(count, np.zeros(0, np.int64), np.zeros(0, np.int64))

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.owner, minlength=self.count)

    @cached_property
    def starts(self) -> Indices:
        return np.asarray(self.sizes.cumsum() - self.sizes)

    def keys(self) -> Indices:
        """Return one number for each list and item."""
        return self.owner << 32 | self.item

    def places(self) -> Indices:
        """Return each item's place in its list."""
        return np.arange(len(self.item)) - self.starts[self.owner]

    def as_sets(self) -> Self:
        """Sort each list, and drop its repeats."""
        keys = distinct(self.keys())
        return type(self)(self.count, keys >> 32, keys & 0xFFFFFFFF)

    def where(self, stays: NDArray[np.bool_]) -> Self:
        return type(self)(self.count, self.owner[stays], self.item[stays])

    def padded(self, width: int) -> Indices:
        """Return the start of each list as a row, filled up with −1."""
        rows, places = np.full((self.count, width), -1), self.places()
        fits = places < width
        rows[self.owner[fits], places[fits]] = self.item[fits]
        return rows
