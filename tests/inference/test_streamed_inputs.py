"""Every task reads the inputs of `predict` a part at a time."""

import csv
import tracemalloc
from collections import deque
from pathlib import Path

import pytest
from use_kit import asked, read_lines, run, write_lines

from raytrain.data import delimited, loaded, structured
from raytrain.inference.predict import InferenceModel
from raytrain.tasks.recommendation.data import requests


def in_small_parts(monkeypatch):
    monkeypatch.setattr(loaded, "PART_CELLS", 100)
    monkeypatch.setattr(delimited, "BLOCK", 1000)
    monkeypatch.setattr(structured, "BATCH_ROWS", 25)
    monkeypatch.setattr(requests, "LINES", 25)


def write(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(f"{next(iter(row.values()))}\n" for row in rows)
        else:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *((name, ".csv") for name in ("mine", "numbers", "text", "bpr", "translation", "vqa")),
        *((name, ".txt") for name in ("text", "bpr")),
    ],
)
def test_parts_give_the_same_inputs_and_a_longer_file_needs_no_more_memory(
    name, suffix, monkeypatch
):
    first, read = asked(name)[0], InferenceModel.load(run(name)).predictor.read
    rows, file = read_lines(first.read_text())[:10], first.with_suffix(suffix)
    whole = list(read(write(file, rows * 30)))
    in_small_parts(monkeypatch)
    assert len(whole) == 300 and list(map(repr, read(file))) == list(map(repr, whole))

    def held(repeats):
        """What is allocated after 100 inputs."""
        write(file, rows * repeats)
        tracemalloc.start()
        inputs = iter(read(file))
        deque(zip(range(100), inputs, strict=False), 0)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    assert held(4000) - held(2000) < 100_000  # which is 5 bytes for each further row


def test_a_key_that_only_a_late_record_has_is_a_column_of_every_part(monkeypatch):
    in_small_parts(monkeypatch)
    write_lines("late.jsonl", [{"user": "u1"}] * 200 + [{"history": ["i1"]}])
    parts = list(loaded.table_parts(Path("late.jsonl"), ["user"]))
    assert len(parts) > 3 and {tuple(part.columns) for part in parts} == {("user", "history")}
    assert parts[-1].rows[-1].cells["history"] == ["i1"]
