"""A BPR step among 100,000 and a million items, with sparse and with dense updates."""

import argparse
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from common import curve, raytrain, scratch_home

USERS, ROWS, ITEMS = 100_000, 2_000_000, (100_000, 1_000_000)
JOB = (
    "submit task=recommendation model.name=bpr train.batch_size=8192 train.steps=60 "
    "train.log_every=5 data.val=none data.test=none"
)
TARGET = 1.5


def table(folder: Path, items: int) -> Path:
    """Every item is equally frequent, which is the worst case for the processor's caches."""
    users = np.random.default_rng(0).integers(USERS, size=ROWS)
    rows, path = np.column_stack([users, np.arange(ROWS) % items]), folder / f"{items}.csv"
    np.savetxt(path, rows, "%d", ",", header="user,item", comments="")
    return path


def step_ms(*given: object) -> float:
    ends = curve(Path(raytrain(*JOB.split(), *given)["path"]), of="time")
    return 1000 * median((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(ends[1:]))


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])


def run(args: argparse.Namespace) -> bool:
    print("| `model.sparse` | Workers | 100,000 items | A million | Ratio |\n" + "|---" * 5 + "|")
    met = True
    with scratch_home() as home:
        data = [f"data.path={table(home, items)}" for items in ITEMS]
        for sparse in ("true", "false"):
            for workers in args.workers:
                few, many = (
                    step_ms(x, f"model.sparse={sparse}", "--workers", workers) for x in data
                )
                print(f"| {sparse} | {workers} | {few:.1f} ms | {many:.1f} ms | {many / few:.2f} |")
                met &= sparse == "false" or many <= TARGET * few
    return met
