"""Top-k ranking of items. Of equal scores, the item that the data has first wins."""

import math

import numpy as np
import torch
from torch import Tensor

from raytrain.engine.devices import CPU, block_size
from raytrain.nn.topk import topk
from raytrain.task import Indices

from ..models.base.ragged import Lists, contains, spans
from ..models.base.recommender import Recommender
from . import tiles

BUDGET = 1 << 22
"""Numbers in the largest tensor of one chunk on a CPU, unless a single query needs more."""
TILED_FROM = 1000
"""Items in the catalogue, for each that is listed."""
DENSE_FROM = 1 / 16
"""Share of the items from which it is faster to score all than to look each one up."""


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the best min(k, columns) scores of each row and their columns, with −1 for −∞."""
    values, columns = topk(scores, min(k + 1, scores.shape[1]))
    if scores.shape[1] > k:
        tied = (values[:, k - 1] == values[:, k]) & (values[:, k] > -torch.inf)
        if tied.any():  # the list ends among equals, and `topk` may have taken any of them
            rows, last = scores[tied], values[tied, k, None]
            above, equal = rows > last, rows == last
            chosen = above | (equal & (equal.cumsum(1) <= k - above.sum(1, keepdim=True)))
            columns[tied, :k] = chosen.byte().topk(k).indices
    columns = columns[:, :k].sort().values
    values, order = scores.gather(1, columns).sort(descending=True, stable=True)
    return values, columns.gather(1, order).masked_fill(values == -torch.inf, -1)


def top_without(scores: Tensor, excluded: Lists, k: int) -> tuple[Tensor, Tensor]:
    """It changes the scores."""
    scores = scores.contiguous()
    places = torch.from_numpy(excluded.owner * scores.shape[1] + excluded.item).to(scores.device)
    scores.view(-1).index_fill_(0, places, -torch.inf)
    return top(scores, k)


def _group_size(model: Recommender, k: int) -> int | None:
    """Items in a group, where that repays: for dot products with a large catalogue, on a CPU."""
    items = model.catalogue.items
    if type(model).score_all is not Recommender.score_all or model.device.type != "cpu":
        return None
    size = 1 << round(math.log2(max(1, items / k / 4)) / 2)
    return min(size, tiles.ITEMS) if items >= TILED_FROM * k else None


def floats_of_rank_all(model: Recommender, k: int) -> int:
    """Roughly how many numbers `rank_all` holds at once for a query."""
    size, items = _group_size(model, k), model.catalogue.items
    return items // size + 4 * k * size if size else items


def rank_all(model: Recommender, codes: Tensor, excluded: Lists, k: int) -> tuple[Tensor, Tensor]:
    """The k best items lie in the k groups whose best items are best, so only those are kept."""
    if not (size := _group_size(model, k)):
        return top_without(model.score_all(codes), excluded, k)
    codes, vectors = codes.detach(), model.vectors().detach()
    groups = top(tiles.group_maxima(codes, vectors, excluded, size), k)[1].sort().values
    scores, items = tiles.members(codes, vectors, excluded, size, groups)
    values, columns = top(scores, k)
    return values, items.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)


def rank_among(model: Recommender, codes: Tensor, candidates: Lists, k: int) -> Tensor:
    """Return the best items of sorted sets."""
    items = torch.from_numpy(candidates.padded(max(k, candidates.sizes.max()))).to(codes.device)
    if len(candidates.item) >= DENSE_FROM * len(codes) * model.catalogue.items:
        scores = model.score_all(codes).gather(1, items.clamp(min=0))
    else:
        step = max(1, block_size(codes.device, BUDGET) // 16 // codes.shape[1])
        rows, own = (
            torch.from_numpy(each).to(codes.device).split(step)
            for each in (candidates.owner, candidates.item[:, None])
        )
        found = torch.cat([model.score(codes, *pair) for pair in zip(rows, own, strict=True)])
        scores = found.new_zeros(items.shape).masked_scatter_(items >= 0, found)
    columns = top(scores.masked_fill_(items < 0, -torch.inf), k)[1]
    return items.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -1)


def popular_unseen(by_popularity: Indices, excluded: Lists, k: int) -> Indices:
    """Return the first k items that are not excluded, without a score for every item."""
    needed = np.minimum(excluded.sizes + k, len(by_popularity))
    owner, places = spans(np.zeros_like(needed), needed)
    lists = Lists(excluded.count, owner, by_popularity[places])
    return lists.where(~contains(np.sort(excluded.keys()), lists.keys())).padded(k)


def popular_among(by_popularity: Indices, candidates: Lists, k: int) -> Indices:
    ranks = np.empty_like(by_popularity)
    ranks[by_popularity] = np.arange(len(ranks))
    best = Lists(candidates.count, candidates.owner, ranks[candidates.item]).as_sets()
    return Lists(best.count, best.owner, by_popularity[best.item]).padded(k)


def chunks(costs: Indices, device: torch.device = CPU) -> list[slice]:
    """Cut queries into chunks whose length times their largest cost is within the budget."""
    slices, start, budget = [], 0, block_size(device, BUDGET)
    while start < len(costs):
        most = np.maximum.accumulate(costs[start : start + budget // int(costs[start]) + 1])
        size = max(1, int((most * np.arange(1, len(most) + 1) <= budget).sum()))
        slices.append(slice(start, start + size))
        start += size
    return slices
