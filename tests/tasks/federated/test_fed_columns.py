"""What a table's columns hold: categories, gaps, vectors, images, identifiers, splits and data."""

import base64
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fed_kit import QUICK, Training, answers, evaluated, picture, prepare, read, refused, write
from PIL import Image

from raytrain.data.records import checked
from raytrain.settings import registry
from raytrain.tasks.federated.data import requests

WHOLE = "data.val=none data.test=none"


def table(name="t.csv", rows=24, **columns):
    """Each column is a function of the row's number."""
    columns = {"label": lambda n: n % 2} | columns
    frame = pd.DataFrame({key: list(map(own, range(rows))) for key, own in columns.items()})
    savers = {
        ".csv": lambda file: frame.to_csv(file, index=False),
        ".jsonl": lambda file: frame.to_json(file, orient="records", lines=True),
        ".parquet": frame.to_parquet,
    }
    savers[Path(name).suffix](write(name, ""))
    return name


def crew(name="t.csv"):
    return table(
        name,
        age=lambda n: None if n % 4 == 3 else 10.0 * (n % 4 + 1),
        deck=lambda n: ("low", "top", None)[n % 2 if n else 2],
        fare=lambda n: n % 3,
    )


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_categories_and_missing_values_become_numbers(name):
    task, prepared = prepare(f"data.path={crew(name)} {WHOLE}")
    rows = task.open(prepared.folder, "train").batch(np.arange(4), None).inputs.tolist()
    assert rows == [
        [10, 0, 1, 0, 0, 0],
        [20, 0, 0, 0, 1, 1],
        [30, 0, 0, 1, 0, 2],
        [20, 1, 0, 0, 1, 0],
    ]
    assert "Columns: label = label, numbers = (age, fare), categories = deck." in prepared.notes


def test_only_the_training_split_settles_the_mean_and_the_categories():
    crew("set/train.csv")
    write("set/test.csv", "age,deck,fare,label\n900,hold,?,0\nNA,top,1,1\n")
    task, prepared = prepare("data.path=set data.val=none")
    rows = task.open(prepared.folder, "test").batch(np.arange(2), None).inputs.tolist()
    assert rows == [[900, 0, 0, 0, 0, 1], [20, 1, 0, 0, 1, 1]]
    assert "1 test examples have a deck that no training example has" in prepared.warnings[0]
    assert "fare is missing in test examples only" in prepared.warnings[1]


def test_a_mixed_model_scores_and_answers_files_and_requests():
    training = Training(f"{QUICK} data.path={crew()} {WHOLE}").run(10)
    new = write("new.csv", "Fare;Deck;Age;label\n1;top;?;1\n1;low;30;0\n1;hold;10;0\n;top;20;1\n")
    top, low, hold, bad = answers(training, new)
    assert (top["label"], low["label"], bad["error"]) == ("1", "0", "fare is empty")
    assert "'hold' as its deck" in hold["warning"]
    assert evaluated(training, new)[1].inputs[0].tolist() == [20, 1, 0, 0, 1, 1]
    predictor = training.task.predictor(training.model, training.prepared.assets)
    asked = [{"deck": "top", "fare": 1}, predictor.example()]
    own, example = predictor.answer([predictor.parse(checked(predictor.takes, r)) for r in asked])
    assert (own["label"], own["margin"], "label" in example) == ("1", top["margin"], True)


def test_a_stored_run_still_skips_its_incomplete_rows():
    table(age=lambda n: "?" if n < 4 else n % 5)
    task, prepared = prepare("data.path=t.csv data.on_bad=skip")
    recorded = {"task": "federated", "data.path": "t.csv", "data.on_bad": "skip"}
    older = registry.as_recorded(type(task), recorded).prepare(prepared.folder.parent, print)
    assert (prepared.skipped, older.skipped) == (0, 4)


