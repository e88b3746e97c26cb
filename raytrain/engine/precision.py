"""Precision beyond autocast: TF32, and recurrent layers under bf16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def _allows_tf32(backend: Any, by_default: bool) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # torch refuses to say, once `fp32_precision` has changed the default:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/backends/cuda/__init__.py#L159
        return not by_default


@contextmanager
def matmul_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Allow TF32 for tf32 alone. By default torch allows it in cuDNN, and not in cuBLAS."""
    if device.type != "cuda":
        yield
        return
    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = _allows_tf32(cublas, False), _allows_tf32(cudnn, True)
    cublas.allow_tf32 = cudnn.allow_tf32 = precision == "tf32"
    try:
        yield
    finally:
        cublas.allow_tf32, cudnn.allow_tf32 = before


def recurrent(layer: nn.Module, inputs: Tensor, *state: Any) -> Any:
    """Call an LSTM or its like, on a GPU outside autocast.

    Autocast runs cuDNN's in float16 even under bf16, where no loss scale guards the gradients.
    """
    if not (inputs.is_cuda and torch.is_autocast_enabled("cuda")):
        return layer(inputs, *state)
    with torch.autocast("cuda", enabled=torch.get_autocast_dtype("cuda") == torch.float16):
        return layer(inputs.float(), *state)
