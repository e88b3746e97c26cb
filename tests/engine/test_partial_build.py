"""Building a model with only one rank's rows in memory, and finding its blocks."""

import copy

import psutil
import pytest
import torch
from torch import nn
from torch_kit import configured, write

from raytrain.data import hub
from raytrain.engine.blocks import blocks_of
from raytrain.engine.strategy.layout import Layout, shardable
from raytrain.engine.strategy.partial_build import WholeModelNeeded, build_partially


def ordinary():
    layer = nn.TransformerEncoderLayer(96, 2, 200)
    model = nn.Sequential(nn.Embedding(101, 96, 0), nn.TransformerEncoder(layer, 2, None, False))
    model.append(nn.Linear(96, 101)).append(nn.LSTM(96, 96)).append(copy.deepcopy(model[2]))
    nn.init.trunc_normal_(model[2].weight)
    nn.init.orthogonal_(model[1].layers[1].linear1.weight)
    with torch.no_grad():
        model[0].weight.mul_(0.1)[7] = 1
        model[4].weight[3:50].add_(2)
    return model.double()


def gpt2():
    library = hub.transformers()
    return library.GPT2LMHeadModel(library.GPT2Config(n_embd=96, n_layer=2, vocab_size=300))


def seeded(make):
    torch.manual_seed(1)
    return make()


@pytest.mark.parametrize("make", [ordinary, pytest.param(gpt2, marks=pytest.mark.slow)])
def test_each_rank_has_its_rows_of_the_whole_builds_weights(make):
    expected = seeded(make).state_dict()
    for rank in range(3):
        layout = Layout([range(3)], rank)
        model = build_partially(lambda: seeded(make), layout)
        sharded, own = shardable(model), model.state_dict(keep_vars=True)
        for name, each in own.items():
            rows = layout.rows(len(each)) if each in sharded else ...
            assert each[rows].equal(expected[name][rows]), name
        assert not all(each.equal(expected[name]) for name, each in own.items())


def test_the_other_rows_take_no_memory():
    before = psutil.Process().memory_info().rss
    layout = Layout([range(8)], 3)
    model = build_partially(
        lambda: nn.Sequential(*(nn.Linear(4096, 2048) for _ in range(4))), layout
    )
    whole = sum(each.nbytes for each in model.parameters())
    assert psutil.Process().memory_info().rss - before < whole / 2


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model[0].weight.data.div_(model[0].weight.norm()),
        lambda model: model[1].weight.data.copy_(model[0].weight.T),
        lambda model: model[1].weight.data[:5].copy_(model[0].weight[-5:]),
        lambda model: model.register_buffer("first", model[0].weight.detach().clone()),
        lambda model: model[0].weight.detach().numpy(),
    ],
)
def test_reading_across_rows_that_are_gone_is_noticed(read):
    def make():
        read(model := nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
        return model

    with pytest.raises(WholeModelNeeded):
        build_partially(make, Layout([range(2)], 0))


def test_blocks_are_the_members_of_the_outermost_lists():
    def stage():
        return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2)))

    write()
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), stage(), stage())
    assert list(blocks_of(configured(), model)) == ["0", "2.0", "2.1", "3.0", "3.1"]
    write("def blocks(self, model): return model[2:]")
    assert list(blocks_of(configured(), model)) == ["2", "3"]
