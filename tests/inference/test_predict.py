"""Answering files, options and Python records."""

import csv
import io
import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from harness import raytrain, refused, start
from use_kit import asked, read_lines, run, verdicts

from raytrain.data import writing
from raytrain.data.loaded import read_table
from raytrain.data.records import checked
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.task import Field


@pytest.mark.parametrize("name", ["text", "images", "sasrec", "translation", "vqa"])
def test_eleven_inputs_on_two_ranks_are_answered_in_order(name):
    file, requests = asked(name)
    model = InferenceModel.load(run(name))
    assert model.predictor.chunk < 11
    answers = read_lines(raytrain(f"predict {run(name)} {file} --format jsonl", ranks=2).out)
    assert answers == list(model.answers(file))
    assert len(answers) == 11 and not any("error" in each for each in answers)
    assert model.predict(requests) == verdicts(answers)
    alone = verdicts(model.predict([each])[0] for each in requests)
    for one, other in zip(alone, verdicts(answers), strict=True):
        assert one.pop("scores", 0) == pytest.approx(other.pop("scores", 0), abs=1e-5)
        assert one.pop("items", None) == other.pop("items", None)
        assert one == pytest.approx(other, abs=2e-4)


@pytest.mark.slow
def test_workers_keep_bad_rows_in_their_places():
    rows = [f"{number},{5 - number}" for number in range(11)]
    rows[2], rows[5], rows[6] = "1,lots", "1,2,3", '"1,2'
    Path("in.csv").write_text("\n".join(["X,Y", *rows]))
    done = raytrain(f"predict {run('mine')} in.csv --workers 2")
    answers = read_lines(done.out)
    assert answers == list(InferenceModel.load(run("mine")).answers(Path("in.csv")))
    assert [each.get("label", "")[:1] for each in answers] == [*"oo", "", *"==", "", "", *"===="]
    assert answers[2]["error"].startswith("line 4: y is 'lots', not a number")
    assert "line 7: 3 cells" in answers[5]["error"] and "line 8: a quote" in answers[6]["error"]
    assert "input 3: line 4" in done.err and "3 of 11 inputs" in done.err


@pytest.mark.slow
def test_a_workers_failure_is_told_and_leaves_no_output():
    raytrain("new odd")
    hook = """
    def encode(self, columns, seeds):
        print("chatter")
        if 99 in columns["x"]:
            raise KeyError("the task's own bug")
        return columns
"""
    Path("odd.py").write_text(Path("odd.py").read_text() + hook)
    raytrain("submit task=odd.py train.steps=1 train.eval_batch_size=100 --name odd")
    Path("in.csv").write_text("x,y\n1,1\n99,1\n")
    Path("out.csv").write_text("earlier")
    line = "predict odd in.csv -o out.csv train.eval_batch_size=1 --workers 2"
    err = raytrain(line, status=1).err
    assert "Rank 1 failed" in err and "the task's own bug" in err
    assert Path("out.csv").read_text() == "earlier" and not list(Path().glob(".out*"))
    assert list(json.loads(raytrain("predict odd --x 1 --y=-1").out)) == ["label", "probability"]


@pytest.mark.parametrize("victim", ["subprocess", "command"])
def test_a_killed_process_is_named_and_an_interrupt_leaves_nothing(victim):
    Path("in.csv").write_text("x,y\n" + "1,2\n" * 20_000)
    command = start(f"predict {run('mine')} in.csv -o out.jsonl --workers 2")
    command.wait_for(lambda: any(file.stat().st_size for file in Path().glob(".out*")))
    if victim == "subprocess":
        [process] = psutil.Process(command.pid).children()
        process.kill()
        assert "Rank 1 died" in command.wait().expect(1).err
    else:
        os.kill(command.pid, signal.SIGINT)
        assert "Traceback" not in command.wait().expect(130).err
    assert [file.name for file in Path().iterdir()] == ["in.csv"]


def test_a_files_name_chooses_its_format():
    Path("in").write_text('{"user": "u1"}\n{"user": []}\n{"user": "=1+1"}\n')
    expected = list(InferenceModel.load(run("bpr"), {"predict.k": 2}).answers(Path("in")))
    for suffix in ("csv", "parquet"):
        assert not raytrain(f"predict {run('bpr')} in predict.k=2 -o out.{suffix}").out
    stored = pq.read_table("out.parquet").to_pylist()
    assert [{k: v for k, v in row.items() if v is not None} for row in stored] == expected
    good, bad, stranger = csv.DictReader(io.StringIO(Path("out.csv").read_text()))
    assert json.loads(good["items"]) == expected[0]["items"]
    assert (bad["error"], bad["items"]) == (expected[1]["error"], "")
    assert (stranger["user"], stranger["fallback"]) == ("'=1+1", "true")
    refused(f"predict {run('bpr')} in -o out.xlsx", "cannot write .xlsx")


