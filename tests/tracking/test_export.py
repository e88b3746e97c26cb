"""Exported models, which must answer as `predict` does with nothing else at hand."""

import base64
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import raytrain, refused
from serving import served
from use_kit import asked, run, verdicts

from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.runs import home
from raytrain.tracking.bundle import SERVING_PACKAGES
from raytrain.tracking.export import export

LOADER = """
import base64, json, sys
from importlib import metadata
from pathlib import Path
from mlflow.pyfunc import load_model

entry_points = metadata.entry_points
metadata.entry_points = lambda **own: [] if "raytrain" in str(own) else entry_points(**own)
answers = {}
for name, body in json.loads(Path("bodies.json").read_text()).items():
    model, records = load_model(name), body["dataframe_records"]
    if name == "images":
        records = [{"image": base64.b64decode(each["image"])} for each in records]
    answers[name] = model.predict(records)
    [example] = model.predict(model.input_example)
    assert "error" not in example, example
files = [m.__file__ for name, m in sys.modules.items() if name.partition(".")[0] == "raytrain"]
unwanted = sorted({"ray", "raytrain.cli", "raytrain.launch"} & sys.modules.keys())
print(json.dumps({"answers": answers, "files": files, "unwanted": unwanted}))
"""


def body(records, form="dataframe_records"):
    text = json.dumps({form: records}, default=lambda media: base64.b64encode(media).decode())
    return json.loads(text)


def exported(name):
    """Export a copy of the run, and delete that. Returns requests, and `predict`'s answers."""
    file, records = asked(name)
    expected = verdicts(InferenceModel.load(run(name)).answers(file))
    export(home.find(shutil.copytree(run(name), f"secret/{name}")), Path(name).absolute())
    shutil.rmtree("secret"), shutil.rmtree(f"{name}-data")
    return records, expected


def test_each_tasks_export_answers_alone_and_tells_nothing_of_this_machine(monkeypatch):
    (
        Path("pyproject.toml").write_text("[project]\nname = 'secret-project'\n"),
        Path("uv.lock").touch(),
    )
    names = ("mine", "images", "numbers", "text", "bpr", "sasrec", "translation")
    cases = {name: exported(name) for name in names}
    Path("bodies.json").write_text(json.dumps({name: body(cases[name][0]) for name in names}))
    for file in (file for name in names for file in Path(name).rglob("*") if file.is_file()):
        assert file.suffix not in (".pkl", ".pt", ".pyc", ".lock"), file
        for private in ("secret-", str(Path.cwd().parent), str(Path(__file__).parents[2]) + "/"):
            assert private.encode() not in file.read_bytes(), file

    monkeypatch.delenv("PYTHONPATH")
    done = subprocess.run([sys.executable, "-c", LOADER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = json.loads(done.stdout)
    assert loaded["answers"] == {name: expected for name, (_, expected) in cases.items()}
    assert all(Path(file).resolve().is_relative_to(Path.cwd()) for file in loaded["files"])
    assert loaded["files"] and not loaded["unwanted"]

    pins = Path("translation/requirements.txt").read_text().split()
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", pin) for pin in pins)
    packages = {pin.partition("=")[0] for pin in pins}
    assert packages >= {"mlflow", "torch", "safetensors", "sentencepiece", "pydantic", "pyyaml"}
    assert not packages & {"raytrain", "ray", "av", "optuna", "transformers"}
    for name in names:  # a logged model's requirements are a fixed list, which must not lack one
        needed = {
            pin.partition("=")[0] for pin in Path(name, "requirements.txt").read_text().split()
        }
        assert needed <= set(SERVING_PACKAGES), name
    signature = yaml.safe_load(Path("images/MLmodel").read_text())["signature"]
    assert json.loads(signature["inputs"]) == [
        {"type": "binary", "name": "image", "required": True}
    ]
    assert InferenceModel.load("mine").predict(cases["mine"][0]) == cases["mine"][1]


def test_a_served_model_takes_media_as_bytes_and_opens_no_path(tmp_path):
    records, expected = exported("vqa")
    Path("clip.png").write_bytes(records[0]["video"])
    example = tmp_path / "elsewhere/serving_input_example.json"
    with served(Path(shutil.move("vqa", tmp_path / "elsewhere"))) as ask:
        for form in ("dataframe_records", "inputs"):
            assert ask(body(records, form)) == {"predictions": expected}
        columns = {name: [each[name] for each in records] for name in records[0]}
        assert ask(body(columns, "inputs")) == {"predictions": expected}
        assert "answer" in ask(json.loads(example.read_text()))["predictions"][0]
        named = {"video": str(Path("clip.png").absolute()).encode(), "question": "How is it?"}
        bad, good = ask(body([named, records[0]]))["predictions"]
        assert "answer" not in bad and "the video" in bad["error"]
        assert good == expected[0]


def test_an_export_is_registered_and_replaces_only_an_export(store):
    shutil.copytree(run("bpr"), "copy")
    summary = raytrain("export copy predict.k=2 --register 'top two' --json").json
    assert (summary["path"], summary["registered"]) == (
        str(Path("copy-model").absolute()),
        "models:/top two/1",
    )
    version = store.get_model_version("top two", 1)
    assert store.get_run(version.run_id).info.run_name == "copy"
    stored = store.get_model_version_download_uri("top two", 1).removeprefix("file://")
    assert len(raytrain(f"predict {stored} --user u1").json["items"]) == 2

    Path("copy-model/data/notes.txt").write_text("mine")
    export(home.find("copy"), Path("copy-model").absolute())
    assert len(InferenceModel.load("copy-model").predict(["u1"])[0]["items"]) > 2
    assert Path("copy-model/data/notes.txt").exists() and not list(Path().rglob(".export*"))
    with pytest.raises(UsageError, match="is not an export"):
        export(home.find("copy"), Path.cwd())
    refused("export copy --register a/b", "--register 'a/b'")
