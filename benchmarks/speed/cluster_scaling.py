"""Estimate the scaling to 64 GPUs, from each model's measured step and all-reduce sizes.

Measured: the operations of one training step on the built-in sample, and the bytes of its
gradients. Assumed: the constants in this module. No GPU is involved.
"""

import argparse

import numpy as np
from common import scratch_home
from torch.utils.flop_counter import FlopCounterMode

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.prepare import prepare
from raytrain.nn.linear import without_onednn
from raytrain.settings import registry

RATE = 100e12
"""Operations a second that a GPU sustains."""
SHORTEST_S = 0.01
"""No step is shorter, since Python has to launch its kernels."""
GPUS_A_NODE, WITHIN, BETWEEN = 8, 150e9, 12.5e9
"""Bytes a second between the GPUs of a node, and between nodes (100 Gbit/s)."""
HOP_S = 10e-6
COUNTS = (8, 16, 32, 64)
BASE = {"model.width": 512, "model.layers": 6, "model.heads": 8, "model.feedforward": 2048}
TUNED = {
    **{"task": "vqa", "model.video_encoder": "facebook/dinov2-small", "data.sample_videos": 40},
    **{"model.text_encoder": "sentence-transformers/all-MiniLM-L6-v2", "train.batch_size": 4},
}
MODELS = {  # with a factor on the measured batch
    "VQA, default": ({"task": "vqa"}, 1),
    "VQA, fine-tuning DINOv2-small and MiniLM": (TUNED, 256),
    "Transformer, 512 × 6": ({"task": "translation", **BASE}, 1),
    "The same, with a large batch": ({"task": "translation", **BASE}, 256),
}


def measure(settings: dict[str, object]) -> tuple[int, float, int]:
    """Return the batch size, the operations of a step and the bytes of its gradients."""
    task = registry.configure(settings)
    prepared = prepare(task, lambda *progress: None)
    task = registry.amend(task, prepared.settings)
    model, size = new_model(task, prepared.assets), task.config.train.batch_size
    seeds = np.arange(size, dtype=np.uint64)
    batch = task.open(prepared.folder, "train").batch(np.arange(size), seeds)
    with FlopCounterMode(display=False) as counter, without_onednn():
        task.loss(model, batch).total.backward()
    trained = (each for each in model.parameters() if each.requires_grad)
    return size, counter.get_total_flops(), sum(each.nbytes for each in trained)


def step_seconds(operations: float, size: int, gpus: int) -> float:
    """A ring all-reduce follows the computing. DDP overlaps the two, and so does better."""
    bandwidth = WITHIN if gpus <= GPUS_A_NODE else BETWEEN
    reducing = 2 * (gpus - 1) * (size / gpus / bandwidth + HOP_S)
    return max(SHORTEST_S, operations / gpus / RATE) + reducing


def options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    header = ["Model", "Batch", "Step", "All-reduce", *(f"{gpus} GPUs" for gpus in COUNTS)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with scratch_home():
        for name, (settings, factor) in MODELS.items():
            batch, operations, size = measure(settings)
            times = [step_seconds(operations * factor, size, gpus) for gpus in (1, *COUNTS)]
            cells = [name, f"{batch * factor:,}", f"{operations * factor / 1e9:,.0f} GFLOP"]
            cells += [f"{size / 1e6:,.1f} MB", *(f"{times[0] / t:.1f}×" for t in times[1:])]
            print(f"| {' | '.join(cells)} |")
