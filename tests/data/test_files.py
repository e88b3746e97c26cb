"""Which files are read for which split, and what is said of the others."""

from pathlib import Path

import pytest

from raytrain.config import FileData
from raytrain.data.files import find_splits
from raytrain.data.splits import is_held_out, likely_split
from raytrain.data.usage import account, columns_note
from raytrain.errors import UsageError


def make(names, root="d"):
    for name in names.split():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()


def found(**settings):
    data = FileData(**settings)
    splits = find_splits(data.path, data)
    root = Path("d").resolve()
    return {
        split: " ".join(str(f.relative_to(root)) for f in each) for split, each in splits.items()
    }


def told(**settings):
    data = FileData(**settings)
    notes, warnings = account(data.path, find_splits(data.path, data), data)
    return notes[0], "\n".join(warnings)


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "wmttest2022.de newstest2014 generaltest2022 testA.csv testb myTestSet tst2010"),
        ("test", "devtest flores.dev_test TEST_labels.csv unittests testdata.csv 测试集.csv"),
        ("val", "dev2010 newsdev2016 valid.csv development.tsv validationset valA"),
        ("train", "train.csv traindata.csv train_latest.csv contest_train.csv"),
        (None, "latest.csv ml-latest-small protests testimonials sitestats devices train_test.csv"),
        (None, "interval.csv values.csv constraint.csv greatest_hits testosterone intestine"),
    ],
)
def test_a_split_is_told_in_any_spelling(split, names):
    assert {name: likely_split(name) for name in names.split()} == dict.fromkeys(
        names.split(), split
    )


def test_a_name_may_be_held_out_without_saying_what_for():
    assert all(map(is_held_out, ["eval.csv", "holdout.csv", "held-out.csv", "testA.csv"]))
    assert not any(map(is_held_out, ["medieval.csv", "train_eval.csv", "household.csv"]))


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "data/train-0-of-2.parquet data/train-1-of-2.parquet", "test": "data/test.pq"},
        {"train": "en/train/0000.parquet en/train/0001.parquet", "val": "en/validation/0000.pq"},
        {"train": "train/data-00000-of-00001.arrow", "test": "test/data-00000-of-00001.arrow"},
        {"train": "train/north.csv train/south.csv", "test": "test/east.csv"},
        {"train": "train.part2.csv train.part10.csv"},
        {"train": "rows_000.csv rows_001.csv", "test": "wmttest.csv"},
        {"train": "rows.csv", "val": "dev.csv"},
    ],
)
def test_ordinary_folders_are_read(splits):
    make(" ".join(splits.values()) + " README.md dataset_dict.json .gitattributes")
    assert found(path="d") == splits
    assert told(path="d")[1] == ""


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("train_1.csv train_2.csv", "look like the train split. Name its files with data.train_f"),
        ("train.csv test2016.csv test2017.csv", "look like the test split"),
        ("train/a.csv train/a.parquet", "look like the train split"),
        ("a.csv b.csv", "Name it with data.train_files"),
        ("mytest.csv", "never trained on unasked"),
        ("eval.csv", "Name it with data.train_files"),
        ("en/train.csv de/train.csv", "holds no table. It has:\n  de/\n  en/"),
    ],
)
def test_a_doubtful_folder_is_refused_with_the_setting(names, said):
    make(names)
    with pytest.raises(UsageError) as error:
        found(path="d")
    assert said in str(error.value)


def test_a_glob_joins_what_it_matches_but_keeps_tests_apart():
    make("2023/a.csv 2024/b.csv 2024/b_test.csv 2024/holdout.csv 2024/c.json")
    assert found(path="d/**/*.csv") == {"train": "2023/a.csv 2024/b.csv", "test": "2024/b_test.csv"}
    note, warning = told(path="d/**/*.csv")
    assert "not used: 2024/holdout.csv" in note and "2024/holdout.csv" in warning
    with pytest.raises(UsageError, match="nothing matches"):
        found(path="d/*.tsv")


def test_a_name_with_brackets_is_no_glob():
    make("run[1]/a[2].csv run[1]/a2.csv")
    assert found(path="d/run[1]/a[2].csv") == {"train": "run[1]/a[2].csv"}
    assert found(path="d/run[1]/*2.csv") == {"train": "run[1]/a2.csv"}


@pytest.mark.parametrize(
    "settings",
    [
        {"path": "d", "train_files": "a*.csv", "test_files": "x/b.csv"},
        {"path": "d", "train_files": "d/a1.csv,d/a2.csv", "test_files": "d/x"},
        {"train_files": "d/a*.csv", "test_files": "d/x/b.csv"},
        {"path": "d/a*.csv", "test_files": "x/b.csv"},
    ],
)
def test_settings_name_each_splits_files_and_mean_the_same_from_elsewhere(settings, monkeypatch):
    make("a1.csv a2.csv x/b.csv train.csv test.csv")
    assert found(**settings) == {"train": "a1.csv a2.csv", "test": "x/b.csv"}
    data = FileData(**settings)
    monkeypatch.chdir("d/x")
    assert FileData(**data.model_dump(mode="json")) == data


def test_named_files_in_s3_are_within_what_is_fetched():
    data = FileData(train_files="s3://bucket/d/a/*.csv", test_files="s3://bucket/d/t.csv")
    assert (str(data.path), data.train_files) == ("s3://bucket/d", ("a/*.csv",))
    with pytest.raises(ValueError, match=r"is not in data\.path"):
        FileData(path="s3://bucket/d", test_files="s3://bucket/e/t.csv")


def test_named_files_must_exist_and_differ():
    make("a.csv b.csv")
    with pytest.raises(UsageError, match=r"data\.val_files: 'c\.csv' matches no data"):
        found(path="d", val_files="c.csv")
    with pytest.raises(UsageError, match=r"in both data\.train_files and data\.test_files"):
        found(path="d", train_files="*.csv", test_files="b.csv")
    with pytest.raises(UsageError, match=r"in both data\.path and data\.test_files"):
        found(path="d/a.csv", test_files="a.csv")
    with pytest.raises(ValueError, match=r"needs data\.path or data\.train_files"):
        FileData(test_files="d/a.csv")


def test_all_that_is_unused_is_named_and_data_is_a_warning():
    make("train.csv test.csv testB.csv more.xlsx notes.md old/x/a.csv old/b.csv code/run.py")
    Path("d/old/loop").symlink_to("..")
    note, warning = told(path="d")
    assert "train: train.csv\n  test: test.csv\n  not used: " in note
    assert all(name in note for name in ("notes.md", "code/ (1 file)", "old/ ("))
    assert all(name in warning for name in ("testB.csv", "more.xlsx", "old/"))
    assert "notes.md" not in warning and "code/" not in warning


def test_a_missing_shard_and_a_trained_test_are_warnings():
    make("train-00000-of-00003.csv train-00002-of-00003.csv test.csv")
    assert "one of 3 shards, and only 2 are read" in told(path="d")[1]
    assert "is trained on as asked" in told(path="d/test.csv")[1]


def test_columns_are_told_by_role():
    note = columns_note(["id", "a", "b", "y"], {"inputs": ["a", "b"], "label": "y", "user": []})
    assert note == "Columns: inputs = (a, b), label = y. Not used: id."
