"""The engine's faster pieces, each against the plain one that it stands for."""

import copy
import itertools
import subprocess
import sys
import threading

import pytest
import torch

from raytrain.config import OptimConfig
from raytrain.engine import loading
from raytrain.engine.optim.optimizer import build_optimizer, parameter_groups
from raytrain.nn.topk import topk


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).view(2, 3)).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9)}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9)}),
        ("sgd", torch.optim.SGD, {"momentum": 0.5}),
        ("sgd", torch.optim.SGD, {"momentum": 0.0}),
    ],
)
def test_the_optimizer_has_the_bits_and_the_state_of_torch_s_own(name, kind, options):
    optim = OptimConfig(name=name, lr=0.1, weight_decay=0.2, **options)
    plain = torch.nn.Linear(3, 4)
    fresh = copy.deepcopy(plain)
    theirs = kind(parameter_groups(plain, optim), optim.lr, fused=True, **options)
    pairs = [(plain, theirs), (fresh, build_optimizer(fresh, optim))]
    for pair in pairs * 2:
        step(*pair)
    resumed = copy.deepcopy(plain)
    pairs.append((resumed, build_optimizer(resumed, optim)))
    pairs[-1][1].load_state_dict(theirs.state_dict())
    for pair in pairs * 2:
        step(*pair)
    expected, *found = ((model.state_dict(), own.state_dict()["state"]) for model, own in pairs)
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)


def test_a_step_does_not_import_torch_s_compiler():
    code = """
import sys, torch
from raytrain.config import OptimConfig
from raytrain.engine.optim.optimizer import build_optimizer
for name in ("adamw", "sgd"):
    optimizer = build_optimizer(model := torch.nn.Linear(1, 1), OptimConfig(name=name))
    optimizer.zero_grad()
    model.bias.sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
assert "torch._dynamo" not in sys.modules
torch.optim.SGD(model.parameters())
assert "torch._dynamo" in sys.modules, "torch's own optimizers no longer need the workaround"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("costs", "inline"), [([0] * 8, 8), ([9, 0, 0, 9, 0, 0, 0, 0], 8), ([0] + [9] * 7, 5), ([], 0)]
)
def test_slow_loads_move_to_a_thread_and_keep_their_order(costs, inline, monkeypatch):
    clock = itertools.chain.from_iterable((0, cost) for cost in costs)
    monkeypatch.setattr(loading, "perf_counter", lambda: next(clock))
    keys, here = range(len(costs)), threading.get_ident()
    loaded = loading.prefetch(
        lambda n: (n, threading.get_ident() == here), keys, torch.device("cpu")
    )
    assert list(loaded) == [(key, key < inline) for key in keys]


@pytest.mark.parametrize(("width", "k"), [(5, 5), (256, 1), (1000, 10), (1000, 70), (40_001, 10)])
def test_the_faster_topk_is_torch_s(width, k):
    scores = torch.stack([torch.randperm(width), torch.arange(width), -torch.arange(width)]).float()
    torch.testing.assert_close(topk(scores, k), tuple(scores.topk(k)), rtol=0, atol=0)
