"""Write LightGCN's split of Gowalla here as tables. A tenth of each user's training validates.

python gowalla_split.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np


def listed(path):
    lines = map(str.split, path.read_text().splitlines())
    return np.array([(user, item) for user, *items in lines for item in items], int)


def main(folder):
    rows = np.random.default_rng(0).permutation(listed(folder / "train.txt"))
    rows = rows[rows[:, 0].argsort(kind="stable")]
    sizes = np.bincount(user := rows[:, 0])
    held = np.arange(len(rows)) - (sizes.cumsum() - sizes)[user] < np.maximum(sizes // 10, 1)[user]
    tables = {"train": rows[~held], "val": rows[held], "test": listed(folder / "test.txt")}
    Path("data").mkdir()
    for name, table in tables.items():
        np.savetxt(f"data/{name}.csv", table, "%d", ",", header="user,item", comments="")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
