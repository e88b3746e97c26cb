"""A dropout that draws from torch's generator, and on a CPU is faster than torch's own."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class FastDropout(nn.Module):
    """It takes any shape, and its masks depend on the micro-batches."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.dropped = in_16_bits(share)

    def forward(self, x: Tensor) -> Tensor:
        return fast_dropout(x, self.dropped) if self.training else x


def in_16_bits(share: float) -> int:
    return min(round(share * 2**16), 2**16 - 1)


def fast_dropout(x: Tensor, dropped: int) -> Tensor:
    """On a CPU, draws four 16-bit numbers at once: torch's own draw costs several times as much."""
    if not dropped:
        return x
    share = dropped / 2**16
    if not x.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(x, share)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    kept = draws.ge_(dropped - 2**15)  # in place: torch is slow to make and convert bools
    return x * kept.to(x.dtype).div_(1 - share)
