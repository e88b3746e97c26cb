"""Recognising, checking and scoring data sets."""

import errno
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from harness import checkpoint, folder, predictions, raytrain, refused, shared
from PIL import Image
from vqa_kit import ALL, ROWS, draw_clips, prepare, split, table, task_for

from raytrain.errors import RaytrainError, UsageError
from raytrain.tasks.vqa.data import filters, frames
from raytrain.tasks.vqa.data.sources import read_source
from raytrain.tasks.vqa.data.vocabulary import WordTokenizer, plain, words


@pytest.fixture(autouse=True)
def clips():
    draw_clips()


def test_one_table_is_held_out_by_video_and_seed_does_not_move_it():
    table("all.csv", ROWS)
    videos = {
        name: set(split("data.path=all.csv", name).table["media"].to_pylist())
        for name in ("train", "val", "test")
    }
    assert [len(each) for each in videos.values()] == [10, 1, 1]
    assert len(set.union(*videos.values())) == 12
    fingerprints = [
        prepare(f"data.path=. {each}")[1].fingerprint for each in ("", "seed=1", "data.seed=1")
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_the_fingerprint_follows_contents_and_media_decodes_once(monkeypatch):
    calls, decode = [], frames.decode_media
    monkeypatch.setattr(frames, "decode_media", lambda *args: calls.append(1) or decode(*args))
    table("all.csv", ROWS)
    clean = prepare("data.path=all.csv")[1].fingerprint
    loose = [(f".\\Clips\\{Path(v).stem}", q, f" {a.upper()}") for v, q, a in ROWS]
    table("loose.csv", loose, ("Video", "Question", "Answer"))
    assert prepare("data.path=loose.csv")[1].fingerprint == clean
    assert len(calls) == 12
    shutil.copytree("clips", "moved/clips")
    shutil.copy("all.csv", "moved")
    assert prepare("data.path=moved")[1].fingerprint == clean
    shutil.copy("clips/1.gif", "moved/clips/0.gif")
    assert prepare("data.path=moved")[1].fingerprint != clean
    assert len(calls) == 12, "a copy is known by its contents"
    before, after = (
        split(f"data.path={path} {ALL}").clips(np.arange(12)) for path in ("all.csv", "moved")
    )
    assert np.array_equal(after, before[[1, *range(1, 12)]])


def test_vocabularies_come_from_training_alone_and_unknown_answers_are_wrong():
    table("train.csv", [("0.gif", "what", a) for a in "bbaacccd"])
    table("val.csv", [("1.gif", "valword", "d")])
    table("test.csv", [("2.gif", "testword", a) for a in ("C", "d", "new", "b")])
    data = split("data.path=. data.answers=3", "test")
    assert (data.vocabulary.words, data.vocabulary.answers) == (["what"], ["c", "b", "a"])
    assert data.table["label"].to_pylist() == [0, -100, -100, 1]
    outputs = pa.table({"output": [0, 0, 0, 2], "loss": [1.0, 0, 0, 3.0]})
    scores = task_for("").score(data, outputs)
    assert (scores["accuracy"], scores["loss"], scores["baseline/commonest_answer"]) == (
        0.25,
        2,
        0.25,
    )
    assert prepare("data.path=. data.val=none")[1].examples == {"train": 9, "val": 0, "test": 4}


@pytest.mark.slow
def test_weights_outside_their_run_keep_their_answers():
    line = f"submit task=vqa {ALL} data.frame_size=16 train.threads=1 train.overfit=9 --json"
    rows = [("0.gif", "one", "a"), ("1.gif", "two", "b"), ("2.gif", "three", "c")]
    table("old.csv", rows)
    table("new.csv", rows[::-1])  # so that both vocabularies are in another order
    raytrain(f"{line} data.path=old.csv train.steps=40 train.eval_every=40 --name old")
    Path("download").mkdir()
    shutil.copy(checkpoint("old") / "model.safetensors", "download")
    again = f"{line} data.path=new.csv train.steps=1 optim.lr=1e-9 train.init_from=download"
    assert "No vocabulary.json came with them" in raytrain(again).err
    shutil.copy(folder("old") / "assets/vocabulary.json", "download")
    assert raytrain(again).json["metrics"]["val/accuracy"] == 1


def test_a_table_that_only_resembles_vqa_rad_is_held_out_by_image():
    header = ("image_name", "question", "answer", "answer_type")
    table("all.csv", [(*row, "open") for row in ROWS], header)
    assert "1 of 12 videos or images" in prepare("data.path=all.csv")[1].notes[-1]


def test_a_linked_table_finds_the_media_beside_the_link():
    Path("blobs/deep").mkdir(parents=True)
    table("blobs/deep/1234", ROWS)
    Path("all.csv").symlink_to("blobs/deep/1234")
    assert prepare("data.path=all.csv")[1].examples["train"] == 30


def test_the_test_split_shapes_neither_the_labels_nor_the_model():
    Image.new("L", (5, 9), 99).save("still.png")
    header = ("video", "question", "answer", "choices")
    table("train.csv", [("still.png", "Which?", n, "a|b|c") for n in "01"], header)
    table("test.csv", [("0.gif", "Which?", n, "a|b|c") for n in "1333"], header)
    settings = "data.path=. data.val=none data.on_bad=skip"
    assert split(settings).table["answer"].to_pylist() == ["a", "b"]
    assert split(settings, "test").clips(np.arange(1)).shape == (1, 1, 1, 16, 16, 3)


def test_a_passing_read_error_is_not_remembered_as_corruption(monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.EIO, "Input/output error")

    table("all.csv", ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", fail)
        with pytest.raises(RaytrainError, match=r"0\.gif: Input/output error"):
            prepare("data.path=all.csv data.on_bad=skip")
    assert prepare("data.path=all.csv data.on_bad=skip")[1].skipped == 0


def test_a_test_table_that_is_not_wanted_is_not_read():
    table("train.csv", ROWS)
    table("test.csv", [("gone.gif", "What?", "a")])
    assert prepare("data.path=. data.test=none")[1].examples["test"] == 0


def test_counts_are_scored_raw_and_rounded_into_range():
    table("all.csv", [("0.gif", "How many hops?", count) for count in ("0", "2.0", "1.0E+01")])
    data = split(f"data.path=all.csv {ALL}")
    outputs = pa.table({"output": [0.4, 3.0, 14.0], "loss": [0.16, 1.0, 16.0]})
    scores = task_for("").score(data, outputs)
    assert data.vocabulary.mean_count == 4
    assert [scores[key] for key in ("mse", "mse_rounded", "accuracy")] == pytest.approx(
        [5.72, 1 / 3, 2 / 3]
    )


CHOICES = [["Red", "blue", "green"], ["up", "down"], ["one", "two", "three"]]


@pytest.mark.parametrize("answers", [("red", "Down", "three"), "012", "123", "ABC"])
@pytest.mark.parametrize("form", ["list", "json", "bars", "columns"])
def test_choices_and_their_answers_in_every_spelling(form, answers):
    spell = {
        "list": lambda each: {"choices": each},
        "json": lambda each: {"Options": json.dumps(each)},
        "bars": lambda each: {"choices": " | ".join(each)},
        "columns": lambda each: {f"a{n}": text for n, text in enumerate(each, 1)},
    }[form]
    rows = [
        {"video": "0.gif", "question": "Which?", "answer": answer, **spell(choices)}
        for choices, answer in zip(CHOICES, answers, strict=True)
    ]
    Path("all.json").write_text(json.dumps(rows))
    data = split(f"data.path=all.json {ALL}")
    assert data.table["answer"].to_pylist() == ["red", "down", "three"]
    batch = data.batch(np.arange(3), None)
    assert (batch.labels.tolist(), batch.segments[0, 0].tolist()) == ([0, 1, 2], [0, 1])


def test_numbered_answers_that_could_start_at_0_or_1_are_not_guessed():
    table(
        "all.csv", [("0.gif", "Which?", "1", "a|b|c")], ("video", "question", "answer", "choices")
    )
    with pytest.raises(UsageError, match=r"data\.first_choice"):
        prepare(f"data.path=all.csv {ALL}")
    assert split(f"data.path=all.csv {ALL} data.first_choice=1").table["label"].to_pylist() == [0]


def test_bad_media_and_rows_are_listed_or_skipped_and_counted():
    Path("clips/3.gif").write_text("not a GIF")
    Path("clips/4.gif").unlink()
    table("all.csv", [*ROWS, ("clips/5.gif", "", "a")])
    listed = ("clips/3.gif cannot be decoded", "clips/4.gif is missing (all.csv, line 6)")
    refused(
        "submit task=vqa data.path=all.csv",
        *listed,
        "line 38: the question is empty",
        "on_bad=skip",
    )
    examples = raytrain(
        "submit task=vqa data.path=all.csv data.on_bad=skip train.steps=1 --json"
    ).json["examples"]
    assert examples == {"train": 24, "val": 3, "test": 3, "skipped": 7}


def test_a_quick_refusal_says_that_decoding_may_find_more(monkeypatch):
    monkeypatch.setattr(filters, "QUICK_FILES", 5)
    table("all.csv", [*ROWS, ("gone.gif", "What?", "a")])
    with pytest.raises(UsageError, match=r"gone.gif is missing.*\n.*No file has been decoded yet"):
        prepare("data.path=all.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.path=absent", "no file or folder .*absent"),
        ("data.path=clips", "holds no table"),
        ("data.path=nameless.csv", "no 'video' or 'image' column"),
        ("data.path=gone.csv data.on_bad=skip", "No question of the train split"),
        ("data.path=all.csv model.head=choice", "needs a 'choices' column"),
        ("data.path=all.csv model.head=count", "'a' is not a count"),
        ("data.path=all.csv data.subset=count", "is for TGIF-QA"),
        ("model.heads=5", "must divide"),
        ("data.encoding=hex", "name of an encoding"),
        ("data.encoding=klingon", "name of an encoding"),
    ],
)
def test_a_mistake_in_the_data_is_named(settings, message):
    table("all.csv", ROWS)
    table("nameless.csv", ROWS, ("thing", "question", "answer"))
    table("gone.csv", [("gone.gif", "What?", "a")])
    with pytest.raises(UsageError, match=message):
        prepare(settings)


