"""What MLflow's users look for in a run: its data set, model and description; and removing them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from harness import checkpoint, folder, raytrain, refused
from record_kit import JOB, in_mlflow, latest_points, listener, mine
from sqlalchemy import event
from sqlalchemy.orm import Session
from test_tracking import Server

from raytrain.inference.predict import InferenceModel
from raytrain.inference.serving import Served
from raytrain.runs.run import RunDir
from raytrain.tracking import description
from raytrain.tracking.client import local_folder
from raytrain.tracking.dataset import log_dataset
from raytrain.tracking.logged_model import models_of
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import connect, full_uri

WEIGHTS = "best_checkpoint/model.safetensors"
LOAD = """
import json, sys, mlflow.pyfunc
model = mlflow.pyfunc.load_model(sys.argv[1])
answers = model.predict([{"x": 0.3, "y": -0.5}]), model.predict(model.input_example)
print(json.dumps([*answers, sys.modules["raytrain"].__file__]))
"""


def models(client, name="run"):
    return models_of(client, in_mlflow(client, name))


def best_bytes(summary):
    return (checkpoint(summary["run"], summary["best_step"]) / "model.safetensors").read_bytes()


def downloaded(client, summary, into):
    return Path(client.download_artifacts(summary["mlflow_run_id"], WEIGHTS, into)).read_bytes()


def distinct(place):
    return {file.stat().st_ino for file in place.rglob("*.safetensors")}


def test_a_run_has_its_data_set_its_first_values_and_a_model_that_answers_alone(
    store, home, monkeypatch
):
    rows = [f"{n % 7 / 3 - 1},{n % 11 / 5 - 1},{'in' if n % 7 > 3 else 'out'}" for n in range(77)]
    Path("points.csv").write_text("\n".join(["x,y,label", *rows]))
    line = mine(more="import os\nif 'MARK' in os.environ: open(os.environ['MARK'], 'w')\n")
    raytrain(f"{line} data.path=points.csv train.epochs=3 --name run", ranks=2)
    Path("points.csv").rename("moved.csv")
    summary = raytrain("resume run data.path=moved.csv train.epochs=9 --workers 1 --json").json
    for _ in range(2):
        assert not raytrain("sync run", MARK="ran").err
    assert not Path("ran").exists(), "sending runs none of the task's code"

    run = in_mlflow(store)
    first = {"train.epochs": "3.0", "data.path": str(Path("points.csv").absolute()), "workers": "2"}
    now = {"train.epochs": "9.0", "data.path": str(Path("moved.csv").absolute()), "workers": "1"}
    assert first.items() <= run.data.params.items()
    assert now.items() <= run.data.tags.items()
    assert not {"train.strategy", "raytrain.reason"} & run.data.tags.keys()
    [data] = (each.dataset for each in run.inputs.dataset_inputs)
    assert (data.name, data.digest) == ("points.csv", run.data.tags["data.fingerprint"])
    assert mlflow.data.get_source(data).uri == first["data.path"]
    assert json.loads(data.profile)["train_rows"] == summary["examples"]["train"]
    text = run.data.tags[description.TAG]
    assert f"test/loss **{summary['metrics']['test/loss']:.4g}**" in text
    assert "\nraytrain rerun run\n" in text

    [model] = models(store)
    assert [each.model_id for each in run.outputs.model_outputs] == [model.model_id]
    scores = {key: x for key, x in summary["metrics"].items() if not key.startswith("train/")}
    assert {each.key: each.value for each in model.metrics} == scores
    assert {each.dataset_digest for each in model.metrics} == {data.digest}
    assert [e.step for e in store.get_metric_history(run.info.run_id, "test/loss")] == [12, 18]
    assert len(distinct(home / "artifacts")) == 1
    stored = local_folder(model.artifact_location)
    pins = dict(line.split("==") for line in (stored / "requirements.txt").read_text().split())
    assert {"torch", "mlflow"} <= pins.keys() and not {"ray", "raytrain", "reader"} & pins.keys()

    record = {"x": 0.3, "y": -0.5}
    expected = InferenceModel.load("run").predict([record])
    shutil.rmtree(folder("run")), Path("mine.py").unlink()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", full_uri(None))
    command = [sys.executable, "-c", LOAD, f"runs:/{run.info.run_id}/model"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers, [example], source = json.loads(done.stdout)
    assert (answers, "label" in example, "raytrain-model-" in source) == (expected, True, True)

    served = Served(InferenceModel.load(stored))  # a sharded run's model has no signature
    for request in (record, [record], {"x": [0.3], "y": [-0.5]}, pd.DataFrame([record])):
        assert served.predict(request) == expected


def test_an_extended_run_logs_a_new_model_and_clean_spares_the_registered_one(store, home):
    first = raytrain(f"{JOB} --name run --json", tracked=True).json
    [early], run_id = models(store), first["mlflow_run_id"]
    theirs = f"My idea.\n\n{in_mlflow(store).data.tags[description.TAG]}\n\nIt works."
    store.set_tag(run_id, description.TAG, theirs)
    second = raytrain("resume run train.steps=60 --json", tracked=True).json
    text = in_mlflow(store).data.tags[description.TAG]
    assert text.startswith("My idea.") and text.endswith("It works.")
    assert "60 steps" in text and "30 steps" not in text
    late, _ = models(store)
    assert best_bytes(second) == downloaded(store, second, "now")
    assert (local_folder(early.artifact_location) / "model.safetensors").read_bytes() != best_bytes(
        second
    )
    for model, summary in ((store.get_logged_model(early.model_id), first), (late, second)):
        scores = {each.key: each.value for each in model.metrics}
        assert scores["test/loss"] == summary["metrics"]["test/loss"]

    refused("clean --artifacts", "RUN or --failed")
    refused("clean run --checkpoints --artifacts", "RUN or --failed")
    shutil.copytree(folder("run"), folder("copy"))
    assert "they are those of" in raytrain("clean copy --artifacts --yes").err
    store.create_registered_model("kept")
    store.create_model_version("kept", early.artifact_location)  # which names no run
    before = sorted(local_folder(early.artifact_location).rglob("*"))
    listed = raytrain("clean run --artifacts --json").json
    assert [each["kind"] for each in listed] == ["model", "artifacts", "run"]
    assert len(distinct(home / "artifacts")) == 2
    assert "version 1 of kept" in raytrain("clean run --artifacts --yes").err
    assert sorted(local_folder(early.artifact_location).rglob("*")) == before
    assert len(distinct(home / "artifacts")) == 1
    assert not store.list_artifacts(run_id) and not folder("run").exists()
    run = store.get_run(run_id)
    assert [each.model_id for each in models_of(store, run)] == [early.model_id]
    assert len(latest_points(store, run, "train/loss")) == 60


@pytest.mark.parametrize("source", ["runs:/{run}/model", "models:/{model}"])
def test_clean_knows_each_way_to_register_a_model(source, store, monkeypatch):
    summary = raytrain(f"{JOB} --name run --json", tracked=True).json
    [model] = models(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", full_uri(None))
    store.create_registered_model("kept")
    store.create_model_version(
        "kept", source.format(run=summary["mlflow_run_id"], model=model.model_id)
    )
    expected = best_bytes(summary)
    raytrain("clean run --artifacts --yes")
    mlflow.artifacts.download_artifacts("models:/kept/1", dst_path="kept")
    assert [file.read_bytes() for file in Path("kept").rglob("*.safetensors")] == [expected]


def test_an_upload_that_was_cut_short_is_completed_and_equal_weights_are_shared(
    store, home, monkeypatch
):
    summary = raytrain(f"{JOB} optim.lr=1e-30 train.eval_every=10 --name run --json").json
    mirror = Mirror(RunDir(folder("run")), None)

    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(mirror.client, "log_model_artifact", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mirror.push()
    assert [each.status for each in models(store)] == ["PENDING"]
    raytrain("sync")
    assert [each.status for each in models(store)] == ["READY"]
    longer = raytrain("resume run train.steps=40 --json", tracked=True).json
    assert longer["best_step"] == summary["best_step"]
    assert (len(models(store)), len(distinct(home / "artifacts"))) == (2, 1)


def test_a_server_gets_the_weights_once_and_an_old_one_gets_them_as_files(
    tmp_path, empty_store, monkeypatch
):
    (tmp_path / "server.db").write_bytes(empty_store.read_bytes())
    (server := Server(tmp_path / "server.db")).start()
    try:
        client, modern = connect(server.uri), []
        first = raytrain(f"{mine()} --name run --json").json
        with listener(
            lambda asked: 404 if "logged-models" in asked.path and not modern else server.uri
        ) as proxy:
            through = {"MLFLOW_TRACKING_URI": proxy.uri}
            assert "no logged models" in raytrain("sync run", **through).err
            first["mlflow_run_id"] = in_mlflow(client).info.run_id
            assert downloaded(client, first, "old") == best_bytes(first)

            modern.append(True)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri)
            second = raytrain("resume run train.steps=40 --json", tracked=True, **through).json
            assert second["best_step"] > first["best_step"]
            assert downloaded(client, second, "new") == best_bytes(second)
            assert len(distinct(Path("mlartifacts"))) == 1
            assert "MLmodel" in {
                Path(e.path).name
                for e in client.list_artifacts(second["mlflow_run_id"], "best_checkpoint")
            }
            raytrain("clean run --artifacts --yes")
        assert not list(filter(Path.is_file, Path("mlartifacts").rglob("*")))
    finally:
        server.kill()


def test_a_run_stays_if_its_artifacts_cannot_be_removed():
    raytrain(f"{JOB} --name run")
    with listener(lambda request: 403) as server:
        stated = {"store": server.uri, "run_id": "0" * 32, "settled": 1}
        (folder("run") / "tracking.json").write_text(json.dumps(stated))
        refused("clean run --artifacts --yes", "a store that you have never set")
        assert not server.requests
        result = raytrain("clean run --artifacts --yes", status=1, MLFLOW_TRACKING_URI=server.uri)
    assert "403" in result.err and folder("run").exists()


def test_a_task_that_cannot_predict_and_one_whose_example_fails_still_finish(store):
    line = mine(
        ("    def learn(", "    def example(self):\n        return 1 / 0\n\n    def learn(")
    )
    result = raytrain(f"{line} --name run --json", tracked=True)
    assert "but no model: division by zero" in result.err
    assert downloaded(store, result.json, "plain") == best_bytes(result.json)
    raytrain(f"{JOB} --name toy", tracked=True)
    [model] = models(store, "toy")
    assert "cannot predict" in model.tags[description.TAG]


def test_a_data_set_that_another_run_logs_at_the_same_moment_is_kept(tmp_path):
    raytrain(f"{JOB} --name run")
    client, run = mlflow.MlflowClient(f"sqlite:///{tmp_path}/store.db"), RunDir(folder("run"))
    ours, other = client.create_run("0"), client.create_run("0")
    rivals = [other]

    def overtake(session, *_):
        if rivals and any(type(each).__name__ == "SqlDataset" for each in session.new):
            log_dataset(client, rivals.pop(), run)

    event.listen(Session, "before_flush", overtake)
    try:
        log_dataset(client, ours, run)
    finally:
        event.remove(Session, "before_flush", overtake)
    assert not rivals
    for each in (ours, other):
        assert len(client.get_run(each.info.run_id).inputs.dataset_inputs) == 1
