"""Dropout for any task's models, with masks that follow each example's seed."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.nn.fast_dropout import fast_dropout, in_16_bits
from raytrain.nn.seeded import SeededLayer


@lru_cache(maxsize=256)
def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    """torch converts a Python number in every call, which shows in a small model."""
    return torch.tensor(value, dtype=dtype, device="cpu")


class Dropout(nn.Dropout, SeededLayer):
    """`nn.Dropout` whose masks neither the workers, the micro-batches nor trailing padding change.

    `dim` is the input's axis of examples. With `flattened`, each example has equally many
    consecutive rows there. Outside a training step, and with `train.dropout_seed=micro_batch`, it
    draws from torch's generator: as `nn.Dropout` does, or with `fast` as `FastDropout` does.
    """

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        dim: int = 0,
        flattened: bool = False,
        fast: bool = False,
    ) -> None:
        super().__init__(p, inplace)
        self.dim, self.flattened, self.fast = dim, flattened, fast

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep `p` as whole numbers too: `torch.compile` would trace a float as a variable."""
        super().__setattr__(name, value)
        if name == "p":
            self._of_2_to_32, self._of_2_to_16 = round(value * 2**32), in_16_bits(value)

    def forward(self, input: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, the rows are packed: so many for the first example, and so on."""
        if not self.training or not (dropped := self._of_2_to_32):
            return input
        if not self.seeded:
            return fast_dropout(input, self._of_2_to_16) if self.fast else super().forward(input)
        draws, least = self.integers(input, lengths), min(dropped, 2**32 - 1) - 2**31
        scale = 2**32 / (2**32 - dropped) if dropped < 2**32 else 0.0
        if input.is_cpu and not torch.compiler.is_compiling():  # where torch is slow with bools
            kept = draws.ge_(_scalar(least, torch.int32)).type_as(input)
            factors = kept.mul_(_scalar(scale, input.dtype))
            return input.mul_(factors) if self.inplace else input * factors
        kept = draws >= least
        if self.inplace or torch.compiler.is_compiling():
            return (input.mul_(kept) if self.inplace else input * kept).mul_(scale)
        # Both products in one kernel, and likewise in the backward pass.
        result: Tensor = torch.ops.aten.native_dropout_backward.default(input, kept, scale)
        return result