def test_stills_alone_take_one_frame_and_mix_with_videos():
    Image.new("L", (5, 9), 99).save("still.png")
    table("stills.csv", [("still.png", "What?", "a")], ("image", "question", "answer"))
    table("mixed.csv", [("still.png", "What?", "a"), *ROWS[:1]])
    assert split(f"data.path=stills.csv {ALL}").clips(np.arange(1)).shape == (1, 1, 1, 16, 16, 3)
    mixed = split(f"data.path=mixed.csv {ALL}").clips(np.arange(2))
    assert mixed.shape == (2, 3, 5, 16, 16, 3)
    assert (mixed[0] == 99).all()


def test_the_ablations_hide_the_picture_or_only_its_order():
    normal, blank, shuffled = (
        split(f"data.sample_videos=10 data.frames={kind}").clips(np.arange(1))[0].reshape(15, -1)
        for kind in ("normal", "blank", "shuffled")
    )
    assert not blank.any()
    assert not np.array_equal(normal, shuffled)
    assert sorted(map(bytes, normal)) == sorted(map(bytes, shuffled))


def test_words_and_long_questions():
    assert words("What’s the CAFÉ's name? 这是") == [
        "what",
        "s",
        "the",
        "café",
        "s",
        "name",
        "这",
        "是",
    ]
    assert [plain(each) for each in (" X-Ray ", "3.0", "3.5", "1,000")] == [
        "x-ray",
        "3",
        "3.5",
        "1,000",
    ]
    assert WordTokenizer(["a", "b"], 4).encode("a " * 9, "b c b") == ([2, 2, 3, 1], 2)
    assert WordTokenizer([], 4).encode("?") == ([1], 1)


