"""Test scores of each recommendation model with its default settings.

`bench.py recbole` fetches MovieLens-100k, and RecBole's split of it.
"""

import argparse
from statistics import mean

from common import cpu_seconds, raytrain, scratch_home

METRICS = ("test/ndcg_at_10", "test/recall_at_10", "test/baseline/ndcg_at_10", "val/ndcg_at_10")


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--models", default="pop,bpr,neumf,lightgcn,multivae,ease,als,itemknn")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--config")


def run(args: argparse.Namespace) -> None:
    job = ["submit", "task=recommendation", f"data.path={args.data}", "train.threads=1"]
    job += [*args.settings, *(["--config", args.config] if args.config else [])]
    print("model", *METRICS, "NDCG of each seed", "steps", "CPU s of a command", sep=" | ")
    with scratch_home():
        for name in args.models.split(","):
            seeds, before = 1 if name in ("pop", "ease", "itemknn") else args.seeds, cpu_seconds()
            runs = [raytrain(*job, f"model.name={name}", f"seed={seed}") for seed in range(seeds)]
            means = (f"{mean(run['metrics'][key] for run in runs):.4f}" for key in METRICS)
            each = ", ".join(f"{run['metrics'][METRICS[0]]:.4f}" for run in runs)
            steps = ", ".join(str(run["steps"]) for run in runs)
            cost = f"{(cpu_seconds() - before) / seeds:.0f}"
            print(name, *means, each, steps, cost, sep=" | ", flush=True)
