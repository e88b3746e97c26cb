"""Interpolation as matrix products, whose gradients are deterministic on CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SEPARABLE = ("bilinear", "bicubic")


def _resized(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Each axis is resized by a linear map, which torch's own resizing of an identity gives."""
    for axis in (0, 1):
        side = input.shape[2 + axis]
        name, both, same = ("size", size, side) if size else ("scale_factor", scale_factor, 1.0)
        own = both[axis] if isinstance(both, list | tuple) else both
        identity = torch.eye(side, dtype=input.dtype, device=input.device)[None, None]
        options[name] = same, own
        shares = functional.interpolate(identity, **options)[0, 0]
        with torch.autocast(input.device.type, enabled=False):
            input = (input.movedim(2 + axis, -1) @ shares).movedim(-1, 2 + axis)
    return input


class DeterministicInterpolate(TorchFunctionMode):
    """Within it, `interpolate` can be trained through, as a ViT's position embeddings need.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/__init__.py#L1448
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        separable = func is functional.interpolate and kwargs.get("mode") in SEPARABLE
        return (_resized if separable and args[0].requires_grad else func)(*args, **kwargs)
