"""Gaussian noise that follows each example's seed, as for a VAE or a diffusion model."""

import math

import torch
from torch import Tensor

from raytrain.nn.seeded import SeededLayer


class RandnLike(SeededLayer):
    """`torch.randn_like` as a layer, in eval mode too. The arguments are those of `Dropout`."""

    def __init__(self, *, dim: int = 0, flattened: bool = False) -> None:
        super().__init__()
        self.dim, self.flattened = dim, flattened

    def forward(self, like: Tensor, lengths: Tensor | None = None) -> Tensor:
        if not self.seeded:
            return torch.randn_like(like)
        # The odd multiples of 2⁻²⁴ between −1 and 1, all of which float32 has exactly.
        odd = (self.integers(like, lengths) >> 7) | 1
        uniform = odd.to(torch.promote_types(like.dtype, torch.float32)) * 2.0**-24
        return (uniform.erfinv() * math.sqrt(2)).to(like.dtype)
