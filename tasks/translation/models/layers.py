"""Dropout and cached attention, which both built-in models use."""

from collections.abc import Callable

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
        if not x.is_cpu:
            return functional.dropout(x, share)
        words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        return x * (draws >= self.dropped - 2**15).to(x.dtype).div_(1 - share)


class Cache:
    """Keys and values, as [2, rows, heads, positions, head width]."""

    pairs: Tensor | None = None

    def extend(self, new: Tensor) -> Tensor:
        self.pairs = new if self.pairs is None else torch.cat([self.pairs, new], 3)
        return self.pairs

    def select(self, rows: Tensor) -> None:
        if self.pairs is not None:
            self.pairs = self.pairs.index_select(1, rows)


class Attention(nn.Module):
    """Multi-head attention, with `activation` after each of its four projections."""

    def __init__(
        self,
        width: int,
        heads: int,
        head_width: int,
        activation: Callable[[Tensor], Tensor] = lambda x: x,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.activation, self.scale = heads, activation, scale
        self.query = nn.Linear(width, heads * head_width)
        self.key_value = nn.Linear(width, 2 * heads * head_width)
        self.out = nn.Linear(heads * head_width, width)

    def pairs(self, x: Tensor) -> Tensor:
        """Return the keys and values of `x`, in the shape that a `Cache` holds."""
        both = self.activation(self.key_value(x)).unflatten(2, (2, self.heads, -1))
        pairs: Tensor = both.permute(2, 0, 3, 1, 4)
        return pairs

    def forward(
        self, x: Tensor, pairs: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """`x` may have several rows for each of `pairs`: the beams of one sentence."""
        keys, values = pairs.unbind()
        queries = self.activation(self.query(x)).view(len(keys), -1, self.heads, keys.shape[3])
        mixed = functional.scaled_dot_product_attention(
            queries.transpose(1, 2),
            keys,
            values,
            None if mask is None else mask[:, None, None],
            is_causal=causal,
            scale=self.scale,
        )
        return self.activation(self.out(mixed.transpose(1, 2).reshape(*x.shape[:2], -1)))

    def to_past(self, x: Tensor, cache: Cache | None) -> Tensor:
        """Causal self-attention: over a whole target, or from one new position to the cache."""
        if cache is None:
            return self.forward(x, self.pairs(x), causal=True)
        return self.forward(x, cache.extend(self.pairs(x)))
