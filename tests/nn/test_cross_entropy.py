"""The fused output layer and loss."""

import pytest
import torch
from torch.nn import functional

from raytrain.nn import cross_entropy


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_blockwise_loss_is_torch_s_cross_entropy(smoothing, monkeypatch):
    monkeypatch.setattr(cross_entropy, "BLOCK", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 6, dtype=torch.float64, requires_grad=True) for rows in (150, 11)]
    labels = torch.randint(11, (150,))
    ours = cross_entropy.tied_cross_entropy(*inputs, labels, smoothing)
    theirs = functional.cross_entropy(
        functional.linear(*inputs), labels, reduction="sum", label_smoothing=smoothing
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each, inputs) for each in (ours, theirs)))
