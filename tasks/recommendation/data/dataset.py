"""The dataset of a split. An example is a user and a range of that user's rows, its targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from raytrain.engine.plan import derive_seed, spread, stream
from raytrain.task import Dataset, Indices, Seeds

from ..config import RecommendationConfig
from ..models.base.catalogue import CONTEXT, TEST, TRAIN, VAL, Catalogue
from ..models.base.ragged import Lists, contains, spans
from ..models.base.recommender import Batch, Query, Targets
from .negatives import NegativeSampler

KEPT_NEGATIVES = 1 << 22
"""With data this small, negatives are kept from one validation to the next."""


class Ranges(NamedTuple):
    user: Indices
    first: Indices
    end: Indices

    def take(self, indices: Indices | slice) -> "Ranges":
        return Ranges(self.user[indices], self.first[indices], self.end[indices])


def make_query(user: Indices, history: Lists) -> Query:
    users, items, lengths = map(torch.from_numpy, (user, history.item, history.sizes))
    return Query(users, items, lengths, int(history.sizes.max()) if len(items) else 0)


def _ranges(catalogue: Catalogue, part: int, config: RecommendationConfig) -> Ranges:
    reads = config.kind.reads
    first, end = catalogue.start(part), catalogue.end(part)
    if reads == "sequence" and part == TRAIN:  # windows, cut from the latest row backwards
        stride = config.model.stride or config.model.history
        user, back = spans(np.zeros_like(end), -((first - end) // stride))
        ends = end[user] - back * stride
        return Ranges(user, np.maximum(first[user], ends - stride), ends)
    if config.labelled or reads == "sequence" or (reads == "user" and part == TRAIN):
        user, row = spans(first, end)
        return Ranges(user, row, row + 1)
    return Ranges(np.arange(catalogue.users), first, end).take(np.flatnonzero(end > first))


def example_of(part: int, config: RecommendationConfig) -> str:
    """Say what `_ranges` makes an example of."""
    if config.sequences and part == TRAIN:
        stride = config.model.stride or config.model.history
        return f"a run of up to {stride:,} interactions" if stride > 1 else "an interaction"
    single = config.labelled or config.sequences or (config.kind.reads == "user" and part == TRAIN)
    return "an interaction" if single else "a user"


class Examples(Dataset):
    def __init__(self, catalogue: Catalogue, part: int, config: RecommendationConfig) -> None:
        self.catalogue, self.part, self.config = catalogue, part, config
        self.kind = config.kind
        pairwise = self.kind.objective(config.model) in ("bpr", "pointwise")
        self.negatives = config.model.negatives if pairwise and not config.labelled else 0
        """For each target of the loss."""
        self.pooled = config.sequences and config.model.loss == "sampled_softmax"
        self._fixed: dict[tuple[bytes, int, bool], Indices] = {}

    @cached_property
    def ranges(self) -> Ranges:
        return _ranges(self.catalogue, self.part, self.config)

    def __len__(self) -> int:
        catalogue, part = self.catalogue, self.part
        if self.kind.reads == "user" and part == TRAIN:  # one for each row, which may be millions
            return int((catalogue.end(part) - catalogue.start(part)).sum())
        return len(self.ranges.user)

    def lengths(self) -> Indices | None:
        if self.kind.reads != "sequence":
            return None
        end = self.ranges.end - 1
        return end - self._window_start(self.ranges.user, end)

    def batch(self, indices: Indices, seeds: Seeds | None) -> "Batch | Selection":
        if seeds is None:
            return Selection(self, self.ranges.take(indices))
        order = indices.argsort()  # by user, which keeps the searches for negatives in the cache
        ranges = self.ranges.take(indices[order])
        owner, rows = spans(ranges.first, ranges.end)
        history, code = self.history(ranges.user, ranges.end - 1), owner
        if self.kind.reads == "sequence":
            code = history.sizes.cumsum()[owner] - (ranges.end[owner] - rows)
        drawn = None
        if self.negatives:
            own = seeds[order][owner] + (rows - ranges.first[owner]).astype(np.uint64)
            drawn = self._unseen.draw(ranges.user[owner], own, self.negatives)
        return Batch(make_query(ranges.user, history), self.targets(code, rows, drawn))

    def row_seeds(self, indices: Indices, seeds: Seeds) -> Seeds:
        return seeds[indices.argsort()]

    def targets(self, code: Indices, rows: Indices, negatives: Indices | None) -> Targets:
        items, labels = self.catalogue.item[rows].astype(np.int64)[:, None], self.catalogue.label
        return Targets(
            torch.from_numpy(code),
            torch.from_numpy(items if negatives is None else np.hstack([items, negatives])),
            None if labels is None else torch.from_numpy(labels[rows]),
        )

    def _window_start(self, user: Indices, end: Indices) -> Indices:
        return np.maximum(self.catalogue.start(CONTEXT)[user], end - self.config.model.history)

    def history(self, user: Indices, end: Indices) -> Lists:
        """Return what the model reads: the rows before `end`, or the user's training items."""
        catalogue = self.catalogue
        if self.kind.reads == "sequence":
            return catalogue.lists(self._window_start(user, end), end)
        if self.kind.reads == "set":
            return catalogue.lists(
                catalogue.start(TRAIN)[user], catalogue.end(TRAIN)[user]
            ).as_sets()
        return Lists.empty(len(user))

    def _sampler(self, seen: Lists, popular: bool) -> NegativeSampler:
        return NegativeSampler(
            seen, self.catalogue.items, self.catalogue.counts if popular else None
        )

    @cached_property
    def _unseen(self) -> NegativeSampler:
        """Held-out items can be drawn: to leave them out would tell training what they are."""
        seen = Lists(self.catalogue.users, *self.catalogue.graph())
        catalogue, popular = self.catalogue, self.config.model.sampling == "popular"
        if not popular and not catalogue.drawable.all():
            return NegativeSampler(seen, catalogue.items, catalogue.drawable * 1).tabulate()
        return self._sampler(seen, popular).tabulate()

    @cached_property
    def _pool_weights(self) -> tuple[Indices, Indices]:
        counts = self.catalogue.counts
        weights = counts + 1 if self.config.model.sampling == "popular" else np.ones_like(counts)
        weights *= self.catalogue.drawable
        return weights, weights.cumsum()

    def pool(self, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw a step's items for a sampled softmax with replacement, and their correction."""
        (weights, ends), count = self._pool_weights, self.config.model.negatives
        points = (stream(seed, 0, count) % np.uint64(ends[-1])).view(np.int64)
        items = np.searchsorted(ends, points, "right")
        expected = np.log(count * weights[items] / ends[-1]).astype(np.float32)
        return torch.from_numpy(items), torch.from_numpy(expected)

    def relevant(self, ranges: Ranges) -> Lists:
        return self.catalogue.lists(ranges.first, ranges.end).as_sets()

    def excluded(self, ranges: Ranges) -> Lists:
        """Return the items that may not be listed: the user's earlier ones, but never a target."""
        catalogue = self.catalogue
        if not self.config.eval.exclude_seen:
            return Lists.empty(len(ranges.user))
        seen = catalogue.lists(catalogue.start(CONTEXT)[ranges.user], ranges.first)
        if catalogue.repeats:
            return seen.where(~contains(self.relevant(ranges).keys(), seen.keys()))
        return seen

    def fixed_negatives(self, ranges: Ranges, count: int, popular: bool) -> Indices:
        """Draw for each target. The draws follow from `data.seed` and the target's row alone."""
        if len(self.catalogue.item) * count > KEPT_NEGATIVES:
            return self._draw_fixed(ranges, count, popular)
        if (key := (np.stack(ranges).tobytes(), count, popular)) not in self._fixed:
            self._fixed[key] = self._draw_fixed(ranges, count, popular)
        return self._fixed[key]

    def _draw_fixed(self, ranges: Ranges, count: int, popular: bool) -> Indices:
        catalogue, (owner, rows) = self.catalogue, spans(ranges.first, ranges.end)
        first = ranges.first
        if self.config.eval.exclude_seen:
            first = catalogue.start(CONTEXT)[ranges.user]
        sampler = self._sampler(catalogue.lists(first, ranges.end).as_sets(), popular)
        seed = np.uint64(derive_seed(self.config.data.seed, "negatives"))
        return sampler.draw(owner, spread(seed + rows.astype(np.uint64), 1)[:, 0], count)

    @cached_property
    def sampled(self) -> int:
        """The most negatives among which a target is ranked, or 0 for a ranking of all items."""
        if self.config.eval.mode not in ("auto", "given"):
            return self.config.eval.negatives
        return max(int(self.catalogue.given_counts(part).max(initial=0)) for part in (VAL, TEST))

    @cached_property
    def _has_given(self) -> bool:
        return not self.config.eval.negatives and len(self.catalogue.given_counts(self.part)) > 0

    def candidates(self, ranges: Ranges) -> Lists:
        """Return the targets with their negatives. A split that the data gives none draws them."""
        catalogue, own = self.catalogue, self.catalogue.lists(ranges.first, ranges.end)
        if self._has_given:
            assert catalogue.given is not None and catalogue.negatives is not None
            target, places = spans(*catalogue.given[spans(ranges.first, ranges.end)[1]].T)
            owner = np.append(own.owner, own.owner[target])
            return Lists(
                own.count, owner, np.append(own.item, catalogue.negatives[places])
            ).as_sets()
        drawn = self.fixed_negatives(ranges, self.sampled, self.config.eval.mode[:3] == "pop")
        items = np.column_stack([own.item, drawn])
        lists = Lists(own.count, own.owner.repeat(items.shape[1]), items.ravel())
        return lists.where(lists.item >= 0).as_sets()


@dataclass(frozen=True)
class Selection:
    """A batch for evaluation. Its tensors are made chunk by chunk, which bounds their memory."""

    examples: Examples
    ranges: Ranges
