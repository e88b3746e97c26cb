"""Fused output layer and cross-entropy, which are half of a small model's work on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.nn.linear import linear, outer_sum

BLOCK = 1 << 20
"""Logits in a block: few enough to stay in the processor's cache."""


class _FusedCrossEntropy(torch.autograd.Function):
    """Takes the loss and both gradients from each block of logits, and keeps no block."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, labels: Tensor, smoothing: float
    ) -> Tensor:
        # The loss is logsumexp(logits) less the logits' mean under the smoothed target. That mean
        # is linear in the weights, so it needs no logits.
        wanted = (1 - smoothing) * weight[labels] + smoothing * weight.mean(0)
        grad_features = -wanted
        grad_weight = (features.sum(0) * (-smoothing / len(weight))).repeat(len(weight), 1)
        grad_weight.index_add_(0, labels, features, alpha=smoothing - 1)
        losses = -(features * wanted).sum(1)
        rows = max(64, BLOCK // len(weight))
        for start in range(0, len(features), rows):
            block = slice(start, start + rows)
            logits = linear(features[block], weight)
            top = logits.amax(1, keepdim=True)
            # The floor keeps out denormal numbers, which slow some processors a hundredfold.
            odds = logits.sub_(top).clamp_min_(-60).exp_()
            total = odds.sum(1, keepdim=True)
            losses[block] += (top + total.log())[:, 0]
            grad_features[block] += linear(odds, weight.T) / total
            grad_weight += outer_sum(odds, features[block] / total)
        ctx.save_for_backward(grad_features, grad_weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_features, grad_weight = ctx.saved_tensors
        return gradient * grad_features, gradient * grad_weight, None, None


def tied_cross_entropy(
    features: Tensor, weight: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """Return the summed, label-smoothed cross-entropy of `features @ weight.T`."""
    # Compiled, the loop over blocks would be traced anew for each number of labels.
    if features.is_cpu and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()):
        total: Tensor = _FusedCrossEntropy.apply(features, weight, labels, smoothing)  # type: ignore[no-untyped-call]
        return total
    logits = functional.linear(features, weight)
    return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
