import datetime

import pytest

from raytrain.data.kinds import is_identifier, kind_of, literal

CELLS = {
    "bytes": [b"\x89PNG", {"bytes": b"x", "path": None}, r"b'\x89PNG'", "data:image/png;base64,AA"],
    "lists": [[1], "[0.5, 1]", "['yes', 'no']", "[1. 2. 3.]"],
    "objects": [{"a": 1}, '{"a": 1}', "{'a': 1}"],
    "file paths": ["scan 1.PNG", r"C:\data\a.dat", "docs/a.txt", {"bytes": None, "path": "a.jpg"}],
    "URLs": ["https://example.org/a.png", "s3://bucket/a"],
    "markup": ["<talkid>5</talkid>", '<seg id="1">Hello</seg>'],
    "dates": ["2024-01-31", "31/01/2024 10:30", datetime.date(2024, 1, 1)],
    "numbers": [1, 0.5, "1,5", "$3"],
    "text": [
        "[laughs] no",
        "I <3 it",
        "yes/no",
        "see https://example.org",
        "good<br />bad",
        "1.2.3",
    ],
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_columns_kind_is_told(kind):
    assert [kind_of([cell, "", None, "NA"]) for cell in CELLS[kind]] == [kind] * len(CELLS[kind])


def test_a_few_odd_cells_do_not_change_the_kind():
    assert kind_of(["fine"] * 5 + ["a.png"] * 5) == "text"
    assert kind_of(["fine"] + ["a.png"] * 9) == "file paths"


def test_a_spelled_list_is_read_and_never_run():
    assert literal("['a b' 'c']") == literal("['a b', 'c']") == ["a b", "c"]
    assert literal("['room 1 2']") == ["room 1 2"]
    for text in ("[open('x', 'w')]", "[" * 100_000, "{1}"):
        assert literal(text) == text


def test_an_identifier_counts_or_says_so_and_never_repeats():
    assert is_identifier("n", range(5, 50))
    assert is_identifier("PatientId", [f"p{n * 7}" for n in range(50)])
    assert not is_identifier("user_id", [n // 2 for n in range(50)])
    assert not is_identifier("income", [n * n for n in range(50)])
