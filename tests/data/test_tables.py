"""Tables as people save them, and splits."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.config import DataConfig
from raytrain.data.files import find_splits
from raytrain.data.loaded import read_table
from raytrain.data.records import checked
from raytrain.data.splits import complete_splits, files_by_split
from raytrain.data.values import as_text
from raytrain.errors import UsageError
from raytrain.task import Field

COLUMNS = ["video", "question", "answer"]
ROWS = [["a.gif", 'Is it a café, or "not"?', "no"], ["007", "How many; roughly?", "3"]]
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


def delimited(rows=ROWS, header=COLUMNS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return buffer.getvalue()


def read(data, name="table.csv", encoding=None):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    table = read_table(Path(name), COLUMNS, encoding)
    keys = [table.find(each) or table.require(each) for each in COLUMNS]
    return [[as_text(row.cells.get(key)) for key in keys] for row in table.rows]


CLEAN = delimited()
FORMS = {
    "tabs": delimited(delimiter="\t"),
    "semicolons": delimited(delimiter=";"),
    "pipes": delimited(delimiter="|"),
    "all quoted": delimited(quoting=csv.QUOTE_ALL),
    "crlf": delimited(lineterminator="\r\n"),
    "cr": delimited(lineterminator="\r"),
    "no last newline": CLEAN.rstrip(),
    "header case": delimited(header=[" Video", "QUESTION ", "Answer"]),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": 'Video, question and "answer, list, of, 2024\n\n' + CLEAN,
    "excel's sep": "sep=;\n" + delimited(delimiter=";"),
    "empty columns": delimited([["", *row, "", ""] for row in ROWS], ["", *COLUMNS, "", ""]),
    "padding": CLEAN.replace(",no", " , no\xa0").replace(',"Is', ', "Is'),
    "two files joined": delimited(ROWS[:1]) + "# more\n" + delimited(ROWS[1:]),
    "pasted from Markdown": f"```csv\n{CLEAN}```\n",
    "zero padding": CLEAN.replace(",no", ",no\0"),
    "json": json.dumps(RECORDS, indent=1),
    "json in an object": json.dumps({"version": 1, "data": RECORDS}),
    "json lines": "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "json numbers": json.dumps([RECORDS[0], RECORDS[1] | {"answer": 3.0}]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_table(form):
    assert read(FORMS[form]) == read(CLEAN) == ROWS


def test_parquet():
    pq.write_table(pa.Table.from_pylist(RECORDS), "source.parquet")
    assert read(Path("source.parquet").read_bytes(), "table.parquet") == ROWS


def test_parquet_with_text_that_is_not_utf8_is_named():
    text = pa.array([b"caf\xe9"]).view(pa.string())
    pq.write_table(pa.table({"question": text}), "table.parquet")
    with pytest.raises(UsageError, match="damaged Parquet"):
        read_table(Path("table.parquet"), COLUMNS)


CELLS = st.text('ab é字,;|"\t\n\u2028', min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1), st.sampled_from(",;|\t"))
def test_any_written_table_reads_back(rows, separator):
    assert read(delimited(rows, delimiter=separator)) == rows


def test_tab_separated_text_may_have_bare_quotes():
    rows = [["a.gif", '"Why?', "no"], ["b.gif", 'a 5" nail', "yes"]]
    assert read("\n".join(map("\t".join, [COLUMNS, *rows]))) == rows


@pytest.mark.parametrize(
    ("text", "encoding"), [("这是什么颜色", "gbk"), ("Что это такое", "cp1251")]
)
def test_another_script_in_a_legacy_encoding_is_not_guessed(text, encoding):
    data = delimited([["a.gif", text, "no"]]).encode(encoding)
    with pytest.raises(UsageError, match=r"line 2.*data\.encoding"):
        read(data)
    assert read(data, encoding=encoding)[0][1] == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("\ufeff \n", "is empty"),
        ("video,question,answer\n", "has no rows"),
        ("[]", "has no rows"),
        ("\n,,,\n", "has no rows"),
        ("video,question\na,b", "no 'answer' column. Its columns are: video, question"),
        ("video,question,answer,Answer\na,b,c,d", "two 'answer' columns"),
        ("video,question,answer\na,b, or c,d", "line 2: 4 cells in a table of 3 columns"),
        ('video,question,answer\na,b,c\na,"b,c\nd,e,f', "line 3: a quote opens here"),
        ("video,question,answer\n" + "x" * 2_000_000, "line 2: longer than the limit"),
        ('{"a": 1}\n{"a": }', "line 2: not valid JSON"),
        ('[{"a": 1}, 5]', "record 2: expected an object"),
        ('[{"a":' + "[" * 100_000, "nested too deeply"),
        (b"PK\x03\x04\x14\0\0\0\x08\0\x8d\xd8\xd8\x9d\0", "Excel"),
        (b"PAR1...", "damaged Parquet"),
        (bytes(range(256)), "not a text file"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
        (CLEAN.encode() * 30 + b"b.gif,caf\xe9,no", "line 91: not valid text"),
    ],
    ids=range(18),
)
def test_a_bad_table_is_named(data, message):
    with pytest.raises(UsageError, match=message):
        read(data)


@pytest.mark.parametrize(("value", "ending"), [("abc", r"\.$"), ("1e40", r" up to 1e\+30")])
def test_the_limit_on_numbers_is_named_only_for_one_past_it(value, ending):
    with pytest.raises(UsageError, match=f"not a number{ending}"):
        checked([Field("x", "number")], {"x": value})


def test_files_are_matched_to_splits_by_name():
    names = ["Train_qa.json", "dev.csv", "testset.json", "latest.csv", "interval.csv"]
    found = files_by_split(map(Path, names))
    assert [found[split].name for split in ("train", "val", "test")] == names[:3]
    with pytest.raises(UsageError, match=r"train\.csv and train\.json"):
        files_by_split(map(Path, ["train.csv", "train.json"]))


def test_a_folders_notes_are_no_tables():
    Path("data").mkdir()
    for name in ("README_first.txt", "LICENSE-CC.txt", "licence.json", "license_plates.csv"):
        Path("data", name).touch()
    assert find_splits(Path("data")) == {"train": [Path("data/license_plates.csv")]}


@given(st.lists(st.integers(0, 40), min_size=20).filter(lambda groups: len(set(groups)) > 4))
def test_held_out_splits_share_no_group_and_ignore_the_order(groups):
    def split(items, **data):
        return complete_splits({"train": items}, str, DataConfig(**data), "videos")[0]

    splits = split(groups)
    assert sorted(item for part in splits.values() for item in part) == sorted(groups)
    assert sum(len(set(part)) for part in splits.values()) == len(set(groups))
    assert all(splits.values())
    assert set(split(groups[::-1])["test"]) == set(splits["test"])
    everything = split(groups, val="none")
    assert (everything["test"], everything["val"]) == (splits["test"], [])


def test_too_few_groups_to_hold_out():
    with pytest.raises(UsageError, match=r"Too few videos \(2\).*data.val=none"):
        complete_splits({"train": [1, 2]}, str, DataConfig(), "videos")