def test_msrvtt_s_layout():
    Path("video").mkdir()
    for number, name in enumerate(("train", "val", "test")):
        shutil.copy(f"clips/{number}.gif", f"video/video{number}.mp4")
        rows = [{"answer": "a", "category_id": 1, "id": 0, "question": "who?", "video_id": number}]
        Path(f"{name}_qa.json").write_text(json.dumps(rows))
    prepared = prepare("data.path=.")[1]
    assert "MSRVTT-QA" in prepared.notes[0]
    assert prepared.examples == {"train": 1, "val": 1, "test": 1}


def test_msvd_qa():
    line = f"submit task=vqa data.path={shared('msvd-qa')} data.frame_size=16 train.steps=2"
    refused(line, "is missing", "on_bad=skip")
    summary = raytrain(f"{line} data.on_bad=skip --name run --json").json
    assert summary["examples"] == {"train": 799, "val": 233, "test": 356, "skipped": 50505 - 1388}
    assert len(predictions("run")) == 356
    assert {"test/accuracy_by_type/what", "test/accuracy_by_type/who"} <= set(summary["metrics"])
    assert not summary["synthetic"]
    assert Image.open(folder("run") / "reports/examples.png").size == (1168, 1070)


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    """A cache that outlasts a test, so that VQA-RAD's images are decoded once."""
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(("hold_out", "shared_images"), [("auto", True), ("video", False)])
def test_vqa_rad_is_held_out_by_question_as_its_test_is(hold_out, shared_images, decoded):
    settings = f"data.path={shared('vqa-rad')} data.hold_out={hold_out}"
    train, val = (split(settings, name, decoded).table.to_pydict() for name in ("train", "val"))
    assert len(train["media"]) + len(val["media"]) == 3064
    assert bool(set(train["media"]) & set(val["media"])) == shared_images
    request = [set(zip(each["media"], each["question"], strict=True)) for each in (train, val)]
    assert not request[0] & request[1]


