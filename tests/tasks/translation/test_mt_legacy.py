"""Release 0.1.0's readers of pairs still read."""

from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.errors import UsageError
from raytrain.tasks.translation.config import ParallelData

delimited = import_module("raytrain.tasks.translation.formats.delimited")
records = import_module("raytrain.tasks.translation.formats.records")


def test_the_released_readers_give_pairs():
    Path("a.csv").write_text("en,de\nyes,ja\n")
    Path("a.jsonl").write_text('{"translation": {"en": "yes", "de": "ja"}}\n')
    pq.write_table(pa.table({"en": ["yes"], "de": ["ja"]}), "a.parquet")
    readers = {
        "csv": delimited.delimited,
        "jsonl": records.json_records,
        "parquet": records.parquet,
    }
    for suffix, read in readers.items():
        part = read(Path(f"a.{suffix}"), ParallelData(source="de", target="en"))
        assert [pair[1:] for pair in part.pairs()] == [("ja", "yes", "")]


def test_the_released_layout_reads_lines():
    layout = delimited.Layout(delimited.Dialect(",", True), (1, 0), 2, 2, ["en", "de"])
    lines = ["en,de", '"a,', 'b",c', "# note", "", "en,de", "d,e,f", "g"]
    assert list(layout.pairs(lines, Path("a.csv"))) == [
        (2, "c", "a,\nb", ""),
        (7, "e", "d", "3 cells, where rows have 2"),
        (8, "", "g", ""),
    ]
    with pytest.raises(UsageError, match="line 2: a quote opens"):
        list(layout.pairs(["en,de", '"a,b', "c,d"], Path("a.csv")))
