"""The reading functions of release 0.1.0 give what they gave, on today's reader."""

from pathlib import Path

import pyarrow as pa

from raytrain.data import columns, tables, text, typed
from raytrain.task import Field


def test_the_released_readers_work():
    Path("set").mkdir()
    (file := Path("set/train.csv")).write_bytes("name;price\nMüller;1,5\n".encode("utf-16"))
    fields = [Field("name"), Field("price", "number")]
    assert typed.find_tables(Path("set")) == {"train": file}
    assert typed.mark_of(file, fields, None) == "comma"
    assert text.decode(file.read_bytes(), file) == "name;price\nMüller;1,5\n"
    assert tables.split_cells('a, "b,c"', ",") == ["a", "b,c"]
    sheet = columns.read_sheet(file, ["name"])
    assert [each.to_pylist() for each in sheet.columns] == [["Müller"], ["1,5"]]
    typed.write_arrow([{"name": "a", "price": 2.0}], fields, Path("rows.arrow"))
    assert pa.ipc.open_file("rows.arrow").read_all().to_pylist() == [{"name": "a", "price": 2.0}]
