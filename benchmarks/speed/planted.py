"""Whether `raytrain profile` names three planted causes, and what its advice then gains."""

import argparse

from common import raytrain, scratch_home

TASK = """
import os
import time

import torch
import torch.distributed as dist
from raytrain.simple import TorchTask

PLANTED = os.environ["PLANTED"]


class Examples:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.004 * (PLANTED == "data"))
        return torch.randn(1024), index % 10


class Planted(TorchTask):
    def dataset(self, split):
        return Examples() if split == "train" else None

    def network(self):
        layers = [torch.nn.Linear(1024, 1024) for _ in range(4)]
        return torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10))

    def step(self, model, batch):
        if PLANTED == "slow_rank" and dist.is_initialized() and dist.get_rank() == 1:
            time.sleep(0.1)
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
CASES = {"data": [], "slow_rank": ["--workers=2"], "saving": ["checkpoint.every=2"]}


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=30)


def run(args: argparse.Namespace) -> bool:
    print("| Planted | Named | Share | Advice | A step | With the advice |\n" + "|---" * 6 + "|")
    named = []
    with scratch_home() as work:
        (task := work / "planted.py").write_text(TASK)
        line = ["profile", f"task={task}", "data.val=none", "data.test=none", "--steps", args.steps]
        line += ["-o", work / "trace.json.gz"]
        for cause, settings in CASES.items():
            before = raytrain(*line, *settings, PLANTED=cause)
            first = before["advice"][0]
            change = f"{first['setting']}={first['value']}"
            after = raytrain(*line, *settings, change, PLANTED=cause)
            times = " | ".join(f"{each['step_s'] * 1000:.0f} ms" for each in (before, after))
            print(f"| {cause} | {first['cause']} | {first['share']:.0%} | `{change}` | {times} |")
            named.append(first["cause"])
    return named == list(CASES)
