"""Negative sampling: drawing items that a user does not have, without rejection."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from raytrain.engine.plan import spread
from raytrain.task import Indices, Seeds

from ..models.base.ragged import Lists, spans

TABLE = 1 << 21
"""The most points that `tabulate` stores."""


class NegativeSampler:
    """Lay the items along a line, each as long as its weight, and cut out a list's own.

    A draw is a point on what remains. One binary search tells how much was cut out before it.
    """

    def __init__(self, seen: Lists, items: int, weights: Indices | None = None) -> None:
        """`seen` must hold sorted sets. Without weights, the draws are uniform."""
        self.ends = None if weights is None else weights.cumsum()
        self.starts = seen.starts
        if weights is None or self.ends is None:
            self.total, self.cut, left = items, None, seen.item
            before, lost = seen.places(), seen.sizes
        else:
            self.total, self.cut = int(self.ends[-1]), np.append(0, weights[seen.item].cumsum())
            left = (self.ends - weights)[seen.item]
            before = self.cut[:-1] - self.cut[self.starts][seen.owner]
            lost = self.cut[self.starts + seen.sizes] - self.cut[self.starts]
        self.room = self.total - lost
        self.gaps = seen.owner * (self.total + 1) + left - before
        self.table: tuple[Indices, NDArray[np.int32]] | None = None

    def tabulate(self) -> Self:
        """Store the item at every point, if there are few enough. That pays over many draws."""
        if 0 < self.room.sum() <= TABLE:
            items = self._at(*spans(np.zeros_like(self.room), self.room))
            self.table = self.room.cumsum() - self.room, items.astype(np.int32)
        return self

    def _at(self, owner: Indices, point: Indices) -> Indices:
        if self.table:
            starts, items = self.table
            return items.take(starts[owner] + point, mode="clip").astype(np.int64)
        first = self.starts[owner]
        passed = np.searchsorted(self.gaps, owner * (self.total + 1) + point, "right")
        if self.ends is None or self.cut is None:
            return point + passed - first
        along = point + self.cut[passed] - self.cut[first]
        return np.asarray(np.searchsorted(self.ends, along, "right"))

    def draw(self, owner: Indices, seeds: Seeds, count: int) -> Indices:
        """Return `count` items for each owner, with replacement, or −1 where none is left."""
        room = self.room[owner][:, None]
        point = (spread(seeds, count) % np.maximum(room, 1).view(np.uint64)).view(np.int64)
        return np.where(room > 0, self._at(owner[:, None], point), -1)
