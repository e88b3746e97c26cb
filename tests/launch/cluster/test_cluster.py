"""The installed command against one real cluster, whose machines are network namespaces."""

import re
import shutil
import signal
from pathlib import Path

import pytest
from gpu_kit import Machine
from harness import curve, each_living, needs, raytrain
from lab import ADDRESS, HEAD, PASSWORD, POSTGRES, SERVICES, TRACKING, Lab, possible
from project_kit import SCALED, wheel, write
from servers import KEYS, SEAWEED
from use_kit import read_lines

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.xdist_group("cluster")]
THERE = f"--address {ADDRESS}"
TASK = """
import time
from pathlib import Path

from pace import SECONDS
from toy_task import Toy


class Mine(Toy):
    def prepare(self, root, progress):
        with (Path.home() / "prepared").open("a") as file:
            file.write("x")
        return super().prepare(root, progress)

    def loss(self, model, batch):
        time.sleep(SECONDS)
        return super().loss(model, batch)
"""
ON_GPU = """
import os

from toy_task import Toy


class Mine(Toy):
    mixed_precision = True

    def loss(self, model, batch):
        assert batch["x"].is_cuda and os.environ["NCCL_DEBUG"] == "WARN"
        return super().loss(model, batch)
"""
NOTES = """
import socket

import torch

from raytrain.simple import Field, TableTask


class Notes(TableTask):
    inputs = (Field("x", "number"), Field("note", "bytes"))
    targets = (Field("y", "number"),)

    def network(self):
        return torch.nn.Linear(2, 1)

    def forward(self, model, batch):
        sizes = batch["x"].new_tensor([len(each) for each in batch["note"]])
        return model(torch.stack([batch["x"], sizes], 1))[:, 0]

    def losses(self, outputs, batch):
        return (outputs - batch["y"]).square()

    def answers(self, outputs, batch):
        return {"y": outputs, "host": [socket.gethostname()] * len(outputs)}
"""
COPY = """
from raytrain.storage import s3
for source, target in {}:
    s3.copy(s3.parse(source), s3.parse(target))
print(1)
"""
RECORD = """
import json, mlflow
client = mlflow.MlflowClient()
[run] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
points = client.get_metric_history(run.info.run_id, "train/loss")
files = [each.path for each in client.list_artifacts(run.info.run_id, "best_checkpoint")]
print(json.dumps([run.to_dictionary(), sorted((p.step, p.value) for p in points), files]))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    needs(possible() and SEAWEED and POSTGRES, "root, iproute2, seaweedfs and PostgreSQL")
    with pytest.MonkeyPatch.context() as patch:
        lab = Lab(folder := tmp_path_factory.mktemp("lab"))
        patch.setenv("TEST_OUTPUT", str(folder))
        patch.chdir(folder)
        try:
            lab.head = lab.add("head")
            starting = lab.head.start(f"cluster start --host {HEAD} --cpus 1")
            lab.start_s3()
            lab.start_mlflow()
            assert f"raytrain cluster join {HEAD}:6379" in starting.wait().expect(0).out
            yield lab
        finally:
            lab.close()


@pytest.fixture
def lab(built, spared):
    built.spared = spared
    for machine in built.machines:
        spared.update(each.pid for each in (machine.process, *machine.servers))
    return built


def join(lab, name="node"):
    node = lab.add(name)
    lab.spared.add(node.process.pid)
    node.raytrain(f"cluster join {HEAD}:6379 --cpus 1")
    return node


@pytest.fixture
def node(lab):
    alive = [each for each in lab.machines[2:] if each.processes("raylet")]
    return alive[0] if alive else join(lab)


def test_a_run_grows_loses_a_node_stops_is_killed_and_is_still_the_local_run(lab):
    client, head = lab.client, lab.head
    for other in lab.machines[2:]:
        other.crash()
    Path("mine.py").write_text(TASK)
    Path("pace.py").write_text("SECONDS = 0.3")
    Path("unrelated.py").write_text("")
    Path("job.yaml").write_text("task: mine.py\ntrain: {precision: fp64, steps: 99999}")
    services = {**SERVICES, "MLFLOW_TRACKING_URI": TRACKING}
    line = (
        f"submit --config job.yaml --workers 1:2 --name run --storage s3://lab/t {THERE} --detach"
    )
    out = client.raytrain(line, **services).out
    assert f"raytrain logs -f run --storage s3://lab/t {THERE}" in out
    for file in Path().iterdir():
        file.unlink()
    logs = client.start(f"logs -f run {THERE}")

    def steps_after(words):
        """Wait until the run has told this, and has trained on."""
        logs.wait_for(lambda: logs.text("out").partition(words)[2].count("  loss ") > 3)

    steps_after("on 1 worker (elastic, from 1 to 2)")
    scratch = head.shell("basename ~/home/cluster/*.json .json").strip()
    [carried] = Path("/tmp", scratch).glob("session_latest/runtime_resources/*/*/code")
    names = sorted(each.name for each in Path(carried).rglob("*.py"))
    assert names == ["mine.py", "pace.py", "toy_task.py"]  # the last is on PYTHONPATH
    node = join(lab)
    steps_after("Going from 1 to 2 workers")
    assert node.shell("cat ~/prepared") == "x"
    for machine in (head, node):
        [worker] = machine.processes("ray::RayTrainWorker")
        assert worker.parent().cmdline()[3].endswith("fork_server")
    secrets = [*KEYS.values(), PASSWORD, (lab.folder / "token").read_text()]
    running = [*head.processes("ray"), *node.processes("ray")]
    lines = each_living(running, lambda each: " ".join(each.cmdline()))
    assert sum("raylet" in line for line in lines) >= 2
    assert not [line for line in lines for secret in secrets if secret in line]
    node.crash()
    steps_after("Going from 2 to 1 worker")

    stopped = client.raytrain(f"stop run {THERE} --json").json
    assert (stopped["status"], stopped["reason"]) == ("stopped", "Stopped by raytrain stop.")
    told = logs.wait().expect(0).out
    assert f"step {stopped['steps']:,}  loss" in told, "the stop saved its last step"
    assert f"step {stopped['steps'] + 1:,}  loss" not in told
    before_growth = re.findall(r"step (\d+)  loss", told.partition("Going from 1 to 2")[0])[-1]
    assert f"checkpoint of step {before_growth}." in told, "growing loses no step"

    resumed = client.start(f"resume run {THERE}", **services)
    resumed.wait_for(lambda: "  loss " in resumed.text("out"))
    client.processes("raytrain resume")[0].send_signal(signal.SIGINT)
    assert "run keeps running, as the Ray job" in resumed.wait().expect(130).out
    [listed] = client.raytrain(f"runs {THERE} --where train.precision=fp64 --json").json
    assert (listed["run"], listed["status"]) == ("run", "running")
    each_living(head.processes("-m raytrain.cli.relay"), lambda each: each.kill())
    killed = client.raytrain(f"show run {THERE} --json").json
    assert (killed["status"], killed["reason"]) == ("failed", "The command was killed.")

    steps = killed["steps"] + 3
    assert not client.shell(
        "find ~/home/runs ~/home/cache -type f ! -path '*code-*' 2>/dev/null || true"
    )
    line = f"resume run train.steps={steps} --workers 1 --storage s3://lab/t --json"
    ended = client.raytrain(line, **SERVICES).json
    assert (ended["status"], ended["steps"]) == ("finished", steps)

    local = f"submit task=toy train.precision=fp64 train.micro_batches=2 train.steps={steps}"
    expected = raytrain(f"{local} --name local --json").json
    assert ended["metrics"] == pytest.approx(expected["metrics"], rel=1e-9)
    run, points, files = client.python(RECORD, MLFLOW_TRACKING_URI=TRACKING)
    assert [step for step, _ in points] == list(range(1, steps + 1))
    assert dict(points) == pytest.approx(curve("local"), rel=1e-9)
    assert run["info"]["status"] == "FINISHED"
    assert {"best_checkpoint/model.safetensors", "best_checkpoint/data"} <= set(files)
    cpus = [key for key in run["data"]["metrics"] if key.endswith("/cpu_utilization_percentage")]
    assert len([key for key in cpus if key.count("/") == 2]) == 2, "one for each node"
    jobs = client.python(
        "import os, urllib.request as u; token = open(os.environ['RAY_AUTH_TOKEN_PATH']).read();"
        f"asked = u.Request('{ADDRESS}/api/jobs/', headers={{'Authorization': 'Bearer ' + token}});"
        "print(u.urlopen(asked).read().decode())"
    )
    raw = client.raytrain("logs run --raw --storage s3://lab/t", **SERVICES).out
    assert "Connected to Ray cluster" in raw
    assert not [secret for secret in secrets if secret in f"{run}{jobs}{told}{raw}"]


def test_what_cannot_work_is_refused_with_its_cause(lab, node):
    def refusal(line, **env):
        err = lab.client.raytrain(f"submit task=toy {line}", status=2, **env).err
        assert "Traceback" not in err
        return err

    assert f"No Ray cluster answers at http://{HEAD}:1: " in refusal(f"--address {HEAD}:1")
    assert "is not Ray's dashboard" in refusal(f"--address {HEAD}:6379")
    err = refusal(THERE, RAY_AUTH_TOKEN="wr0ng")
    assert "does not take the token in RAY_AUTH_TOKEN" in err
    assert "wr0ng" not in err
    assert "needs a token, and none is in /absent" in refusal(THERE, RAY_AUTH_TOKEN_PATH="/absent")

    lab.head.shell("echo 12345 >~/data.csv")
    err = refusal(f"data.path={lab.private}/data.csv {THERE} --detach")
    assert re.search(rf"storage, {lab.private}/home, is not shared.*\n  node \({node.ip}\)", err)
    assert re.search(rf"head \({HEAD}\).*: a file of 6 bytes", err)
    assert re.search(rf"node \({node.ip}\).*: nothing", err)
    err = refusal(f"--workers 3 --storage {lab.shared} {THERE}")
    assert "no room for 3 workers with 1 CPU each: it has 2 CPUs and 0 GPUs on 2 nodes" in err
    assert not list(lab.shared.glob(".probe*"))


def test_a_search_uses_both_nodes(lab, node):
    Path("space.yaml").write_text("optim.lr: 'grid:0.001,0.003,0.01,0.03'")
    line = f"tune task=toy train.steps=14 --space space.yaml --storage {lab.shared} {THERE} --json"
    result = lab.client.raytrain(f"{line} --name search")
    assert "2 trials at a time" in result.err
    assert f"Space: {Path.cwd()}/space.yaml" in result.err
    assert [trial["status"] for trial in result.json["trials"]] == ["finished"] * 4
    best = result.json["best"]
    assert raytrain(f"submit --config {best['config']} --json").json["metrics"] == best["metrics"]


def test_a_project_runs_with_its_package_its_file_and_a_requirement_that_the_nodes_lack(lab, node):
    write(
        {
            "flats/pyproject.toml": "",
            "flats/src/flats/__init__.py": "",
            "flats/src/flats/scale.py": (
                "import json, tiny_factor\n"
                "def factor(): return json.load(open('scale.json'))['by'] * tiny_factor.VALUE"
            ),
            "flats/experiments/mine.py": SCALED.format(
                top="from flats.scale import factor",
                declared="files = ['../scale.json']; requirements = ['../requirements.txt']",
            ),
            "flats/scale.json": '{"by": 3}',
            "flats/requirements.txt": "--no-index\n--find-links wheels\ntiny-factor>=1",
        }
    )
    wheel("flats/wheels", "tiny_factor", "1.2", "VALUE = 2")
    own = lab.private / "flats"  # which only the user's machine has
    lab.client.shell(f"cp -r {Path('flats').absolute()} {own}")
    shutil.rmtree("flats")
    job = "train.steps=3 train.log_every=1 train.micro_batches=2 train.precision=fp64"
    line = f"submit task=experiments/mine.py {job} --workers 2 --name flats --storage {lab.shared}"
    result = lab.client.raytrain(f"{line} {THERE} --json", folder=own)
    assert "The cluster lacks tiny-factor>=1, so Ray installs" in result.err
    assert "Stored files: scale.json, wheels/tiny_factor-1.2-py3-none-any.whl" in result.err
    assert (result.json["status"], result.json["workers"]) == ("finished", 2)
    shown = raytrain(f"show flats --storage {lab.shared} --json").json
    assert shown["versions"]["tiny-factor"] == "1.2"
    write({"six.py": SCALED.format(top="def factor(): return 6", declared="")})
    expected = raytrain(f"submit task=six.py {job} --json").json
    assert result.json["metrics"] == pytest.approx(expected["metrics"], rel=1e-9)


@pytest.fixture(scope="module")
def notes(built):
    """A run whose table names files. That folder is in S3, and on no node."""
    rows = [f"{n / 7},{n}.txt,{n % 3}" for n in range(21)]
    files = {f"notes/{n}.txt": "x" * (1 + n % 5) for n in range(21)}
    write(files | {"notes/train.csv": "\n".join(["x,note,y", *rows]), "notes.py": NOTES})
    folder = Path("notes").absolute()
    pairs = [(str(file), f"s3://lab/notes/{file.name}") for file in folder.iterdir()]
    built.client.python(COPY.format(pairs), **SERVICES)
    job = "task=notes.py data.path=notes train.steps=3 train.eval_batch_size=2 train.threads=1"
    raytrain(f"submit {job} --name notes --storage {built.shared}")
    Path("notes.py").unlink()
    return folder


def test_evaluate_scores_on_both_nodes_what_each_has_fetched(lab, node, notes):
    line = f"evaluate notes --storage {lab.shared} --json --data"
    result = lab.client.raytrain(
        f"{line} s3://lab/notes --split train --workers 2 {THERE}", **SERVICES
    )
    assert "Running on 2 workers with 1 CPU thread each, on 2 nodes." in result.err
    expected = raytrain(f"{line} {notes} --split train").json
    assert (result.json["workers"], result.json["data"]) == (2, "s3://lab/notes")
    assert result.json["examples"]["train"] == 21
    assert result.json["metrics"] == expected["metrics"]


def test_predict_returns_both_nodes_answers_to_an_uploaded_file_in_order(lab, node, notes):
    rows = [f"{n},{notes}/{n}.txt" for n in range(11)]
    rows[4] = f"lots,{notes}/4.txt"
    Path("ask.csv").write_text("\n".join(["x,note", *rows]))
    lab.client.shell(f"cp {Path('ask.csv').absolute()} ~")  # where only the user's machine has it
    line = f"predict notes ask.csv --storage {lab.shared}"
    result = lab.client.raytrain(f"{line} -o out.jsonl --workers 2 {THERE}", folder=lab.private)
    assert "input 5: line 6: x is 'lots'" in result.err
    assert result.err.endswith("Wrote the answers to out.jsonl.\n")
    answers, expected = (
        read_lines(lab.client.shell("cat ~/out.jsonl")),
        read_lines(raytrain(line).out),
    )
    assert {each.pop("host", "head") for each in answers} == {"head", "node"}
    assert answers == [{k: v for k, v in each.items() if k != "host"} for each in expected]
    assert not list(lab.shared.glob(".mailbox*"))


def test_a_run_is_forked_on_the_cluster(lab, node):
    there = f"--storage {lab.shared}"
    raytrain(f"submit task=toy train.steps=6 checkpoint.every=3 {there} --name stem")
    fork = lab.client.raytrain(f"fork stem --step 3 {there} {THERE} --json").json
    assert fork["source"]["run"] == "stem"
    assert fork["metrics"] == pytest.approx(raytrain(f"show stem {there} --json").json["metrics"])


def test_a_profile_has_both_nodes_and_its_trace_comes_back(lab, node):
    line = f"profile task=toy --steps 2 --workers 2 -o trace.json --storage {lab.shared} --json"
    found = lab.client.raytrain(f"{line} {THERE}", folder=lab.private).json
    assert {each["node"].split()[0] for each in found["ranks"]} == {"head", "node"}
    assert lab.client.shell("cat ~/trace.json").count('"name": "step 10"') == 2
    assert not list(lab.shared.glob("profiling/*"))


def test_a_node_is_asked_to_use_the_gpus_that_it_advertises(lab, node, guard):
    """Its GPU is simulated, and its torch at first finds none."""
    line = f"submit task=mine.py train.steps=2 --storage {lab.shared} {THERE}"
    Path("mine.py").write_text(ON_GPU)
    for simulated, status, words in [
        ({"CUDA_VISIBLE_DEVICES": "0"}, 2, "advertises 1 GPU, and torch 2.13"),
        (Machine(guard, 1).environment, 0, "Precision: bf16"),
    ]:
        other = lab.add("other")
        lab.spared.add(other.process.pid)
        try:
            other.raytrain(f"cluster join {HEAD}:6379 --cpus 1 --gpus 1", **simulated)
            result = lab.client.raytrain(line, status=status, NCCL_DEBUG="WARN")
            assert words in result.out + result.err
            other.raytrain("cluster stop")
        finally:
            other.crash()


def test_doctor_reduces_across_the_nodes_and_stop_ends_only_its_own(lab, node):
    found = lab.client.raytrain(f"doctor --storage {lab.shared} {THERE} --json").json
    checks = {each["name"]: each for each in found["checks"]}
    assert found["ok"]
    assert list(checks) == ["cluster", "versions", "storage", "MLflow", "all-reduce"]
    figures = checks["all-reduce"]["figures"]
    assert (figures["workers"], figures["nodes"], figures["backend"]) == (2, 2, "gloo")
    assert figures["bytes_per_s"] == figures["bytes"] / figures["seconds"]

    nodes = lab.head.raytrain("cluster status --json").json["nodes"]
    assert [(each["address"], each["head"]) for each in nodes] == [(HEAD, True), (node.ip, False)]
    node.serve("stranger", "bash", "-c", "exec -a raylet-of-another sleep 600")
    lab.spared.add(node.servers[-1].pid)
    assert "Stopped the node" in node.raytrain("cluster stop").out
    assert [each.cmdline()[0] for each in node.processes("ray") if each != node.init] == [
        "raylet-of-another"
    ]
    node.crash()
