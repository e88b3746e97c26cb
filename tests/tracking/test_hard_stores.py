"""Stores that refuse, limit, hang or forget."""

import itertools
import json
import sqlite3
import ssl
import subprocess

import psutil
import pytest
from harness import curve, folder, raytrain, reach, start, until
from hypothesis import given
from hypothesis import strategies as st
from mlflow.entities import Metric, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import _validate_metric
from record_kit import JOB, SCORES, in_mlflow, kill, kill_after, listener, mine
from test_tracking import Server, assert_mirrored, cursor

from raytrain.runs.run import RunDir
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import connect, reachable


def test_a_name_that_mlflow_refuses_is_changed_and_costs_nothing(store):
    line = mine((SCORES, f'{SCORES} | {{"recall@10": 0.5, "a+": 1, "a*": 2, "a_": 3}}'))
    out = raytrain(f"{line} --name run", tracked=True).out
    run = in_mlflow(store)
    assert (run.info.status, run.data.metrics["test/recall_at_10"]) == ("FINISHED", 0.5)
    assert sorted(x for key, x in run.data.metrics.items() if key.startswith("test/a_")) == [
        1,
        2,
        3,
    ]
    assert run.data.metrics["test/a_"] == 3
    assert "val/recall_at_10" in out


@given(st.lists(st.text("a_@./ +é\n", max_size=5) | st.just("b" * 300), unique=True))
def test_any_names_become_legal_and_stay_apart(names):
    from raytrain.tracking.client import legal_name

    renamed = {}
    legal = [legal_name(name, renamed, names) for name in names]
    assert len(set(legal)) == len(names)
    for name in legal:
        _validate_metric(name, 0.0, 0, 0)


def test_a_server_that_limits_and_refuses_still_gets_all_the_rest(
    tmp_path, empty_store, monkeypatch
):
    (tmp_path / "server.db").write_bytes(empty_store.read_bytes())
    server, count = Server(tmp_path / "server.db"), itertools.count()
    server.start()

    def answer(request):
        if next(count) % 7 == 0:
            return 429
        return 400 if b'"val/fit"' in request.body else server.uri

    try:
        raytrain(f"{JOB} --name run")
        with listener(answer) as proxy:
            result = raytrain("sync run", MLFLOW_TRACKING_URI=proxy.uri)
        assert result.err.count("MLflow refused val/fit") == 1
        run = in_mlflow(client := connect(server.uri))
        assert (run.info.status, "val/fit" in run.data.metrics) == ("FINISHED", False)
        for key in ("train/loss", "val/loss", "test/fit"):
            history = client.get_metric_history(run.info.run_id, key)
            assert [(each.step, each.value) for each in history] == [*curve("run", key).items()]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)  # where MLflow looks for the model
        assert client.list_artifacts(run.info.run_id, "best_checkpoint")
    finally:
        server.kill()


def test_refused_values_cost_no_other_value_of_their_name(store):
    from raytrain.tracking.client import RunLogger

    class Picky:
        get_run = store.get_run

        def log_batch(self, run_id, metrics):
            if any(each.value != each.value for each in metrics):
                raise MlflowException.invalid_parameter_value("no NaN here")
            store.log_batch(run_id, metrics)

    run_id, refused = store.create_run("0").info.run_id, []
    points = [Metric("a", float("nan") if step < 9 else 1, 0, step) for step in range(20)]
    RunLogger(Picky(), run_id, lambda key, error: refused.append(key)).log("metrics", points)
    assert [each.step for each in store.get_metric_history(run_id, "a")] == list(range(9, 20))
    assert set(refused) == {"a"}


def test_mlflow_s_tls_settings_hold_for_the_doctor_and_the_writer(monkeypatch):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with listener(lambda request: 401, tls) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in reachable(server.uri)
        monkeypatch.setenv("MLFLOW_TRACKING_INSECURE_TLS", "true")
        assert reachable(server.uri) is None
        monkeypatch.delenv("MLFLOW_TRACKING_INSECURE_TLS")
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", "cert.pem")
        assert reachable(server.uri) is None
        assert "401" in raytrain(JOB, tracked=True, MLFLOW_TRACKING_URI=server.uri).out


@pytest.mark.parametrize(("given", "sent"), [("toy", "/Shared/toy"), ("/Users/a/b", "/Users/a/b")])
def test_databricks_gets_a_path_for_an_experiment(given, sent):
    raytrain(f"{JOB} --name run --experiment {given}")
    with listener(lambda request: 403) as server:
        workspace = {"DATABRICKS_HOST": server.uri, "DATABRICKS_TOKEN": "token"}
        workspace |= {"MLFLOW_TRACKING_URI": "databricks", "MLFLOW_ENABLE_DB_SDK": "false"}
        raytrain("sync run", status=1, **workspace)
    assert any(each.path.endswith(f"={sent.replace('/', '%2F')}") for each in server.requests)


def test_a_writer_that_dies_gets_a_warning_and_a_successor(store):
    command = start(f"{JOB} train.steps=9999 --name run", tracked=True, TOY_SLEEP=0.05)
    command.wait_for(lambda: cursor("run").get("offset"))
    [writer] = psutil.Process(command.pid).children()
    writer.kill()
    try:
        until(lambda: "has died" in command.text("out"), 30)
    finally:
        raytrain("stop run")
    assert command.wait().expect(0).out.count("Warning") == 1
    assert_mirrored(store, "run", "KILLED")


def test_a_run_that_is_deleted_while_it_trains_does_not_stay_running(store):
    command = start(f"{JOB} train.steps=9999 --name run", tracked=True, TOY_SLEEP=0.05)
    command.wait_for(lambda: cursor("run").get("offset"))
    store.delete_run(deleted := cursor("run")["run_id"])
    reach(command, "run", max(curve("run")) + 2)
    raytrain("stop run")
    assert "deleted in MLflow" in command.wait().expect(0).out
    run = assert_mirrored(store, "run", "KILLED")
    [gone] = store.search_runs([run.info.experiment_id], run_view_type=ViewType.DELETED_ONLY)
    assert (gone.info.run_id, gone.info.status) == (deleted, "KILLED")


def test_sending_again_sends_only_what_is_missing_and_may_be_interrupted(store, monkeypatch):
    raytrain(f"{JOB} --name run", tracked=True)
    with (folder("run") / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 30, "epoch": 1, "test/late": 1.0, "time": 1.0}) + "\n")
    mirror, before, sent = Mirror(RunDir(folder("run")), None), cursor("run"), []

    def interrupted(run_id, metrics=(), **others):
        sent.extend(each.key for each in metrics)
        if metrics:
            raise KeyboardInterrupt

    monkeypatch.setattr(mirror.client, "log_batch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mirror.push(again=True)
    assert (sent, cursor("run")) == (["test/late"], before)


def test_a_reading_command_leaves_a_store_that_hangs(store, home):
    """With the grace of a training run, this would outlast the harness's patience."""
    kill(kill_after(f"{JOB} --name run", 3))
    database = sqlite3.connect(home / "mlflow.db")
    database.execute("BEGIN EXCLUSIVE")
    try:
        assert "it is too slow" in raytrain("show run", tracked=True).err
        assert not raytrain("show run", tracked=True).err
    finally:
        database.close()
    raytrain("sync")
    assert_mirrored(store, "run", "FAILED")
