"""What ten times the size costs: a step, a save, one more video, `sync` and `compare`."""

import argparse
import csv
import json
import os
import shutil
import statistics
from itertools import pairwise
from pathlib import Path

import numpy as np
from common import add_parts, curve, output, raytrain, scratch_home, timed
from PIL import Image

SIZES = 1_000, 10_000
WINDOW = 300


def row(what: str, figures: list[float], unit: str, limit: float | None = None) -> None:
    ratio = figures[1] / figures[0]
    result = f"at most {limit:g}: {'met' if ratio <= limit else '**missed**'}" if limit else ""
    cells = [what, *(f"{each:.3g} {unit}" for each in figures), f"{ratio:.2f}", result]
    print(f"| {' | '.join(cells)} |", flush=True)


def task_file(home: Path) -> str:
    output("new", home / "mine")
    return f"task={home / 'mine.py'}"


def steps() -> None:
    """Every step validates, so a run has as many validations as steps."""
    each_step = "train.eval_every=1", "train.log_every=1", "train.eval_batch_size=100"
    step_ms, save_ms, first_s, again_s = [], [], [], []
    for size in SIZES:
        with scratch_home() as home:
            job = (
                task_file(home),
                *each_step,
                "train.threads=1",
                "train.patience=99999",
                "optim.schedule=plateau",
            )
            raytrain(
                "submit", *job, f"train.steps={size}", "checkpoint.every=99999", "--name", "run"
            )
            # Last come steps without saves, and then steps that each wait for the save before.
            for figures, every in ((step_ms, 99999), (save_ms, 1)):
                size += WINDOW
                raytrain("resume", "run", f"train.steps={size}", f"checkpoint.every={every}")
                times = [at for _, at in curve(home / "runs/run", of="time")[-WINDOW:]]
                figures.append(1000 * statistics.median(b - a for a, b in pairwise(times)))
            again_s.append(timed("sync", "run")[1])
            for name in ("mlflow.db", "runs/run/tracking.json"):
                (home / name).unlink()
            first_s.append(timed("sync", "run")[1])
    row("A step with its validation, after that many", step_ms, "ms", 1.5)
    row("The same with a save", save_ms, "ms", 1.5)
    row("`sync` of that many steps to a new store", first_s, "s")
    row("`sync` again", again_s, "s", 10)


def written(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def videos() -> None:
    draws, seconds, megabytes = np.random.default_rng(0), [], []
    with scratch_home() as home:
        job = "submit", "task=vqa", f"data.path={home / 'q.csv'}", "data.frame_size=64", "--dry-run"
        rows = [("video", "question", "answer")]

        def grow(count: int) -> None:
            while (number := len(rows)) <= count:
                pixels = draws.integers(256, size=(15, 8, 8), dtype=np.uint8)
                first, *rest = map(Image.fromarray, pixels)
                first.save(home / f"{number}.gif", save_all=True, append_images=rest)
                rows.append((f"{number}.gif", f"What is {number % 50}?", "abc"[number % 3]))
            with (home / "q.csv").open("w", newline="") as file:
                csv.writer(file).writerows(rows)

        for size in SIZES:
            grow(size)
            raytrain(*job)
            before, times = written(home / "cache"), []
            for more in range(1, 6):
                grow(size + more)
                times.append(timed(*job)[1])
            seconds.append(statistics.median(times))
            megabytes.append((written(home / "cache") - before) / 5e6)
    row("A dry run with one video more than that", seconds, "s", 1.5)
    row("What it adds to the cache", megabytes, "MB")


def compare() -> None:
    seconds = []
    with scratch_home() as home:
        raytrain(
            "submit", task_file(home), "train.steps=1000", "train.log_every=1", "--name", "run"
        )
        config = (home / "runs/run/config.yaml").read_text()
        metadata = json.loads((home / "runs/run/run.json").read_text())
        for number in range(1000):
            copy = shutil.copytree(
                home / "runs/run", home / f"runs/r{number}", copy_function=os.link
            )
            for name, text in {
                "config.yaml": config.replace("width: 32", f"width: {number + 1}"),
                "run.json": json.dumps(metadata | {"id": f"{number:032x}"}),
            }.items():
                (copy / name).unlink()
                (copy / name).write_text(text)
            if number + 1 in (100, 1000):
                seconds.append(timed("compare", *(f"r{each}" for each in range(number + 1)))[1])
    row("`compare` of a tenth as many runs", seconds, "s")


PARTS = {each.__name__: each for each in (steps, videos, compare)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(args: argparse.Namespace) -> None:
    print(f"| | {' | '.join(f'{size:,}' for size in SIZES)} | Ratio | Target |\n{'|---' * 5}|")
    for name in args.parts or PARTS:
        PARTS[name]()
