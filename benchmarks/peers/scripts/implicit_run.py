"""Fit implicit's ALS on Gowalla's files, and rank all items for the test.

    python implicit_run.py FOLDER ITERATIONS

FOLDER has train.csv, val.csv and test.csv. The test leaves out training and validation items.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix

K = 10


def ndcg(model, wanted, seen):
    sizes = np.diff(wanted.indptr)
    users = np.flatnonzero(sizes).astype(np.int32)
    lists = model.recommend(users, seen[users], N=K)[0]
    found = np.asarray(wanted[users.repeat(K), lists.ravel()]).reshape(-1, K)
    gains = 1 / np.log2(np.arange(K) + 2)
    return float((found @ gains / gains.cumsum()[np.minimum(sizes[users], K) - 1]).mean())


def main(folder, iterations):
    files = (f"{folder}/{split}.csv" for split in ("train", "val", "test"))
    rows = [np.loadtxt(file, np.int32, delimiter=",", skiprows=1).T for file in files]
    shape = tuple(np.hstack(rows).max(1) + 1)
    train, val, test = (csr_matrix((np.ones(x.shape[1], "f"), tuple(x)), shape) for x in rows)
    model = AlternatingLeastSquares(64, 30, 30, iterations=int(iterations), random_state=0)
    begun = time.perf_counter()
    model.fit(train, show_progress=False)
    fitted = time.perf_counter()
    score = ndcg(model, test, train + val)
    result = {"fit": fitted - begun, "ranking": time.perf_counter() - fitted, "test": score}
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
