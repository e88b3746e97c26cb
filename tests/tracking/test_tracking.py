"""MLflow as a true mirror, with real stores and a real server."""

import json
import os
import signal
import socket
import threading
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from harness import (
    checkpoint,
    curve,
    each_living,
    folder,
    free_port,
    raytrain,
    reach,
    records,
    start,
    start_installed,
    start_mlflow,
)
from record_kit import system_curves
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raytrain.runs.run import RunDir
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import connect, full_uri

JOB = "submit task=toy train.steps=30"


def only_run(client, experiment="toy"):
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def assert_mirrored(client, name, status):
    run = only_run(client)
    assert run.info.status == status
    keys = {key for record in records(name) for key in record if "/" in key}
    curves = {key: sorted(curve(name, key).items()) for key in keys} | system_curves(name)
    assert set(run.data.metrics) == set(curves)
    for key, points in curves.items():
        history = client.get_metric_history(run.info.run_id, key)
        assert sorted((point.step, point.value) for point in history) == points
        assert len(dict(points)) == len(points)
    assert len(run.inputs.dataset_inputs) == 1
    assert len(run.outputs.model_outputs) == (status == "FINISHED")
    state = json.loads(sorted(folder(name).glob("attempts/*/status.json"))[-1].read_text())
    assert run.info.end_time == round(state["heartbeat"] * 1000)
    return run


def cursor(name):
    file = folder(name) / "tracking.json"
    return json.loads(file.read_text()) if file.exists() else {}


def answers(port, path="health"):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as reply:
        return reply.read()
    return None


class Server:
    def __init__(self, database):
        self.port, self.database, self.command = free_port(), database, None
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = f"--port {self.port} --workers 1 --backend-store-uri sqlite:///{self.database}"
        self.command = start_mlflow(f"server {options}", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        self.command.wait_for(lambda: answers(self.port))

    def kill(self):
        if self.command and self.command.statuses() == [None]:
            parent = psutil.Process(self.command.pid)
            each_living([parent, *parent.children(recursive=True)], psutil.Process.kill)
            self.command.wait()


@pytest.fixture
def server(tmp_path, empty_store):
    (tmp_path / "server.db").write_bytes(empty_store.read_bytes())
    yield (server := Server(tmp_path / "server.db"))
    server.kill()


def test_a_run_has_all_of_its_record(store, tmp_path):
    line = f"{JOB} tracking.tensorboard=yes --experiment 'my study' --tag who=a=b --name run --json"
    summary = raytrain(line, tracked=True).json
    run = only_run(store, "my study")
    assert (run.info.run_id, run.info.run_name) == (summary["mlflow_run_id"], "run")
    assert {"optim.lr": "0.02", "seed": "0"}.items() <= run.data.params.items()
    tags = {"who": "a=b", "workers": "1", "train.steps": "30", "data.fingerprint": "toy"}
    assert tags.items() <= run.data.tags.items()
    assert {"version.torch", "version.ray", "version.raytrain"} <= set(run.data.tags)
    curves = {"train/loss", "train/lr", "train/grad_norm", "val/loss", "test/loss"}
    curves |= {"perf/examples_per_s", "perf/data_wait_share", "perf/peak_memory_mb"}
    assert curves <= set(run.data.metrics)
    files = Path(store.download_artifacts(run.info.run_id, "", str(tmp_path / "output")))
    assert (files / "config.yaml").read_text() == (folder("run") / "config.yaml").read_text()
    best = checkpoint("run", summary["best_step"]) / "model.safetensors"
    assert (files / "best_checkpoint/model.safetensors").read_bytes() == best.read_bytes()
    assert len(store.load_table(run.info.experiment_id, "predictions.table.json")) == 7
    assert not list(Path.cwd().iterdir())

    raytrain("resume run train.steps=40", tracked=True)
    assert only_run(store, "my study").data.tags["train.steps"] == "40"
    events = EventAccumulator(str(folder("run") / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 41))
    assert [event.value for event in events] == pytest.approx(list(curve("run").values()))


def test_the_next_command_corrects_a_killed_run(store):
    command = start(f"{JOB} train.steps=9999 --name run", tracked=True, TOY_SLEEP=0.05)
    command.wait_for(lambda: cursor("run").get("offset"))
    assert only_run(store).info.status == "RUNNING"
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    [listed] = raytrain("runs --json", tracked=True).json
    assert (listed["status"], listed["reason"]) == ("failed", "The command was killed.")
    assert_mirrored(store, "run", "FAILED")

    command = start("resume run", tracked=True, TOY_SLEEP=0.05)
    command.wait_for(lambda: only_run(store).info.status == "RUNNING")
    raytrain("stop run")
    command.wait().expect(0)
    assert_mirrored(store, "run", "KILLED")


def test_the_writer_starts_beside_the_imports_and_ends_with_a_refused_command(home):
    Path("slow.py").write_text(
        "import os, time\nopen('importing', 'w')\n"
        "while os.path.exists('importing'):\n    time.sleep(0.02)\n"
    )
    command = start_installed("submit task=slow.py")
    command.wait_for(Path("importing").exists)
    [writer] = psutil.Process(command.pid).children()
    assert writer.cmdline()[-1] == "raytrain.tracking.writer"
    Path("importing").unlink()
    command.wait().expect(2)
    assert not writer.is_running()
    assert not (home / "mlflow.db").exists()


def test_sending_again_adds_no_run_and_no_point(store):
    raytrain(f"{JOB} --name run", tracked=True)
    (folder("run") / "tracking.json").unlink()  # as if killed before it could note what it sent
    assert [each["run"] for each in raytrain("sync --json").json] == ["run"]
    raytrain("sync run")
    assert_mirrored(store, "run", "FINISHED")
    assert raytrain("sync --json").json == []


def test_a_push_ends_although_the_run_outpaces_the_store(store, monkeypatch):
    command = start(f"{JOB} train.steps=99999 --name run", TOY_SLEEP=0.01)
    reach(command, "run", 2)
    mirror = Mirror(RunDir(folder("run")), None)
    send, sent = mirror.client.log_batch, []

    def slowly(*arguments, **options):
        sent.append(reach(command, "run", max(curve("run")) + 1))
        assert len(sent) < 10
        send(*arguments, **options)

    monkeypatch.setattr(mirror.client, "log_batch", slowly)
    assert mirror.push().offset
    raytrain("stop run")
    command.wait().expect(0)


def test_a_server_that_stops_and_returns_gets_every_point(server):
    server.start()
    line = f"{JOB} train.steps=99999 --name run"
    command = start(line, tracked=True, MLFLOW_TRACKING_URI=server.uri, TOY_SLEEP=0.05)
    command.wait_for(lambda: cursor("run").get("offset"))
    server.kill()
    command.wait_for(lambda: cursor("run")["error"])
    reach(command, "run", max(curve("run")) + 20)  # training goes on meanwhile
    server.start()
    command.wait_for(lambda: not cursor("run")["error"])
    raytrain("stop run")
    assert command.wait().expect(0).out.count("Warning") == 1
    assert_mirrored(connect(server.uri), "run", "KILLED")


def test_with_no_server_a_run_warns_once_and_sync_sends_it_later(server, monkeypatch):
    secret = server.uri.replace("//", "//ann:hunter2@")
    result = raytrain(f"{JOB} --name run --json", tracked=True, MLFLOW_TRACKING_URI=secret)
    assert result.json["status"] == "finished"
    assert result.err.count("Warning") == 1
    assert "raytrain sync run" in result.err
    assert "behind" in raytrain("show run", tracked=True).out
    assert "refused" in raytrain("sync", status=1).err
    files = [file for file in folder("run").rglob("*") if file.is_file()]
    assert "hunter2" not in result.err
    assert not any(b"hunter2" in file.read_bytes() for file in files)
    server.start()
    raytrain("sync")
    run = assert_mirrored(connect(server.uri), "run", "FINISHED")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)  # where MLflow looks for the model
    assert connect(server.uri).list_artifacts(run.info.run_id, "best_checkpoint")


