"""What a simulation cannot show: kernels, NCCL, the allocator, NVML and Triton."""

import json
from pathlib import Path

import pytest
from gpu_kit import ALONE
from harness import checkpoint, curve, heartbeat, raytrain
from model_zoo import MODELS, line_of

from raytrain.runs.checkpoints import WEIGHTS
from raytrain.selftest.promises import TOLERANCES

pytestmark = pytest.mark.real_gpu
GREEDY = """
import torch
from toy_task import Toy


class Greedy(Toy):
    def loss(self, model, batch):
        if self.updates >= 3:
            self.take(len(batch["x"]))
        return super().loss(model, batch)

    def predict(self, model, batch):
        self.take(len(batch["x"]))
        return super().predict(model, batch)

    def take(self, examples):
        '''There is room for two.'''
        if torch.cuda.is_available():
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(2.7 * 2**30 / total)
            torch.empty(examples << 30, dtype=torch.uint8, device="cuda")
"""


def template(kind, hub):
    raytrain(f"new mine --kind {kind}")
    more = f"model.name={hub}/gpt2" if kind == "huggingface" else ""
    return f"submit task=mine.py train.log_every=1 train.threads=2 {more}"


@pytest.mark.parametrize("name", MODELS)
def test_every_model_resumes_bit_for_bit(name, machine, tiny_hub):
    line, gpu = f"{line_of(name, tiny_hub)} train.deterministic=true", machine(1)
    line += " optim.schedule=constant optim.warmup=0"
    whole = gpu.start(f"{line} --name whole")
    gpu.raytrain(f"{line} train.steps=1 --name run")
    gpu.raytrain("resume run train.steps=3")
    assert "with a GPU" in whole.wait().expect(0).out
    assert curve("whole") == curve("run")
    assert len({(checkpoint(each) / WEIGHTS).read_bytes() for each in ("whole", "run")}) == 1


@pytest.mark.parametrize("kind", ["table", "torch", "huggingface", "lightning"])
def test_a_template_trains_as_on_the_cpu(kind, machine, tiny_hub):
    line = f"{template(kind, tiny_hub)} train.steps=4"
    on_gpu = machine(1).start(f"{line} --name gpu")
    raytrain(f"{line} --name cpu")
    assert "with a GPU" in on_gpu.wait().expect(0).out
    for key in ("train/loss", "test/loss"):
        assert curve("gpu", key) == pytest.approx(curve("cpu", key), rel=TOLERANCES["fp32"])


@pytest.mark.parametrize(
    "more",
    [
        "train.strategy=fsdp",
        "train.strategy=fsdp train.activation_checkpointing=true train.ema=0.9",
        "train.strategy=fsdp train.compile=true",
        "train.compile=true",
    ],
)
def test_lora_in_bf16_over_nccl_follows_the_plain_run(more, machine, tiny_hub):
    line, gpu = f"{template('huggingface', tiny_hub)} train.steps=4", machine(1)
    changed = gpu.start(f"{line} train.precision=bf16 {more} --name changed", **ALONE)
    gpu.raytrain(f"{line} train.precision=fp32 --name plain")
    changed.wait().expect(0)
    assert curve("changed") == pytest.approx(curve("plain"), rel=TOLERANCES["bf16"])
    assert gpu.raytrain("predict changed --prompt Log").json["completion"]


@pytest.mark.parametrize("group", [{}, ALONE], ids=["alone", "nccl"])
def test_a_run_gets_over_cuda_s_own_lack_of_memory(group, machine):
    Path("greedy.py").write_text(GREEDY)
    line = "submit task=greedy.py train.steps=6 checkpoint.every=2 train.precision=fp64"
    line += " model.dropout=0 train.eval_batch_size=4"
    out = machine(1).raytrain(f"{line} train.micro_batches=auto --name run", **group).out
    assert "CUDA out of memory" in out
    raytrain(f"{line} --name cpu")
    assert curve("run") == pytest.approx(curve("cpu"), abs=1e-9)


def test_the_driver_s_library_gives_all_system_metrics(machine):
    machine(1).raytrain("submit task=toy --name run")
    sample = heartbeat("run")["system"]
    for name in ("memory_usage_megabytes", "power_usage_watts", "temperature_celsius"):
        assert [value > 0 for key, value in sample.items() if "gpu" in key and name in key] == [
            True
        ]


def test_a_profile_has_the_gpu_s_memory_and_kernels(machine):
    line = line_of("transformer").replace("submit", "profile")
    found = machine(1).raytrain(f"{line} train.steps=8 -o trace.json --json").json
    assert found["ranks"][0]["peak_memory_mb"]["gpu"] > 0
    assert all(found["ranks"][0]["seconds"][each] > 0 for each in ("forward", "backward"))
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "kernel" in {each.get("cat") for each in events}
