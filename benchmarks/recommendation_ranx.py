"""Score a run's test lists with ranx, beside the run's own figures.

    python benchmarks/recommendation_ranx.py RUN_FOLDER TEST_FILE

It needs ranx and not raytrain. TEST_FILE is the atomic test file that the run was given. MAP is
left out, because ranx divides it by all relevant items and RecBole by at most K.
"""

import json
import sys
from pathlib import Path

from ranx import Qrels, Run, evaluate

NAMES = {
    "ndcg": "ndcg",
    "recall": "recall",
    "mrr": "mrr",
    "hit": "hit_rate",
    "precision": "precision",
}


def main() -> None:
    folder, test = map(Path, sys.argv[1:])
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


if __name__ == "__main__":
    main()
