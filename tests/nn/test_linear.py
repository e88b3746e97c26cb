"""The products through oneDNN, against torch's own in float64."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from raytrain.nn.linear import WORTHWHILE, Linear, linear, without_onednn


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr("raytrain.nn.linear._mkl_is_faster", lambda: False)


def results(product, tensors):
    own = [each.detach().requires_grad_() for each in tensors]
    result = product(*own)
    gradients = torch.autograd.grad(result.sin().sum(), own, create_graph=True)
    return result, *gradients, *torch.autograd.grad(gradients[0].square().sum(), own)


@pytest.mark.parametrize("rows", [(600,), (20, 30)])
@pytest.mark.parametrize(("inward", "outward"), [(64, 200), (200, 64)])
@pytest.mark.parametrize("layout", ["plain", "transposed", "strided", "no bias"])
def test_values_and_two_derivatives_are_torchs(rows, inward, outward, layout):
    torch.manual_seed(0)
    inputs, weight = torch.randn(*rows, inward), 0.1 * torch.randn(outward, inward)
    assert inputs.numel() * outward >= WORTHWHILE
    if layout == "transposed":
        weight = weight.T.contiguous().T
    if layout == "strided":
        inputs, weight = (torch.cat([each, each], -1)[..., :inward] for each in (inputs, weight))
    tensors = [inputs, weight, *[torch.randn(outward)] * (layout != "no bias")]
    exact = results(functional.linear, [each.double() for each in tensors])
    for ours, theirs in zip(results(linear, tensors), exact, strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


def test_operations_can_still_be_counted():
    with FlopCounterMode(display=False) as counter, without_onednn():
        Linear(128, 128)(torch.randn(512, 128)).sum().backward()
    assert counter.get_total_flops() == 2 * 2 * 512 * 128 * 128
