"""The time and peak memory of preparing ten million interactions, and tables of 3 GB."""

import argparse
import random
from pathlib import Path

from common import RAYTRAIN, add_parts, measure, scratch_home

from speed.growth import interactions

TASK = """
import torch
from raytrain.simple import Field, TableTask


class Stars(TableTask):
    inputs = (Field("review"),)
    targets = (Field("rating", "number"),)

    def network(self):
        return torch.nn.Linear(1, 1)

    def forward(self, model, batch):
        return model(torch.tensor([[float(len(each))] for each in batch["review"]]))[:, 0]

    def losses(self, outputs, batch):
        return (outputs - batch["rating"]) ** 2

    def answers(self, outputs, batch):
        return {"rating": outputs}
"""
PARTS = ("interactions", "reviews", "own-task")


def reviews(size: int, path: Path) -> int:
    """Write rows with a quoted text of 1 kB until there are `size` bytes. Returns their number."""
    draw, rows = random.Random(0), 0
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 9))) for _ in range(5000)]
    texts = [", ".join(draw.choices(words, k=133)) for _ in range(1000)]
    with path.open("w") as file:
        written = file.write("user,item,rating,timestamp,review\n")
        while written < size:
            rows += 1
            user, item = draw.randrange(size // 10_000), draw.randrange(size // 100_000)
            text = f'"{rows} {draw.choice(texts)}"'
            written += file.write(f"u{user},i{item},{rows % 5 + 1},{10**9 + rows},{text}\n")
    return rows


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    parser.add_argument("--scale", type=float, default=1, help="factor on the tables' sizes")
    parser.add_argument("--raytrain", nargs="+", default=[RAYTRAIN], help="commands to compare")
    parser.add_argument("--repeats", type=int, default=1, help="the commands take turns")


def run(args: argparse.Namespace) -> None:
    print("| Part | Table | Command | CPU time | Peak |\n|---|---|---|---|---|")
    for part in args.parts or PARTS:
        with scratch_home() as work:
            path, task = work / "table.csv", "recommendation"
            if part == "interactions":
                interactions(rows := int(10**7 * args.scale), path, work)
            else:
                rows = reviews(int(3e9 * args.scale), path)
            if part == "own-task":
                (work / "stars.py").write_text(TASK)
                task = str(work / "stars.py")
            table = f"{rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB"
            for command in args.raytrain * args.repeats:
                with scratch_home() as home:
                    words = ["submit", f"task={task}", f"data.path={path}", "--dry-run", "--json"]
                    cost = measure(home, "raytrain", command, *words)
                cells = part, table, command, f"{cost.cpu_seconds:.1f} s"
                print(f"| {' | '.join(map(str, cells))} | {cost.largest_mb:,.0f} MB |", flush=True)
