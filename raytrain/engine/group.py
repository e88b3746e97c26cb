"""The ranks of a run, and what they do together. Every rank must make the same calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.monitor.stragglers import Stopwatch
from raytrain.runs.attempt import Heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class RankInfo:
    """A worker's place, as its launcher sees it."""

    rank: int
    device: torch.device
    store: dist.Store | None = None
    """Where the ranks meet. Needed for more than one."""
    notice: Callable[[], bool] = lambda: False
    """Whether a machine is about to be taken away. All ranks call it together."""
    node: str | None = None
    """Its machine, where the host's name is not enough."""
    backend: str | None = None
    """Absent: NCCL on GPUs and else gloo, and no process group for a single rank."""


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: torch.device
    heartbeat: Heartbeat
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    forced: bool = False
    """Whether a single rank has a process group too, as under torchrun."""

    @property
    def distributed(self) -> bool:
        return self.size > 1 or self.forced

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def begin_wait(self) -> None:
        """Mark a wait that the end of the next `waiting` block ends."""
        if self.distributed:
            self.heartbeat.waiting = True
            self.stopwatch.pause()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the others. An error leaves the mark, which shows whose fault it is."""
        self.begin_wait()
        yield
        self.stopwatch.resume()
        self.heartbeat.waiting = False
        self.heartbeat.moves += 1

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Start to sum a tensor over the ranks, in place. Returns the call that waits for it."""
        if not self.distributed:
            return lambda: None
        wait: Callable[[], object] = dist.all_reduce(tensor, async_op=True).wait
        return wait

    def interleave(self, own: Tensor, count: int) -> Tensor:
        """Return all `count` rows on every rank, where each has made `rows[rank::size]`."""
        if not self.distributed:
            return own
        padded = own.new_zeros(-(-count // self.size), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        with self.waiting():
            dist.all_gather(parts, padded)
        return torch.stack(parts, 1).flatten(0, 1)[:count]

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        box = [value]
        if self.distributed:
            with self.waiting():
                dist.broadcast_object_list(box)
        return box[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors rank 0's values, in place."""
        for tensor in tensors if self.distributed else ():
            if tensor.layout == torch.strided and tensor.numel():
                values = tensor.to(self.device).contiguous()
                with self.waiting():
                    dist.broadcast(values, 0)
                if values is not tensor:
                    tensor.copy_(values)

    def gather(self, value: T) -> list[T]:
        """Return all ranks' values on rank 0, and nothing elsewhere."""
        if not self.distributed:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank_zero else []
        with self.waiting():
            dist.gather_object(value, values or None)
        return values

    def seed(self, seed: int) -> None:
        # torch.manual_seed would visit every kind of device, at a cost that shows in a small step.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    # The earlier names, which stored task code uses.
    leader, share, pulse = is_rank_zero, broadcast, property(lambda self: self.heartbeat)
