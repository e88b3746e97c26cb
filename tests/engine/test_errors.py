"""An error is reported as itself, also from within a collective, and replicas start equal."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import folder, raytrain

from raytrain.engine.monitor.failures import explain, hardware_fault, lost_contact, out_of_memory

BROKEN = """
import torch.distributed as dist
from toy_task import Toy

from raytrain.engine.strategy import ddp


def refuse(*arguments, **options):
    raise {error}


class Broken(Toy):
    def update(self, model, group):
        if group.rank in {ranks}:
            ddp.DistributedDataParallel.__init__ = refuse
"""
NCCL = 'dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77, unhandled system error")'


@pytest.mark.parametrize(
    ("error", "ranks", "words"),
    [
        ("TypeError('no such option')", (0, 1), "TypeError: no such option"),
        ("TypeError('no such option')", (1,), "Rank 1 failed after step 0"),
        (NCCL, (0, 1), "NCCL_DEBUG=INFO"),
    ],
)
def test_an_error_within_a_collective_is_no_death(error, ranks, words):
    Path("broken.py").write_text(BROKEN.format(error=error, ranks=ranks))
    err = raytrain("submit task=broken.py", ranks=2, status=1).err
    assert words in err
    assert "died" not in err


@pytest.mark.ray
def test_nor_is_it_retried_in_ray():
    Path("broken.py").write_text(BROKEN.format(error=NCCL, ranks=(1,)))
    err = raytrain("submit task=broken.py --workers 2 --name run", status=1).err
    assert "Rank 1 failed after step 0" in err
    assert "unhandled system error" in err
    assert len(list(folder("run").glob("attempts/*"))) == 1


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), lost_contact),
        (dist.DistBackendError("NCCL error: remote process exited"), lost_contact),
        (dist.DistNetworkError("Failed to recv, got 0 bytes"), lost_contact),
        (dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected"), None),
        (ConnectionResetError("Connection reset by peer"), None),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), hardware_fault),
        (RuntimeError("CUDA error: unspecified launch failure"), hardware_fault),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (RuntimeError("CUDA error: out of memory"), out_of_memory),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), out_of_memory),
    ],
)
def test_each_kind_of_error_is_told_from_the_others(error, kind):
    kinds = [each for each in (lost_contact, hardware_fault, out_of_memory) if each(error)]
    assert kinds == [kind] * bool(kind)


def test_a_missing_compiler_has_its_remedy():
    error = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    assert "Install gcc" in explain(error, 0, 0)


APART = """
import os

import torch
from safetensors.torch import save_file
from toy_task import Toy


class Apart(Toy):
    def load_pretrained(self, model, folder):
        for each in (model.head.weight, model.norm.running_var):
            each.data.fill_(1 + int(os.environ["RANK"]))

    def predict(self, model, batch):
        save_file(model.state_dict(), f"{os.environ['RANK']}.safetensors")
        return super().predict(model, batch)
"""


def test_ranks_that_load_other_pretrained_weights_still_start_equal():
    from safetensors.torch import load_file

    Path("apart.py").write_text(APART)
    line = "submit task=apart.py model.batch_norm=true train.steps=2 train.eval_batch_size=2"
    raytrain(line, ranks=2)
    torch.testing.assert_close(*(load_file(f"{n}.safetensors") for n in (0, 1)), atol=0, rtol=0)