def test_translation_reads_a_table_only_by_its_name_and_header():
    model = InferenceModel.load(run("translation"))
    expected = model.predict(["the dog, a cat", "text"])
    Path("a.csv").write_text('id,EN\n1,"the dog, a cat"\n2,text\n3,too,many\n')
    *answers, bad = model.answers(Path("a.csv"))
    assert answers == expected and (model.predictor.line(bad), bad["error"][:6]) == ("", "line 4")
    Path("a.txt").write_text("the dog, a cat\ntext\n")
    assert list(model.answers(Path("a.txt"))) == expected


def test_one_input_can_be_given_as_options():
    _, [request, *_] = asked("vqa")
    [expected] = InferenceModel.load(run("vqa")).predict([request])
    line, video = f"predict {run('vqa')}", "vqa-data/media/test0.png"
    assert raytrain(f"{line} --image {video} --question 'How is it?'").json == expected
    assert raytrain(f"{line} {video} --question='How is it?' train.threads=1").json == expected
    refused(f"{line} --video gone.mp4 --question What", "Cannot read gone.mp4")
    refused(f"{line} --video {video} --qestion What", "Did you mean --question?")
    refused(line, "--video, --question")
    refused(f"{line} 'How is it?'", "There is no file How is it?", "--video, --question")
    listed = raytrain(f"predict {run('sasrec')} predict.k=3 --history i1 --history i2").json
    model = InferenceModel.load(run("sasrec"), {"predict": {"k": 3}})
    assert [listed] == model.predict([{"history": ["i1", "i2"]}]) and len(listed["items"]) == 3


def test_python_records_take_several_forms_and_leave_the_generator_alone():
    before = torch.get_rng_state()
    model = InferenceModel.load(run("numbers"))
    records = [{"x": 2, "y": np.float32(0)}, {"x": "-1", "y": 1.0, "note": "ignored"}]
    answers = model.predict(records)
    assert [each["label"] for each in answers] == ["=in", "out"]
    assert model.predict(pd.DataFrame(records)) == answers
    assert model.predict([{"x": 1}, None]) == [{"error": f"{n} is missing."} for n in "yx"]
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(UsageError, match="a list of inputs"):
        model.predict(records[0])

    folder, _ = asked("images")
    file = folder / "dark/0.png"
    by_path, by_bytes, named = InferenceModel.load(run("images")).predict(
        [file, file.read_bytes(), str(file)]
    )
    assert by_path == by_bytes and "not a file's bytes" in named["error"]


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        (Field("v", "integer"), "9007199254740993", 9007199254740993),
        (Field("v", "integer"), 3.0, 3),
        (Field("v", "boolean"), "No", False),
        (Field("v"), 7.0, "7"),
        (Field("v", "number", many=True), "[1, 2.5]", [1, 2.5]),
        (Field("v", many=True), "a|b", ["a", "b"]),
        (Field("v", "integer"), 2.5, UsageError),
        (Field("v", "number"), float("inf"), UsageError),
        (Field("v", "number", many=True), [1, None], UsageError),
        (Field("v"), ["a"], UsageError),
        (Field("v"), float("nan"), UsageError),
    ],
)
def test_values_get_their_fields_types(field, value, expected):
    if expected is UsageError:
        with pytest.raises(UsageError, match=r"^v is "):
            checked([field], {"v": value})
    else:
        assert checked([field], {"v": value}) == {"v": expected}


def written(form, answers, declared=()):
    writing.WRITERS[form](answers, declared, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("form", ["csv", "tsv"])
def test_text_never_becomes_a_formula(form):
    risky = ["=A1", "+A1", "-1+A1", "@SUM(1)", "\tx", "\rx", " \n=A1", "\uff1dA1"]
    safe = ["-1", "a=b", 'say "hi",\nthen go', "Zoë"]
    text = written(form, [{"=name": each, "n": -2.5} for each in risky + safe]).decode()
    header, *rows = csv.reader(io.StringIO(text, ""), delimiter={"csv": ",", "tsv": "\t"}[form])
    assert header == ["'=name", "n", "error", "warning"]
    assert [row[0] for row in rows] == [f"'{each}" for each in risky] + safe
    assert {row[1] for row in rows} == {"-2.5"}


def test_tables_are_written_in_pieces_and_lose_no_column(monkeypatch):
    monkeypatch.setattr(writing, "ROWS", 2)
    answers = [{"error": "a"}, {"error": "b"}, {"n": 1}]
    table = pq.read_table(io.BytesIO(written("parquet", answers, [Field("n", "number")])))
    assert table["n"].to_pylist() == [None, None, 1.0]
    assert json.loads(written("json", answers)) == answers
    assert (json.loads(written("json", [])), written("csv", [])) == ([], b"error,warning\r\n")
    with pytest.raises(RaytrainError, match="'n'"):
        written("csv", answers)


def test_only_a_lenient_reading_keeps_bad_rows():
    Path("t").write_text('{"a": 1}\n{"a": \n\n[2]\n{}\n{"a": 3}\n')
    rows = read_table(Path("t"), ["a"], lenient=True).rows
    assert [(row.place[5:], bool(row.fault)) for row in rows] == list(
        zip("12456", [False, True, True, False, False], strict=True)
    )
    with pytest.raises(UsageError, match="not valid JSON"):
        read_table(Path("t"), ["a"])
