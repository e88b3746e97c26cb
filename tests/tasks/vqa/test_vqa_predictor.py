"""Answering and scoring new questions."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from vqa_kit import ALL, ROWS, draw_clips, prepare, table

from raytrain.errors import UsageError
from raytrain.task import BadInput
from raytrain.tasks.vqa.metrics import answers

HEADER = ("video", "question", "answer", "choices")
TABLES = {
    "open": [(*row, "") for row in ROWS],
    "choice": [(v, q, "two", ("One|Two", "Three|Two|One 1")[a == "a"]) for v, q, a in ROWS],
    "count": [(v, f"How many {q}", n % 7, "") for n, (v, q, _) in enumerate(ROWS)],
}


@pytest.fixture(autouse=True)
def clips():
    draw_clips()
    with torch.no_grad():
        yield


def trained(rows, settings=""):
    table("all.csv", rows, HEADER)
    task, prepared = prepare(f"data.path=all.csv {ALL} model.width=16 {settings}")
    torch.manual_seed(0)
    model = task.build_model(prepared.assets).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return task, prepared, model, task.predictor(model, prepared.assets)


def evaluated(task, model, folder, split):
    data = task.open(folder, split)
    columns = task.predict(model, data.batch(np.arange(len(data)), None))
    return data, pa.table({name: column.tolist() for name, column in columns.items()})


def test_columns_may_have_any_names_and_new_tables_the_usual_ones():
    rows = [(*row, "first") for row in TABLES["choice"]]
    table("usual.csv", rows, (*HEADER, "type"))
    table("own.csv", rows, ("Scan File", "Asked", "Right", "Offered", "Group"))
    with pytest.raises(UsageError, match=r"data.video=NAME data.question=NAME data.answer=NAME"):
        prepare("data.path=own.csv")
    line = f"{ALL} data.video=ScanFile data.question=Asked data.answer=RIGHT data.choices=offered"
    with pytest.raises(UsageError, match=r"data.type='grop' is no column"):
        prepare(f"data.path=own.csv {line} data.type=grop")
    task, prepared = prepare(f"data.path=own.csv {line} data.type=group")
    assert prepared.fingerprint == prepare(f"data.path=usual.csv {ALL}")[1].fingerprint
    predictor = task.predictor(task.build_model(prepared.assets), prepared.assets)
    for path in (Path("own.csv"), Path("usual.csv")):
        assert next(predictor.read(path))[1:3] == ("What is 0?", ("Three", "Two", "One 1"))
        new = task.prepare_new(path, "test", prepared.assets, Path("cache"), lambda *_: None)
        assert new.examples == len(rows)
        assert ("no column 'RIGHT'" in str(new.warnings)) == (path.name == "usual.csv")


@pytest.mark.parametrize(
    ("head", "case"), [*((head, "") for head in TABLES), ("open", "stills"), ("open", "blank")]
)
def test_tables_and_requests_get_the_answers_of_evaluation(head, case):
    rows = TABLES[head]
    if case == "stills":
        Image.new("L", (5, 9), 99).save("still.png")
        rows = [("still.png", *row[1:]) for row in rows]
    task, prepared, model, predictor = trained(rows, "data.frames=blank" * (case == "blank"))
    data, expected = evaluated(task, model, prepared.folder, "train")
    found = predictor.answer(list(predictor.read(Path("all.csv"))))
    assert [each["answer"].lower() for each in found] == answers(data, expected)
    name, column = ("count", "output") if head == "count" else ("confidence",) * 2
    assert [each[name] for each in found] == pytest.approx(expected[column].to_pylist(), abs=1e-4)
    assert list(found[0]) == [field.name for field in predictor.gives]
    if head == "choice":
        assert found[0]["answer"] == rows[0][3].split("|")[found[0]["index"]]

    media, question, _, choices = rows[5]
    request = {
        "video": Path(media).read_bytes(),
        "question": question,
        "choices": choices.split("|"),
    }
    request = {field.name: request[field.name] for field in predictor.takes}
    request = [predictor.parse(each) for each in (request, predictor.example())]
    served, example = predictor.answer(request)
    assert {"video": media, **served} == found[5]
    assert not {"error", "warning"} & set(example)


def test_a_bad_row_is_reported_in_its_place():
    predictor = trained(TABLES["choice"])[-1]
    Path("clips/3.gif").write_text("not a GIF")
    good = {"Video": "0", "Question": "What?", "Options": ["One", "", "Two"]}
    changes = [{}, {"Video": "gone"}, {"Question": " "}, {"Options": ["One"]}, {"Video": "3"}]
    lines = [json.dumps(good | each) for each in changes]
    unknown = json.dumps(good | {"Question": "Que", "Options": "x|y"})
    Path("new.jsonl").write_text("\n".join([*lines, "{broken", unknown]))
    inputs = list(predictor.read(Path("new.jsonl")))
    assert [each.reason[:27] for each in inputs if isinstance(each, BadInput)] == [
        "new.jsonl, line 2: gone is ",
        "new.jsonl, line 3: the ques",
        "new.jsonl, line 4: this mod",
        "new.jsonl, line 6: not vali",
    ]
    first, corrupt, last = predictor.answer([inputs[n] for n in (0, 4, 6)])
    assert first["answer"] in ("One", "Two")
    assert corrupt["error"].startswith("new.jsonl, line 5: 3 cannot be decoded")
    assert last["warning"] == "the model knows none of its words"

    table("plain.csv", ROWS)
    for name, message in (("plain.csv", "no 'choices' column"), ("clips/0.gif", "add --question")):
        with pytest.raises(UsageError, match=message):
            list(predictor.read(Path(name)))


def test_a_piped_table_finds_its_media_here_and_no_other_does():
    predictor = trained(TABLES["open"])[-1]
    Path("pipe").mkdir()
    table("pipe/input", ROWS[:1])
    assert next(predictor.read(Path("pipe/input"))).media == Path("clips/0.gif").resolve()
    Path("pipe/clips").mkdir()
    assert "is missing" in next(predictor.read(Path("pipe/input"))).reason


def test_a_request_s_bytes_are_never_a_name():
    predictor = trained(TABLES["open"])[-1]
    for video in (b"clips/0.gif", b"ffconcat version 1.0\nfile clips/0.gif\n", b""):
        [answer] = predictor.answer([predictor.parse({"video": video, "question": "What?"})])
        assert answer["error"].startswith("the video ")
    with pytest.raises(UsageError, match="question is empty"):
        predictor.parse({"video": b"", "question": " "})


@pytest.mark.parametrize("head", TABLES)
def test_new_data_is_scored_with_the_run_s_vocabulary(head):
    task, prepared, model, _ = trained(TABLES[head])
    _, expected = evaluated(task, model, prepared.folder, "train")
    Path("all.csv").unlink()
    table("val.csv", TABLES[head][:20:-1], HEADER)
    table("test.csv", [("gone.gif", "What?", "new")])

    def new(split):
        arguments = (prepared.assets, Path("other").resolve(), lambda *progress: None)
        return task.prepare_new(Path.cwd(), split, *arguments)

    data, found = evaluated(task, model, new("val").folder, "test")
    assert found["loss"].to_pylist() == pytest.approx(
        expected["loss"].to_pylist()[:20:-1], abs=1e-4
    )
    assert not [name for name in task.score(data, found) if name.startswith("baseline")]
    with pytest.raises(UsageError, match="no 'choices'" if head == "choice" else "cannot be used"):
        new("test")
