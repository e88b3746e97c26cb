"""`Shards`: a data set over Parquet files, whose row groups are fetched as they are needed."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raytrain.data.row_groups import RowGroups
from raytrain.data.shard_files import find
from raytrain.engine.streaming import starts_of
from raytrain.errors import UsageError, quote
from raytrain.storage import s3
from raytrain.storage.table_cache import TableCache

THREADS = 4
MAPPED_S = 0.25
"""How long a row group stays mapped. Once evicted, it takes room on the disk until it is not."""


@dataclass
class Opening:
    """What a task tells the `Shards` that it makes, and what it learns of them."""

    cache_bytes: float | None = None
    new: bool = False
    """Whether it is other data than the run's, for `raytrain evaluate --data`."""
    asked: list[Path] = field(default_factory=list)
    """The paths that they were given, even if they then failed."""


_OPENING: ContextVar[Opening] = ContextVar("opening")


@contextmanager
def opening(cache_gb: float | None, new: bool) -> Iterator[Opening]:
    token = _OPENING.set(made := Opening(cache_gb and cache_gb * 1e9, new))
    try:
        yield made
    finally:
        _OPENING.reset(token)


@cache
def _background(process: int) -> tuple[ThreadPoolExecutor, dict[str, Future[None]]]:
    """Return the threads that read ahead, of which a fork needs its own, and what they work on."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="read-ahead"), {}


class Shards(torch.utils.data.Dataset[Any]):
    """The rows of Parquet files, as dicts. They may be larger than the memory and the disk.

    `path` is a file, a folder, a glob or a list of these, on a disk or in S3. `split` picks that
    split's files by their names. `transform` makes an example of a row, with the global generators
    seeded. `mix` is how many row groups training draws from at a time.
    """

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        split: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        mix: int | None = None,
    ) -> None:
        if not path:
            raise UsageError("Shards was given no path. Is data.path set?")
        given = [path] if isinstance(path, str | Path) else list(path)
        places = [_place(each) for each in given]
        (context := _OPENING.get(Opening())).asked += places
        if mix is not None and not (isinstance(mix, int) and mix > 0):
            raise UsageError(f"Shards: mix is a number of row groups, and not {quote(mix)}.")
        self.transform, self.mix = transform, mix
        found = (file for each in places for file in find(each, split, context.new))
        self.files = list(dict.fromkeys(found))
        """On this machine. One in S3 is a pointer here."""
        self._starts = np.zeros(1, np.int64)
        if self.files:
            self.groups = RowGroups(self.files, [columns] if isinstance(columns, str) else columns)
            self._starts = starts_of(self.groups.rows)
        self.cache = TableCache(context.cache_bytes)
        self.largest = 0
        """Bytes of the largest row group that this process has read."""
        self._mapped: dict[int, pa.Table] = {}
        self._mapped_until = 0.0

    @property
    def schema(self) -> pa.Schema:
        """Of the chosen columns, with the first file's metadata."""
        return self.groups.schema

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> Any:
        number = range(len(self))[index(number)]
        group = int(self._starts.searchsorted(number, side="right")) - 1
        [row] = self._table(group).slice(number - self._starts[group], 1).to_pylist()
        return self.transform(row) if self.transform else row

    def _get(self, group: int) -> pa.Table:
        name, what = self.groups.name(group), self.groups.describe(group)
        return self.cache.get(name, partial(self.groups.read, group), what)

    def _table(self, group: int) -> pa.Table:
        if time.monotonic() > self._mapped_until:
            self._mapped, self._mapped_until = {}, time.monotonic() + MAPPED_S
        if (table := self._mapped.get(group)) is None:
            self._mapped[group] = table = self._get(group)
            self.largest = max(self.largest, table.nbytes)
        else:
            self.cache.touch(self.groups.name(group))
        return table

    def _fetch(self, group: int) -> None:
        self._get(group)

    def _missing(self, groups: Iterable[int]) -> list[int]:
        return [group for group in groups if not self.cache.touch(self.groups.name(group))]

    def fetch(self, groups: Iterable[int]) -> None:
        """Bring row groups into the cache, several at a time."""
        if missing := self._missing(groups):
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(self._fetch, missing))

    def read_ahead(self, groups: Iterable[int]) -> None:
        """Start to fetch row groups. An error is dropped, and comes again when they are needed."""
        pool, pending = _background(os.getpid())
        for name in [name for name, future in pending.items() if future.done()]:
            del pending[name]
        for group in self._missing(groups):
            if (name := self.groups.name(group)) not in pending:
                pending[name] = pool.submit(self._fetch, group)


def _place(given: str | Path) -> Path:
    try:
        path = s3.parse(str(given))
    except ValueError as error:
        raise UsageError(f"Shards: {error}.") from None
    return path if isinstance(path, s3.S3Path) else path.expanduser().absolute()