def test_vqa_rad(decoded):
    data = split(f"data.path={shared('vqa-rad')}", "test", decoded)
    assert Counter(data.table["type"].to_pylist()) == {"closed": 272, "open": 179}
    assert data.table["answer"].to_pylist().count("no") / 451 == pytest.approx(0.295, abs=0.001)


@pytest.mark.parametrize(
    ("file", "rows"),
    [
        *(("Train_action", 20471), ("Test_action", 2274), ("Train_count", 26839)),
        *(("Test_count", 3554), ("Test_frameqa", 13691), ("Test_transition", 6232)),
    ],
)
def test_every_tgif_file_reads(file, rows):
    path = shared("tgif-qa") / f"annotations/{file}_question.csv"
    source = read_source(path, task_for("").config.data)
    questions = source.splits["train"]
    assert (len(questions), source.name) == (rows, f"TGIF-QA ({file.partition('_')[2]})")
    assert not any(each.flaw for each in questions)
    assert {len(each.choices) for each in questions} == {
        5 if file.endswith(("action", "tion")) else 0
    }
    if "transition" in file:
        assert any('respond "no"' in each.choices for each in questions)
    if "frameqa" in file:
        assert {each.kind for each in questions} == {"object", "number", "colour", "location"}


def test_a_tgif_folder_needs_its_subset_and_leaves_total_alone():
    Path("annotations").mkdir()
    Path("clips").rename("gifs")
    header = ("gif_name", "question", "answer", "description")
    for name in ("Train_frameqa", "Test_frameqa", "Total_frameqa", "Train_count"):
        table(
            f"annotations/{name}_question.csv",
            [(n, "what ?", name, "secret") for n in range(4)],
            header,
        )
    with pytest.raises(UsageError, match=r"frameqa, count questions.*data\.subset"):
        prepare("data.path=.")
    vocabulary = split("data.path=. data.subset=frameqa").vocabulary
    assert (vocabulary.words, vocabulary.answers) == (["what"], ["train frameqa"])


@pytest.mark.parametrize(
    ("subset", "extra"),
    [("action", ""), ("action", "model.choice_loss=hinge"), ("frameqa", ""), ("count", "")],
)
def test_each_head_overfits_real_tgif_questions(subset, extra):
    path = shared("tgif-qa") / f"annotations/Test_{subset}_question.csv"
    settings = f"data.on_bad=skip {ALL} data.frame_size=16 train.overfit=12 model.dropout=0 {extra}"
    length = "train.steps=100 train.eval_every=100 train.threads=1"
    metrics = raytrain(f"submit task=vqa data.path={path} {settings} {length} --json").json[
        "metrics"
    ]
    assert metrics["val/accuracy"] == 1
    assert metrics["val/loss"] < 0.1
