"""What `make bench` makes of its measurements."""

import importlib
import json
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("peers.compare")
    (page := tmp_path / "page.md").write_bytes((ROOT / "docs/benchmarks.md").read_bytes())
    for name, path in (("PAGE", page), ("CACHE", tmp_path), ("LATEST", tmp_path / "last.json")):
        monkeypatch.setattr(module, name, path)
    return module


def result(peer, ours):
    sides = [each and {"figure": each, "megabytes": 1, "quality": ""} for each in (peer, ours)]
    return {"peer": sides[0], "raytrain": sides[1], "quality": ""}


@pytest.mark.parametrize(
    ("row", "peer", "ours", "cells"),
    [
        ("bpr", 0.4, 0.1, "0.400 s | 0.100 s | 4.0× | 4×: met"),
        ("bpr", 0.399, 0.1, "4.0× | 4×: **missed**"),
        ("transformer", 1000, 4500, "4,500 tokens/s | 4.5× | 4×: met"),
        ("vqa-step", 2, 2.2, "1.10 of its time | at most 1.05: **missed**"),
        ("help", None, 0.31, "at most 0.3 s: **missed**"),
    ],
)
def test_a_row_is_judged_by_its_own_kind_of_target(bench, row, peer, ours, cells):
    assert cells in bench.line(row, result(peer, ours))


def test_a_failed_row_loses_no_other_and_can_be_run_again(bench, monkeypatch):
    record = sys.modules["peers.record"]
    sound = record.Comparison(record.Side(50.0, 1), record.Side(0.125, 1))
    for name, row in bench.ROWS.items():
        monkeypatch.setitem(bench.ROWS, name, row._replace(compare=lambda _: sound))
    working = bench.ROWS["beam"]
    bench.ROWS["beam"] = working._replace(compare=lambda _: 1 / 0)
    monkeypatch.setattr(bench, "submit", lambda *_: None)
    ending = bench.PAGE.read_text().partition("<!-- end of")[2]

    main = importlib.import_module("bench").main
    assert main([]) == 1
    assert bench.PAGE.read_text().count("| **failed** |") == 1
    bench.ROWS["beam"] = working
    assert main(["beam", "--update"]) == 0
    page = bench.PAGE.read_text()
    assert (
        page.partition("<!-- end of make bench -->")[0].count("| 0.125 ")
        == len(bench.ROWS)
        == len(json.loads(bench.LATEST.read_text())["rows"])
    )
    assert page.count(" † |") == 1
    assert page.endswith(ending)
