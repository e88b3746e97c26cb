"""The one table reader: what is written is read back, in bounded memory, with true line numbers."""

import csv
import gzip
import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data import delimited, loaded, structured
from raytrain.data.loaded import read_table
from raytrain.data.table import TableReader, joined
from raytrain.data.text import find_encoding, read_text
from raytrain.data.values import cells_of
from raytrain.errors import UsageError

WORDS = ["a", "café", "007", "NA", "1,5", "#", "# b", '"', '""', '5"', ";", "|", "\t", "\n", "\\"]
WORDS += ["plain", "words", "of", "text", "=1+1", "'", "{}", "Größe"]
UNICODE = ["字", "😊", "\u2028", "\x85"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def rows_of(batches):
    return [list(row) for each in batches for row in zip(*map(cells_of, each.columns), strict=True)]


def random_table(draw, words):
    def cell():
        inner = " ".join(draw.choices(words, k=draw.randint(0, 3)))
        return draw.choice(["", f"x{inner}x", f"x{inner}x", f'"{inner}"', f"# {inner}x", "12"])

    names = [f"column {n}" for n in range(draw.randint(2, 5))]
    # The last cell is filled, as a row with nothing else would be blank or a comment.
    return names, [[*(cell() for _ in names[1:]), f"r{n}"] for n in range(draw.randint(1, 30))]


def as_delimited(draw, names, rows):
    sign, end = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    quoting, text = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
    spare = [""] * draw.choice([0, 0, 2])
    text.write(draw.choice(["", "", f"sep={sign}\n", "Exported on Monday\n\n"]))
    writer = csv.writer(text, delimiter=sign, quoting=quoting, lineterminator="\n")
    writer.writerows(row + spare for row in [names, *rows])
    text.write(draw.choice(["", "\n", sign * (len(names) - 1) + "\n"]))
    return text.getvalue().removesuffix(draw.choice(["", "\n"])).replace("\n", end)


def as_json(draw, names, rows):
    records = [dict(zip(names, row, strict=True)) for row in rows]
    options = {"ensure_ascii": draw.random() < 0.3}
    if draw.random() < 0.5:
        return "\n".join(json.dumps(each, **options) for each in records)
    whole = draw.choice([records, {"version": 1, "data": records}])
    return json.dumps(whole, indent=draw.choice([None, 2]), **options)


@pytest.mark.parametrize("form", ["delimited", "json", "parquet"])
def test_random_tables_read_back_the_same_cells(form, monkeypatch):
    for seed in range({"delimited": 300, "json": 100, "parquet": 20}[form]):
        draw = random.Random(seed)
        encoding = draw.choice(ENCODINGS)
        names, rows = random_table(draw, WORDS + UNICODE * (encoding != "cp1252"))
        if form == "parquet":
            table = pa.table(list(zip(*rows, strict=True)), names=names)
            pq.write_table(table, "table", row_group_size=draw.randint(1, 40))
        else:
            data = {"delimited": as_delimited, "json": as_json}[form](draw, names, rows)
            write("table", draw.choice([bytes, gzip.compress])(data.encode(encoding)))
        reader = TableReader(Path("table"), names)
        with monkeypatch.context() as patch:
            for module in (delimited, structured):
                patch.setattr(module, "BLOCK", draw.choice([1, 40, 300, 1 << 20]))
            batches = list(reader.batches())
        assert (batches[-1].names, rows_of(batches)) == (names, rows), seed
        assert not any(each.faults for each in batches), seed


@pytest.mark.parametrize("block", [1, 7, 30, 1 << 20])
def test_rejected_rows_keep_their_place_and_their_line(block, monkeypatch):
    text = 'a,b\n1,"two\nlines"\n\n2,b,c\n3,"open\n4,d\n# a note\n5\na,b\n6,"x \\"y\\""\n'
    reader = TableReader(write("t.csv", text), ["a"])
    monkeypatch.setattr(delimited, "BLOCK", block)
    rows = [row for batch in reader.batches() for row in batch.rows()]
    assert [(row.place, row.fault and row.fault[:7], row.cells.get("b")) for row in rows] == [
        ("line 2", None, "two\nlines"),
        ("line 5", "3 cells", None),
        ("line 6", "a quote", None),
        ("line 7", None, "d"),
        ("line 9", None, ""),
        ("line 11", None, 'x "y"'),
    ]
    assert reader.skipped == {"comments": (1, 8), "repeats of the header": (1, 10)}


def test_a_row_that_starts_like_a_comment_is_data_and_a_comment_is_counted():
    table = read_table(
        write("t.csv", "text,label\n# 1 hit,good\n# note\n#2,bad\n# end,\n"), ["text"]
    )
    assert [row.cells["text"] for row in table.rows] == ["# 1 hit", "#2"]
    assert table.warnings == ["t.csv: left out 2 lines as comments, the first being line 3."]


def test_json_lines_of_one_record_are_not_their_inner_list():
    record = {"video": "a.gif", "question": "Why?", "choices": [{"text": "x"}, {"text": "y"}]}
    for name in ("one.jsonl", "piped"):
        table = read_table(write(name, json.dumps(record) + "\n"), ["video", "question"])
        assert [row.cells for row in table.rows] == [record]


def test_json_values_keep_their_types_and_late_keys_count(monkeypatch):
    monkeypatch.setattr(structured, "BATCH_BYTES", 60)
    values = [2, "yes", 2**70, 0.5, True, [1, "a"], {"k": None}, "2024-01-01", "\ud83d", "  x\n"]
    records = [*({"a": each} for each in values), {"a": 1, "late": 7}]
    rows = read_table(write("t.jsonl", "\n".join(map(json.dumps, records))), ["a"]).rows
    assert repr([row.cells["a"] for row in rows]) == repr([*values, 1])
    assert rows[-1].cells["late"] == 7


@pytest.mark.parametrize("block", [1, 1 << 20])
def test_a_broken_json_line_takes_no_other_with_it(block, monkeypatch):
    monkeypatch.setattr(structured, "BLOCK", block)
    text = '{"a": 1}\n{"a": \n{"a": "open\n{"a": 4}\nwords\n[6]\n{"a": 7}\n{"a'
    rows = read_table(write("t.jsonl", text), ["a"], lenient=True).rows
    assert [row.place for row in rows] == [f"line {n}" for n in range(1, 9)]
    assert [row.cells["a"] for row in rows if not row.fault] == [1, 4, 7]
    with pytest.raises(UsageError, match="line 2, record 3: not valid JSON"):
        read_table(write("cut.json", '[{"a": 1},\n{"a": 2}'), ["a"], lenient=True)


def test_columns_that_differ_in_case_or_punctuation_stay_apart():
    table = read_table(write("t.csv", "T,t,NEUT%,NEUT#,Age\n1,2,3,4,5\n"), ["t"])
    assert table.names == ["T", "t", "NEUT%", "NEUT#", "Age"]
    cells = table.rows[0].cells
    assert [cells[table.require(name)] for name in ("T", "t", "NEUT%", "age")] == [*"1235"]
    with pytest.raises(UsageError, match="'NEUT%' and 'NEUT#'"):
        table.require("neut")
    with pytest.raises(UsageError, match="one column for 'age' and 'AGE'"):
        table.match(["age", "AGE"])


def test_several_files_are_one_table():
    write("a.csv", "x,y\n1,2\n")
    pq.write_table(pa.table({"Y": ["4"], "X": ["3"]}), "b.parquet")
    write("c.csv", "x,z\n5,6\n")
    readers = [TableReader(Path(name), ["x"]) for name in ("a.csv", "b.parquet", "c.csv")]
    batches = list(joined(readers[:2]))
    assert rows_of(batches) == [["1", "2"], ["3", "4"]]
    assert [each.place(0) for each in batches] == ["a.csv, line 2", "b.parquet, row 1"]
    with pytest.raises(UsageError, match=r"c\.csv does not have the columns of a\.csv"):
        list(joined(readers))


@pytest.mark.parametrize("text", ["µg;°C;€\n1;2;3\n", 'a,b\n$1,"%|;"\n', "id\né1\n", "😀❤️\n"])
def test_utf8_is_never_taken_for_another_encoding(text):
    assert read_text(write("t.csv", text), 1000) == text


def test_an_accent_after_megabytes_of_ascii_decides_and_the_guess_is_told():
    path = write("t.csv", b"text,label\n" + (b"x" * 999 + b",a\n") * 3000 + b"caf\xe9,b\n")
    table = read_table(path, ["text"])
    assert (find_encoding(path), table.rows[-1].cells["text"]) == ("cp1252", "café")
    assert "Windows-1252" in table.warnings[0]
    assert not read_table(path, ["text"], "cp1252").warnings


def test_a_workbook_is_named():
    write("sheet.xml", "<sheet/>" * 100)
    archive = Path(shutil.make_archive("book", "zip", ".", "sheet.xml"))
    with pytest.raises(UsageError, match=r"not a text file.*Excel"):
        read_table(archive, ["text"])


@pytest.mark.parametrize("nested", [False, True])
def test_a_tiny_parquet_file_of_20_gb_streams_or_is_refused_with_its_size(nested, monkeypatch):
    column = pa.DictionaryArray.from_arrays([0] * 20_000, ["x" * 1_000_000])
    column = pa.StructArray.from_arrays([column], ["en"]) if nested else column
    pq.write_table(pa.table({"text": column}), "t", compression="zstd", store_schema=False)
    assert Path("t").stat().st_size < 5000
    assert next(TableReader(Path("t")).batches()).columns[0].nbytes < 50 << 20
    monkeypatch.setattr(loaded, "free_memory", lambda: 2 << 30)
    with pytest.raises(UsageError, match=r"its 20,000 rows need 37\.\d GB, more than the 2\.0"):
        read_table(Path("t"), ["text"])


def test_one_row_that_outgrows_the_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(structured, "free_memory", lambda: 24 << 20)
    texts = pa.DictionaryArray.from_arrays([0] * 20_000, ["x" * 1_000_000])
    lists = {"18.6": texts, "0.0": pa.array(np.zeros(5_000_000, np.int8))}
    for size, members in lists.items():
        column = pa.ListArray.from_arrays([0, len(members)], members)
        pq.write_table(pa.table({"a": column}), "t", compression="zstd", store_schema=False)
        with pytest.raises(UsageError, match=f"a few of its rows unpack to {size} GB"):
            next(TableReader(Path("t")).batches())
    write("t.json.gz", gzip.compress(b'{"rows": [') + gzip.compress(b" " * (1 << 20)) * 50)
    with pytest.raises(UsageError, match="an object of over 1 MB"):
        next(TableReader(Path("t.json.gz")).batches())


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_a_delta_encoding_is_read(encoding):
    pq.write_table(
        pa.table({"a": ["xy", "xz"]}), "t", use_dictionary=False, column_encoding=encoding
    )
    assert rows_of(TableReader(Path("t")).batches()) == [["xy"], ["xz"]]


def test_a_gzip_file_that_outgrows_the_memory_is_refused_with_its_size(monkeypatch):
    write("t.csv.gz", gzip.compress(b"a,label\n") + gzip.compress(b"1,x\n" * (1 << 20)) * 200)
    monkeypatch.setattr(loaded, "free_memory", lambda: 1 << 29)
    with pytest.raises(UsageError, match=r"too large: its first [\d,]+ rows alone .* 0\.5 GB"):
        read_table(Path("t.csv.gz"), ["label"])


def test_the_sheet_of_release_0_1_0_is_still_read():
    from raytrain.data.columns import as_texts, plain_name, read_sheet

    sheet = read_sheet(write("t.inter", "Title\nuser_id:token\tx\n7\t1\n"), ["user_id"])
    assert (plain_name(sheet.names[0]), sheet.above) == ("user_id", 1)
    assert as_texts(sheet.columns[0]).to_pylist() == ["7"]
    assert str(sheet.error(0, "no")) == "t.inter, line 3: no"
