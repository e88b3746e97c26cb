"""What a search costs, and whether it finds better settings.

`bpr` needs MovieLens-100k, which `bench.py recbole` fetches.
"""

import argparse
import json
import statistics
from pathlib import Path

import psutil
from common import add_parts, raytrain, scratch_home, timed

SAMPLE = "task=recommendation"


def validation(metrics: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key.startswith("val/")}


def bare(args: argparse.Namespace) -> str:
    search, seconds = timed("tune")
    again, best = raytrain("submit", "--config", search["best"]["config"]), search["best"]
    same = validation(again["metrics"]) == validation(best["metrics"])
    return f"{len(search['trials'])} trials in {seconds:.0f} s; the winner is reproduced: {same}"


def overhead(args: argparse.Namespace) -> str:
    """One trial at a time, so that all but training and evaluation is overhead."""
    line = f"tune {SAMPLE} train.epochs=2 train.threads=1 --trials 50 --parallel 1"
    search, seconds = timed(*line.split())
    runs = [each for each in raytrain("runs") if each["run"] != search["run"]]
    work = [each["seconds"]["train"] + each["seconds"]["evaluate"] for each in runs]
    gaps = [b["created"] - a["created"] - w for a, b, w in zip(runs, runs[1:], work, strict=False)]
    return (
        f"{len(runs)} trials in {seconds:.0f} s, of which {sum(work):.1f} s is training and "
        f"evaluation: {(seconds - sum(work)) / len(runs):.2f} s a trial with the start and the "
        f"end, and a median of {statistics.median(gaps):.2f} s from one trial to the next"
    )


def asha(args: argparse.Namespace) -> str:
    line = f"tune {SAMPLE} train.epochs=9 --trials 6 --workers 2 --scheduler asha"
    search, seconds = timed(*line.split())
    ends = [f"{each['status']} at {each['steps']}" for each in search["trials"]]
    home = str(Path(search["path"]).parents[1])
    left = [
        each.pid
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get("RAYTRAIN_HOME") == home
    ]
    return f"{seconds:.0f} s: {', '.join(ends)}; processes left: {left}"


def bpr(args: argparse.Namespace) -> str:
    job = "task=recommendation", f"data.path={args.movielens}"
    search, seconds = timed("tune", *job, "--trials", 30)
    default, best = raytrain("submit", *job, "train.threads=1"), search["best"]
    told = {
        name: [round(each["metrics"][f"{split}/ndcg_at_10"], 4) for split in ("val", "test")]
        for name, each in (("winner", best), ("defaults", default))
    }
    return f"{seconds:.0f} s; NDCG@10 on validation and test: {json.dumps(told)}; {best['params']}"


PARTS = {each.__name__: each for each in (bare, overhead, asha, bpr)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    parser.add_argument("--movielens", type=Path, metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    if "bpr" in (names := args.parts or PARTS) and not args.movielens:
        args.refuse("bpr needs --movielens")
    for name in names:
        with scratch_home():
            print(f"{name}: {PARTS[name](args)}", flush=True)
