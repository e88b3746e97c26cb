"""Several answers to a question: reading them, training on them, and soft accuracy."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vqa_kit import ALL, draw_clips, prepare, split, table

from raytrain.tasks.vqa.data.accuracy import accuracy, token_f1

GIVEN = [["no"] * 8 + ["Yes"] * 2, ["yes"] * 9 + ["no"]]
SETTINGS = f"data.path=q.csv {ALL} model.width=16"


@pytest.fixture(autouse=True)
def clips():
    draw_clips()


def answered(cells, **more):
    rows = [(n, "Is it?", cell, *more.values()) for n, cell in enumerate(cells)]
    table("q.csv", rows, ("video", "question", "answers", *more))


def test_soft_accuracy_is_the_mean_over_leaving_one_person_out():
    @given(st.lists(st.sampled_from("xyz"), min_size=4, max_size=12))
    def check(answers):
        others = [answers[:n] + answers[n + 1 :] for n in range(len(answers))]
        expected = np.mean([min(1, each.count("x") / 3) for each in others])
        assert accuracy("x", answers) == pytest.approx(expected)

    check()
    assert accuracy("two dogs.", ["2 dogs", "the 2 dogs", *"x" * 8]) == pytest.approx(0.6)
    assert [accuracy(each, ["nyc", "new york"]) for each in ("new york", "york")] == [1, 0]


def test_every_spelling_of_a_list_is_the_same_data():
    objects = [[{"answer": a, "answer_confidence": "yes"} for a in each] for each in GIVEN]
    found = set()
    for lists in (GIVEN, objects, [{"answer": each} for each in GIVEN]):
        records = [{"video": n, "question": "Is it?", "answers": a} for n, a in enumerate(lists)]
        Path("q.json").write_text(json.dumps(records))
        found.add(prepare(f"data.path=q.json {ALL}")[1].fingerprint)
    for cells in (GIVEN, objects, map(json.dumps, GIVEN), map(np.array, GIVEN)):
        answered(cells)
        found.add(prepare(SETTINGS)[1].fingerprint)
    answered(map(";".join, GIVEN))
    assert "data.answer_separator=';'" in prepare(SETTINGS)[1].warnings[0]
    found.add(prepare(f"{SETTINGS} data.answer_separator=;")[1].fingerprint)
    assert len(found) == 1


def test_a_box_or_an_interval_is_one_answer_and_counts_are_several():
    answered(["[3, 5]", "4", "5"])
    assert split(SETTINGS).vocabulary.answers == ["[3, 5]", "4", "5"]
    answered(["[3, 3, 5]"])
    assert split(SETTINGS).vocabulary.answers == ["3", "5"]
    answered(["[0.1, 0.2, 0.5, 0.9]"])
    assert split(SETTINGS).vocabulary.answers == ["[0.1, 0.2, 0.5, 0.9]"]


@pytest.mark.parametrize("more", [{}, {"choices": "yes|no"}])
def test_the_loss_and_the_score_follow_each_answer_s_soft_accuracy(more):
    answered(GIVEN, **more)
    task, prepared = prepare(SETTINGS)
    data, model = task.open(prepared.folder, "train"), task.build_model(prepared.assets).eval()
    assert data.vocabulary.answers == ([] if more else ["yes", "no"])
    batch = data.batch(np.arange(2), None)
    shares = torch.tensor([[0.6, 1], [1, 0.3]]) / torch.tensor([[1.6], [1.3]])
    expected = torch.nn.functional.cross_entropy(model(batch), shares, reduction="sum")
    assert task.loss(model, batch).total.item() == pytest.approx(expected.item())
    outputs = pa.table({"output": [0, 1], "loss": [1.0, 1.0], "confidence": [1.0, 1.0]})
    assert task.score(data, outputs)["accuracy"] == pytest.approx((0.6 + 0.3) / 2)
    assert task.report(data, outputs)["predictions"]["accuracy"].to_pylist() == [0.6, 0.3]


def test_an_answer_outside_the_list_leaves_its_share_to_the_others():
    answered([["a"] * 9, ["rare"] * 3 + ["a"], ["odd", "strange"]])
    batch = split(f"{SETTINGS} data.answers=1").batch(np.arange(3), None)
    assert (batch.labels.tolist(), batch.targets.tolist()) == ([0, 0, -100], [[1], [1], [0]])


def test_token_f1_by_hand():
    assert token_f1("left lung", ["The left lower lung."]) == pytest.approx(0.8)
    assert token_f1("two dogs", ["cats", "2 big dogs", "dogs"]) == pytest.approx(0.8)
    assert token_f1("very very big", ["very big"]) == pytest.approx(0.8)
    assert token_f1("红色", ["红"]) == pytest.approx(2 / 3)
    assert token_f1("2.5 cm", ["5.2 cm"]) == 0.5
    assert token_f1("-3", ["3"]) == token_f1("1/2", ["1-2"]) == 0
    assert token_f1("yes", ["no"]) == 0


def test_single_answers_are_normalised_unless_the_run_is_older():
    answered(["Two.", "2", "the red car", "Red car!", "a"])
    task, prepared = prepare(SETTINGS)
    data = task.open(prepared.folder, "train")
    assert data.vocabulary.answers == ["2", "red car", "a"]
    assert any("'two.' is '2'" in note for note in prepared.notes)
    scores = task.score(data, pa.table({"output": [0, 0, 1, 0, 0], "loss": [0.0] * 5}))
    assert (scores["accuracy"], scores["token_f1"]) == (0.6, 0.6)

    assert task.unrecorded["data.normalize_answers"] is False
    task, earlier = prepare(f"{SETTINGS} data.normalize_answers=false")
    assert earlier.fingerprint == prepared.fingerprint
    assert len(task.open(earlier.folder, "train").vocabulary.answers) == 5
