"""Train with train.micro_batches=auto under `ulimit -d`, and compare with an uncapped run."""

import argparse
import resource
from pathlib import Path

from common import curve, raytrain, scratch_home

from raytrain.runs.journal import memory_changes
from raytrain.storage.local import Folder

JOB = [
    *("submit", "task=translation", "train.batch_size=3000", "train.steps=5", "train.log_every=1"),
    *("data.held_out=20", "data.test=none", "train.threads=1", "train.device=cpu"),
]


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cap-mb", type=int, default=700, help="for each process")


def run(args: argparse.Namespace) -> bool:
    with scratch_home():
        free = Path(raytrain(*JOB)["path"])
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (args.cap_mb << 20, limits[1]))
        capped = Path(raytrain(*JOB, "train.micro_batches=auto")["path"])
        for each in (changes := memory_changes(Folder(capped))):
            print("After step {step}: {setting} from {from} to {to}".format_map(each))
        pairs = zip(curve(free), curve(capped), strict=True)
        difference = max(abs(one - other) for (_, one), (_, other) in pairs)
        peak = max(value for _, value in curve(free, "perf/peak_memory_mb"))
        print(f"Uncapped peak: {peak:,.0f} MB. Largest difference of a loss: {difference:.1e}")
        return bool(changes) and difference < 1e-4
