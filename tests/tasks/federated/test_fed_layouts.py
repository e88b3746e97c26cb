"""Clients' own files and folders, splits by setting, .npz arrays and LEAF's other data sets."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fed_kit import QUICK, Training, answers, evaluated, picture, prepare, read, refused, write

from raytrain.tasks.federated.data.readers import source as sources


def table(name, rows=10):
    write(name, "dose,label\n" + "".join(f"{n * n % 7},{n % 2}\n" for n in range(rows)))


def users(path, line=""):
    parts = read(path, line).parts.items()
    return {split: (len(part), " ".join(sorted(set(part.users)))) for split, part in parts}


BOTH = {"train": (20, "lyon oslo"), "test": (20, "lyon oslo")}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("lyon oslo", {"train": (20, "lyon oslo")}),
        ("lyon oslo testA holdout", {"train": (20, "lyon oslo"), "test": (10, "")}),
        ("lyon_train oslo_train lyon_test oslo_test", BOTH),
        ("lyon/train oslo/train lyon/test oslo/test", BOTH),
        ("train/lyon train/oslo test/lyon test/oslo", BOTH),
        ("lyon/data oslo/data test", {"train": (20, "lyon oslo"), "test": (10, "")}),
        ("all/client_0 all/client_1", {"train": (20, "client_0 client_1")}),
        ("train/0 train/1 test/0", {"train": (20, "0 1"), "test": (10, "0")}),
        ("part-000 part-001", {"train": (20, "")}),
        ("data/train-0-of-2 data/train-1-of-2 data/dev", {"train": (20, ""), "val": (10, "")}),
        ("pets_train pets_test sample_submission", {"train": (10, ""), "test": (10, "")}),
    ],
)
def test_tables_of_clients_are_told_from_shards_and_splits(names, expected):
    for name in names.split():
        table(f"set/{name}.csv")
    assert users("set") == expected


def test_clients_share_a_test_and_what_is_unused_is_named_even_later():
    for name in ("lyon", "oslo", "rome", "test"):
        table(f"set/{name}.csv")
    task, prepared = prepare("data.path=set")
    assert (task.config.federated.partition, task.config.federated.clients) == ("user", 3)
    assert (task.open(prepared.folder, "test").users, prepared.warnings) == (None, [])
    table("set/holdout.csv")
    table("set/old/lyon.csv")
    again = prepare("data.path=set")[1]
    assert again.folder == prepared.folder
    assert "not used: holdout.csv, old/ (1 file)" in again.warnings[0]


def test_settings_settle_which_files_are_clients_and_splits():
    for name in ("lyon", "oslo", "combined"):
        table(f"set/{name}.csv")
    refused("set", "data.per_client=true")
    assert users("set", "data.per_client=true") == {"train": (30, "combined lyon oslo")}
    assert users("set", "data.per_client=false") == {"train": (30, "")}
    assert users("set/[lo]*.csv") == {"train": (20, "lyon oslo")}
    expected = {"train": (20, "lyon oslo"), "test": (10, "")}
    assert users("set", "data.test_files=combined.csv") == expected
    assert users("set", "data.train_files=lyon.csv,oslo.csv data.test_files=c*") == expected
    write("set/oslo.csv", "dose,ward,label\n1,a,0\n")
    refused("set/[lo]*.csv", "does not have the columns of .* only one has ward.*data.ignore")
    assert users("set/[lo]*.csv", "data.ignore=ward") == {"train": (11, "lyon oslo")}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("lyon oslo", {"train": (4, "lyon oslo")}),
        ("lyon oslo test eval", {"train": (4, "lyon oslo"), "test": (2, "")}),
        ("lyon/train oslo/train lyon/test", {"train": (4, "lyon oslo"), "test": (2, "lyon")}),
        ("train/lyon train/oslo test", {"train": (4, "lyon oslo"), "test": (2, "")}),
        ("train/train test/test", {"train": (2, ""), "test": (2, "")}),
        ("photos testA", {"train": (2, ""), "test": (2, "")}),
    ],
)
def test_folders_of_clients(folders, expected):
    for name in (f"set/{folder}/{label}/1.png" for folder in folders.split() for label in "ab"):
        picture(name)
    assert users("set") == expected
    assert set(read("set").parts["train"].labels) == {"a", "b"}


def test_folders_within_classes_are_not_taken_for_classes():
    for name in ("cat/manx", "cat/sphynx", "dog/pug"):
        picture(f"set/{name}/1.png")
    refused("set", r"cat/manx\n.*\n.*\nSet data.per_client=true")
    part = read("set", "data.per_client=false").parts["train"]
    assert (part.labels, part.users) == (["cat", "cat", "dog"], [])
    assert read("set/cat/*/*.png").parts["train"].labels == ["manx", "sphynx"]
    assert users("set/cat", "data.test_files=../dog") == {"train": (2, ""), "test": (1, "")}


def test_a_folder_within_a_class_is_named_and_tables_label_the_images_beside_them():
    for name in ("lyon/1", "lyon/2", "lyon/old/1", "oslo/1", "oslo/2"):
        picture(f"set/{name}.png")
    prepared = prepare("data.path=set data.val=none data.test=none federated.clients=1")[1]
    assert prepared.examples["train"] == 4
    assert "not used: lyon/old/ (1 file)" in prepared.warnings[0]
    Path("set/lyon/old/1.png").unlink()
    for name in ("lyon", "oslo"):
        write(f"set/{name}/labels.csv", "file,label\n1.png,cat\n2.png,dog\n")
    assert users("set") == {"train": (4, "lyon oslo")}


def test_a_hugging_face_folder_of_embedded_images():
    for name, level in (("train-00000-of-00002", 10), ("train-00001-of-00002", 20), ("test", 30)):
        image = {"bytes": picture("one.png", level).read_bytes(), "path": "gone.png"}
        frame = pd.DataFrame({"image": [image] * 2, "label": [0, 1]})
        frame.to_parquet(write(f"set/data/{name}.parquet", ""))
    write("set/README.md", "About")
    parts = read("set").parts
    assert [parts[s].inputs[:, 0, 0, 0].tolist() for s in parts] == [[10, 10, 20, 20], [30, 30]]


PIXELS = np.random.RandomState(0).randint(256, size=(20, 5, 6, 3), dtype=np.uint8)
LABELS = np.arange(20) % 2


@pytest.mark.parametrize(
    ("names", "inputs", "labels"),
    [
        ("train_images train_labels test_images test_labels", PIXELS, LABELS[:, None]),
        ("x_train y_train x_test y_test", PIXELS.transpose(0, 3, 1, 2), np.eye(2)[LABELS]),
        ("Xtrain ytrain Xtest ytest", PIXELS.astype(np.int64), LABELS.astype(str)),
        ("trainX trainY testX testY", PIXELS / 255, LABELS.astype(float)),
    ],
)
def test_npz(names, inputs, labels):
    arrays = dict(zip(names.split(), (inputs, labels, inputs[:4], labels[:4]), strict=True))
    np.savez_compressed("set.npz", **arrays, notes=np.array([{}]))
    found = read("set.npz")
    assert found.parts["train"].inputs == pytest.approx(PIXELS)
    assert found.parts["test"].labels == ["0", "1", "0", "1"]
    assert found.notes[0].endswith("Not used: notes.")


def test_npz_of_clients_is_trained_on_scored_and_answered():
    Path("set").mkdir()
    for name in ("lyon", "oslo"):
        np.savez(f"set/{name}.npz", signal=np.c_[LABELS, np.ones(20)], y=LABELS)
    refused("set", "Name the arrays with data.inputs.*signal, y")
    training = Training(f"{QUICK} data.path=set data.inputs=signal federated.partition=user")
    np.savez("new.npz", signal=[[1.0, 1], [0, 1]], y=[1, 0])
    assert [each["label"] for each in answers(training.run(5), "new.npz")] == ["1", "0"]
    assert evaluated(training, "new.npz")[1].inputs.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.array([[1], [1, 2]], object), "y": [0, 1]}, "x holds pickled objects"),
        ({"x": PIXELS, "y": LABELS[:3]}, "x has 20 examples, and y has 3"),
        ({"x": PIXELS, "y": np.ones((20, 14))}, "14 values for each example.*not one-hot"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "x #1: a value is missing"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS}, "no labels.*data.test=none"),
        ({"x_test": PIXELS, "y_test": LABELS}, "only arrays of a test"),
    ],
)
def test_a_bad_npz_is_refused_with_its_cause(arrays, words):
    np.savez("set.npz", **arrays)
    refused("set.npz", words)


def test_what_expands_beyond_the_memory_is_refused_before_it_is_unpacked(monkeypatch):
    with zipfile.ZipFile("set.npz", "w") as archive:
        for name, shape in (("x", (2000, 4096, 4096)), ("y", (2000,))):
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
    refused("set.npz", r"too large: unpacked, x, y need 31\.3 GB")
    refused(write("cut.npz", Path("set.npz").read_bytes()[:99]), "damaged .npz file")
    monkeypatch.setattr(sources, "free_memory", lambda: 8 << 20)
    write("leaf.json.gz", gzip.compress(b'{"users": [' + b" " * (1 << 21)))
    refused("leaf.json.gz", "larger than the limit of 1 MB")


def leaf(name, own):
    write(name, json.dumps({"users": ["ann", "bob"], "user_data": {"ann": own, "bob": own}}))


def test_leafs_celeba():
    for n in range(4):
        picture(f"celeba/data/raw/img_align_celeba/{n}.png", 60 * n)
    write("celeba/meta/dir-checksum.md5", "")
    leaf("celeba/data/train/a_train_9.json", {"x": ["0.png", "3.png"], "y": [0, 1]})
    leaf("celeba/data/test/a_test_9.json", {"x": ["1.png"], "y": [0]})
    part = read("celeba").parts["train"]
    assert (part.inputs[:, 0, 0, 0].tolist(), part.users[::2]) == ([0, 180] * 2, ["ann", "bob"])
    training = Training(f"{QUICK} data.path=celeba data.val=none").run(5)
    found = answers(training, "celeba/data/train/a_train_9.json")
    assert [each["label"] for each in found] == ["0", "1"] * 2


def test_leafs_shakespeare_has_blanks_and_case():
    text = "To to " * 9
    leaf("play.json", {"x": [text[n : n + 4] for n in range(48)], "y": list(text[4:52])})
    line = "data.path=play.json data.val=none data.test=none model.head_width=16"
    training = Training(f"{QUICK} {line} federated.loss=cross_entropy train.batch_size=12").run(40)
    assert set(training.data.schema.classes) == set(training.data.schema.words) == set("Tto ")
    new = write("new.txt", " To \no to\n to \n")
    assert [each["label"] for each in answers(training, new)] == ["t", " ", "T"]
    assert evaluated(training, "play.json")[1].labels.tolist() == training.data.labels.tolist()
