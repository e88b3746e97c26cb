"""What raytrain works around in MLflow. A failure here means that a workaround needs another look.

The workarounds themselves are tested beside this file, and in tests/runs.
"""

import math
import sqlite3
import sys
from contextlib import closing
from importlib import resources
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.models.utils import _enforce_schema
from mlflow.types.schema import Array, ColSpec, DataType, Schema
from mlflow.utils import request_utils
from record_kit import listener
from sqlalchemy.exc import TimeoutError as PoolTimeout

from raytrain.tracking import client, ui_app
from raytrain.tracking.artifacts import TABLES_TAG
from raytrain.tracking.relocation import COLUMNS, KIND
from raytrain.tracking.store import connect


@pytest.fixture
def run_id(store):
    return store.create_run("0").info.run_id


def test_one_invalid_name_fails_its_batch(store, run_id):
    with pytest.raises(MlflowException) as refusal:
        store.log_batch(run_id, [Metric("loss", 1, 0, 0), Metric("recall@10", 1, 0, 0)])
    assert refusal.value.error_code in client.REFUSED
    assert not store.get_run(run_id).data.metrics


def test_a_second_copy_of_a_point_is_dropped_and_another_value_is_kept_beside_it(store, run_id):
    for value, time in ((1.0, 10), (1.0, 10), (2.0, 11)):
        store.log_batch(run_id, [Metric("loss", value, time, 5)])
    assert [each.value for each in store.get_metric_history(run_id, "loss")] == [1.0, 2.0]
    assert not [name for name in dir(store) if name.startswith("delete") and "metric" in name]


def test_a_final_value_is_the_latest_of_the_highest_step(store, run_id):
    for value, time, step in ((9.0, 10, 5), (2.0, 11, 5), (3.0, 12, 4)):
        store.log_batch(run_id, [Metric("loss", value, time, step)])
    assert store.get_run(run_id).data.metrics == {"loss": 2.0}


def test_infinity_is_stored_as_the_largest_number(store, run_id):
    store.log_batch(run_id, [Metric("loss", math.inf, 0, 0)])
    assert store.get_run(run_id).data.metrics == {"loss": sys.float_info.max}


def test_a_parameter_cannot_change(store, run_id):
    store.log_batch(run_id, params=[Param("task", "here.py")])
    with pytest.raises(MlflowException, match="Changing param values"):
        store.log_batch(run_id, params=[Param("task", "there.py")])


def test_a_deleted_run_takes_no_status(store, run_id):
    store.delete_run(run_id)
    with pytest.raises(MlflowException, match="active"):
        store.set_terminated(run_id, "KILLED")


def test_a_deleted_experiment_keeps_its_name_and_takes_no_run(store):
    store.delete_experiment(experiment := store.create_experiment("toy"))
    with pytest.raises(MlflowException, match="already exists"):
        store.create_experiment("toy")
    with pytest.raises(MlflowException, match="active"):
        store.create_run(experiment)


def test_a_busy_database_is_called_a_bad_request(store):
    session = store._tracking_client.store.ManagedSessionMaker
    with pytest.raises(MlflowException) as error, session():
        raise PoolTimeout("QueuePool limit reached")
    assert error.value.error_code in client.REFUSED
    assert client.TRANSIENT.search(str(error.value))


def test_one_setting_retries_both_a_rate_limit_and_a_dead_server():
    codes = request_utils._TRANSIENT_FAILURE_RESPONSE_CODES
    session = request_utils._get_request_session(3, 2, 1.0, codes, True, True)
    retry = session.get_adapter("http://127.0.0.1").max_retries
    assert (retry.connect, retry.status, 429 in retry.status_forcelist) == (3, 3, True)


def test_any_server_gets_the_token_and_its_rate_limit_is_recognised(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "token")
    with listener(lambda request: 429) as server, pytest.raises(MlflowException) as error:
        connect(server.uri).get_run("0" * 32)
    assert client.RATE_LIMITED.search(str(error.value))
    [request] = server.requests
    assert request.headers["Authorization"] == "Bearer token"


def test_log_table_appends_and_sets_the_tag(store, run_id):
    for _ in range(2):
        store.log_table(run_id, {"score": [1]}, "scores.json")
    assert len(store.load_table("0", "scores.json", [run_id])) == 2
    tag = store.get_run(run_id).data.tags[TABLES_TAG]
    assert tag == '[{"path": "scores.json", "type": "table"}]'


def test_the_relocated_columns_are_all_that_hold_an_artifact_s_location(store, run_id, home):
    logged = store.create_logged_model("0", "model", run_id)
    store.create_registered_model("model")
    store.create_model_version("model", logged.artifact_location, run_id, model_id=logged.model_id)
    found, location = set(), (home / "artifacts").as_uri()
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        database.row_factory = sqlite3.Row
        for [table] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            for row in database.execute(f"SELECT * FROM {table}"):
                found |= {(table, key) for key, x in dict(row).items() if location in str(x)}
    assert found == set(COLUMNS)


def test_a_model_uri_is_looked_up_in_the_global_store(store, run_id, empty_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{empty_store}")
    logged = store.create_logged_model("0", "model", run_id)
    store.create_registered_model("model")
    with pytest.raises(MlflowException, match="not found"):
        store.create_model_version("model", f"models:/{logged.model_id}", run_id)


def test_a_run_s_path_leads_into_its_model_but_only_in_the_global_store(
    store, run_id, empty_store, monkeypatch
):
    Path("weights").touch()
    store.log_model_artifact(store.create_logged_model("0", "best", run_id).model_id, "weights")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    assert [each.path for each in store.list_artifacts(run_id, "best")] == ["best/weights"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{empty_store}")
    with pytest.raises(MlflowException, match="not found"):
        store.list_artifacts(run_id, "best")


@pytest.mark.parametrize(
    ("column", "records"),
    [
        (ColSpec("long", "x", required=False), [{"x": 1}, {}]),
        (ColSpec(Array(DataType.double), "x"), [{"x": [1, 2]}]),
    ],
)
def test_a_signature_refuses_sound_requests(column, records):
    with pytest.raises(MlflowException):
        _enforce_schema(pd.DataFrame(records), Schema([column]))


def test_saving_a_model_copies_the_current_folder_s_project(monkeypatch):
    monkeypatch.delenv("MLFLOW_UV_AUTO_DETECT", raising=False)
    Path("pyproject.toml").write_text("[project]\nname = 'private'\n")
    Path("uv.lock").touch()
    mlflow.pyfunc.save_model("model", loader_module="json", pip_requirements=["mlflow"])
    assert Path("model/pyproject.toml").exists()


def test_the_ui_knows_the_query_and_the_tag_that_choose_its_pages_for_training():
    scripts = Path(str(resources.files("mlflow")), "server/js/build/static/js").glob("*.js")
    missing = {"workflowType", "machine_learning", *KIND, *KIND.values(), *ui_app.DEFAULTS}
    for text in map(Path.read_bytes, scripts):
        missing = {word for word in missing if word.encode() not in text}
    assert not missing
