"""Keeping the ranks of a sharded model in step: a block's weights are gathered by them all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from raytrain.engine.group import Group
from raytrain.errors import UsageError

UNEVEN = (
    "Under train.strategy=fsdp and hsdp, every micro-batch must call the same blocks in the same "
    "order. Let the task's `blocks` return larger parts, within which a call may vary."
)


class Lockstep:
    """In training it checks that the ranks call the same blocks. In an evaluation they need not.

    There, each rank says which block it wants, and all gather the earliest of those. A rank that is
    ahead waits and helps, and so does one that has finished.
    """

    def __init__(self, group: Group, blocks: Mapping[str, Any]) -> None:
        self.group, self._names, self._blocks = group, [*blocks, "none"], list(blocks.values())
        self.trace = 0
        """A hash of the blocks that were called, in their order."""
        self._mode: Literal["free", "compare", "serve"] = "free"
        for number, block in enumerate(self._blocks):
            block.register_forward_pre_hook(partial(self._before, number), prepend=True)

    def _before(self, number: int, *_: object) -> None:
        self.trace = (self.trace * 1_000_003 + number + 1) % (2**40 - 87)
        if self._mode == "compare":
            first, last = self._wanted(number)
            if first != last:
                calls = f"One worker calls {self._names[first]}, and another {self._names[last]}."
                raise UsageError(f"{calls} {UNEVEN}")
        while self._mode == "serve" and (first := self._wanted(number)[0]) != number:
            self._blocks[first].unshard()
            self._blocks[first].reshard()

    def _wanted(self, own: int) -> tuple[int, int]:
        """Return the lowest and the highest number of any rank."""
        both = torch.tensor([own, -own], device=self.group.device)
        with self.group.waiting():
            dist.all_reduce(both, dist.ReduceOp.MIN)
            first, last = both.tolist()
        return first, -last

    @contextmanager
    def forward(self, mode: Literal["free", "compare", "serve"]) -> Iterator[None]:
        """`compare` and `serve` wait for the device at each block."""
        self._mode = mode
        try:
            yield
            self._before(len(self._blocks))
        finally:
            self._mode = "free"
