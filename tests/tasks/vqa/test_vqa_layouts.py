"""The layouts of public data sets: each must give the questions and pictures of a plain table."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from vqa_kit import ALL, prepare, split, table

from raytrain.errors import UsageError

N = range(6)
ASKED = [{"question": f"What is in picture {n}?", "answer": "abc"[n % 3]} for n in N]


def png(number):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), 10 * number).save(buffer, "PNG")
    return buffer.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(content), name)
    elif name.endswith(".csv"):
        table(name, [each.values() for each in content], content[0])
    elif name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, content)))
    else:
        Path(name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )


def pictures(pattern, first=0):
    for n in N:
        write(pattern.format(n, n % 2), png(first + n))


def rows(column="image", pattern="{}"):
    return [{column: pattern.format(n), **ASKED[n]} for n in N]


def greys(data):
    return (data.clips(np.arange(len(data)))[:, 0, 0, 0, 0, 0] // 10).tolist()


def told(prepared):
    return "\n".join([*prepared.notes, *prepared.warnings])


def turns(*pairs, keys=("from", "value"), who=("human", "gpt")):
    return [
        dict(zip(keys, each, strict=True)) for pair in pairs for each in zip(who, pair, strict=True)
    ]


def said(n):
    return f"<image>\n{ASKED[n]['question']}", ASKED[n]["answer"]


def chat(n):
    parts = [{"type": "image", "image": f"{n}.png"}, {"type": "text", "text": said(n)[0]}]
    return turns((parts, said(n)[1]), keys=("role", "content"), who=("user", "assistant"))


QUESTIONS = [{"image_id": n, "question": ASKED[n]["question"], "question_id": 9 * n} for n in N]
ANSWERS = [{"question_id": 9 * n, "answers": [{"answer": ASKED[n]["answer"]}]} for n in N][::-1]
EMBEDDED = [{"image": {"bytes": png(n), "path": "same.png"}, **ASKED[n]} for n in N]
LAYOUTS = {
    "other folder": ("pics/c{}/source.png", {"train.json": rows(pattern="c{}/source.png")}),
    "nested": ("videos/10{1}/{0}.png", {"train.csv": rows("video")}),
    "folders named like ids": ("images/{1}/{0}.png", {"train.csv": rows()}),
    "frames named like ids": ("raw/{}/1.png", {"train.csv": rows("video")}),
    "folders of one frame": ("raw/v{}/0001.png", {"q.csv": rows("vid", "v{}")}),
    "activitynet": (
        "all/v_{}.png",
        {"train_q.json": QUESTIONS, "train_a.json": ANSWERS, "test_q.json": QUESTIONS},
    ),
    "vqa v2": (
        "train2014/COCO_train2014_{:012}.png",
        {
            "v2_OpenEnded_mscoco_train2014_questions.json": {"info": {}, "questions": QUESTIONS},
            "v2_mscoco_train2014_annotations.json": {"info": {}, "annotations": ANSWERS},
        },
    ),
    "two folders": (
        "Images/mscoco/{:012}.png",
        {"Questions/train.json": QUESTIONS, "Annotations/train.json": ANSWERS},
    ),
    "no split": ("{}.png", {"questions.csv": QUESTIONS, "answers.csv": ANSWERS}),
    "gqa": (
        "images/{}.png",
        {"train.json": {f"0{n}": each for n, each in enumerate(rows("imageId"))}},
    ),
    "by video": ("videos/{}.png", {"qa.json": {str(n): [ASKED[n]] for n in N}}),
    "visual genome": (
        "images/{}.png",
        {"qa.json": [{"image_id": n, "qas": [ASKED[n]]} for n in N]},
    ),
    "parallel lists": (
        "{}.png",
        {"q.jsonl": [{"image": n, **{f"{k}s": [v] for k, v in ASKED[n].items()}} for n in N]},
    ),
    "llava": (
        "coco/{}.png",
        {"mix.json": [{"image": f"coco/{n}.png", "conversations": turns(said(n))} for n in N]},
    ),
    "messages": ("{}.png", {"train.jsonl": [{"messages": chat(n)} for n in N]}),
    "imagefolder": ("train/{}.png", {"train/metadata.csv": rows("file_name", "{}.png")}),
    "shards": (
        None,
        {f"data/train-0000{n}-of-00002.parquet": EMBEDDED[3 * n : 3 * n + 3] for n in (0, 1)},
    ),
    "raw bytes": (None, {"q.parquet": [{"scan": png(n), "image_id": 7, **ASKED[n]} for n in N]}),
    "cauldron": (
        None,
        {
            "train.parquet": [
                {
                    "images": [each["image"]],
                    "texts": [{"user": said(n)[0], "assistant": said(n)[1]}],
                }
                for n, each in enumerate(EMBEDDED)
            ]
        },
    ),
    "data URIs": (
        None,
        {
            "q.csv": [
                {"image": f"data:image/png;base64,{base64.b64encode(png(n)).decode()}", **ASKED[n]}
                for n in N
            ]
        },
    ),
    "printed bytes": (None, {"q.csv": EMBEDDED}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_trains_evaluates_and_predicts_on_the_same_questions(name):
    pattern, files = LAYOUTS[name]
    if pattern:
        pictures(f"set/{pattern}")
    for file, content in files.items():
        write(f"set/{file}", content)
    task, prepared = prepare(f"data.path=set {ALL} model.width=16")
    assert not prepared.warnings
    new = task.prepare_new(Path("set"), "train", prepared.assets, Path("new").resolve(), print)
    for data in (task.open(prepared.folder, "train"), task.open(new.folder, "test")):
        assert data.table.select(["question", "answer"]).to_pylist() == ASKED
        assert greys(data) == list(N)
    predictor = task.predictor(task.build_model(prepared.assets).eval(), prepared.assets)
    with torch.no_grad():
        answers = predictor.answer(list(predictor.read(Path("set"))))
    assert [each["question"] for each in answers if "answer" in each] == [
        each["question"] for each in ASKED
    ]


def test_each_split_gets_its_own_picture_of_a_name_and_never_another_s():
    for name, first in (("train", 0), ("testA", 10)):
        pictures(f"set/pics/{name}/{{}}.png", first)
        write(f"set/{name}.csv", rows())
    settings = "data.path=set data.val=none"
    assert greys(split(settings, "test")) == [10 + n for n in N]
    Path("set/pics/testA/2.png").unlink()
    with pytest.raises(UsageError, match=r"2 is missing \(testA.csv"):
        prepare(settings)


def test_a_name_in_two_folders_is_not_guessed_and_the_setting_settles_it():
    pictures("set/scans/{}.png")
    pictures("set/masks/{}.png", 10)
    write("set/q.csv", rows())
    with pytest.raises(UsageError, match=r"masks/0.png or .*scans/0.png.*data\.media"):
        prepare("data.path=set data.on_bad=skip")
    assert greys(split(f"data.path=set {ALL} data.media=scans")) == list(N)
    shutil.move("set/scans", "set/images")
    Path("set/images/3.png").unlink()
    with pytest.raises(UsageError, match="3 is missing"):
        prepare("data.path=set")
    with pytest.raises(UsageError, match=r"data.media: there is no folder"):
        prepare("data.path=set data.media=gone")


@pytest.mark.parametrize("pattern", ["/old/disk/{}.png", "C:\\old\\{}.png", "https://x.org/{}.png"])
def test_a_named_folder_has_the_media_of_paths_from_elsewhere(pattern):
    pictures("disk/{}.png")
    write("set/q.csv", rows(pattern=pattern))
    with pytest.raises(UsageError, match=r"data\.media"):
        prepare("data.path=set")
    assert greys(split(f"data.path=set {ALL} data.media=disk")) == list(N)


def test_new_data_has_its_own_media_before_those_of_the_run():
    pictures("disk/{}.png")
    pictures("new/images/{}.png", 10)
    for name in ("set", "new", "bare"):
        write(f"{name}/q.csv", rows())
    task, prepared = prepare("data.path=set data.media=disk")
    for name, first in (("new", 10), ("bare", 0)):
        new = task.prepare_new(Path(name), "test", prepared.assets, Path("cache").resolve(), print)
        assert greys(task.open(new.folder, "test")) == [first + n for n in N]


def test_files_and_columns_are_accounted_for_and_settings_name_the_splits():
    pictures("set/imgs/{}.png")
    for name in ("train", "extra", "more/b1", "more/b2"):
        write(f"set/{name}.csv", [{**each, "source": "web"} for each in rows()])
    text = told(prepare("data.path=set")[1])
    assert "train: train.csv\n  media: imgs/\n  not used: extra.csv, more/ (2 files)" in text
    assert "video = image, question = question, answer = answer. Not used: source." in text
    assert "looks like data and is not used: extra.csv, more/" in text
    named = "data.path=set data.train_files=more/b*.csv data.val_files=extra.csv data.test=none"
    assert prepare(named)[1].examples == {"train": 12, "val": 6, "test": 0}
    assert prepare(f"data.path=set/**/b?.csv {ALL}")[1].examples["train"] == 12


def test_rows_that_a_column_marks_as_a_test_are_not_trained_on():
    pictures("{}.png")
    marks = ["train", "Train", "restval", "dev", "test", "test"]
    write("q.csv", [{**each, "split": mark} for each, mark in zip(rows(), marks, strict=True)])
    task, prepared = prepare("data.path=q.csv")
    assert prepared.examples == {"train": 3, "val": 1, "test": 2}
    assert task.prepare_new(Path("q.csv"), "val", prepared.assets, Path("new"), print).examples == 1


def test_answers_apart_are_joined_by_id_and_what_does_not_join_is_named():
    pictures("set/{}.png")
    write("set/train_q.json", QUESTIONS)
    write("set/test_q.json", QUESTIONS)
    write("set/train_a.json", ANSWERS[1:])
    with pytest.raises(UsageError, match=r"record 6: train_a.json has no answer for .*'45'"):
        prepare("data.path=set")
    assert "test_q.json: no answers" in told(prepare("data.path=set data.on_bad=skip")[1])
    write("gold/x.csv", [{"question_id": 9 * n, "answer": each} for n in N for each in "abbb"])
    data = split(f"data.path=set/train_q.json data.answer_files=gold/x.csv {ALL}")
    assert data.table["answers"].to_pylist() == [list("abbb")] * 6
    write("set/train_q.json", QUESTIONS * 2)
    with pytest.raises(UsageError, match="record 7: the question_id '0' is repeated"):
        prepare("data.path=set")


def test_each_turn_of_a_conversation_is_a_question_and_two_images_are_refused():
    pictures("{}.png")
    records = [
        {"image": each, "conversations": turns(said(0), said(1))} for each in ("4", ["1", "2"])
    ]
    write("q.json", records)
    with pytest.raises(UsageError, match="record 2, question 2: the image lists 2 files"):
        prepare(f"data.path=q.json {ALL}")
    data = split(f"data.path=q.json {ALL} data.on_bad=skip")
    assert (data.table["answer"].to_pylist(), greys(data)) == (["a", "b"], [4, 4])


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        ([{"choice_id": 0, "choice": "Up"}, {"choice_id": 1, "choice": "Down"}], "Down"),
        ([{"id": 1, "text": "Up"}, {"id": 0, "text": "Down"}], 0),
        ({"B": "Up", "A": "Down"}, "A"),
        ({"text": ["Up", "Down"], "label": ["A", "B"]}, "B"),
    ],
)
def test_choices_as_objects(choices, answer, suffix):
    pictures("{}.png")
    write(f"q.{suffix}", [{"image": 1, "question": "Which?", "answer": answer, "options": choices}])
    [row] = split(f"data.path=q.{suffix} {ALL}").table.to_pylist()
    assert (row["choices"], row["label"]) == (["up", "down"], 1)


@pytest.mark.parametrize(
    ("role", "cell", "kind"),
    [
        ("question", "17", "numbers"),
        ("question", "q/1.txt", "file paths"),
        ("answer", "m.png", "file"),
    ],
)
def test_a_column_that_holds_something_else_is_named_with_its_setting(role, cell, kind):
    pictures("{}.png")
    write("q.csv", [{**each, role: cell} for each in rows()])
    with pytest.raises(UsageError, match=rf"'{role}' holds {kind}.*data\.{role}={role}"):
        prepare("data.path=q.csv")
    assert (
        split(f"data.path=q.csv data.{role}={role} data.normalize_answers=false")
        .table[role][0]
        .as_py()
        == cell
    )


def test_embedded_masks_are_no_answers():
    write("q.parquet", [{**each, "answer": each["image"]} for each in EMBEDDED])
    with pytest.raises(UsageError, match=r"'answer' holds bytes.*data\.answer"):
        prepare("data.path=q.parquet")


def test_embedded_images_are_stored_once_and_have_the_fingerprint_of_their_files():
    pictures("{}.png")
    write("q.csv", rows() * 3)
    write("q.parquet", EMBEDDED * 3)
    assert len({prepare(f"data.path=q.{each}")[1].fingerprint for each in ("csv", "parquet")}) == 1
    [stored] = Path("cache").glob("vqa-embedded-*/rows.bin")
    assert stored.stat().st_size == sum(len(png(n)) for n in N)
    write("q.parquet", [*EMBEDDED, {**EMBEDDED[0], "image": {"bytes": b"\0bad", "path": "b.png"}}])
    with pytest.raises(UsageError, match=r"b.png cannot be decoded.*row 7"):
        prepare("data.path=q.parquet")
