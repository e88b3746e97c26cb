"""The process group of a run, and its collectives. Every rank must make the same calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.engine.loading import to_device, to_host
from raytrain.engine.monitor.stragglers import Stopwatch
from raytrain.runs.attempt import Heartbeat, Phase

T = TypeVar("T")
JOINED_AT_MOST = 1 << 16
"""Elements of the largest tensor that is cheaper to copy than a second collective is to make."""


@dataclass(frozen=True)
class RankInfo:
    """A worker's place, as its launcher sees it."""

    rank: int
    device: torch.device
    store: dist.Store | None = None
    """Where the ranks meet. Needed for more than one."""
    preempted: Callable[[], bool] = lambda: False
    """Whether a machine is about to be taken away. All ranks call it together."""
    node: str | None = None
    """Its machine, where the host's name is not enough."""
    backend: str | None = None
    """Absent: NCCL on GPUs and else gloo, and no process group for a single rank."""


@dataclass(eq=False)
class Group:
    rank: int
    size: int
    device: torch.device
    heartbeat: Heartbeat = None  # type: ignore[assignment]
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    forced: bool = False
    """Whether a single rank has a process group too, as under torchrun."""
    pulse: Any = None
    """The earlier name of `heartbeat`, which stored task code uses. One of them must be given."""
    publish: Callable[[], None] | None = None
    """Writes the heartbeat at once, where the phase must be known if the rank is killed."""

    def __post_init__(self) -> None:
        self.heartbeat = self.pulse = self.heartbeat or self.pulse
        self.data_rank, self.data_size = self.rank, self.size
        """The place among the ranks that get different data, which today all do."""
        self._deferred: Tensor | None = None

    @property
    def distributed(self) -> bool:
        return self.size > 1 or self.forced

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def enter(self, phase: Phase) -> None:
        before, self.heartbeat.phase = self.heartbeat.phase, phase
        if self.publish and phase != before:
            self.publish()

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's part, by its data-parallel rank."""
        return items[self.data_rank :: self.data_size]

    def to_device(self, batch: Any, precision: str) -> Any:
        """Move a batch here for a pass. Each counts as progress, so a long step is no hang."""
        self.heartbeat.moves += 1
        return to_device(batch, self.device, precision)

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
        rows, self._deferred = self._deferred, None
        parts = [tensor] if rows is None else [tensor, rows]
        if rows is not None and tensor.dtype == rows.dtype and tensor.numel() <= JOINED_AT_MOST:
            parts = [torch.cat([tensor.flatten(), rows])]
        pending = [dist.all_reduce(each, async_op=True) for each in parts]

        def wait() -> None:
            for each in pending:
                each.wait()
            if parts[0] is not tensor:
                tensor.copy_(parts[0][: tensor.numel()].view(tensor.shape))
            if rows is not None:
                self._arrived = to_host([parts[-1][-len(rows) :]])

        return wait

    def deferred_all_gather(self, own: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Return the call that gives every rank's numbers. One may be open at a time.

        A collective costs a tenth of a small step, whatever its size. So they travel with the next
        `start_sum`, and reach the host before the wait that follows it. Without one, they go alone.
        """
        if not self.distributed:
            return lambda: [list(own)]
        rows = [x if rank == self.rank else 0.0 for rank in range(self.size) for x in own]
        self._deferred = torch.tensor(rows, dtype=torch.float64).to(self.device, non_blocking=True)

        def receive() -> list[list[float]]:
            with self.waiting():
                if self._deferred is not None:
                    self.start_sum(self._deferred.new_empty(0))()
                return self._arrived()[0].view(self.size, -1).tolist()

        return receive

    def _all_gather(self, own: Tensor, length: int) -> list[Tensor]:
        """Return every rank's rows, padded with zeros to this length."""
        padded = own.new_zeros(length, *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        if padded.numel():
            with self.waiting():
                dist.all_gather(parts, padded)
        return parts

    def interleave(self, own: Tensor, count: int) -> Tensor:
        """Return all `count` rows on every rank, where each has made `rows[rank::size]`."""
        if not self.distributed:
            return own
        return torch.stack(self._all_gather(own, -(-count // self.size)), 1).flatten(0, 1)[:count]

    def concatenate(self, own: Tensor) -> Tensor:
        """Return the rows of all ranks, in their order. Each may have any number."""
        counts = self.interleave(torch.tensor([len(own)], device=self.device), self.size).tolist()
        parts = self._all_gather(own, max(counts)) if self.distributed else [own]
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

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
        # torch.manual_seed would visit every kind of device, at a cost that shows in a small step:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/random.py#L62
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    leader, share = is_rank_zero, broadcast  # the earlier names, which stored task code uses
