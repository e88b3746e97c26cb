"""Data that was misread arrives as it is, in the tasks, and an older run is told so."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fed_kit import prepare
from harness import folder, raytrain, refused
from PIL import Image

from raytrain.data import corrections, labelled, typed
from raytrain.data.splits import complete_splits
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.task import Field
from raytrain.tasks.federated.data import requests
from raytrain.tasks.federated.data.schema import Schema


def stored(path, fields, **settings):
    data = labelled.TableData(path=Path(path), **settings)
    entry, summary = labelled.training(data, fields, (), None, Path("cache").resolve())
    files = {file.stem: pa.ipc.open_file(file) for file in entry.glob("*.arrow")}
    return {split: file.read_all().to_pylist() for split, file in files.items()}, summary


def test_a_table_task_gets_its_columns_and_their_text_as_they_are():
    records = [{"T": 300.0, "t": 1.0, "code": "    return 1\n"}]
    fields = [Field("T", "number"), Field("t", "number"), Field("code")]
    pq.write_table(pa.Table.from_pylist(records), "t.parquet")
    Path("t.jsonl").write_text(json.dumps(records[0]))
    for name in ("t.parquet", "t.jsonl"):
        assert stored(name, fields, val="none", test="none")[0] == {"train": records}
    Path("t.csv").write_text("t,code\n1,x\n")
    with pytest.raises(UsageError, match="one column for 'T' and 't'"):
        stored("t.csv", fields)


@pytest.mark.parametrize("settings", [{}, {"val": "none"}, {"test": "none", "seed": 3}])
@pytest.mark.parametrize("splits", [["train"], ["train", "val"], ["train", "test"]])
def test_a_streamed_table_is_split_as_one_in_memory(splits, settings, monkeypatch):
    monkeypatch.setattr(typed, "ROWS", 7)
    monkeypatch.setattr(typed, "CHUNK_BYTES", 100)
    fields = [Field("x", "integer")]
    given = {split: [{"x": n % 40 + 100 * len(split)} for n in range(90)] for split in splits}
    Path("d").mkdir()
    for split, rows in given.items():
        Path(f"d/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def content(row):
        return labelled._content(row, fields)

    expected, _ = complete_splits(given, content, labelled.TableData(**settings), "rows")
    found, summary = stored("d", fields, **settings)
    assert found == {split: rows for split, rows in expected.items() if rows}
    assert summary.fingerprint == cache.digest({s: [*map(content, r)] for s, r in expected.items()})


def blood():
    rows = "".join(f"{n},{100 + n},{n % 2}\n" for n in range(40))
    Path("blood.csv").write_text(f"NEUT%,NEUT#,label\n{rows}")


def test_alike_columns_are_two_inputs_and_an_older_model_reads_them_as_it_was_trained():
    blood()
    task, prepared = prepare("data.path=blood.csv")
    schema = Schema.from_assets(prepared.assets)
    older = Schema("numbers", [2], schema.classes, columns=["neut", "neut"])
    first = [next(requests.read(Path("blood.csv"), s, task.config.data)) for s in (schema, older)]
    assert schema.columns == ["NEUT#", "NEUT%"]
    assert [each.value.tolist() for each in first] == [[100, 0], [100, 100]]


def test_16_bit_images_keep_their_contrast_in_training_and_in_prediction():
    for n in range(20):
        Path(f"scans/{n % 2}").mkdir(parents=True, exist_ok=True)
        levels = np.arange(1040, 1056, dtype=np.uint16).reshape(4, 4) + 200 * (n % 2)
        Image.fromarray(levels).save(f"scans/{n % 2}/{n}.png")
    task, prepared = prepare("data.path=scans")
    assert task.config.data.grey_range == (1040, 1255)
    assert (
        prepare("data.path=scans data.grey_range=1040,1255")[1].fingerprint == prepared.fingerprint
    )
    schema = Schema.from_assets(prepared.assets)
    dark, light = (
        requests.pixels(Path(f"scans/{n}/{n}.png"), schema, task.config.data) for n in (0, 1)
    )
    assert (dark.min(), len(np.unique([dark, light])), int(light.max())) == (0, 32, 254)
    older, schema = (
        task.config.data.model_copy(update={"grey_range": None}),
        replace(schema, deep=None),
    )
    assert (requests.pixels(Path("scans/0/0.png"), schema, older) == 4).all()


def test_resume_names_the_corrections_only_to_a_run_from_before_them():
    blood()
    raytrain(
        "submit task=federated data.path=blood.csv federated.clients=2 train.steps=2 --name run"
    )
    file = folder("run") / "run.json"
    recorded = json.loads(file.read_text()) | {"fingerprint": "0" * 16}
    file.write_text(json.dumps(recorded))
    assert "corrected" not in refused("resume run train.steps=3", "has changed")
    del recorded["provenance"][corrections.KEY]
    file.write_text(json.dumps(recorded))
    refused("resume run train.steps=3", "has since corrected", "case or punctuation")
    raytrain("predict run blood.csv")
    config = folder("run") / "config.yaml"  # as if its inputs had been taken for text
    config.write_text(config.read_text().replace("name: mlp", "name: rnn"))
    refused("resume run train.steps=3", "rnn cannot read numbers", "were read as text")
