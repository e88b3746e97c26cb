"""CPU time and peak memory of BPR as the interactions, the users and the items grow tenfold.

    python benchmarks/recommendation_scale.py [ROWS…]

The smallest size shows what a command costs to start.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from common import RAYTRAIN, scratch_home

BLOCK = 500_000
UNSPLIT = ("data.val=none", "data.test=none", "train.patience=0")
JOBS = {
    "prepare": (*UNSPLIT, "--dry-run"),
    "an epoch, from the cache": UNSPLIT,
    "prepare, an epoch, and two full rankings": (),
}


def generate(path: Path, rows: int) -> None:
    """A user has 100 rows on average and an item 200, both with a long tail."""
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, BLOCK):  # in blocks: a child's peak starts from its parent's
            size = min(BLOCK, rows - start)
            table = {
                "user": (generator.random(size) ** 1.5 * rows / 100).astype(int),
                "item": (generator.random(size) ** 2 * rows / 200).astype(int),
                "rating": generator.integers(1, 6, size),
                "timestamp": generator.integers(10**9, 17 * 10**8, size),
            }
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_header="none")
            pyarrow.csv.write_csv(pa.table(table), file, options)


def measure(*arguments: str) -> str:
    job = [RAYTRAIN, "submit", "task=recommendation", "train.epochs=1", "train.threads=1"]
    process = subprocess.Popen([*job, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"raytrain {' '.join(arguments)} failed.")
    return f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    print("rows", *JOBS, sep=" | ")
    for rows in map(int, sys.argv[1:] or (10_000, 1_000_000, 10_000_000)):
        with scratch_home() as home:
            generate(path := home / "interactions.csv", rows)
            costs = [measure(f"data.path={path}", *settings) for settings in JOBS.values()]
            print(f"{rows:,}", *costs, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
