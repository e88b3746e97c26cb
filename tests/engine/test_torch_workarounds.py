"""What the engine works around in torch. A failure here means that a workaround can go."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.engine.group import Group
from raytrain.engine.strategy.ddp import DDP
from raytrain.runs.attempt import Heartbeat


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Group(0, 1, torch.device("cpu"), Heartbeat(0, 0), forced=True)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("error")
def test_ddp_keeps_its_buckets_only_as_we_wrap_it_and_then_warns_of_no_option(group):
    models = DDP(group).wrap(nn.Linear(2, 2)), DistributedDataParallel(nn.Linear(2, 2))
    for model in models * 3:
        model(torch.ones(2)).sum().backward()
    assert [model._has_rebuilt_buckets for model in models] == [False, True]


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Embedding(2, 2), nn.Embedding(2, 2, sparse=True)

    def forward(self):
        return self.used(torch.arange(2)).sum()


def test_ddp_fails_on_an_unused_sparse_parameter(group):
    ours = DDP(group).wrap(Tables())
    ours().backward()
    plain = DistributedDataParallel(Tables(), find_unused_parameters=True)
    with pytest.raises(RuntimeError, match="sparse gradient to be defined"):
        plain().backward()


def test_ddp_warns_of_strides_on_axes_of_size_1():
    code = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(4, 4, 1))
model(torch.ones(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "Grad strides do not match bucket view strides" in done.stderr


def test_loading_casts_an_optimizer_s_state_to_its_parameter_s_dtype():
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.NAdam([weight])
    optimizer.step()
    assert optimizer.state[weight]["mu_product"].dtype == torch.float32
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weight]["mu_product"].dtype == torch.float64


def test_manual_seed_visits_devices_that_are_not_in_use():
    with mock.patch("torch.cuda.manual_seed_all") as seed_gpus:
        torch.manual_seed(0)
    assert seed_gpus.called


def test_allow_tf32_cannot_be_read_once_fp32_precision_is_set():
    matmul = torch.backends.cuda.matmul
    if (before := getattr(matmul, "fp32_precision", None)) is None:
        pytest.skip("this torch has no fp32_precision")
    matmul.fp32_precision = "tf32"
    try:
        with pytest.raises(RuntimeError):
            bool(matmul.allow_tf32)
    finally:
        matmul.fp32_precision = before


def test_the_compiler_takes_equal_sizes_for_one_unless_told_otherwise():
    code = "from torch.fx.experimental import _config; assert _config.use_duck_shape"
    subprocess.run([sys.executable, "-c", code], check=True)
