"""Which GPUs a command takes, and in which precision, on simulated ones."""

import json
from pathlib import Path

import pytest
import yaml
from harness import curve, folder, raytrain
from model_zoo import VQA
from record_kit import system_curves

from raytrain.engine.devices import has_kernels

TOY = "submit task=toy train.steps=6 train.precision=fp64"


def settings(name):
    return yaml.safe_load((folder(name) / "config.yaml").read_text())


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.ray)])
def test_eight_workers_on_fewer_gpus_train_as_eight(gpus, machine):
    result = machine(gpus).raytrain(f"{TOY} --workers 8 --name run --json")
    assert f"--workers asks for 8, and this machine has {gpus} GPU" in result.err
    assert "keeps its 8 micro-batches" in result.err
    assert (result.json["workers"], settings("run")["train"]["micro_batches"]) == (gpus, 8)
    last = {key: points[-1][1] for key, points in system_curves().items() if "gpu" in key}
    for index in range(gpus):  # the simulation has no temperature, which costs nothing else
        assert last.pop(f"system/gpu_{index}_utilization_percentage") == 90 + index
        assert last.pop(f"system/gpu_{index}_memory_usage_megabytes") == 1000 * (1 + index)
        assert last.pop(f"system/gpu_{index}_power_usage_watts") == 250
        assert 0 < last.pop(f"system/gpu_{index}_memory_usage_percentage") < 3
    assert not last
    raytrain(f"{TOY} train.micro_batches=8 --name eight")
    assert curve("run") == pytest.approx(curve("eight"), abs=1e-9)


def test_every_command_fits_its_workers_to_the_gpus(machine):
    gpu = machine(1)
    raytrain(f"{TOY} --name run", ranks=3)
    resumed = gpu.raytrain("resume run train.steps=8 --json")
    assert "asks for 3, and this machine has 1 GPU" in resumed.err
    scored = gpu.raytrain("evaluate run --workers 4 --json")
    assert "asks for 4, and this machine has 1 GPU" in scored.err
    assert resumed.json["workers"] == scored.json["workers"] == 1

    def plan(more):
        found = gpu.raytrain(f"{TOY} {more} --dry-run --json").json
        return found["workers"], found["device"], found["config"]["train"]["micro_batches"]

    assert plan("--workers 4:8") == (1, "cuda", 8)
    assert plan("--workers 4 train.device=cpu") == (4, "cpu", 4)
    assert plan("--workers 4 train.micro_batches=2") == (1, "cuda", 2)


def test_ranks_of_torchrun_share_a_gpu_over_gloo(machine):
    result = machine(1).raytrain(f"{TOY} --name shared", ranks=2)
    assert "2 ranks share 1 GPU, over gloo" in result.out
    raytrain(f"{TOY} train.micro_batches=2 --name cpu")
    assert curve("shared") == pytest.approx(curve("cpu"), abs=1e-9)
    assert machine(1).raytrain("evaluate shared --json", ranks=2).json["workers"] == 2


@pytest.mark.parametrize(
    ("capability", "line", "precision", "told"),
    [
        (9.0, VQA, "bf16", "Precision: bf16, the default on this GPU"),
        (8.0, "translation data.sample_pairs=60", "bf16", "Precision: bf16"),
        (9.0, f"{VQA} train.precision=fp32", "fp32", None),
        (9.0, f"{VQA} train.device=cpu", "fp32", None),
        (7.5, VQA, "fp32", None),
        (7.5, "toy train.precision=bf16", "bf16", "These GPUs have no fast bf16"),
        (9.0, "toy", "fp32", "train.precision=tf32 or bf16 is usually faster"),
    ],
)
def test_the_default_precision_follows_the_gpu(capability, line, precision, told, machine):
    out = machine(1, capability=capability).raytrain(f"submit task={line} --dry-run").out
    assert yaml.safe_load(out)["train"]["precision"] == precision
    lines = [each for each in out.splitlines() if each.startswith("#") and "precision" in each]
    assert [told in each for each in lines] == [True] * bool(told)


@pytest.mark.gpu
def test_a_run_keeps_its_precision_on_other_hardware(machine):
    raytrain(f"submit task={VQA} train.steps=1 --name run")
    assert "bf16" not in machine(1).raytrain("resume run train.steps=2").out
    assert settings("run")["train"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((8, 9), "sm_80", True),
        ((8, 0), "sm_86", False),
        ((9, 0), "sm_75 sm_80", False),
        ((12, 0), "sm_90 compute_90", True),
        ((6, 1), "sm_75 compute_75", False),
        ((10, 3), "sm_100f", True),
        ((10, 3), "sm_100a compute_100a", False),
    ],
)
def test_a_build_s_kernels_are_matched_to_a_gpu(capability, built, usable):
    assert has_kernels(capability, built.split()) == usable


def test_a_gpu_that_torch_cannot_use_is_named_and_left(machine):
    old, why = machine(1, capability=6.1), "GPU 0, Simulated GPU, is sm_61, and torch 2.13"
    raytrain("new mine")
    result = old.raytrain("submit task=mine.py train.steps=2 --name run")
    assert f"Warning: {why}" in result.out
    assert "This runs on the CPU" in result.out
    assert why in old.raytrain("submit task=toy train.device=cuda", status=2).err
    assert why in old.raytrain("doctor", status=1).out
    assert "label" in old.raytrain("predict run --x 1 --y 2").json
    assert not old.events("wait")


def test_a_gpu_that_fails_is_reported_before_anything_is_trained(machine):
    err = machine(1, fault="busy or unavailable").raytrain(f"{TOY} --name run", status=1).err
    assert "CUDA error: busy or unavailable" in err
    assert not curve("run")


def test_the_suite_for_a_user_s_task_passes_beside_a_gpu(machine):
    from harness import BIN, start_installed

    Path("test_mine.py").write_text(
        "from raytrain.testing import Promises\nclass TestToy(Promises):\n    task = 'toy'\n"
    )
    gpu = machine(1)
    command = start_installed("-q -k test_3", program=[BIN / "pytest"], **gpu.environment)
    assert "1 passed" in command.wait().expect(0).out


@pytest.mark.ray
def test_small_trials_share_a_gpu_and_the_search_s_precision(machine):
    Path("mixed.py").write_text(
        "import os, time\nfrom pathlib import Path\nfrom toy_task import Toy\n"
        "class Mixed(Toy):\n    mixed_precision = True\n"
        "    def update(self, model, group):\n"
        "        Path(f'{os.getpid()}.on').write_text(str(group.device))\n"
        "        while len(list(Path().glob('*.on'))) < 3:\n            time.sleep(0.1)\n"
    )
    line = "tune task=mixed.py train.steps=7 optim.lr=grid:0.01,0.02,0.03 --name s --json"
    result = machine(1).raytrain(f"{line} --parallel 3 --workers 2")
    assert "3 trials at a time, on 1 worker each. Up to 3 share a GPU" in result.err
    assert [each["status"] for each in result.json["trials"]] == ["finished"] * 3
    assert {file.read_text() for file in Path().glob("*.on")} == {"cuda:0"}
    for name in ("s", "s-001", "s-003"):
        train = settings(name)["train"]
        assert (train["precision"], train["micro_batches"]) == ("bf16", 2)
    assert json.loads((folder("s") / "search.json").read_text())["workers"] == 2
