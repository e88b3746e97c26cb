"""The batch sampler: each step's examples and seeds. Nothing here knows the clock or the rank."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raytrain.config import Config, in_steps
from raytrain.task import Indices, Seeds


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into 63 bits."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _mix(keys: Seeds) -> Seeds:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014): hash each key, in place."""
    keys ^= keys >> 30
    keys *= 0xBF58476D1CE4E5B9
    keys ^= keys >> 27
    keys *= 0x94D049BB133111EB
    keys ^= keys >> 31
    return keys


def stream(seed: int, start: int, count: int) -> Seeds:
    """Return `count` hashes of a seed's sequence, from position `start`."""
    positions = np.arange(start, start + count, dtype=np.uint64)
    return _mix(positions * 0x9E3779B97F4A7C15 + np.uint64(seed))


@dataclass(frozen=True)
class MicroBatch:
    """The part of a batch that one forward pass takes."""

    indices: Indices
    seeds: Seeds
    dropout_seed: int


@lru_cache(maxsize=8)
def _salts(count: int) -> Seeds:
    return stream(0, 1, count)


def spread(seeds: Seeds, count: int) -> Seeds:
    """Return `count` hashes of each seed, along a new last axis."""
    return _mix(seeds[..., None] + _salts(count))


def shuffled(seed: int, count: int) -> Indices:
    """Sorting hashes, unlike a NumPy generator, gives the same order in every release."""
    return np.argsort(stream(seed, 0, count))


def _token_edges(lengths: NDArray[np.integer], limit: int) -> Indices:
    """Cut the sorted lengths into batches whose size times longest length is within the limit."""
    edges, end = [0], 0
    values, counts = np.unique(lengths, return_counts=True)
    for length, count in zip(values.tolist(), counts.tolist(), strict=True):
        start, end, size = end, end + count, max(1, limit // max(1, length))
        if start - edges[-1] >= size:
            edges.append(start)
        edges += range(edges[-1] + size, end, size)
    return np.array([*edges, end])


def micro_batch_edges(examples: int, micro_batches: int) -> list[int]:
    """Return where a batch is cut into at most so many micro-batches, none empty."""
    size, longer = divmod(examples, count := min(micro_batches, examples))
    return [number * size + min(number, longer) for number in range(count + 1)]


class Plan:
    """The batches of a whole run. Steps count from 1.

    With `lengths`, each epoch sorts the examples by length, in a new order among equals, and takes
    the batches in a new order. Where they are cut depends on the lengths alone, so all epochs have
    the same number of steps. `per_epoch` gives that number to a plan that is only used to count.
    """

    def __init__(
        self,
        config: Config,
        examples: int,
        lengths: NDArray[np.integer] | None = None,
        per_epoch: int | None = None,
    ) -> None:
        train = config.train
        self.config = config
        self.examples = min(examples, train.overfit or examples)
        self._lengths = None if lengths is None else lengths[: self.examples]
        self.dropped = 0
        """Examples that each epoch leaves out: the last of its order."""
        self._edges: Indices | range
        """Where each batch starts, and where the last ends, unless that is short."""
        if train.batch_tokens and self._lengths is not None:
            self._edges = _token_edges(self._lengths, train.batch_tokens)
        else:
            if train.drop_last and self.examples > train.batch_size:
                self.dropped = self.examples % train.batch_size
            used = self.examples - self.dropped
            self._edges = range(0, used + train.batch_size, train.batch_size)
        self.per_epoch = per_epoch or len(self._edges) - 1
        by_epochs = max(1, round(train.epochs * self.per_epoch))
        self.steps = by_epochs if train.steps is None else train.steps
        self.horizon = self.in_steps(config.optim.horizon or self.steps)
        self._epoch: tuple[int, Indices, Indices] | None = None

    def in_steps(self, interval: int | str) -> int:
        return in_steps(interval, self.per_epoch)

    def due(self, interval: int | str, step: int) -> bool:
        return step > 0 and step % self.in_steps(interval) == 0

    def _arrange(self, epoch: int) -> tuple[int, Indices, Indices]:
        """Return the epoch, its order of examples, and the order in which it takes the batches."""
        seed, batches = self.config.seed, len(self._edges) - 1
        order = shuffled(derive_seed(seed, "order", epoch), self.examples)
        order = order[: self.examples - self.dropped]
        if self._lengths is None:
            return epoch, order, np.arange(batches)
        order = order[np.argsort(self._lengths[order], kind="stable")]
        return epoch, order, shuffled(derive_seed(seed, "batches", epoch), batches)

    def _indices(self, epoch: int, number: int) -> tuple[Indices, int]:
        """Return the examples of an epoch's batch, and where they start in its order."""
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = None  # so that two orders are never in memory at once
            self._epoch = self._arrange(epoch)
        _, order, batches = self._epoch
        start, end = map(int, self._edges[batches[number] : batches[number] + 2])
        return order[start:end], start

    def batch(self, step: int) -> tuple[Indices, Seeds]:
        """Return a step's examples and their seeds. One batch of an epoch may be short."""
        epoch, number = divmod(step - 1, len(self._edges) - 1)
        indices, start = self._indices(epoch, number)
        position = epoch * self.examples + start
        return indices, stream(derive_seed(self.config.seed, "example"), position, len(indices))

    def micro_batches(self, step: int) -> list[MicroBatch]:
        """Cut a step's batch into at most `train.micro_batches`, none empty. See `Group.shard`."""
        indices, seeds = self.batch(step)
        edges = micro_batch_edges(len(indices), self.config.train.micro_batches or 1)
        return [
            MicroBatch(
                indices[a:b], seeds[a:b], derive_seed(self.config.seed, "dropout", step, number)
            )
            for number, (a, b) in enumerate(pairwise(edges))
        ]

    slices = micro_batches  # the earlier name, which stored task code uses
