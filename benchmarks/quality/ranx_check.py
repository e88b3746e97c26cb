"""Score a run's test lists with ranx, beside the run's own figures.

It needs ranx and not raytrain. TEST_FILE is the atomic test file that the run was given. MAP is
left out, because ranx divides it by all relevant items and RecBole by at most K.
"""

import argparse
import json
from pathlib import Path

NAMES = {
    "ndcg": "ndcg",
    "recall": "recall",
    "mrr": "mrr",
    "hit": "hit_rate",
    "precision": "precision",
}


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("test", type=Path, metavar="TEST_FILE")


def run(args: argparse.Namespace) -> None:
    from ranx import Qrels, Run, evaluate  # not one of raytrain's requirements

    folder, test = args.folder, args.test
    relevant: dict[str, dict[str, int]] = {}
    for user, item, *_ in map(str.split, test.read_text().splitlines()[1:]):
        relevant.setdefault(user, {})[item] = 1
    table = json.loads((folder / "reports/predictions.table.json").read_text())
    rows = (dict(zip(table["columns"], row, strict=True)) for row in table["data"])
    lists = {
        row["user"]: {item: 1 / rank for rank, item in enumerate(row["recommended"].split(", "), 1)}
        for row in rows
    }
    ours = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    for name, theirs in NAMES.items():
        own, other = (
            ours[f"test/{name}_at_10"],
            evaluate(Qrels(relevant), Run(lists), f"{theirs}@10"),
        )
        print(f"{name}: raytrain {own:.10f}, ranx {other:.10f}, difference {abs(own - other):.0e}")
