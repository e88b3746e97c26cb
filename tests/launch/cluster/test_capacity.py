"""What is decided about a cluster, and what travels to it, without one."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from forked import NoWriter
from harness import folder, raytrain, refused

from raytrain import api
from raytrain.cli.remote.client import _Remote
from raytrain.cli.remote.request import RemoteRequest, services
from raytrain.config import TrainConfig
from raytrain.driver import launchers, supervisor
from raytrain.driver.watchdog import classify_exit
from raytrain.engine.monitor.stragglers import Spent, Stragglers
from raytrain.errors import UsageError
from raytrain.launch.cluster import log_stream, probe
from raytrain.launch.cluster.capacity import Capacity, Node, autoscaling_limits, problems
from raytrain.launch.cluster.jobs import RemoteJob, full_address
from raytrain.launch.cluster.staging import staged
from raytrain.launch.local import LocalLauncher
from raytrain.launch.request import LaunchResult
from raytrain.runs.attempt import Heartbeat
from raytrain.tracking.store import redact, trusted


def node(cpus, gpus=0, free=None, **found):
    usual = {"host": "h", "unmet": [], "trouble": None, "shares": True, "paths": {}}
    found = {**usual, "versions": probe.versions(), **found}
    return Node(
        f"{id(found) % 999983:06d}", "10.0.0.1", cpus, gpus, cpus if free is None else free, found
    )


@pytest.mark.parametrize(
    ("nodes", "limits", "workers", "settings", "expected"),
    [
        ([node(16), node(16)], {}, (4, 4), {}, (4, 8, "cpu")),
        ([node(16), node(6)], {}, (3, 3), {}, (3, 6, "cpu")),
        ([node(16, free=4)], {}, (2, 2), {}, (2, 2, "cpu")),
        ([node(3)], {}, (2, 8), {}, (3, 1, "cpu")),
        ([node(0), node(96, 4)], {}, (4, 4), {}, (4, 8, "cuda")),
        ([node(8, 4)], {}, (2, 2), {"device": "cpu", "threads": 3}, (2, 3, "cpu")),
        ([node(0)], {"gpus": 8, "cpus": 32}, (2, 8), {}, (2, 4, "cuda")),
    ],
)
def test_workers_are_fitted_to_the_nodes(nodes, limits, workers, settings, expected):
    where = Capacity(nodes, limits).place(TrainConfig(**settings), *workers)
    assert (where.workers, where.threads, where.device) == expected


def test_a_refusal_says_what_is_needed_and_what_there_is():
    with pytest.raises(UsageError) as refusal:
        Capacity([node(32, 2)], {"gpus": 4, "cpus": 64}).place(TrainConfig(), 8, 8)
    assert "8 workers with a GPU each: it has 32 CPUs and 2 GPUs on 1 node" in str(refusal.value)
    assert "can grow to 64 CPUs and 4 GPUs" in str(refusal.value)
    with pytest.raises(UsageError, match=r"2 workers with 4 CPUs each.*lower train\.threads"):
        Capacity([node(7), node(3)]).place(TrainConfig(threads=4), 2, 2)


def test_what_an_autoscaler_may_add_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert autoscaling_limits() == {}
    kinds = {
        "head": {"resources": {"CPU": 2}, "max_workers": 0},
        "spot": {"resources": {"CPU": 48, "GPU": 4}, "max_workers": 3},
    }
    config = {"available_node_types": kinds, "head_node_type": "head"}
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    assert autoscaling_limits() == {"cpus": 146, "gpus": 12}
    monkeypatch.setenv("RAYTRAIN_AUTOSCALE_TO", "gpus=8,cpus=64")
    assert autoscaling_limits() == {"gpus": 8, "cpus": 64}
    monkeypatch.setenv("RAYTRAIN_AUTOSCALE_TO", "8")
    with pytest.raises(UsageError, match="gpus=16,cpus=128"):
        autoscaling_limits()


def test_nodes_that_differ_or_lack_something_are_named(tmp_path):
    assert not list(problems([node(1), node(1)], {}, "/s"))
    old = node(1, versions=probe.versions() | {"torch": "2.1.0"})
    [(kind, text)] = problems([node(1), old], {}, "/s")
    assert kind == "versions"
    assert "same version of torch" in text
    assert f"node {old.id}: 2.1.0" in text
    lacking = Node("a", "10.0.0.2", 1, 0, 1, probe.look("a", str(tmp_path), [], "absent"))
    [(_, text)] = problems([lacking], {}, "/s")
    assert "(10.0.0.2) lacks what raytrain needs:\n  the package that offers task=absent" in text


def test_bf16_needs_every_node_s_gpus_and_compiling_every_training_node_s_compiler():
    def bf16(*nodes):
        return Capacity(nodes, {"gpus": 8}).place(TrainConfig(), 1, 1).bf16

    new, old, head = node(8, 1, bf16=True), node(8, 1, bf16=False), node(0, compilers=[])
    assert [bf16(head, new), bf16(head, new, old), bf16(head)] == [True, False, None]
    nodes = [head, node(8, 1, compilers=["cuda"])]
    assert not list(problems(nodes, {}, "/s", "cuda"))
    [(_, text)] = problems(nodes, {}, "/s", "cpu")
    assert "needs a C++ compiler, and h (10.0.0.1) has none" in text


def test_a_node_sees_files_folders_and_the_common_start_of_names():
    Path("train.en").write_text("four")
    Path("folder").mkdir()
    paths = [str(Path.cwd() / name) for name in ("train.en", "folder", "train", "absent")]
    sights = probe.look("a", str(Path.cwd()), paths, "toy")["paths"]
    assert [*sights.values()] == ["a file of 4 bytes", "a folder", "a file of 4 bytes", "nothing"]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("head", "http://head:8265"),
        ("10.0.0.1:80/", "http://10.0.0.1:80"),
        ("https://lab.example/ray/", "https://lab.example/ray"),
    ],
)
def test_an_address_may_be_short(typed, url):
    assert full_address(typed) == url


def test_mistakes_in_the_call_need_no_cluster():
    refused("submit task=toy --address ray://head:10001", "URL of Ray's dashboard")
    refused("submit task=toy --workers 3:2", "like 2:8")
    assert "hush" not in refused("runs --address http://me:hush@127.0.0.1:1", "cannot hold")
    refused("cluster start --host 0.0.0.0", "the one address")
    refused("cluster status", "No node runs on this machine")
    assert "has started no node" in raytrain("cluster stop").out
    assert raytrain("runs --address local --json", RAYTRAIN_ADDRESS="127.0.0.1:1").json == []


def test_on_one_machine_an_elastic_run_has_the_micro_batches_of_its_most_workers():
    plan = raytrain("submit task=toy --workers 1:64 --dry-run --json").json
    assert plan["config"]["train"]["micro_batches"] == 64
    assert 1 <= plan["workers"] <= 64


def test_the_package_and_the_named_files_travel_and_no_secret(monkeypatch, capsys):
    Path("mine.py").write_text("import used")
    for name in ("used.py", "unused.py", ".env"):
        Path(name).write_text("")
    Path("job.yaml").write_bytes("task: mine.py".encode("utf-16"))
    parcel = RemoteRequest(
        "submit", {"files": ("job.yaml", "translation/multi30k"), "settings": ()}
    )
    with staged(parcel.packed()) as folder:
        names = {
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        }
    own = {name for name in names if not name.startswith("raytrain")}
    assert own == {"code/mine.py", "code/used.py", f"files{Path.cwd()}/job.yaml", "command.json"}
    assert {"raytrain/tasks/vqa/task.py", "raytrain/tune_spaces/general.yaml"} <= names
    assert not [name for name in names if name.endswith(".pyc")]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:hush@db/mlflow")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    for uri in ("postgresql://me:a/hu@sh@db/m?sslpassword=hush", "https://h:1/a?access_token=hush"):
        assert "sh" not in redact(uri)
    assert redact("sqlite:////home/me@lab/mlflow.db") == "sqlite:////home/me@lab/mlflow.db"
    assert services(warn=True)["MLFLOW_TRACKING_URI"] == "postgresql://db/mlflow"
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert services(warn=False)["NCCL_IB_DISABLE"] == "1"
    assert "CUDA_VISIBLE_DEVICES" not in services(warn=False)
    assert "hush" not in str(services(warn=False))
    assert "credentials in MLFLOW_TRACKING_URI stay" in capsys.readouterr().err


def test_the_start_of_a_name_selects_no_job():
    known = [RemoteJob(name, name, "toy", "/other", 0, False, "") for name in ("first-b", "sweep")]
    asking = SimpleNamespace(known=known, storage="")
    found = [_Remote.job_of(asking, name) for name in ("first", "first-b", "sweep-002")]
    assert found == [None, *known]


def test_an_event_is_found_after_other_output_on_its_line():
    assert log_stream.parse(f'50%{log_stream.MARK}["exit", 2]') == ["exit", 2]
    assert log_stream.parse(f"{log_stream.MARK}[half") == ["other", f"{log_stream.MARK}[half"]


def test_ranks_that_cannot_reach_each_other_are_not_restarted():
    lost = Heartbeat(
        1, 11, outcome="lost", reason="Rank 1 failed:\nRuntimeError: Connection refused"
    )
    heartbeats = {0: Heartbeat(0, 10)}
    result = classify_exit(heartbeats, LaunchResult([lost], complete=True), 2)
    assert not result.retry
    assert "Rank 1 could not reach the others: RuntimeError: Connection refused" in result.reason
    ended = LaunchResult([lost], {0: "ActorDiedError"}, complete=True)
    assert classify_exit(heartbeats, ended, 2).retry


def warnings(per_step, micro_batches=3, seconds=1.0):
    watch = Stragglers(["a", "b", "c"], micro_batches)
    totals, told = [Spent(0, 0)] * 3, []
    for step in range(1, 41):
        totals = [
            Spent(t[0] + s[0], t[1] + s[1]) for t, s in zip(totals, per_step(step), strict=True)
        ]
        told.append(watch.observe(step, totals, step * seconds))
    return list(filter(None, told))


def test_a_straggler_is_named_once_with_its_cause():
    [data] = warnings(lambda step: [(0, 0.1), (0.3, 0.1), (0, 0.1)])
    assert "Rank 1 on b keeps the others waiting for 75% of a step. The cause is data" in data
    [compute] = warnings(lambda step: [(0.01, 0.1), (0.01, 0.1), (0, 0.25)])
    assert "Rank 2 on c" in compute
    assert "The cause is compute: it computes for 250 ms a step, and they for 100 ms" in compute
    [uneven] = warnings(lambda step: [(0, 0.2), (0, 0.1), (0, 0.1)], micro_batches=4)
    assert "more of a batch's 4 micro-batches" in uneven
    assert not warnings(lambda step: [(0.5, 0.1)] * 3), "all wait for their data"
    assert not warnings(lambda step: [(0, 0.1), (0, 9 if step == 8 else 0.1), (0, 0.11)]), "a blip"


SLOW = """
import time
import torch.distributed as dist
from toy_task import Points, Toy
from raytrain.engine.monitor import stragglers

