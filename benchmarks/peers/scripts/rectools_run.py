"""Train RecTools' SASRec, at the size of raytrain's, until a validation NDCG@10.

    python rectools_run.py ML-100K.INTER TARGET EVERY MOST

Each user's last two rows are held out, and seen items are left out of the rankings. The clock
stops for the validation after EVERY epochs. If MOST do not reach the target, the best one counts.
"""

import json
import logging
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel

SIZE = {"n_blocks": 2, "n_heads": 2, "n_factors": 64, "session_max_len": 50, "dropout_rate": 0.2}


def main(path, target, every, most):
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    table = pd.read_csv(path, sep="\t", header=0, names=["user_id", "item_id", "weight", "time"])
    table = table.sort_values("time", kind="stable").drop(columns="time")
    table = table.assign(weight=1.0, datetime=pd.to_datetime(np.arange(len(table)), unit="s"))
    from_end, model = (
        table.groupby("user_id").cumcount(ascending=False),
        SASRecModel(**SIZE, lr=0.003),
    )

    def ndcg(place):
        wanted, seen = table[from_end == place], Dataset.construct(table[from_end > place])
        lists = model.recommend(wanted.user_id, seen, 10, True, on_unsupported_targets="ignore")
        ranks = lists.merge(wanted, on=["user_id", "item_id"])["rank"]
        return float((1 / np.log2(ranks + 1)).sum() / len(wanted))

    train, seconds, epochs, best = Dataset.construct(table[from_end > 1]), 0.0, 0, {"val": -1.0}
    while best["val"] < target and epochs < most:
        seconds -= time.perf_counter()
        model.fit_partial(train, every, every)
        seconds += time.perf_counter()
        epochs, score = epochs + every, ndcg(1)
        if score > best["val"]:
            best = {"seconds": seconds, "epochs": epochs, "val": score, "test": ndcg(0)}
    Path("result.json").write_text(json.dumps(best))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), *map(int, sys.argv[3:]))
