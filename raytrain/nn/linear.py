"""Faster large matrix products on a CPU. On any other device these are torch's own.

torch takes MKL, which is the faster on Intel's processors, and uses AVX-512 on no others. oneDNN
uses it on all, and torch's compiler makes the same call:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_inductor/mkldnn_ir.py
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WORTHWHILE = 1 << 22
"""Multiplications from which oneDNN repays the cost of choosing a kernel for a shape."""


@cache
def _mkl_is_faster() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return "GenuineIntel" in file.read(200) and torch.backends.mkl.is_available()
    return False


@contextmanager
def without_onednn() -> Iterator[None]:
    """For torch's counter of operations, which does not know oneDNN's."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            linear(rows, weight.T).view(inputs.shape) if needs[0] else None,
            outer_sum(rows, inputs.reshape(len(rows), -1)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, through oneDNN where that is faster."""
    if (
        torch.compiler.is_compiling()
        or not (inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32)
        or inputs.numel() * len(weight) < WORTHWHILE
        or _mkl_is_faster()
        or torch.is_autocast_enabled("cpu")
        or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    ):
        return functional.linear(inputs, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a reference kernel for other strides
    result: Tensor = (_Linear.apply if torch.is_grad_enabled() else _onednn)(inputs, weight, bias)
    return result


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN copies its first operand, so that is the narrower one."""
    if left.shape[1] <= right.shape[1]:
        return linear(left.T, right.T)
    return linear(right.T, left.T).T


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
