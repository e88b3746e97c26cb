"""How long two workers take to start: for a run, beside Lightning; for a trial; and after a kill.

The task is that of `raytrain new`, whose step takes about a millisecond. Lightning has its own
environment, since it would import transformers and more wherever they are installed.
"""

import argparse
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path

from common import RAYTRAIN, add_parts, curve, measure, output, scratch_home, submit
from peers.environments import python_of, script
from reliability.crashes import Victim

TWO = ["--workers", "2", "train.log_every=1"]


def told(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def row(what: str, figure: str, target: str, met: bool) -> bool:
    print(f"| {what} | {figure} | {target}: {'met' if met else '**missed**'} |", flush=True)
    return met


def first_step_of(run: Path) -> float:
    return curve(run, of="time")[0][1]


def first_step(home: Path, task: str, repeats: int) -> bool:
    """The sides take turns, since the machine's own speed drifts."""
    theirs, own = [], []
    for _ in range(repeats):
        lightning = python_of("lightning"), script("lightning_run"), 1
        peer = measure(home, "lightning", *lightning, OMP_NUM_THREADS="1")
        theirs.append(peer.result["times"][0] - peer.started)
        ours = submit(home, "train.steps=1", task, *TWO)
        own.append(first_step_of(Path(ours.result["path"])) - ours.started)
    ratio = statistics.median(own) / statistics.median(theirs)
    print(f"| Lightning's command to its first step | {told(theirs)} | |")
    figure = f"{told(own)}, {ratio:.2f} of Lightning's"
    return row("raytrain's command to its first step", figure, "at most 1.25", ratio <= 1.25)


def trial(home: Path, task: str, repeats: int) -> bool:
    """From the last line of one trial's metrics, so that its workers' end counts too."""
    search = f"train.steps=5 optim.lr=loguniform:1e-4,1e-3 --trials {repeats + 1} --parallel 1"
    line = [RAYTRAIN, "tune", task, *search.split(), *TWO, "--scheduler", "none", "--json"]
    trials = measure(home, "search", *line).result["trials"]
    runs = sorted((home / "runs" / each["run"] for each in trials), key=first_step_of)
    seconds = []
    for before, after in pairwise(runs):
        records = map(json.loads, (before / "metrics.jsonl").read_text().splitlines())
        ended = max(each["time"] for each in records if each["time"] < first_step_of(after))
        seconds.append(first_step_of(after) - ended)
    return row(
        "A trial's end to the next's first step", told(seconds), "under 3 s", max(seconds) < 3
    )


def recovery(home: Path, task: str, repeats: int) -> bool:
    job = "train.steps=1000000 checkpoint.every=20 train.restarts=99 --name victim"
    victim, seconds = Victim(home / "runs/victim", ["submit", task, *job.split(), *TWO]), []
    try:
        for kill in range(repeats):
            victim.until(lambda: any(victim.folder.glob("checkpoints/step-*")))
            time.sleep(1 + kill / repeats)  # Ray's controller polls once a second
            seconds.append(victim.kill("worker", kill % 2)[1])
    finally:
        victim.command.kill()
        victim.command.wait()
    return row("A worker's kill to the next step", told(seconds), "under 5 s", max(seconds) < 5)


PARTS = {"first-step": first_step, "trial": trial, "recovery": recovery}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    parser.add_argument("--repeats", type=int, default=5, help="of each figure")
    parser.add_argument("--task", help="raytrain's, in place of that one: a name or a full path")


def run(args: argparse.Namespace) -> bool:
    if args.repeats < 1:
        args.refuse("--repeats must be at least 1")
    with scratch_home() as home:
        output("new", home / "circle")
        task = f"task={args.task or home / 'circle.py'}"
        submit(home, "train.steps=1", task)  # makes the cache and the MLflow store
        print("| From, to | Median (least to most) | Target |\n|---|---|---|")
        met = [PARTS[name](home, task, args.repeats) for name in args.parts or PARTS]
    return all(met)
