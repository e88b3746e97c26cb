"""A faster dropout, for any task's models."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Dropout(nn.Module):
    """On a CPU, draws four 16-bit numbers at once: torch's own draw costs several times as much."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.dropped = min(round(share * 2**16), 2**16 - 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.dropped:
            return x
        share = self.dropped / 2**16
        if not x.is_cpu or torch.compiler.is_compiling():
            return functional.dropout(x, share)
        words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        kept = draws.ge_(self.dropped - 2**15)  # in place: torch is slow to make and convert bools
        return x * kept.to(x.dtype).div_(1 - share)
