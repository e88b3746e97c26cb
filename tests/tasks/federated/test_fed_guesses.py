"""What the readers guess: which file is which split, the label column, and the decimal mark."""

import json
from pathlib import Path

import pytest
from fed_kit import prepare, read, refused, write
from PIL import Image

from raytrain.tasks.federated.data import requests
from raytrain.tasks.federated.data.schema import Schema


def table(name, header="a,label", rows=40):
    """The last column has two values, and the others one for each row."""
    lines = (f"{n}," * header.count(",") + f"{n % 2}\n" for n in range(rows))
    return write(name, f"{header}\n{''.join(lines)}")


def images(*folders):
    for folder in folders:
        Path(folder).mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"{folder}/1.png")


def test_the_one_unnamed_table_is_trained_on():
    table("set/data.csv", rows=50)
    table("set/test.csv", rows=7)
    write("set/README.txt", "About the data")
    prepared = prepare("data.path=set")[1]
    assert prepared.examples == {"train": 45, "val": 5, "test": 7}
    assert prepared.notes[0].endswith("train: data.csv\n  test: test.csv\n  not used: README.txt")
    assert prepare("data.path=set/data.csv")[1].notes[0].endswith("set:\n  train: data.csv")
    table("set/more.csv")
    refused("set", r"data.csv\n  more.csv\nIf so, set data.per_client=true.*data.train_files")


def test_a_test_is_not_trained_on_beside_other_data():
    table("a/test.csv")
    refused("a", "test.csv in .* is named like a test")
    table("a/train/part.csv", rows=30)
    assert {split: len(part) for split, part in read("a").parts.items()} == {
        "train": 30,
        "test": 40,
    }
    assert len(read("a/test.csv").parts["train"]) == 40
    for name in ("data", "test"):
        write(f"b/{name}.json", json.dumps({"user_data": {name: {"x": [[1]], "y": [0]}}}))
    assert read("b").parts["train"].users == ["data"]
    images("c/data/cat", "c/test/dog")
    assert read("c").parts["train"].labels == ["cat"]


def test_a_second_label_is_no_input():
    refused(table("t.csv", "a,target,label"), "label, target.*data.label=label.*data.inputs")
    source = read("t.csv", "data.label=label")
    assert source.columns == ["a"]
    assert "not used as inputs: target" in source.warnings[0]
    assert read("t.csv", "data.inputs=a").columns == ["a"]
    assert read("t.csv", "data.inputs=a,target").columns == ["a", "target"]


def test_coordinates_are_no_labels():
    assert read(table("a.csv", "x,y,label")).columns == ["x", "y"]
    refused(table("b.csv", "x,y,species"), "'y' has 40 different values in 40 rows.*data.label")
    assert read("b.csv", "data.label=species").columns == ["x", "y"]
    assert len(set(read("b.csv", "data.label=y").parts["train"].labels)) == 40


def test_splits_are_no_classes():
    images("a/train", "a/test")
    refused("a", "Each split needs a folder for each class")
    images("b/train", "b/car", "b/test tube")
    assert read("b").parts["train"].labels == ["car", "test tube", "train"]
    images("c/train/cat", "c/test")
    refused("c", "folder for each class.*data.test=none")
    assert list(read("c", "data.test=none").parts) == ["train"]


def test_the_training_tables_decimal_mark_settles_other_files():
    write("set/train.csv", "a;label\n" + "1.516,5;x\n2;y\n" * 20)
    write("set/test.csv", "a;label\n1.234;x\n1,234;y\n")
    write("set/val.csv", "a;label\n1.234;x\n0.5;y\n")
    parts = read("set").parts
    assert parts["test"].inputs[:, 0] == pytest.approx([1234, 1.234])
    assert parts["val"].inputs[:, 0] == pytest.approx([1.234, 0.5])
    task, prepared = prepare("data.path=set")
    new = Path(write("new.csv", "a;id\n1.234;1\n"))
    (row,) = requests.read(new, Schema.from_assets(prepared.assets), task.config.data)
    assert row.value.tolist() == [1234]


@pytest.mark.parametrize("cell", ["NA", "nan", "null"])
def test_a_label_that_looks_missing_gets_a_warning(cell):
    (warning,) = read(write("t.csv", f"a,label\n1,x\n2,{cell}\n3,{cell}\n")).warnings
    assert f"label is '{cell}' in 2 rows" in warning


@pytest.mark.parametrize("text", ["a,id\n1,1\n", "a,label\n1,\n"])
def test_an_unlabelled_test_can_be_left_unread(text):
    table("set/train.csv")
    write("set/test.csv", text)
    refused("set", "data.test=none")
    prepared = prepare("data.path=set data.test=none")[1]
    assert (prepared.examples["test"], prepared.skipped) == (0, 0)
    assert prepared.notes[0].endswith("train: train.csv\n  not used: test.csv")
