"""Federated accuracy on real data, and the cost of a round among few and among many clients.

python benchmarks/federated.py DATA [JOB...]

DATA holds cifar10-jpeg, snli and sentiment140. A JOB is one of those, fashion-mnist or rounds.
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from common import FASHION_MNIST, FEDAVG, raytrain, scratch_home

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides
from raytrain.system import memory

COMMON = "task=federated train.threads=1 federated.loss=cross_entropy"
TEXT = "federated.sampled=4 model.width=32 train.steps=100 optim.schedule=cosine"
JOBS = {
    "fashion-mnist": FEDAVG,
    "cifar10-jpeg": "federated.sampled=4 train.batch_size=16 train.steps=50 optim.lr=0.05 "
    "federated.clip=0.2 optim.schedule=cosine train.eval_batch_size=50",
    "snli": f"{TEXT} optim.lr=0.5",
    "sentiment140": f"{TEXT} optim.lr=0.3",
}
SAMPLES = 200


def accuracy(name: str, data: Path) -> None:
    before = sum(os.times()[2:4])
    run = raytrain("submit", *f"{COMMON} {JOBS[name]}".split(), f"data.path={data}")
    scores = run["metrics"]
    print(
        f"{name}: val {scores['val/accuracy']:.4f}, test {scores['test/accuracy']:.4f}, majority "
        f"{scores['test/baseline/majority']:.4f}, {run['examples']}, "
        f"{sum(os.times()[2:4]) - before:.0f} CPU-s",
        flush=True,
    )


def round_times(settings: dict[str, Any], cache: Path) -> Iterator[float]:
    """Yield the CPU time of each round, with the loading of its batches."""
    task = registry.configure(settings)
    prepared = task.prepare(cache, lambda *_: None)
    data = task.open(prepared.folder, "train")
    alone = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
    update: Any = task.update(new_model(task, prepared.assets), alone)
    for step in count(1):
        start = time.process_time()
        update.apply(step, update.load(data, None, step), 1.0, [0.0])
        yield time.process_time() - start


def rounds(data: Path, cache: Path) -> None:
    """The two sizes take turns, so that other work on the machine weighs on both alike."""
    torch.set_num_threads(1)
    memory.tune_for_training()
    job = parse_overrides(f"{COMMON} {JOBS['fashion-mnist']}".split()) | {"data.path": data}
    for algorithm, more in (
        ("fedavg", {}),
        ("episode_mem", {}),
        ("episode_mem", {"federated.memory_mb": 0}),
    ):
        own = job | {"federated.algorithm": algorithm} | more
        sizes = [round_times(own | {"federated.clients": n}, cache) for n in (100, 10_000)]
        first, *later = [[next(each) for each in sizes] for _ in range(1 + SAMPLES)]
        few, many = map(statistics.mean, zip(*later, strict=True))
        print(
            f"{algorithm} {more}: {few * 1000:.1f} ms among 100, {many * 1000:.1f} ms among "
            f"10,000, ratio {many / few:.2f}; first round {first[0]:.2f} s and {first[1]:.2f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "rounds"])
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST)
    args = parser.parse_args()
    with scratch_home() as home:
        for name in args.jobs:
            if name == "rounds":
                rounds(args.fashion_mnist, home)
            else:
                accuracy(name, args.fashion_mnist if name == "fashion-mnist" else args.data / name)


if __name__ == "__main__":
    main()
