"""Federated accuracy on real data."""

import argparse
from pathlib import Path

from common import (
    FEDAVG,
    add_data,
    add_fashion_mnist,
    add_parts,
    cpu_seconds,
    raytrain,
    scratch_home,
)

COMMON = "task=federated train.threads=1 federated.loss=cross_entropy"
TEXT = "federated.sampled=4 model.width=32 train.steps=100 optim.schedule=cosine"
JOBS = {
    "fashion-mnist": FEDAVG,
    "cifar10-jpeg": "federated.sampled=4 train.batch_size=16 train.steps=50 optim.lr=0.05 "
    "federated.clip=0.2 optim.schedule=cosine train.eval_batch_size=50",
    "snli": f"{TEXT} optim.lr=0.5",
    "sentiment140": f"{TEXT} optim.lr=0.3",
}


def accuracy(name: str, data: Path) -> None:
    before = cpu_seconds()
    run = raytrain("submit", *f"{COMMON} {JOBS[name]}".split(), f"data.path={data}")
    scores = run["metrics"]
    print(
        f"{name}: val {scores['val/accuracy']:.4f}, test {scores['test/accuracy']:.4f}, majority "
        f"{scores['test/baseline/majority']:.4f}, {run['examples']}, "
        f"{cpu_seconds() - before:.0f} CPU-s",
        flush=True,
    )


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, JOBS, "job")
    add_data(parser, "cifar10-jpeg, snli and sentiment140")
    add_fashion_mnist(parser)


def run(args: argparse.Namespace) -> None:
    with scratch_home():
        for name in args.parts or JOBS:
            accuracy(name, args.fashion_mnist if name == "fashion-mnist" else args.data / name)
