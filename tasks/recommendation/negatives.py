"""Drawing items that a user does not have, exactly and without rejection."""

import numpy as np

from raytrain.engine.plan import spread
from raytrain.task import Indices, Seeds

from .lists import Lists


class Negatives:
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

    def draw(self, owner: Indices, seeds: Seeds, count: int) -> Indices:
        """Return `count` items for each owner, with replacement, or −1 where none is left."""
        room, first = self.room[owner, None], self.starts[owner, None]
        point = (spread(seeds, count) % np.maximum(room, 1).astype(np.uint64)).astype(np.int64)
        passed = np.searchsorted(self.gaps, owner[:, None] * (self.total + 1) + point, "right")
        if self.ends is None or self.cut is None:
            items = point + passed - first
        else:
            items = np.searchsorted(self.ends, point + self.cut[passed] - self.cut[first], "right")
        return np.where(room > 0, items, -1)
