"""How fast loader processes feed a data set that waits 5 ms for each example."""

import argparse
import json

from common import output, scratch_home

TASK = """
import time

import torch
from raytrain.simple import TorchTask


class Slow:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.randn(3, 32, 32), index % 10


class Waits(TorchTask):
    def dataset(self, split):
        return Slow() if split == "train" else None

    def network(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))

    def step(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=80)


def run(args: argparse.Namespace) -> None:
    print("| `train.loaders` | Examples/s |\n|---|---|")
    with scratch_home() as work:
        (task := work / "waits.py").write_text(TASK)
        for count in (0, 1, 2, 4, 8):
            settings = [f"train.steps={args.steps}", f"train.loaders={count}", "data.val=none"]
            summary = json.loads(output("submit", f"task={task}", *settings, "--json"))
            print(f"| {count} | {summary['throughput']['examples_per_s']:,.0f} |")
