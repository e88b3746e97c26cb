"""The cost of a federated round on Fashion-MNIST, among 100 clients and among 10,000."""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from common import FEDAVG, add_fashion_mnist, scratch_home

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides
from raytrain.system import memory

JOB = f"task=federated train.threads=1 federated.loss=cross_entropy {FEDAVG}"
SAMPLES = 200


def round_times(settings: dict[str, Any], cache: Path) -> Iterator[float]:
    """Yield the CPU time of each round, with the loading of its batches."""
    task = registry.configure(settings)
    prepared = task.prepare(cache, lambda *_: None)
    data = task.open(prepared.folder, "train")
    alone = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
    update: Any = task.update(new_model(task, prepared.assets), alone)
    for step in count(1):
        start = time.process_time()
        update.apply(step, update.load(data, None, step), 1.0, ())
        yield time.process_time() - start


def rounds(data: Path, cache: Path) -> None:
    """The two sizes take turns, so that other work on the machine weighs on both alike."""
    torch.set_num_threads(1)
    memory.tune_for_training()
    job = parse_overrides(JOB.split()) | {"data.path": data}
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


def options(parser: argparse.ArgumentParser) -> None:
    add_fashion_mnist(parser)


def run(args: argparse.Namespace) -> None:
    with scratch_home() as home:
        rounds(args.fashion_mnist, home)
