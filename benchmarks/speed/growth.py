"""How each task's CPU time and peak memory grow at ten times the data."""

import argparse
import gzip
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from common import add_data, add_parts, scratch_home, submit

BLOCK = 500_000
Maker = Callable[[int, Path, Path], list[str]]
"""Takes a size, a free path and the folder of real data, and returns the settings of that size."""


def interactions(rows: int, path: Path, data: Path) -> list[str]:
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
    return [f"data.path={path}"]


def pairs(size: int, path: Path, data: Path) -> list[str]:
    """Multi30k over and over. Each copy of a sentence gets a number, so that no two are equal."""
    path.mkdir()
    for file in (data / "multi30k").glob("*.gz"):
        lines = gzip.decompress(file.read_bytes()).removesuffix(b"\n").split(b"\n")
        copies = (b"%s %d\n" % (line, copy) for copy in count() for line in lines)
        with (path / file.stem).open("wb") as out:
            out.writelines(islice(copies, size if file.name.startswith("train") else len(lines)))
    short = ["train.steps=20", "decode.beam=1", "decode.max_ratio=0.1"]
    return [f"data.path={path}", "data.source=en", "data.target=de", *short]


def sample(key: str) -> Maker:
    return lambda size, path, data: [f"data.sample_{key}={size}"]


TASKS: dict[str, tuple[Maker, int, str]] = {
    "recommendation": (interactions, 1_000_000, "rows"),
    "translation": (pairs, 29_000, "pairs"),
    "federated": (sample("examples"), 10_000, "images"),
    "vqa": (sample("videos"), 200, "videos"),
}


def costs(task: str, size: int, data: Path) -> list[str]:
    """A dry run fills an empty cache, and then a run trains, validates and tests."""
    with scratch_home() as home:
        given = TASKS[task][0](size, home / "data", data)
        job = f"task={task} train.epochs=1 train.eval_every=1ep train.threads=1"
        runs = [submit(home, job, *given, *more) for more in (["--dry-run"], [])]
    return [f"{each.cpu_seconds:.1f} s, {each.largest_mb:,.0f} MB" for each in runs]


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, TASKS, "task")
    parser.add_argument("--sizes", type=int, nargs="+", metavar="N", help="in place of the usual")
    add_data(parser, "multi30k")


def run(args: argparse.Namespace) -> None:
    print("| Task | Data | Prepare | Train, validate and test |\n|---|---|---|---|")
    for task in args.parts or TASKS:
        _, usual, unit = TASKS[task]
        for size in args.sizes or (usual, 10 * usual):
            cells = [task, f"{size:,} {unit}", *costs(task, size, args.data)]
            print(f"| {' | '.join(cells)} |", flush=True)
