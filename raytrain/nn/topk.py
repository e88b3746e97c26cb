"""A faster `topk` of wide rows on a CPU, for any task's rankings and searches."""

import math

import torch
from torch import Tensor

LANES = 64
"""A CPU takes the maxima of this many columns at once, and those of a remainder one by one."""


def topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k best scores and their columns. Only its k best groups can hold them."""
    width = scores.shape[1]
    groups = LANES * max(1, round(math.sqrt(width * k) / LANES))
    if (size := width // groups) < 4 or groups < k or not scores.is_cpu:
        return scores.topk(k)
    best = scores[:, : size * groups].unflatten(1, (size, groups)).amax(1).topk(k, sorted=False)
    members = best.indices[:, :, None] + groups * torch.arange(size, device=scores.device)
    rest = torch.arange(size * groups, width, device=scores.device).expand(len(scores), -1)
    columns = torch.cat([members.flatten(1), rest], 1)
    values, places = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, places)
