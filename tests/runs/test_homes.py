"""A home works wherever it is, and what format 1 stored opens whole."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import curve, folder, raytrain
from mlflow import MlflowClient
from record_kit import JOB, as_released, evaluated, in_mlflow

from raytrain.tracking.store import connect, full_uri

STORED = Path(__file__).parents[1] / "stored"


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_a_copied_home_leaves_the_original_alone_and_a_moved_one_has_its_files(
    store, home, tmp_path, monkeypatch
):
    own = str(tmp_path / "elsewhere/artifacts")
    store.create_experiment("own", Path(own).as_uri())
    raytrain(f"{JOB} --name run", tracked=True, MLFLOW_TRACKING_URI=full_uri(None))
    before, copy = contents(home), shutil.copytree(home, tmp_path / "copy")
    raytrain("resume run train.steps=60", tracked=True, RAYTRAIN_HOME=copy)
    assert contents(home) == before

    monkeypatch.setenv("RAYTRAIN_HOME", str(copy.rename(tmp_path / "moved")))
    raytrain("runs")
    client = MlflowClient(full_uri(None))
    config = client.download_artifacts(in_mlflow(client).info.run_id, "config.yaml", ".")
    assert "steps: 60" in Path(config).read_text()
    assert in_mlflow(client).data.tags["raytrain.path"] == str(folder("run"))
    assert client.get_experiment_by_name("own").artifact_location.endswith(own)


def test_a_home_may_have_any_name_and_nothing_lands_beside_it(tmp_path, monkeypatch):
    home = tmp_path / "place/a?b=c %25 #é"
    monkeypatch.setenv("RAYTRAIN_HOME", str(home))
    assert "Warning" not in raytrain(f"{JOB} --name run --experiment Default", tracked=True).out
    client = connect(full_uri(None))
    assert in_mlflow(client).info.status == "FINISHED"
    assert list(home.glob("artifacts/*/artifacts/config.yaml"))
    assert (list(home.parent.iterdir()), os.listdir()) == ([home], [])  # noqa: PTH208


@pytest.fixture
def expected(tmp_path):
    """stored/freeze.py wrote this archive with the release of format 1. Never write it again."""
    with tarfile.open(STORED / "format-1-home.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize(
    "name", ["vqa", "translation", "recommendation", "federated", "own-update", "mine"]
)
def test_a_run_of_format_1_opens_and_goes_on(name, expected):
    then, now = expected["summaries"][name], raytrain(f"show {name} --json").json
    for key in ("status", "steps", "best_step", "metrics", "examples", "mlflow_run_id"):
        assert now[key] == then[key]
    for key, value in as_released(evaluated(name, "test")).items():
        assert value == pytest.approx(then["metrics"][key], abs=1e-4)
    raytrain(f"sync {name}")
    assert "last" not in json.loads((folder(name) / "tracking.json").read_text())
    raytrain(f"fork {name} train.steps=9 --name fork")
    assert json.loads((folder(name) / "run.json").read_text())["format"] == 1
    raytrain(f"resume {name} train.steps=9")
    assert curve("fork") == curve(name)
    settings = (folder(name) / "config.yaml").read_text()
    assert "keep_eval_mode: false" in settings
    assert "dropout_seed: micro_batch" in settings
    assert name != "vqa" or "spread_one_clip: false" in settings
    assert list(curve(name).values()) == pytest.approx(expected["losses"][name], abs=1e-4)
    assert json.loads((folder(name) / "run.json").read_text())["format"] == 2


def test_a_search_an_export_and_a_store_of_format_1_open(expected, home, tmp_path):
    then = expected["summaries"]["search"]
    for now, trial in zip(
        raytrain("show search --json").json["trials"], then["trials"], strict=True
    ):
        assert now.items() >= trial.items()
    assert len(raytrain("compare search --json").json) == 2
    assert evaluated("search", "test") == pytest.approx(
        {key: x for key, x in then["metrics"].items() if key.startswith("test/")}, abs=1e-4
    )
    answer = raytrain(f"predict {tmp_path / 'export'} --x 0.3 --y -0.5").json
    assert answer == pytest.approx(expected["answer"], abs=1e-5)

    raytrain("resume mine train.steps=9", tracked=True)
    client = connect(full_uri(None))
    run = in_mlflow(client, "mine")
    assert run.info.run_id == expected["summaries"]["mine"]["mlflow_run_id"]
    steps = [each.step for each in client.get_metric_history(run.info.run_id, "train/loss")]
    assert steps == list(range(1, 10))
    assert client.list_artifacts(in_mlflow(client, "vqa").info.run_id, "best_checkpoint")
    assert client.get_model_version_download_uri("mine", "1").startswith(home.as_uri())


def test_optimizer_state_of_format_1_survives_reordered_code(expected):
    reordered = """
        layers = nn.Linear(2, width), nn.ReLU(), nn.Dropout(dropout), head
        net = nn.Sequential(*layers)
        net._modules = dict(reversed(net._modules.items()))
        net.forward = lambda x: layers[3](layers[2](layers[1](layers[0](x))))
        return net"""
    code = (folder("mine") / "code/mine.py").read_text()
    old = (
        "\n        return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Dropout(dropout), head)"
    )
    assert old in code
    Path("mine.py").write_text(code.replace(old, reordered))
    raytrain("resume mine task=mine.py train.steps=9")
    assert list(curve("mine").values()) == pytest.approx(expected["losses"]["mine"], abs=1e-4)
