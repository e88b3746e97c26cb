"""A run's model in a plain PyTorch loop: `python -m raytrain.selftest.bare RUN FIRST LAST S`.

It takes the batches of steps FIRST to LAST for S seconds. They are on the device beforehand, and it
neither waits for the device nor records anything.
It prints its rate, the operations of an example, and the device's rate in a large matrix product.
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from raytrain.config import OptimConfig
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.loading import autocast, to_device
from raytrain.engine.plan import Plan
from raytrain.engine.precision import matmul_precision
from raytrain.engine.prepare import prepare
from raytrain.nn.linear import without_onednn
from raytrain.nn.seeded import Draws, keys_of
from raytrain.runs.run import RunDir
from raytrain.system import memory
from raytrain.task import AnyTask

MOST_BATCHES = 50
SIDE = {"cpu": 1024, "cuda": 8192}


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def peak_flops(device: torch.device, precision: str) -> float:
    side = SIDE[device.type]
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    square = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(_seconds(lambda: square @ square, device) for _ in range(5))


def _optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    trained = [each for each in model.parameters() if each.requires_grad]
    if optim.name == "sgd":
        return torch.optim.SGD(trained, optim.lr, optim.momentum, fused=True)
    return torch.optim.AdamW(trained, optim.lr, optim.betas, fused=True)


class Loop:
    def __init__(self, task: AnyTask, model: nn.Module, device: torch.device) -> None:
        self.task, self.model, self.device, self.train = task, model, device, task.config.train
        self.optimizer = _optimizer(model, task.config.optim)
        self.draws = Draws(model, device)

    def backward(self, seeded: tuple[Any, torch.Tensor]) -> None:
        batch, keys = seeded
        self.draws.begin(keys)
        self.optimizer.zero_grad()
        with autocast(self.device, self.train.precision):
            total, items = self.task.loss(self.model, batch)
        (total / items).backward()

    def step(self, batch: Any) -> None:
        self.backward(batch)
        if self.train.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip_norm, foreach=True)
        self.optimizer.step()

    def flops(self, batch: Any) -> int:
        """Count matrix products and convolutions. torch's counter lacks the CPU's own kernels."""
        counter = FlopCounterMode(display=False)
        with counter, sdpa_kernel(SDPBackend.MATH), without_onednn():
            self.backward(batch)
        return counter.get_total_flops()


def measure(run: RunDir, steps: range, seconds: float) -> dict[str, float]:
    task, state = run.task(), run.state()
    device, train = torch.device(state.device), task.config.train
    torch.set_num_threads(state.threads)
    data = task.open(prepare(task, lambda *progress: None).folder, "train")
    plan = Plan(task.config, len(data), data.lengths())
    planned = [plan.batch(step) for step in steps[:MOST_BATCHES]]
    seeded = [(data.batch(*each), keys_of(data.row_seeds(*each))) for each in planned]
    batches = [(to_device(each, device, "fp32"), len(each[1])) for each in seeded]
    loop = Loop(task, new_model(task, run.assets()).to(device), device)
    memory.tune_for_training()
    examples = 0

    def train_for(duration: float, full_passes: bool) -> None:
        nonlocal examples
        examples, end = 0, time.perf_counter() + duration
        for number, (batch, size) in enumerate(cycle(batches), 1):
            loop.step(batch)
            examples += size
            if time.perf_counter() > end and not (full_passes and number % len(batches)):
                return

    with matmul_precision(device, train.precision):
        train_for(seconds / 2, full_passes=False)
        taken = _seconds(lambda: train_for(seconds, full_passes=True), device)
        counted = batches[:3]
        flops = sum(loop.flops(batch) for batch, _ in counted) / sum(size for _, size in counted)
        peak = peak_flops(device, train.precision)
    return {"examples_per_s": examples / taken, "flops_per_example": flops, "peak_flops": peak}


if __name__ == "__main__":
    _run, _first, _last, _duration = sys.argv[1:5]
    _steps = range(int(_first), int(_last) + 1)
    print(json.dumps(measure(RunDir(Path(_run)), _steps, float(_duration))))
