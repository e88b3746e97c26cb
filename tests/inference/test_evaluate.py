"""Scoring a checkpoint on a split or on new data."""

import time
from pathlib import Path

import pytest
from harness import Quiet, raytrain, refused
from use_kit import SETTINGS, read_lines, run, trained, write_data, write_lines

from raytrain.driver.evaluate import Choice, evaluate
from raytrain.driver.ranks import inference_launcher
from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.runs import home
from raytrain.runs.journal import METRICS, Tail


class Heard(Quiet):
    def __init__(self):
        self.text = ""

    def say(self, text, level="info"):
        self.text += text


def scored(name, data, view=Quiet, split=None, **changes):
    choice = Choice(split, str(data), changes=changes)
    return evaluate(home.find(run(name)), choice, inference_launcher(1), view, time.time())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_runs_own_test_gets_the_same_scores_as_new_data(name):
    """Its words, classes and items alone would give another vocabulary than the run's."""
    folder = write_data(name, "data")
    for file in [*folder.glob("train.*"), *folder.glob("val.*")]:
        file.unlink()
    summary, recorded = scored(name, folder), trained(name)["metrics"]
    assert summary["examples"] == {"train": 0, "val": 0, "test": 11, "skipped": 0}
    assert "test/loss" in summary["metrics"]
    assert summary["metrics"] == pytest.approx({key: recorded[key] for key in summary["metrics"]})


@pytest.mark.slow
def test_any_checkpoint_is_scored_on_workers_and_the_run_stays_as_it_is():
    write_data("mine", "moved")
    line, before = f"evaluate {run('mine')} data.path=moved", contents(run("mine"))
    points = Tail(home.find(run("mine")).folder, METRICS).read()
    [expected] = [each for each in points if each["step"] == 20 and "val/loss" in each]
    summary = raytrain(f"{line} --split val --checkpoint 20 --workers 2 --json").json
    assert summary["metrics"] == {key: expected[key] for key in ("val/accuracy", "val/loss")}
    assert (summary["workers"], summary["checkpoint_steps"]) == (2, [20])
    assert summary.keys() > trained("mine").keys()
    assert summary["seconds"].keys() == trained("mine")["seconds"].keys()
    assert "mine, step 30, on 60 train examples" in raytrain(f"{line} --split train").out
    assert contents(run("mine")) == before

    refused(f"{line} --checkpoint 7", "no checkpoint '7'", "best, last, 10, 20, 30")
    refused(f"{line} model.width=4", "model.width cannot change")
    refused(f"evaluate {run('mine')}", "data.path", "--data PATH")
    write_lines("moved/val.jsonl", [{"x": 0, "y": 1, "label": "out"}])
    refused(line, "not the data that mine was trained on", "--data PATH")


def test_a_folder_of_splits_and_settings_of_the_scoring():
    folder = write_data("bpr", "data")
    summary = scored("bpr", folder, split="val")
    assert summary["metrics"]["val/ndcg_at_10"] == trained("bpr")["metrics"]["val/ndcg_at_10"]
    assert "test/hit_at_3" in scored("bpr", folder, **{"eval.k": "3"})["metrics"]
    with pytest.raises(UsageError, match="labelled"):
        scored("bpr", folder, **{"eval.mode": "labelled"})


def test_unknown_users_and_items_are_counted_and_new_sessions_are_scored():
    rows = ["u1,i12", "u1,other", "new,i1", "new,i2", "new,i3"]
    Path("new.csv").write_text("\n".join(["user,item", *rows]))
    summary = scored("bpr", "new.csv", view := Heard())
    assert (summary["examples"]["test"], summary["examples"]["skipped"]) == (1, 4)
    assert "Left out 4 rows" in view.text

    summary = scored("sasrec", "new.csv", **{"eval.k": "17"})
    assert (summary["examples"]["test"], summary["examples"]["skipped"]) == (3, 1)
    model = InferenceModel.load(run("sasrec"), {"predict.k": 17, "predict.exclude_seen": False})
    histories = [[f"i{n}" for n in range(3, 10)], ["i1"], ["i1", "i2"]]
    lists = [each["items"] for each in model.predict({"history": each} for each in histories)]
    ranks = [1 + items.index(item) for items, item in zip(lists, ("i12", "i2", "i3"), strict=True)]
    assert summary["metrics"]["test/mrr_at_17"] == pytest.approx(sum(1 / r for r in ranks) / 3)

    Path("new.csv").write_text("user,item\n1,2\n")
    with pytest.raises(UsageError, match="knows none"):
        scored("bpr", "new.csv")


@pytest.mark.parametrize("name", ["numbers", "mine"])
def test_a_label_that_the_model_lacks_counts_as_wrong(name):
    Path("new.csv").write_text("label;y;x\nout;3,5;0\n=in;0;3\nother;0;3\nout;4;0\n")
    assert scored(name, "new.csv")["metrics"]["test/accuracy"] == 0.75


def test_data_that_does_not_fit_is_refused():
    rows = read_lines((write_data("numbers", "data") / "test.jsonl").read_text())
    write_lines("labels.jsonl", [row | {"label": n % 2} for n, row in enumerate(rows)])
    for name, data, fragment in [
        ("numbers", "labels.jsonl", "one of the model's classes"),
        ("text", "data/test.jsonl", "no 'text' column"),
        ("images", "data/test.jsonl", "has 2 values, and the model takes 8 × 8 × 3"),
        ("mine", "absent", "no file or folder"),
    ]:
        with pytest.raises(UsageError, match=fragment):
            scored(name, data)
