"""Dot products with a whole catalogue, in tiles that never leave a CPU's cache.

A group is so many consecutive items. Writing every score to memory would take longer than
computing it, so a first pass keeps only each group's best, and a second scores a few groups again.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raytrain.nn.linear import linear

from ..models.base.least_squares import Pattern
from ..models.base.ragged import Lists, stable_order

ITEMS, QUERIES = 1024, 512
"""Of a tile."""


def group_maxima(codes: Tensor, vectors: Tensor, excluded: Lists, size: int) -> Tensor:
    """Return (codes, groups): the best score of the items that are not excluded."""
    blocks, tiles = codes.split(QUERIES), vectors.split(ITEMS)
    (block, column), (tile, row) = divmod(excluded.owner, QUERIES), divmod(excluded.item, ITEMS)
    number, widths = block * len(tiles) + tile, np.array([len(each) for each in blocks])
    places = (row * widths[block] + column)[stable_order(number)]
    hidden = iter(
        np.split(places, np.bincount(number, minlength=len(blocks) * len(tiles)).cumsum())
    )

    maxima = codes.new_empty(-(-len(vectors) // size), len(codes))
    for queries, own in zip(blocks, maxima.split(QUERIES, 1), strict=True):
        for items, best in zip(tiles, own.split(ITEMS // size), strict=True):
            scores = linear(items, queries)
            scores.numpy().put(next(hidden), -np.inf)
            if lacking := -len(items) % size:
                scores = functional.pad(scores, (0, 0, 0, lacking), value=-torch.inf)
            torch.amax(scores.view(-1, size, len(queries)), 1, out=best)
            del scores  # so that the next tile gets the same memory, which the cache holds
    return maxima.T.contiguous()


def members(
    codes: Tensor, vectors: Tensor, excluded: Lists, size: int, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the scores of each code's `groups`, and their items. −1 is no group."""
    items = (groups[:, :, None] * size + torch.arange(size)).flatten(1)
    real = items.clamp(0, len(vectors) - 1)
    pattern = Pattern(real.numpy().ravel(), np.full(len(real), real.shape[1]), len(vectors), codes)
    scores = pattern.dots(codes, vectors).view(items.shape).masked_fill_(items != real, -torch.inf)
    group, member = divmod(excluded.item, size)
    pair, place = np.nonzero(groups.numpy()[excluded.owner] == group[:, None])
    scores.numpy()[excluded.owner[pair], place * size + member[pair]] = -np.inf
    return scores, items
