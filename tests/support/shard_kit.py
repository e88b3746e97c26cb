"""Parquet shards whose rows are numbered, and a `TorchTask` that streams them."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch_kit

STEP = """
def example(self, row):
    with open(f"{os.environ['TEST_OUTPUT']}/seen", "a") as file:
        print(row["id"], file=file)
    return torch.tensor(row["x"]) + 0.1 * random.gauss(), row["y"]
"""


def rows(first, count):
    x = np.random.default_rng(first).normal(size=(count, 4)).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int64)
    return pa.table({"id": np.arange(first, first + count), "x": list(x), "y": y})


def write_shard(name, table, group=10, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, name, row_group_size=group, **options)


def write_set(folder="data", train=(95, 64, 44), val=23, group=10):
    """As Hugging Face lays it out. The validation's ids start at 10,000."""
    for number, count in enumerate(train):
        name = f"{folder}/data/train-{number:05}-of-{len(train):05}.parquet"
        write_shard(name, rows(sum(train[:number]), count), group)
    if val:
        write_shard(f"{folder}/data/validation-00000-of-00001.parquet", rows(10_000, val), group)
    Path(folder, "README.md").write_text("A data set.")


def write_task(returned="Shards(self.config.data.path / split, transform=self.example)", *more):
    dataset = (
        f"def dataset(self, split):\n    from raytrain.simple import Shards\n    return {returned}"
    )
    torch_kit.write(STEP, dataset, *more)


def seen():
    """Return how often each row has been loaded since the last call."""
    file = Path(os.environ["TEST_OUTPUT"], "seen")
    counts = Counter(map(int, file.read_text().split()))
    file.unlink()
    return counts
