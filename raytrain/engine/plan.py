"""Which examples each step sees, and every seed. Nothing here knows the clock or the rank."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from raytrain.config import Config, in_steps
from raytrain.task import Indices, Seeds


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into 63 bits."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _mix(keys: Seeds) -> Seeds:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014): a hash of each key."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def _stream(seed: int, start: int, count: int) -> Seeds:
    positions = np.arange(start, start + count, dtype=np.uint64)
    return _mix(positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed))


@dataclass(frozen=True)
class Slice:
    """The part of a batch that one forward pass takes."""

    indices: Indices
    seeds: Seeds
    dropout_seed: int


class Plan:
    """The batches of a whole run. Steps count from 1."""

    def __init__(self, config: Config, examples: int) -> None:
        train = config.train
        self.config = config
        self.examples = min(examples, train.overfit or examples)
        self.per_epoch = math.ceil(self.examples / train.batch_size)
        self.steps = train.steps or max(1, round(train.epochs * self.per_epoch))
        self.horizon = self.in_steps(config.optim.horizon or self.steps)
        self._order: tuple[int, Indices] | None = None

    def in_steps(self, interval: int | str) -> int:
        return in_steps(interval, self.per_epoch)

    def due(self, interval: int | str, step: int) -> bool:
        return step > 0 and step % self.in_steps(interval) == 0

    def batch(self, step: int) -> tuple[Indices, Seeds]:
        """Return a step's examples and their seeds. An epoch's last batch may be short."""
        epoch, number = divmod(step - 1, self.per_epoch)
        if self._order is None or self._order[0] != epoch:
            # Sorting hashes, unlike a NumPy generator, gives the same order in every release.
            keys = _stream(derive_seed(self.config.seed, "order", epoch), 0, self.examples)
            self._order = epoch, np.argsort(keys)
        start = number * self.config.train.batch_size
        indices = self._order[1][start : start + self.config.train.batch_size]
        position = epoch * self.examples + start
        return indices, _stream(derive_seed(self.config.seed, "example"), position, len(indices))

    def slices(self, step: int) -> list[Slice]:
        """Cut a step's batch into at most `train.micro_batches` slices, none empty."""
        indices, seeds = self.batch(step)
        count = min(self.config.train.micro_batches or 1, len(indices))
        parts = zip(np.array_split(indices, count), np.array_split(seeds, count), strict=True)
        return [
            Slice(*part, derive_seed(self.config.seed, "dropout", step, number))
            for number, part in enumerate(parts)
        ]
