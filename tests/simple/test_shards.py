"""`Shards` on a disk. tests/storage/test_s3.py has them in S3."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from harness import curve, raytrain, refused, results, weights
from shard_kit import rows, seen, write_set, write_shard, write_task
from torch_kit import configured, prepared

from raytrain.data.row_groups import RowGroups
from raytrain.engine.streaming import plan_for
from raytrain.errors import UsageError
from raytrain.simple import Shards
from raytrain.storage.table_cache import TableCache

DATA = "data.path=data"


def ids(shards):
    return [row["id"] for row in shards]


def opened(line=""):
    found, task = prepared(f"{DATA} {line}"), configured(f"{DATA} {line}")
    return {name: task.open(found.folder, name) for name, size in found.examples.items() if size}


def numbers(split):
    return split.numbers_of(np.arange(len(split))).tolist()


def test_rows_are_dicts_of_the_chosen_columns_from_files_folders_and_globs():
    nested = [{"bytes": b"\0\1", "path": None}, {"bytes": b"", "path": "b"}]
    table = rows(0, 2).append_column("image", [nested])
    table = table.append_column("kind", pa.array(["é", "f"]).dictionary_encode())
    write_shard("one/a.parquet", table, compression="zstd")
    assert list(Shards("one/a.parquet")) == table.to_pylist()
    assert Shards("one", columns=["kind", "image"])[-1] == {"kind": "f", "image": nested[1]}
    assert Shards("one", columns="id", transform=lambda row: row["id"] + 5)[np.int64(1)] == 6
    for name, first in {"part10": 6, "part2": 3, "_temporary/0/part3": 9, ".part4": 9}.items():
        write_shard(f"spark.parquet/{name}.parquet", rows(first, 3), 2)
    write_shard("spark.parquet/part1.parquet", pa.table({"id": pa.nulls(0)}))
    assert ids(Shards("spark.parquet")) == ids(Shards("sp*/part*")) == [3, 4, 5, 6, 7, 8]
    assert ids(Shards(["spark.parquet/part10.parquet", "one"], columns=["id"])) == [6, 7, 8, 0, 1]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("data/train-00000-of-00001-0a1b2c3d4e", "data/validation-00000-of-00001-0a1b2c3d4e"),
        ("plain_text/train/0000", "plain_text/validation/0000"),
        ("train/day=1/a", "dev/day=2/b"),
        ("train", "valid"),
        ("2023", "val"),
    ],
)
def test_a_split_is_found_by_its_name_and_never_trained_on_unasked(train, val):
    write_shard(f"set/{train}.parquet", rows(0, 2))
    write_shard(f"set/{val}.parquet", rows(2, 1))
    for split, expected in {"train": [0, 1], "val": [2], "test": []}.items():
        assert ids(Shards("set", split)) == ids(Shards(Path("set") / split)) == expected
    with pytest.raises(UsageError, match=r"named like held-out data.*Shards\(path, split\)"):
        Shards("set")


def test_what_is_absent_or_ambiguous_is_refused():
    write_set("set/en")
    write_set("set/de")
    for arguments, told in [
        (["set/train"], "look like the train split. Give Shards the folder"),
        (["sett/train"], "no Parquet file at"),
        (["set/*/data/val*", "train"], "no training files|look like the val split"),
        (["set/en", "dev"], "train, val or test"),
        (["gs://bucket/set"], "not gs://"),
        ([[]], "no path"),
        ([None], "data.path"),
    ]:
        with pytest.raises(UsageError, match=told):
            Shards(*arguments)


def test_files_that_differ_are_widened_or_named():
    write_shard("set/0.parquet", pa.table({"a": pa.array([1], pa.int8()), "b": [None], "c": [1]}))
    write_shard("set/1.parquet", pa.table({"b": ["x"], "a": [0.5], "c": ["one"], "d": [1]}))
    found = list(Shards("set", columns=["a", "b"]))
    assert repr(found) == repr([{"a": 1.0, "b": None}, {"a": 0.5, "b": "x"}])
    for columns, told in [
        (None, r"'c' is int64 in .*0.parquet, and string in .*1.parquet"),
        (["d"], r"0.parquet has no column 'd', which .*1.parquet has"),
        (["aa"], "no column 'aa'. Did you mean a"),
    ]:
        with pytest.raises(UsageError, match=told):
            Shards("set", columns=columns)


def test_damaged_and_changed_files_are_named():
    write_shard(file := Path("a.parquet"), rows(0, 30), write_page_checksum=True)
    whole = file.read_bytes()
    for damaged, told in [
        (whole[:-9], "a.parquet is cut short"),
        (b"", "a.parquet is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (whole[:-900] + bytes(892) + whole[-8:], "footer of .*a.parquet is damaged"),
        (whole[:50] + b"\xff" + whole[51:], "Row group 0 of .*a.parquet is damaged"),
    ]:
        file.write_bytes(damaged)
        with pytest.raises(UsageError, match=told):
            Shards(file)[0]
    file.write_bytes(whole)
    shards = Shards(file)
    os.utime(file, ns=(1, 1))
    with pytest.raises(UsageError, match=r"a\.parquet has changed while it was in use"):
        shards[0]
    file.unlink()
    with pytest.raises(UsageError, match=r"a\.parquet was removed"):
        shards[0]


def test_the_fingerprint_follows_every_file_and_not_their_place():
    write_set()
    write_task()
    before = prepared(DATA)
    shutil.copytree("data", "moved")
    assert prepared("data.path=moved").fingerprint == before.fingerprint
    write_shard("data/data/train-00002-of-00003.parquet", rows(500, 44))
    assert prepared(DATA).fingerprint != before.fingerprint
    with pytest.raises(UsageError, match="have changed since the command began"):
        configured(DATA).open(before.folder, "train")


def test_the_cache_is_bounded_shared_and_keeps_what_is_in_use():
    made = []

    def get(name):
        return TableCache(5000).get(name, lambda: made.append(name) or rows(0, 20), "It")

    with ThreadPoolExecutor(4) as pool:
        assert all(table == rows(0, 20) for table in pool.map(get, ["used"] * 4))
    folder = TableCache(5000).folder
    for name in "abcdefgh":
        get(name), get("used")
        assert sum(file.stat().st_size for file in folder.glob("[!.]*")) <= 5000
    (folder / "h").write_bytes((folder / "h").read_bytes()[:700])  # as after a loss of power
    assert get("h") == get("a") == rows(0, 20)
    assert made == ["used", *"abcdefghha"]
    with pytest.raises(UsageError, match=r"It takes .* Raise train\.shard_cache_gb"):
        TableCache(5000).get("large", lambda: rows(0, 500), "It")


def test_held_out_rows_are_apart_from_training_and_lie_in_few_row_groups():
    write_set(train=(400, 395), val=0)
    write_task()
    splits = opened("data.test=0.02")
    found = {name: numbers(each) for name, each in splits.items()}
    assert {name: len(each) for name, each in found.items()} == {
        "train": 699,
        "val": 80,
        "test": 16,
    }
    assert sorted(np.concatenate([*found.values()])) == list(range(795))
    assert len({number // 10 for number in found["test"]}) == splits["train"].mix == 8
    assert len({number // 10 for number in found["val"]}) <= 11
    assert numbers(opened("data.test=0.02 data.val=0.3")["test"]) == found["test"]
    assert numbers(opened("data.test=0.02 data.seed=1")["test"]) != found["test"]


def test_preparing_tells_what_is_used_and_what_will_train_badly():
    write_set()
    write_shard("data/extra.parquet", rows(0, 1))
    write_task("Shards(self.config.data.path, split, columns=['y', 'x'])")
    found = prepared(DATA)
    told = "\n".join(found.notes)
    assert "in 22 row groups from" in told
    assert "Columns: y, x. Not used: id." in told
    assert "not used: extra.parquet" in told
    assert not found.warnings
    assert "holds 1 row group, and" in prepared(f"{DATA} train.shard_cache_gb=6e-7").warnings[0]
    write_shard("data/data/train-00000-of-00003.parquet", rows(0, 300).sort_by("y"))
    Path("data/data/train-00001-of-00003.parquet").unlink()
    missing, ordered = prepared(DATA).warnings
    assert "one of 3 shards, and only 2 are read" in missing
    assert "a single value of y" in ordered
    write_task("torch.utils.data.Subset(Shards(self.config.data.path, 'train'), [len(split)])")
    assert "is a Subset. If it reads from a Shards" in prepared(DATA).warnings[-1]


def test_a_late_step_reads_only_its_own_row_groups(monkeypatch):
    write_set(train=(800,))
    write_task()
    train, read = opened()["train"], []
    monkeypatch.setattr(RowGroups, "read", lambda _, group: read.append(group) or rows(0, 10))
    indices, seeds = plan_for(configured(DATA).config, train).batch(777)
    train.batch(indices, seeds)
    assert sorted(read) == sorted({*(indices // 10).tolist()} - {0})  # preparing has read that


def test_a_run_sees_each_row_once_an_epoch_whatever_its_workers_loaders_and_resumes():
    write_set()
    write_task()
    job = f"submit task=own.py {DATA} train.batch_size=12 train.epochs=2 train.precision=fp64"
    prepared(DATA)
    probed = seen()
    raytrain(f"{job} train.loaders=0 --name one")
    assert seen() - probed == dict.fromkeys([*range(203), *range(10_000, 10_023)], 2)
    small = "train.shard_cache_gb=8e-6 train.loaders=2"
    raytrain(f"{job} {small} train.steps=17 train.micro_batches=5 --name many", ranks=3)
    raytrain("resume many train.epochs=2")
    for name, points in results("one").items():
        assert results("many")[name] == pytest.approx(points, abs=1e-12), name
    raytrain(f"{job} train.steps=11 train.loaders=0 --name resumed")
    raytrain("resume resumed train.epochs=2")
    torch.testing.assert_close(weights("resumed"), weights("one"), rtol=0, atol=0)

    scored = raytrain("evaluate one --data data --split val --checkpoint last --json").json
    assert scored["metrics"]["val/loss"] == pytest.approx(curve("one", "val/loss")[34])
    write_task("Shards(self.config.data.path / split, transform=self.example, mix=2)")
    refused("resume one task=own.py train.epochs=3", "has changed since one began")


def test_new_data_is_scored_whole_unless_it_has_splits():
    write_set()
    write_shard("new/a.parquet", rows(0, 5))
    write_shard("new/b.parquet", rows(5, 2))
    write_task()
    task, here = configured(DATA), Path.cwd()
    for path, count in {"new": 7, "new/a.parquet": 5, "new/b*": 2, "data": 23}.items():
        assert task.prepare_new(here / path, "val", {}, here / "cache", print).examples == count


def test_without_validation_both_splits_are_streamed_as_one():
    write_set()
    write_task()
    [train] = opened("data.val=none").values()
    plan = plan_for(configured(DATA).config, train)
    seen()
    for step in range(1, plan.per_epoch + 1):
        train.batch(*plan.batch(step))
    assert len(train.group_sizes) == 25
    assert seen() == dict.fromkeys([*range(203), *range(10_000, 10_023)], 1)
