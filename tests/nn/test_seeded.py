"""The layers that draw from each example's seed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain.engine import dropout as released
from raytrain.engine.plan import stream
from raytrain.errors import UsageError
from raytrain.nn import Dropout, RandnLike
from raytrain.nn.seeded import Draws, keys_of

SEEDS = stream(5, 0, 4000)


@contextmanager
def a_pass(model, examples):
    (draws := Draws(model, torch.device("cpu"))).begin(keys_of(SEEDS[examples]))
    try:
        yield
    finally:
        draws.end()


def drawn(layer, examples, *shape, **options):
    with a_pass(layer, examples):
        return layer(torch.ones(shape), **options)


def test_masks_have_their_share_and_no_pattern():
    layers = nn.ModuleList([Dropout(0.3), Dropout(0.3, flattened=True)])
    with a_pass(layers, slice(4000)):
        outputs = torch.stack([layers[n](torch.ones(4000, 12, 16)) for n in (0, 0, 1)])
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7])
    masks = (outputs == 0).double()  # (calls, examples, positions, features)
    assert masks.mean().item() == pytest.approx(0.3, abs=0.001)
    by_element, by_example = masks.movedim(1, -1).flatten(0, 2), masks.movedim(1, 0).flatten(1)
    for rows in (by_element, by_example[:500]):
        count, independent = rows.shape[1], 0.3 * 0.7 / rows.shape[1]
        assert rows.mean(1).var().item() == pytest.approx(independent, rel=0.2)
        scores = rows.corrcoef()[*torch.triu_indices(len(rows), len(rows), 1)] * count**0.5
        assert scores.std().item() == pytest.approx(1, abs=0.02)
        assert scores.abs().max() < 6


def test_the_masks_are_those_that_stored_runs_resume_with():
    layers = nn.Sequential(Dropout(), Dropout(flattened=True))
    with a_pass(layers, slice(2)):
        masks = [layers[n](torch.ones(2 + 2 * n, 2, 4)) for n in (0, 0, 1)]
    bits = ["".join(str(int(x > 0)) for x in each.flatten()) for each in masks]
    assert bits == ["0100110011010101", "1110111111000011", "11101111111111010011101111110010"]


def test_noise_is_normal_and_finite_in_every_precision():
    noise = drawn(RandnLike(), slice(4000), 4000, 50)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.T.corrcoef() - torch.eye(50)).abs().max() < 5 / 4000**0.5
    for dtype in (torch.float64, torch.bfloat16):
        with a_pass(layer := RandnLike(), slice(4000)):
            torch.testing.assert_close(layer(noise.to(dtype)).float(), noise, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [Dropout, RandnLike])
def test_neither_the_other_examples_nor_padding_nor_the_layout_change_an_example_s_draws(kind):
    whole, part = drawn(kind(), slice(7), 7, 9, 5, 70), [5, 2, 3]
    expected = whole[part, :4, :3, :33]
    assert drawn(kind(), part, 3, 4, 3, 33).equal(expected)
    assert drawn(kind(), part, 3, 300, 9, 40)[:, :4, :3, :33].equal(expected)  # too large to cache
    assert drawn(kind(dim=1), part, 4, 3, 3, 33).equal(expected.transpose(0, 1))
    assert drawn(kind(), part, 3).equal(drawn(kind(), slice(7), 7)[part])
    rows = drawn(kind(flattened=True), slice(7), 7 * 9, 70).unflatten(0, (7, 9))
    assert drawn(kind(flattened=True), part, 3 * 4, 33).equal(rows[part, :4, :33].flatten(0, 1))
    packed = drawn(kind(), part, 7, 70, lengths=torch.tensor([2, 0, 5]))
    assert packed.equal(torch.cat([rows[5, :2], rows[3, :5]]))


def test_a_layer_that_a_micro_batch_skips_changes_no_other():
    layers, x = nn.Sequential(Dropout(), Dropout()), torch.ones(3, 40)
    with a_pass(layers, slice(3)):
        alone = layers[1](x)
    with a_pass(layers, slice(3)):
        layers[0](x), torch.rand(5)
        assert layers[1](x).equal(alone)


class Repeating(nn.Module):
    """One layer is called twice in each of three checkpointed blocks, and once after them."""

    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.noise = nn.Linear(8, 8), Dropout(0.3), RandnLike()

    def block(self, x):
        return self.dropout(self.linear(self.dropout(x)) * self.noise(x)).tanh()

    def forward(self, x, block, checkpointed):
        for _ in range(3):
            x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return self.dropout(x)


@pytest.mark.parametrize("compiled", [None, "block", "forward"])
def test_a_block_that_is_run_again_in_the_backward_pass_draws_the_same(compiled):
    model, x = Repeating(), torch.randn(5, 8)
    methods = {"block": model.block, "forward": model.forward}

    def gradients(checkpointed):
        with a_pass(model, slice(5)), ThreadPoolExecutor(1) as autograd_s_thread:
            loss = methods["forward"](x, methods["block"], checkpointed).square().sum()
            return autograd_s_thread.submit(torch.autograd.grad, loss, model.linear.weight).result()

    plain = gradients(False)
    if compiled:
        methods[compiled] = torch.compile(methods[compiled], backend="aot_eager", fullgraph=True)
    # As train.compile sets it.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        torch.testing.assert_close(gradients(True), plain)


@pytest.mark.parametrize(
    ("options", "shape", "lengths"),
    [
        ({}, (6, 3), None),
        ({}, (), None),
        ({"dim": 1}, (3, 6), None),
        ({"flattened": True}, (7, 2), None),
        ({}, (3, 2), torch.tensor([1, 2])),
    ],
)
def test_rows_that_are_not_the_examples_are_refused(options, shape, lengths):
    model = nn.ModuleDict({"late": Dropout(**options)})
    with a_pass(model, slice(3)), pytest.raises(UsageError, match=r"Dropout late .* 3 examples"):
        model["late"](torch.ones(shape), lengths)


def test_it_takes_the_place_of_torch_s_layer():
    x = torch.ones(3, 50)
    assert not drawn(Dropout(1.0), slice(3), 3, 50).any()
    assert drawn(Dropout().eval(), slice(3), 3, 50).equal(x)
    with a_pass(layer := Dropout(0.5, True), slice(3)):
        assert layer(given := x.clone()) is given
    assert given.equal(drawn(Dropout(), slice(3), 3, 50))
    assert not layer.state_dict()
    with a_pass(layer, slice(2)):
        assert layer.seeded and not deepcopy(layer).seeded
    pairs = (layer, nn.Dropout()), (Dropout(0.3, fast=True), released.Dropout(0.3))
    for pair in pairs:  # outside a pass
        ours, theirs = ((torch.manual_seed(0), each(x.clone()))[1] for each in pair)
        assert ours.equal(theirs)


def test_the_released_layer_takes_any_rows_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = drawn(released.Dropout(0.3), slice(3), 100_001, 4)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.3] * 4, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
