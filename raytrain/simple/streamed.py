"""`Shards` as a split: holding out some of its rows, fetching them, and telling the user of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset

from raytrain.data.files import missing_shards
from raytrain.data.shard_files import parquet_files
from raytrain.data.usage import some
from raytrain.engine.plan import derive_seed, shuffled
from raytrain.engine.streaming import Streamed, part_at, permuted, starts_of
from raytrain.simple.examples import Collated, Examples
from raytrain.simple.shards import Shards
from raytrain.storage import cache, disk, download, patterns
from raytrain.storage.table_cache import KEPT
from raytrain.task import Indices, Seeds

LEAST_MIX, MOST_MIX, MIX_BYTES = 4, 64, 4e9
MANY_HELD_OUT = 1_000_000


def shards_in(source: Any) -> list[Shards]:
    """Return the `Shards` of which a data set consists, or none if it has anything else."""
    if type(source) is ConcatDataset:
        parts = [shards_in(each) for each in source.datasets if len(each)]  # type: ignore[arg-type]
        return [each for part in parts for each in part] if all(parts) else []
    return [source] if isinstance(source, Shards) else []


def examples_of(
    source: Any, split: str, collate: Callable[[list[Any]], Any], seed: int
) -> Examples:
    return (StreamedExamples if shards_in(source) else Examples)(source, split, collate, seed)


@dataclass(frozen=True)
class StreamedExamples(Examples, Streamed):
    spans: tuple[Indices, Indices] | None = None
    """If some rows are held out: where this part starts and ends in each group's shuffled rows."""

    @cached_property
    def shards(self) -> list[Shards]:
        return shards_in(self.source)

    @cached_property
    def _rows(self) -> Indices:
        """Of each row group, counted through all the shards."""
        return np.concatenate([each.groups.rows for each in self.shards])

    @cached_property
    def _firsts(self) -> Indices:
        return starts_of(self._rows)

    @cached_property
    def _spans(self) -> tuple[Indices, Indices]:
        return self.spans or (np.zeros_like(self._rows), self._rows)

    @cached_property
    def _groups(self) -> Indices:
        """Those in which this part has rows."""
        return np.flatnonzero(self._spans[1] - self._spans[0])

    @cached_property
    def group_sizes(self) -> Indices:
        return (self._spans[1] - self._spans[0])[self._groups]

    @cached_property
    def _starts(self) -> Indices:
        return starts_of(self.group_sizes)

    @cached_property
    def mix(self) -> int:
        """By default a power of two, as most worker counts are, and a small part of the data."""
        if asked := [each.mix for each in self.shards if each.mix]:
            return min(max(asked), len(self._rows))
        total = sum(int(each.groups.encoded_bytes.sum()) for each in self.shards)
        most = min(MOST_MIX, len(self._rows) / 8, MIX_BYTES * len(self._rows) / max(1, total))
        return min(1 << max(LEAST_MIX, int(most)).bit_length() - 1, len(self._rows))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def numbers_of(self, indices: Indices) -> Indices:
        places = part_at(self._starts, indices)
        groups, within = self._groups[places], indices - self._starts[places]
        if len(at := np.flatnonzero(self.group_sizes[places] < self._rows[groups])):
            divided = groups[at]
            keys = divided.astype(np.uint64) + np.uint64(derive_seed(self.seed, "held-out rows"))
            within[at] = permuted(self._spans[0][divided] + within[at], self._rows[divided], keys)
        return self._firsts[groups] + within

    def divided(self, held: Mapping[str, slice]) -> dict[str, Self]:
        """A held-out split takes random rows from few row groups, but from at least `mix`."""
        order = shuffled(derive_seed(self.seed, "held out"), len(self._rows))
        taken, parts = np.zeros_like(self._rows), {}
        for name, part in held.items():
            groups, size = order[(taken < self._rows)[order]], part.stop - part.start
            ends = np.cumsum((self._rows - taken)[groups])
            ends = ends[: max(self.mix, int(np.searchsorted(ends, size)) + 1)].astype(object)
            before, taken = taken, taken.copy()
            taken[groups[: len(ends)]] += np.diff(ends * size // ends[-1], prepend=0).astype(
                np.int64
            )
            parts[name] = replace(self, spans=(before, taken))
        return parts | {"train": replace(self, spans=(taken, self._rows))}

    def probed(self, count: int) -> Indices:
        """They are of one row group. `identity` covers the others."""
        return np.unique(np.linspace(0, self.group_sizes[0] - 1, count).astype(np.int64))

    def identity(self) -> object:
        return len(self), self.mix, cache.digest([each.groups.digest for each in self.shards])

    def _by_shards(self, places: Indices) -> Iterator[tuple[Shards, list[int]]]:
        groups = self._groups[np.unique(places)]
        for each in self.shards:
            yield each, groups[(groups >= 0) & (groups < len(each.groups.rows))].tolist()
            groups = groups - len(each.groups.rows)

    def holds(self) -> int:
        """Return how many row groups the cache holds, going by those that have been read."""
        largest = max(each.largest for each in self.shards)
        return int(self.shards[0].cache.limit * KEPT / largest) if largest else 0

    def read_ahead(self, indices: Indices) -> None:
        if self.holds() >= 2 * self.mix:  # or they would evict those that are in use
            for each, groups in self._by_shards(part_at(self._starts, indices)):
                each.read_ahead(groups)

    def batch(self, indices: Indices, seeds: Seeds | None) -> Collated:
        for each, groups in self._by_shards(part_at(self._starts, indices)):
            each.fetch(groups)
        if seeds is None:  # an evaluation goes on in order
            last = part_at(self._starts, indices[-1:])
            self.read_ahead(np.minimum(indices[-1] + self.group_sizes[last] // 2, len(self) - 1))
        return super().batch(indices, seeds)


def _streamed(splits: Mapping[str, Examples]) -> dict[str, StreamedExamples]:
    return {name: each for name, each in splits.items() if isinstance(each, StreamedExamples)}


def identities(splits: Mapping[str, Examples]) -> dict[str, str]:
    return {name: cache.digest(each.identity()) for name, each in _streamed(splits).items()}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def notes_on(splits: Mapping[str, Examples], path: Path | None) -> Iterator[str]:
    """Tell which files and columns each split has, and name the other Parquet files at `path`."""
    streamed = _streamed(splits)
    for origin, data in {each.origin: each for each in streamed.values()}.items():
        for each in data.shards:
            files, unused = each.groups.files, each.groups.unused
            yield (
                f"dataset({origin!r}) streams {disk.size(sum(file.size for file in files))} in "
                f"{_count(len(each.groups.rows), 'row group')} from {files[0].path}"
                + f" and {_count(len(files) - 1, 'more file')}" * (len(files) > 1)
                + f". Columns: {some(each.schema.names)}."
                + f" Not used: {some(unused)}." * bool(unused)
            )
    if (train := streamed.get("train")) is not None:
        yield (
            f"Training draws from {_count(train.mix, 'row group')} at a time, through a cache of "
            f"{disk.size(train.shards[0].cache.limit)} on each node."
        )
    if path and streamed and len(streamed) == len(splits):
        used = {f.resolve() for data in streamed.values() for s in data.shards for f in s.files}
        root, found = patterns.folder_of(path), parquet_files(path)
        if left := [str(f.relative_to(root)) for f in found if f.resolve() not in used]:
            yield f"Parquet files in {root} that are not used: {some(left, 6)}."


def warnings_on(splits: Mapping[str, Examples]) -> Iterator[str]:
    """Call it after an example of each split has been loaded."""
    streamed = _streamed(splits)
    for data in {each.origin: each for each in streamed.values()}.values():
        for each in data.shards:
            yield from missing_shards([file.path for file in each.groups.files])
            if download.is_whole_copy(each.files[0]):
                yield (
                    f"The files of dataset({data.origin!r}) were downloaded whole. They are "
                    "streamed if dataset('train') makes a Shards before it opens any Parquet file."
                )
    if (train := streamed.get("train")) is None:
        return
    if train.holds() < train.mix:
        yield (
            f"The cache holds {_count(train.holds(), 'row group')}, and training draws from "
            f"{train.mix} at a time. A node that needs more than it holds fetches them again for "
            "each batch. Raise train.shard_cache_gb, or lower Shards(mix=…)."
        )
    columns = [name for each in train.shards for name in each.groups.sorted_by()]
    if columns and train.mix < len(train.group_sizes):
        yield (
            f"Most row groups have a single value of {some(columns)}, so batches and held-out rows "
            f"have few of its values. Shuffle the rows as you write them, or raise Shards(mix=…)."
        )
    for name in ("val", "test"):
        if name in streamed and streamed[name].spans and len(streamed[name]) > MANY_HELD_OUT:
            yield f"An evaluation reads {len(streamed[name]):,} {name} rows. Lower data.{name}."


def wrapped_warning(train: Examples) -> list[str]:
    """For a training set in whose making there was a `Shards`."""
    if isinstance(train, StreamedExamples) or isinstance(train.source, list | tuple):
        return []
    return [
        f"The training set is a {type(train.source).__name__}. If it reads from a Shards, each "
        "example may fetch a whole row group. Return the Shards itself, with a `transform`."
    ]