def test_categories_alone_are_no_texts_and_codes_are_no_numbers():
    table(colour=lambda n: ("red", "blue")[n % 2], shape=lambda n: "ab"[n // 12])
    assert "categories = (colour, shape)" in read("t.csv").notes[0]
    found = read(table(rows=60, fare=lambda n: n % 5, ticket=lambda n: f"{'PC ' * (n < 20)}{n}"))
    assert (found.columns, found.problems) == (["fare"], [])
    assert "ticket, which holds codes" in found.warnings[0]


def test_numbers_can_be_named_as_categories():
    table(rooms=lambda n: ("1", "2", "3+")[n % 3])
    refused("t.csv", r"rooms is '3\+', not a number\n(.*\n)*data.categories")
    task, prepared = prepare("data.path=t.csv data.categories=rooms")
    assert task.open(prepared.folder, "train").schema.features[0].categories == ["1", "2", "3+"]


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("t.parquet", lambda row: row.reshape(2, 4).tolist()),
        ("t.jsonl", np.ndarray.tolist),
        ("t.csv", str),
        ("t.csv", lambda row: json.dumps(row.tolist())),
        ("t.csv", lambda row: " ".join(map(str, row))),
    ],
)
def test_vectors(name, spelled):
    table(name, embedding=lambda n: spelled(np.arange(8) + n / 2), age=lambda n: n % 5)
    training = Training(f"{QUICK} data.path={name} {WHOLE}")
    assert training.data.batch(np.array([3]), None).inputs.tolist() == [[3, *np.arange(8) + 1.5]]
    assert "label" in answers(training, name)[0]
    short = table("new.jsonl", 1, embedding=lambda n: [1, 2], age=lambda n: 1)
    assert answers(training, short)[0]["error"] == "embedding is [1, 2], not a list of 8 numbers"


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("t.csv", str),
        ("t.csv", lambda file: str(file).replace("/", "\\")),
        ("t.csv", lambda file: f"/content/drive/{file}"),
        ("t.csv", lambda file: file.name),
        ("t.csv", lambda file: file.stem),
        ("t.csv", lambda file: {"bytes": file.read_bytes(), "path": None}),
        ("t.csv", Path.read_bytes),
        ("t.jsonl", lambda file: base64.b64encode(file.read_bytes()).decode()),
        ("t.parquet", Path.read_bytes),
        ("t.parquet", lambda file: {"bytes": None, "path": str(file)}),
    ],
)
def test_tables_of_images(name, cell):
    table(name, 4, id=lambda n: cell(picture(f"scans/{n}.png", 50 * n)))
    assert read(name).parts["train"].inputs[:, 0, 0, 0].tolist() == [0, 50, 100, 150]


def test_listed_images_are_found_by_split_noticed_when_changed_and_answered():
    for split, light in (("train", 200), ("test", 150)):
        for n in range(12):
            picture(f"set/{split}_images/{n}.png", light * (n % 2))
        table(f"set/{split}.csv", 12, id=lambda n: n)
    training = Training(f"{QUICK} data.path=set data.val=none").run(5)
    assert [each["label"] for each in answers(training, "set/test.csv")] == ["0", "1"] * 6
    assert evaluated(training, "set")[1].inputs.max() == 150
    Path("set/test_images/3.png").unlink()
    refused("set", "line 5: there is no image '3'\nName the images' folder", "data.val=none")
    picture("set/test_images/3.png", 7)
    assert prepare("data.path=set data.val=none")[1].fingerprint != training.prepared.fingerprint


def test_a_name_in_two_folders_needs_the_setting():
    for n in range(4):
        picture(f"scans/{n}.png", 9)
        picture(f"masks/{n}.png", 255)
    refused(table(rows=4, file=lambda n: f"{n}.png"), "could be .*masks/0.png or.*")
    assert read("t.csv", "data.images=scans").parts["train"].inputs.max() == 9


