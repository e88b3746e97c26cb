"""A faster product with a large weight matrix on a CPU, for any task's rankings and searches."""

import torch
from torch import Tensor
from torch.nn import functional

WORTHWHILE = 1 << 22
"""Multiplications from which oneDNN repays the cost of choosing a kernel for a shape."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, through oneDNN where a CPU needs no gradient of it.

    torch's own takes MKL, which uses AVX-512 only on Intel's processors. Its compiler makes the
    same call as this: https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_inductor/mkldnn_ir.py
    """
    if (
        torch.is_grad_enabled()
        or not (inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32)
        or inputs.numel() * len(weight) < WORTHWHILE
        or torch.is_autocast_enabled("cpu")
        or not torch.backends.mkldnn.is_available()
    ):
        return functional.linear(inputs, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result