stragglers.WINDOW_S = 0


def dawdle(place):
    time.sleep(0.15 * (place == "{place}" and dist.get_rank() == 1))


class Slowly(Points):
    def batch(self, indices, seeds):
        dawdle("data")
        return super().batch(indices, seeds)


class Slow(Toy):
    def open(self, folder, split):
        return Slowly(50, 0)

    def loss(self, model, batch):
        dawdle("compute")
        return super().loss(model, batch)
"""


@pytest.mark.parametrize("place", ["data", "compute"])
def test_a_real_slow_rank_is_named(place):
    Path("slow.py").write_text(SLOW.format(place=place))
    out = raytrain("submit task=slow.py train.steps=24 data.val=none", ranks=2).out
    [told] = [line for line in out.splitlines() if "Rank 1 on " in line and f"is {place}" in line]
    assert "keeps the others waiting" in told


def test_a_run_whose_room_another_job_takes_waits_again_and_loses_no_restart(monkeypatch):
    class Crowded(LocalLauncher):
        refusals = 3

        def start(self, job):
            self.refusals -= 1
            if self.refusals < 0:
                super().start(job)

        def poll(self):
            return super().poll() if self.refusals < 0 else LaunchResult(error="late", no_room=True)

    monkeypatch.setattr(launchers, "LocalLauncher", Crowded)
    monkeypatch.setattr(supervisor, "Writer", NoWriter)
    run = api.submit("toy", {"train.steps": 2, "train.restarts": 0}, name="run", quiet=True)
    assert (run.status, len(list(folder("run").glob("attempts/*")))) == ("finished", 4)


def test_a_store_that_was_set_for_a_cluster_is_remembered_here(monkeypatch):
    store = "http://127.0.0.1:9"
    assert not trusted(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    services(warn=False)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert trusted(store)
