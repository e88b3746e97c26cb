"""Run raytrain beside the tools that its users would otherwise pick.

A run of all rows writes its table into docs/benchmarks.md, which has the method. Results, logs and
the peers' environments go to BENCH_CACHE, or to ~/.cache/raytrain-bench.
"""

import argparse
import json
import os
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from common import ROOT, add_data, add_fashion_mnist, add_parts, scratch_home, submit

from peers.environments import CACHE
from peers.record import Bench
from peers.table import ROWS, line, placed, table

PAGE = ROOT / "docs" / "benchmarks.md"
LATEST = CACHE / "results.json"
"""What the page's table was made from."""


def machine(cores: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (each.partition(":")[2].strip() for each in lines if each.startswith("model name"))
    return f"Measured on {cores} cores of: {next(names, os.uname().machine)}."


def attempt(name: str, bench: Bench) -> dict[str, Any]:
    start = time.monotonic()
    try:
        result = asdict(ROWS[name].compare(bench))
    except Exception as error:  # noqa: BLE001 (one row's failure must not lose the others)
        traceback.print_exc()
        result = {"error": str(error)}
    return result | {"seconds": round(time.monotonic() - start)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, ROWS, "row")
    add_data(parser, "multi30k, gowalla and msvd-qa")
    add_fashion_mnist(parser)
    parser.add_argument("--smoke", action="store_true", help="only check that the rows run")
    parser.add_argument("--update", action="store_true", help="replace these rows in the table")


def publish(results: dict[str, Any], update: bool) -> None:
    if update:
        again = {name: row | {"apart": True} for name, row in results["rows"].items()}
        results = results | {"rows": json.loads(LATEST.read_text())["rows"] | again}
    LATEST.write_text(json.dumps(results, indent=1))
    PAGE.write_text(placed(PAGE.read_text(encoding="utf-8"), table(results)), encoding="utf-8")


def run(args: argparse.Namespace) -> bool:
    """Return whether every row ran."""
    if args.update and (args.smoke or not args.parts or not LATEST.exists()):
        args.refuse("--update takes some rows, after a run of all, and does not go with --smoke")
    (CACHE / "runs").mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=CACHE / "runs"))
    cores = len(os.sched_getaffinity(0))
    bench = Bench(work, args.data.resolve(), args.fashion_mnist.resolve(), cores, args.smoke)
    results: dict[str, Any] = {"machine": machine(cores), "rows": {}}
    with scratch_home():
        if not args.smoke:  # makes MLflow's store, which a user's later runs find there too
            submit(work, "task=recommendation train.steps=1")
        for name in args.parts or ROWS:
            result = results["rows"][name] = attempt(name, bench)
            (work / "results.json").write_text(json.dumps(results, indent=1))
            print(f"{line(name, result)} ({result['seconds']} s)", flush=True)
    print(f"The results and logs are in {work}")
    if args.update or not (args.parts or args.smoke):
        publish(results, args.update)
    return not any("error" in each for each in results["rows"].values())
