"""A task of one's own: the template, the manual's example, and the suite of promises on them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import Quiet, raytrain, refused
from use_kit import write_data

from raytrain.engine.prepare import prepare
from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.runs import home
from raytrain.settings import registry
from raytrain.simple import COMMA
from raytrain.testing import Case, Promises
from raytrain.testing.commands import Commands
from raytrain.tracking.export import export

MANUAL = (Path(__file__).parents[2] / "docs/your-own-task.md").read_text()
CHECKING = (Path(__file__).parents[2] / "docs/check.md").read_text()
TASK, SUITE = (re.findall(r"```python\n(.*?)```", e, re.DOTALL)[0] for e in (MANUAL, CHECKING))
[COMMANDS] = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
PRICES = {"harbour": 20, "old town": 15, "suburb": 9}

PICTURES = """
import io
import numpy as np
import torch
from PIL import Image
from raytrain.simple import Field, TableTask


class Shade(TableTask):
    inputs = (Field("video", "bytes"), Field("hints", "number", many=True, required=False))
    targets = (Field("answer"),)

    def encode(self, columns, seeds):
        images = [np.array(Image.open(io.BytesIO(each))) for each in columns["video"]]
        return {**columns, "pixels": torch.tensor(np.stack(images)).flatten(1) / 255 - 0.5}

    def network(self):
        return torch.nn.Linear(192, 1)

    def forward(self, model, batch):
        return model(batch["pixels"])[:, 0]

    def losses(self, outputs, batch):
        return (outputs - torch.tensor([each == "light" for each in batch["answer"]]).float()) ** 2

    def answers(self, outputs, batch):
        return {"light": outputs > 0.5, "hints": [sum(each or ()) for each in batch["hints"]]}

    def example(self):
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        return {"video": file.getvalue()}
"""


def write_example(form="{area},{district},{rent}\n"):
    Path("rent.py").write_text(TASK)
    random = np.random.default_rng(0)
    flats = zip(
        random.uniform(20, 120, 200).round(1), random.choice(list(PRICES), 200), strict=True
    )
    rows = [{"area": a, "district": d, "rent": round(a * PRICES[d])} for a, d in flats]
    Path("flats.csv").write_text(
        "".join(form.format(**r) for r in [{k: k for k in rows[0]}, *rows])
    )


def prepared(**settings):
    task = registry.configure({"task": "rent.py", "data.path": "flats.csv", **settings})
    return prepare(task, Quiet.progress)


@pytest.mark.slow
def test_the_manuals_example_runs_as_written():
    write_example()
    _, scores, answer, _ = (
        raytrain(line.removeprefix("raytrain ")).out for line in COMMANDS.splitlines()
    )
    assert float(re.search(r"mae +([\d.]+)", scores)[1]) < 100
    assert json.loads(answer)["rent"] == pytest.approx(1000, rel=0.1)
    flat = {"area": 50, "district": "harbour"}
    assert InferenceModel.load("rent-model").predict([flat]) == [json.loads(answer)]


class TestTheManualsExample(Promises):
    preload = ()

    @pytest.fixture
    def case(self):
        write_example()
        exec(SUITE, found := {})
        own = found["TestRent"]
        return Case(own.task, own.settings, own.no_dropout, own.learns)

    @pytest.fixture
    def folder(self):
        return Path.cwd()

    @pytest.fixture
    def blank_store(self, empty_store):
        return empty_store


def test_the_suite_catches_a_task_that_breaks_a_promise(tmp_path):
    write_example()
    centred = "(outputs - outputs.mean() + batch['rent'].mean() - batch[\"rent\"])"
    Path("rent.py").write_text(TASK.replace('(outputs - batch["rent"])', centred))
    case, job = Case("", no_dropout="model.dropout=0"), "submit task=rent.py data.path=flats.csv"
    with pytest.raises(AssertionError, match=r"val/mae|train/loss"):
        Promises().test_1_without_dropout_the_slicing_changes_nothing(
            Commands(tmp_path / "own", Path.cwd()), job, case
        )


def test_new_writes_a_short_task_that_learns_and_replaces_nothing():
    raytrain("new my-field")
    assert len(Path("my-field.py").read_text().splitlines()) <= 60
    summary = raytrain("submit task=my-field.py train.epochs=4 --json").json
    assert summary["synthetic"] and summary["metrics"]["test/accuracy"] > 0.9
    refused("submit task=my-field.py model.width=0", "model.width='0'")
    refused("new my-field.py", "exists")
    refused("new 'a b'", "a task's name")


def test_a_table_is_the_same_however_it_was_saved():
    write_example()
    clean = prepared()
    assert clean.examples["train"] + clean.examples["val"] + clean.examples["test"] == 200
    write_example('"{rent}"; {district} ;{area}\r\n')
    text = Path("flats.csv").read_text().replace(".", ",").replace("area", "Area")
    Path("flats.csv").write_text(f"Our flats\n{text};;\n", "utf-16")
    assert prepared().fingerprint == clean.fingerprint
    assert prepared().assets == {**clean.assets, COMMA: b","}

    Path("flats.csv").write_text(f"{text}1;harbour;large\n;suburb;3\n")
    with pytest.raises(UsageError, match=r"(?s)line 202: area is 'large'.*203: rent is missing"):
        prepared()
    skipping = prepared(**{"data.on_bad": "skip"})
    assert (skipping.skipped, skipping.fingerprint) == (2, clean.fingerprint)
    with pytest.raises(UsageError, match="no built-in sample"):
        prepared(**{"data.path": None})


def test_an_installed_task_takes_media_and_its_export_carries_its_package(monkeypatch):
    files = {
        "shades/__init__.py": "",
        "shades/task.py": PICTURES,
        "shades-1.dist-info/METADATA": "Name: shades\nVersion: 1\n",
        "shades-1.dist-info/entry_points.txt": "[raytrain.tasks]\nshade = shades.task:Shade\n",
    }
    for name, text in files.items():
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        Path("site", name).write_text(text)
    monkeypatch.syspath_prepend(Path("site").absolute())
    write_data("vqa", "data")
    raytrain("submit task=shade data.path=data optim.lr=0.003 train.epochs=40 --name run")
    Path("data/media/bad.png").write_text("no image")
    names = ("test0.png,1|2", "bad.png", "gone.png", "test1.png")
    Path("data/new.csv").write_text("video,hints\n" + "".join(f"media/{n}\n" for n in names))
    dark, bad, gone, light = InferenceModel.load("run").answers(Path("data/new.csv"))
    assert (dark, light) == ({"light": False, "hints": 3}, {"light": True, "hints": 0})
    assert "cannot identify image" in bad["error"] and "line 4: there is no file" in gone["error"]

    export(home.find("run"), Path("model").absolute())
    assert Path("model/code/shades/task.py").read_text() == PICTURES
    pins = Path("model/requirements.txt").read_text()
    assert "pillow==" in pins and "shades" not in pins

    task = registry.configure({"task": "shade", "data.path": "data"})
    before = prepare(task, Quiet.progress).fingerprint
    shutil.copy("data/media/train0.png", "data/media/train1.png")
    assert prepare(task, Quiet.progress).fingerprint != before
