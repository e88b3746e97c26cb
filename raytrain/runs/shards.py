"""A tensor that a checkpoint holds in shards: ranges of its rows, one in each shard's folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor


def rows_of(total: int, index: int, count: int) -> slice:
    """As `torch.chunk` cuts them, so the last shards may be short or empty."""
    size = -(-total // count)
    return slice(min(total, index * size), min(total, (index + 1) * size))


@dataclass(frozen=True)
class Sharded:
    shape: tuple[int, ...]
    count: int
    read: Callable[[int], Tensor]
    """Gives a shard's rows, by its index."""

    def __getitem__(self, rows: slice) -> Tensor:
        """Only the shards that have these rows are read."""
        import torch

        spans = {index: rows_of(self.shape[0], index, self.count) for index in range(self.count)}
        pieces = [
            self.read(index)[max(0, rows.start - span.start) : rows.stop - span.start]
            for index, span in spans.items()
            if max(span.start, rows.start) < min(span.stop, rows.stop)
        ] or [self.read(self.count - 1)[:0]]
        return torch.cat(pieces) if pieces[1:] else pieces[0]


Stored: TypeAlias = "Tensor | Sharded"


def whole(stored: Stored) -> Tensor:
    return stored[0 : stored.shape[0]] if isinstance(stored, Sharded) else stored