def test_a_server_that_never_answers_costs_one_warning(store):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        out = raytrain(f"{JOB} --name run", tracked=True, MLFLOW_TRACKING_URI=uri).out
    assert out.count("Warning") == 1
    raytrain("sync run", MLFLOW_TRACKING_URI=full_uri(None))
    assert_mirrored(store, "run", "FINISHED")


def test_a_server_that_refuses_costs_one_warning():
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Refuser) as refuser:
        threading.Thread(target=refuser.serve_forever, daemon=True).start()
        uri = f"http://127.0.0.1:{refuser.server_port}"
        out = raytrain(f"{JOB} --name run", tracked=True, MLFLOW_TRACKING_URI=uri).out
        refuser.shutdown()
    assert out.count("Warning") == 1
    assert "403" in out


def test_a_deleted_experiment_gets_a_successor(store):
    store.delete_experiment(store.create_experiment("toy"))
    raytrain(f"{JOB} --name run", tracked=True)
    assert only_run(store, "toy (2)").info.status == "FINISHED"


def test_a_killed_run_that_moves_to_another_store_is_ended_in_the_first(store, server):
    command = start(f"{JOB} --name run", tracked=True, TOY_FAULT="hang:0:9")
    command.wait_for(lambda: cursor("run").get("offset"))
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    other = f"sqlite:///{server.database}"
    raytrain("resume run", tracked=True, MLFLOW_TRACKING_URI=other)
    assert only_run(store).info.status == "FAILED"
    assert_mirrored(connect(other), "run", "FINISHED")


def test_simultaneous_first_runs_on_a_new_store_all_succeed():
    commands = [start(f"{JOB} --json", tracked=True) for _ in range(3)]
    finished = [command.wait().expect(0) for command in commands]
    assert not any("Warning" in result.err for result in finished)
    client = connect(full_uri(None))
    statuses = [client.get_run(each.json["mlflow_run_id"]).info.status for each in finished]
    assert statuses == ["FINISHED"] * 3


def test_ui_serves_the_store_on_loopback(store):
    summary, port = raytrain(f"{JOB} --json", tracked=True).json, free_port()
    command = start_installed(f"ui --port {port}")
    command.wait_for(lambda: f"http://127.0.0.1:{port}/#/experiments/1/runs" in command.text("out"))
    config = answers(port, f"get-artifact?path=config.yaml&run_uuid={summary['mlflow_run_id']}")
    assert config.startswith(b"task: toy")
    sockets = [each for each in psutil.net_connections() if each.laddr and each.laddr.port == port]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert "--port" in raytrain(f"ui --port {port}", status=2).err
    os.kill(command.pid, signal.SIGINT)
    command.wait().expect(130)
