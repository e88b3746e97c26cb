"""Rows, labels and files that could silently change a result."""

from pathlib import Path

import pytest
from harness import raytrain, reach, refused, start

from raytrain.data.loaded import read_table
from raytrain.inference.predict import InferenceModel


def test_a_row_to_answer_is_not_taken_for_a_comment_or_a_header():
    Path("two.csv").write_text("text,label\n#1 fan,\n# a note\n# Title,\ntext,label\nlast,\n")
    Path("one.csv").write_text("text\nfirst\nText.\n")
    for file, texts in (
        ("two.csv", ["#1 fan", "# Title", "last"]),
        ("one.csv", ["first", "Text."]),
    ):
        rows = read_table(Path(file), ["text"], None, lenient=True).rows
        assert [row.cells["text"] for row in rows] == texts


@pytest.fixture
def run():
    raytrain("new mine")
    rows = [f"{n},5;{n % 7},25;{'ab'[n % 2]}" for n in range(40)]
    Path("data").mkdir()
    Path("data/train.csv").write_text("\n".join(["x;y;label", *rows]))
    raytrain("submit task=mine.py data.path=data train.steps=3 --name run")


def test_new_data_is_read_and_scored_as_training_was(run):
    Path("ask.csv").write_text("x;y\n1.250;2\n")
    trained = InferenceModel.load("run")
    assert [row["x"] for row in trained.predictor.read(Path("ask.csv"))] == [1250]

    Path("known.csv").write_text("x;y;label\n1;2;a\n3;4;b\n")
    Path("mixed.csv").write_text("x;y;label\n1;2;a\n3;4;b\n5;6;A\n7;8;B\n")
    known, mixed = (
        raytrain(f"evaluate run --data {name}.csv --json").json["metrics"]
        for name in ("known", "mixed")
    )
    assert mixed["test/loss"] == pytest.approx(known["test/loss"])
    assert (mixed["test/unknown_label"], "test/unknown_label" in known) == (0.5, False)

    Path("data/holdout.csv").write_text(Path("known.csv").read_text())
    refused("evaluate run --data data", "Only training data is recognised")


def test_predict_says_where_it_wrote_and_whether_the_run_had_finished(run):
    Path("ask.csv").write_text("x;y\n1;2\n")
    assert raytrain("predict run ask.csv -o out.csv").err == "Wrote the answers to out.csv.\n"
    refused("predict run ask.csv checkpoint.average=2", "checkpoint.average cannot change")
    command = start("resume run train.steps=1e6")
    reach(command, "run", 4)
    raytrain("stop run")
    command.wait().expect(0)
    assert "run has not finished" in raytrain("predict run ask.csv").err


def test_a_row_that_the_model_cannot_take_fails_alone(run, monkeypatch):
    trained = InferenceModel.load("run")
    forward = trained.task.forward

    def picky(model, batch):
        return forward(model, batch) if (batch["x"] < 9).all() else model(batch["x"][:, None])

    monkeypatch.setattr(trained.task, "forward", picky)
    answers = trained.predict([{"x": x, "y": 0} for x in (1, 10, 2)])
    assert ["error" in each for each in answers] == [False, True, False]


def test_only_the_export_s_own_files_are_registered(store, run, home):
    raytrain("export run -o model")
    Path("model/.env").write_text("KEY=hush")
    Path("model/data/mine.csv").write_text("private")
    raytrain("export run -o model --register mine", tracked=True)
    folder = Path(store.get_model_version_download_uri("mine", "1").removeprefix("file://"))
    assert folder.is_relative_to(home) and (folder / "MLmodel").exists()
    names = {path.name for path in folder.rglob("*")}
    assert {"model.safetensors", "requirements.txt", "mine.py", "serving.py"} <= names
    assert not {".env", "mine.csv"} & names
    assert Path("model/.env").exists()
