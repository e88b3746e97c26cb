"""The batch sampler for data that is fetched in row groups, which never lists an epoch's rows.

An epoch puts the row groups in a new order, shuffles the rows within windows of a few groups, and
cuts that sequence into lanes. Each lane fills the same places of every batch. So a micro-batch
stays with a few groups until they are used up, and a node fetches only those of its own lanes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from raytrain.config import Config
from raytrain.engine.group import Group
from raytrain.engine.plan import Plan, derive_seed, shuffled, spread
from raytrain.task import Dataset, Indices, Seeds

ROUNDS = 6


class Streamed(Dataset):
    """A split whose examples lie in row groups, each of which is fetched whole."""

    @property
    @abstractmethod
    def group_sizes(self) -> Indices:
        """How many examples each row group has, in the order of their indices."""

    @property
    @abstractmethod
    def mix(self) -> int:
        """How many row groups training draws from at a time."""

    @abstractmethod
    def read_ahead(self, indices: Indices) -> None:
        """Start to fetch examples that will be asked for later."""


class StreamingTask(ABC):
    """A task that may read Parquet files in S3 where they are."""

    @abstractmethod
    def streamed_settings(self, copies: Mapping[str, Path], split: str) -> Collection[str]:
        """Return the keys whose copy will do, although its Parquet files are only pointers."""


def permuted(places: Indices, sizes: Indices, keys: Seeds) -> Indices:
    """Return where each place goes in a shuffle of `range(size)` that its key picks.

    This is a Feistel network on the two digits of a place, repeated until it lands within the size.
    """
    sides = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    found, salts, left = places.astype(np.uint64), spread(keys, ROUNDS), np.arange(len(places))
    while len(left):
        side = sides[left]
        high, low = np.divmod(found[left], side)
        for salt in salts[left].T:
            high, low = low, (high + spread(low + salt, 1)[:, 0] % side) % side
        found[left] = high * side + low
        left = left[found[left].astype(np.int64) >= sizes[left]]
    return found.astype(np.int64)


def starts_of(sizes: Indices) -> Indices:
    """Return where each of some consecutive parts starts, and where the last one ends."""
    return np.append(0, np.cumsum(sizes))


def part_at(starts: Indices, places: Indices) -> Indices:
    return np.searchsorted(starts, places, side="right") - 1


class StreamedPlan(Plan):
    def __init__(self, config: Config, data: Streamed, per_epoch: int | None = None) -> None:
        super().__init__(config, len(data), per_epoch=per_epoch)
        self._data = data
        self._sizes, self._firsts = data.group_sizes, starts_of(data.group_sizes)
        size = config.train.batch_size
        lanes = min(data.mix, size)
        self._window = data.mix // lanes
        self._lane_edges = np.arange(lanes + 1) * size // lanes
        # A short batch takes evenly spaced places, so that its micro-batches keep to their lanes.
        self._whole, short = divmod(self.examples - self.dropped, size)
        self._short = (2 * np.arange(short) + 1) * size // max(1, 2 * short)
        self._lane_starts = self._lane_edges * self._whole
        self._lane_starts += np.searchsorted(self._short, self._lane_edges)
        self._groups = lru_cache(maxsize=2)(self._arrange_groups)  # reading ahead needs the next
        self._lead = max(1, round(self._sizes.mean() * data.mix / size / 4))
        """A quarter of the steps for which a row group is in use."""

    def _arrange_groups(self, epoch: int) -> tuple[Indices, Indices]:
        order = shuffled(derive_seed(self.config.seed, "row groups", epoch), len(self._sizes))
        return order, starts_of(self._sizes[order])

    def _positions(self, number: int) -> Indices:
        """Return where a batch's examples stand in the epoch's sequence."""
        edges, whole = self._lane_edges, number < self._whole
        places = np.arange(edges[-1]) if whole else self._short
        lanes = part_at(edges, places)
        within = np.arange(len(places)) - np.searchsorted(places, edges)[lanes]
        taken = number * np.diff(edges)[lanes] + within
        # Every other lane runs backwards, so two lanes need the group between them at one time.
        first, last = self._lane_starts[lanes], self._lane_starts[lanes + 1] - 1
        positions: Indices = np.where(lanes % 2, last - taken, first + taken)
        return positions

    def _indices(self, epoch: int, number: int) -> tuple[Indices, int]:
        (order, starts), positions = self._groups(epoch), self._positions(number)
        windows = part_at(starts, positions) // self._window * self._window
        first, end = starts[windows], starts[np.minimum(windows + self._window, len(order))]
        keys = windows.astype(np.uint64) + np.uint64(derive_seed(self.config.seed, "rows", epoch))
        positions = first + permuted(positions - first, end - first, keys)
        groups = part_at(starts, positions)
        indices = self._firsts[order[groups]] + positions - starts[groups]
        return indices, number * self.config.train.batch_size

    def read_ahead(self, step: int, group: Group) -> None:
        """Start to fetch what this rank will need some time after this step."""
        later = step + self._lead
        if later <= self.steps and (own := group.shard(self.micro_batches(later))):
            self._data.read_ahead(np.concatenate([each.indices for each in own]))


def plan_for(config: Config, data: Dataset, per_epoch: int | None = None) -> Plan:
    if isinstance(data, Streamed) and not config.train.overfit:
        return StreamedPlan(config, data, per_epoch)
    return Plan(config, len(data), data.lengths(), per_epoch)