def test_identifiers_dates_and_codes_are_left_out_by_name():
    table(
        PatientId=lambda n: 7 * n,
        seen=lambda n: f"2024-03-{n + 1:02}",
        ticket=lambda n: f"A/{n // 2 + n}",
        visit_id=lambda n: n // 2,
        note=lambda n: "checked",
        dose=lambda n: n % 5,
    )
    found = read("t.csv")
    assert found.columns == ["dose", "visit_id"]
    for words in ("patient_id, which only names", "seen, which holds dates", "ticket, which has"):
        assert words in found.warnings[0]
    assert "look like identifiers: visit_id" in found.warnings[1]
    assert read("t.csv", "data.ignore=PatientId,seen,ticket,visit_id,note").warnings == []
    assert read("t.csv", "data.inputs=PatientId").columns == ["patient_id"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"clip": lambda n: f"audio/{n}.wav"}, "clip holds file paths.*data.inputs=clip"),
        ({"scan": lambda n: f"https://example.org/{n}.jpg"}, "URLs of images.*download them"),
        ({"blob": lambda n: bytes([0, 255, n])}, "blob holds bytes"),
        ({"meta": lambda n: {"a": n}}, "meta holds objects"),
        ({"a": float, "label": lambda n: [1, n % 2]}, "label holds lists.*one label"),
    ],
)
def test_what_cannot_be_an_input_or_a_label_is_refused(columns, words):
    refused(table("t.parquet", **columns), words)


def test_urls_are_text_with_a_warning_and_lists_of_words_are_joined():
    assert "holds URLs" in read(table(link=lambda n: f"http://a.example/{n}")).warnings[0]
    assert read("t.csv", "data.inputs=link").warnings == []
    part = read(table("t.jsonl", tokens=lambda n: ["so", "good"])).parts["train"]
    assert part.inputs[0] == ("so good",)


def test_a_column_of_splits_keeps_the_test_out_of_training():
    table(dose=lambda n: n % 5, Usage=lambda n: ("Training", "PublicTest", "train", "dev")[n // 6])
    assert prepare("data.path=t.csv")[1].examples == {"train": 12, "val": 6, "test": 6}
    assert len(read("t.csv", "data.ignore=usage").parts["train"]) == 24


@pytest.mark.parametrize("row", ["{n},2.5,{y}", "{n}.5,red,class {y}", "a fine film {n},pos{y}"])
def test_a_first_row_that_is_data(row):
    write("t.csv", "".join(row.format(n=n + 3, y=n % 2) + "\n" for n in range(20)))
    refused("t.csv", "seems to have no header.*data.header=false")
    training = Training(f"{QUICK} data.path=t.csv data.header=false {WHOLE}")
    assert len(training.data) == evaluated(training, "t.csv")[0].examples == 20
    bare = write("new.csv", row.format(n=3, y=0).rpartition(",")[0] + "\n")
    assert answers(training, bare) == answers(training, "t.csv")[:1]


@pytest.mark.parametrize(("header", "label"), [("0,1,2", "2"), ("400,410,kind", "kind")])
def test_numbers_can_be_a_header(header, label):
    write("t.csv", f"{header}\n0,1.5,2\n400,410,1\n")
    assert len(read("t.csv", f"data.label={label}").parts["train"]) == 2


def test_16_bits_are_kept_beside_a_bright_pixel():
    for n in range(12):
        levels = np.array([[1040 + n % 2, 65535]] * 2, np.uint16)
        Image.fromarray(levels).save(write(f"set/{n % 2}/{n}.png", ""))
    training = Training(f"{QUICK} data.path=set {WHOLE}")
    for batch in (training.data.batch(np.arange(12), None), evaluated(training, "set")[1]):
        assert (batch.inputs[::6, 0, 0, 0] * 256).tolist() == [1040, 1041]
    found = requests.pixels(Path("set/1/1.png"), training.data.schema, training.task.config.data)
    assert found[0, 0, 0] * 256 == 1041
    assert "label" in answers(training, "set")[0]


def test_16_bit_colour_is_named():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head, row = b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), zlib.compress(bytes(7))
    write(
        "set/a/1.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (head, b"IDAT" + row, b"IEND")))
    )
    assert "1 images have 16 bits of colour" in read("set").warnings[0]
