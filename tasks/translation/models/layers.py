"""Multi-head attention with a KV cache, which both built-in models use."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from raytrain.nn.linear import Linear

SHORT = 64
"""Positions in a tile of the memory-efficient attention. FlashAttention's have 128."""


def without_cudnn_attention(
    device: torch.device, longest: int | None = None
) -> AbstractContextManager[object]:
    """Leave out cuDNN's attention, which torch prefers on an H100. It plans anew for each shape.

    https://github.com/pytorch/pytorch/pull/155958
    Where the `longest` target is short, FlashAttention is left out too: it would be mostly padding.
    """
    others = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if longest is None or longest > SHORT:
        others.append(SDPBackend.FLASH_ATTENTION)
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


class KVCache:
    """Keys and values, as [2, rows, heads, positions, head width]."""

    keys_values: Tensor | None = None
    rows: Tensor | None = None
    """Those that are kept. They are picked when the cache grows, so that it is copied only once."""

    def extend(self, new: Tensor) -> Tensor:
        old, rows, self.rows = self.keys_values, self.rows, None
        if old is None or rows is None:
            self.keys_values = new if old is None else torch.cat([old, new], 3)
            return self.keys_values
        self.keys_values = new.new_empty(*new.shape[:3], old.shape[3] + 1, new.shape[4])
        torch.index_select(old, 1, rows, out=self.keys_values[:, :, :, :-1])
        self.keys_values[:, :, :, -1:] = new
        return self.keys_values

    def select(self, rows: Tensor) -> None:
        self.rows = rows if self.rows is None else self.rows[rows]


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
        self.query = Linear(width, heads * head_width)
        self.key_value = Linear(width, 2 * heads * head_width)
        self.out = Linear(heads * head_width, width)

    def keys_values(self, x: Tensor) -> Tensor:
        """Return the keys and values of `x`, in the shape that a `KVCache` holds."""
        both = self.activation(self.key_value(x)).unflatten(2, (2, self.heads, -1))
        keys_values: Tensor = both.permute(2, 0, 3, 1, 4)
        return keys_values

    def forward(
        self, x: Tensor, keys_values: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """`x` may have several rows for each of `keys_values`: the beams of one sentence."""
        keys, values = keys_values.unbind()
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

    def self_attend(self, x: Tensor, cache: KVCache | None) -> Tensor:
        """Causal self-attention: over a whole target, or from one new position to the cache."""
        if cache is None:
            return self.forward(x, self.keys_values(x), causal=True)
        return self.forward(x, cache.extend(self.keys_values(x)))
