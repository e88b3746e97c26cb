"""A `TableTask` on Hugging Face's layouts, and what it says of its files and columns."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch_kit import configured, prepared

TASK = """
import torch
from raytrain.simple import Field, TableTask


class Own(TableTask):
    inputs = (Field("image", "bytes"), Field("caption"))
    targets = (Field("label", "integer"),)
    network = forward = losses = answers = None
"""


def rows(start, stop, caption="a cat"):
    return pa.Table.from_pylist(
        [
            {"image": {"bytes": b"%d" % n, "path": None}, "caption": caption, "label": n, "url": ""}
            for n in range(start, stop)
        ]
    )


def write_arrow(table, file):
    with pa.ipc.new_stream(str(file), table.schema) as stream:
        stream.write_table(table)


@pytest.fixture(autouse=True)
def task():
    Path("own.py").write_text(TASK)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("set/data/{split}-0000{n}-of-0000{of}.parquet", pq.write_table),
        ("set/{split}/data-0000{n}-of-0000{of}.arrow", write_arrow),
    ],
)
def test_shards_with_embedded_images_are_joined_in_order(name, write):
    for split, n, of, start in (("train", 0, 2, 0), ("train", 1, 2, 5), ("test", 0, 1, 10)):
        (file := Path(name.format(split=split, n=n, of=of))).parent.mkdir(
            parents=True, exist_ok=True
        )
        write(rows(start, start + 5), file)
    Path("set/extra.csv").write_text("a,b\n1,2\n")
    found = prepared(line := "data.path=set data.val=none")
    train = configured(line).open(found.folder, "train").table
    assert found.examples == {"train": 10, "val": 0, "test": 5}
    assert train["image"].to_pylist() == [b"%d" % n for n in range(10)]
    assert "Not used: url" in "".join(found.notes)
    assert "extra.csv" in found.warnings[0]


def test_paths_in_a_column_of_text_get_a_warning():
    pq.write_table(rows(0, 20, "images/1.jpg"), "rows.parquet")
    [warning] = prepared("data.path=rows.parquet").warnings
    assert "caption" in warning
    assert "file paths" in warning
