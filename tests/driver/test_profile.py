"""`raytrain profile` names planted causes, writes one trace for all ranks, and keeps no run."""

import gzip
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from harness import Quiet, raytrain, refused, start
from model_zoo import line_of

from raytrain.driver.bottleneck import Profile
from raytrain.driver.plan import Labels, plan_new_run
from raytrain.engine.profiling import trace
from raytrain.engine.profiling.timeline import PHASES
from raytrain.engine.profiling.trainer import RankProfile, Schedule
from raytrain.launch.resources import Resources
from raytrain.settings import registry

PLANTED = """
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from toy_task import Points, Toy

from raytrain.engine.monitor import data_wait

data_wait.LEAST_S = 0.2


def dawdle(place):
    '''SLOW is PLACE:SECONDS[:RANK],... On a simulated GPU, the device is slow and not the host.'''
    rank = str(dist.get_rank() if dist.is_initialized() else 0)
    for where, seconds, *ranks in (each.split(":") for each in os.environ["SLOW"].split(",")):
        if where == place and ranks in ([], [rank]):
            if torch.cuda.is_available() and place != "data":
                __import__("simulated_cuda").launch(float(seconds))
            else:
                time.sleep(float(seconds))


class Slowly(Points):
    uses_global_generators = "IN_THE_STEP" in os.environ

    def batch(self, indices, seeds):
        dawdle("data")
        return super().batch(indices, seeds)


class Planted(Toy):
    def open(self, folder, split):
        return Slowly(5000, 0) if split == "train" else super().open(folder, split)

    def loss(self, model, batch):
        outputs = (model.head(model.body(batch["x"])) + model.rare(batch["x"]))[:, 0]
        torch.autograd.grad(outputs.sum(), model.head.bias, retain_graph=True)
        dawdle("forward")
        outputs.register_hook(lambda gradient: dawdle("backward"))
        return (outputs - batch["y"]).square().sum(), len(outputs)

    def after_step(self, model, step):
        dawdle("optimizer")

    def state_dict(self):
        dawdle("saving")
        return super().state_dict()
"""
JOB = "task=planted.py data.sizes=5000,8,8"
PROFILE = f"profile {JOB} --steps 8 --json"


@pytest.fixture(autouse=True)
def planted():
    Path("planted.py").write_text(PLANTED)


def largest(rank, count=1):
    return sorted(rank["seconds"], key=rank["seconds"].get, reverse=True)[:count]


def files_in(home):
    found = {each for each in home.rglob("*") if each.is_file() and "cache" not in each.parts}
    return sorted(found - {home / "queue/.lock"})


def test_slow_data_is_named_and_nothing_but_the_trace_is_left(home):
    result = raytrain(
        f"{PROFILE} until.7.optim.lr=0.1 -o trace.json", tracked=True, SLOW="data:0.05"
    )
    found = result.json
    assert (found["cause"], found["setting"]) == ("data", "train.loaders")
    assert found["steps"] == {"timed": [6, 13], "traced": [16, 18]}
    [rank] = found["ranks"]
    assert largest(rank) == ["data"]
    assert rank["seconds"]["communication"] == 0
    assert rank["seconds"]["saving"] > 0, "one checkpoint, spread over an epoch"
    assert sum(rank["seconds"].values()) == pytest.approx(found["step_s"], abs=1e-5)
    assert list(rank["peak_memory_mb"]) == ["host"]
    assert f"Try train.loaders={found['advice'][0]['value']}." in result.err
    assert not [word for word in ("ERROR", "USDT", "Warning") if word in result.err]
    assert json.loads(Path(found["trace"]).read_text())["traceEvents"]
    assert sorted(each.name for each in Path.cwd().iterdir()) == ["planted.py", "trace.json"]
    assert files_in(home) == [], "no run, and no MLflow store"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_slow_rank_is_named_and_the_trace_has_both(strategy):
    line = f"{PROFILE} train.strategy={strategy}"
    found = raytrain(line, ranks=2, SLOW="forward:0.15:1").json
    assert (found["cause"], found["advice"][0]["rank"]) == ("slow_rank", 1)
    assert list(map(largest, found["ranks"])) == [["communication"], ["forward"]]

    events = json.loads(gzip.decompress(Path(found["trace"]).read_bytes()))["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [name[:9] for name in names.values()] == ["rank 0 on", "rank 1 on"]
    assert {each["pid"] for each in events} == set(names)
    for pid in names:
        own = [each for each in events if each["pid"] == pid and each["ph"] == "X"]
        passes = [each for each in own if each["name"] == "forward"]
        layers = [each for each in own if each["name"] == "aten::linear"]
        assert len(layers) == 3 * 3
        for layer in layers:  # the phases and torch's events have one clock
            assert any(0 <= layer["ts"] - each["ts"] <= each["dur"] for each in passes)


@pytest.mark.parametrize("setting", ["checkpoint.every", "train.eval_every"])
def test_saving_too_often_is_named_with_the_setting_that_asks_for_it(setting):
    found = raytrain(f"{PROFILE} {setting}=1 checkpoint.keep=99", SLOW="saving:0.1").json
    assert (found["cause"], found["setting"]) == ("saving", setting)
    assert largest(found["ranks"][0]) == ["saving"]
    assert found["checkpoint"]["timed"] == 8
    assert found["advice"][0]["value"] >= 20


def test_on_gpus_kernels_count_where_they_were_queued_and_no_step_waits_more(machine):
    gpus, slow = machine(2), "backward:0.1,optimizer:0.2,forward:0.3:1"
    found = gpus.raytrain(f"profile {JOB} train.steps=8 --json", ranks=2, SLOW=slow).json
    assert found["steps"] == {"timed": [3, 6], "traced": [7, 8]}
    slow = found["ranks"][1]
    assert largest(slow, 3) == ["forward", "optimizer", "backward"]
    assert set(slow["peak_memory_mb"]) == {"host", "gpu", "gpu_reserved", "gpu_total"}
    assert gpus.events("wait", "Trainer._step").total() == 8 * 2
    assert not gpus.events("hazard")


def test_data_that_loads_while_the_gpu_works_costs_nothing(machine):
    line = f"profile {JOB} train.steps=8 train.loaders=0 --json"
    found = machine(1).raytrain(line, SLOW="data:0.2,optimizer:0.3", IN_THE_STEP=1).json
    assert found["cause"] == "compute"
    assert largest(found["ranks"][0]) == ["optimizer"]


def test_a_task_s_own_update_is_divided_too():
    line = line_of("episode_mem").replace("submit", "profile")
    for rank in raytrain(f"{line} train.steps=8 --json", ranks=2).json["ranks"]:
        assert all(rank["seconds"][each] for each in PHASES[:5]), rank


COMPILED = """
import torch
from toy_task import Toy


@torch.compile(backend="eager")
def slope(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x)[0]


class Compiled(Toy):
    def loss(self, model, batch):
        with torch._dynamo.config.patch(error_on_recompile=self.updates > 0):
            return super().loss(model, batch | {"x": slope(batch["x"])})
"""


def test_compiled_code_that_calls_autograd_is_not_compiled_again_for_the_profile():
    Path("compiled.py").write_text(COMPILED)
    found = raytrain("profile task=compiled.py train.steps=4 --json").json
    assert found["ranks"][0]["seconds"]["backward"]


def test_a_run_of_one_step_has_a_profile():
    result = raytrain(line_of("ease").replace("submit", "profile"))
    assert "Milliseconds a step over step 1," in result.out
    assert "too short to time 30 steps" in " ".join(result.out.split())


def test_a_failure_a_signal_and_a_kill_leave_nothing(home):
    refused("profile task=toy -o missing/trace.json", "Cannot write")
    refused("profile task=toy -o .", "-o needs the name of a file")
    err = raytrain("profile task=toy --steps 2", status=1, TOY_FAULT="bug:0:11").err
    assert "the toy's own bug" in err
    assert files_in(home) == []

    def begun():
        command = start("profile task=toy", TOY_SLEEP=0.2)
        command.wait_for(lambda: any(home.glob("profiling/*/checkpoints/step-*1")))
        return command

    first = begun()
    raytrain("clean --yes")
    assert any(home.glob("profiling/*")), "it is in use"
    os.kill(first.pid, signal.SIGINT)
    first.wait().expect(130)
    assert (files_in(home), [each.name for each in Path.cwd().iterdir()]) == ([], ["planted.py"])
    os.kill((second := begun()).pid, signal.SIGKILL)
    second.wait()
    assert raytrain("runs --json").json == []
    raytrain("clean --yes")
    assert not any(home.glob("profiling/*"))


def test_an_ordinary_run_that_waits_for_data_says_so_once():
    told, line = "Warning: Training has waited for data", f"submit {JOB} train.steps=14"
    out = raytrain(f"{line} --name run", SLOW="data:0.05").out
    assert out.count(told) == 1
    assert "Try train.loaders=" in out
    assert told not in raytrain("resume run train.steps=28", SLOW="data:0.05").out
    assert told in raytrain("resume run train.steps=42 train.loaders=1", SLOW="data:0.05").out
    assert told not in raytrain(line, SLOW="data:0.03,forward:0.1").out, "it loads meanwhile"


@pytest.mark.parametrize("length", [*range(1, 24), 10**9])
def test_a_run_of_any_length_has_timed_and_traced_steps(length):
    timed, traced = Schedule.of(steps := range(4, 4 + length), 9, 2)
    assert timed and traced
    assert steps[0] <= timed[0] <= timed[-1] <= traced[-1] <= steps[-1]
    assert length < 4 or steps[0] < timed[0] <= timed[-1] < traced[0]
    assert length < 19 or (len(timed), len(traced)) == (9, 3)


def advice(spent, settings="", nodes="aa", memory=0.3, kernel_s=None):
    """Of ranks on GPUs that spend these seconds, beside 1 on each pass."""
    given = dict(each.split("=") for each in f"task=toy train.precision=bf16 {settings}".split())
    plan = plan_new_run(registry.configure(given), Labels(), Resources(len(nodes), 1), Quiet())
    plan = replace(plan, placement=replace(plan.placement, device="cuda"))
    peak = {"host": 1, "gpu": memory, "gpu_total": 1}
    usual = dict.fromkeys(PHASES, 0.0) | {"forward": 1.0, "backward": 1.0}
    ranks = [
        RankProfile(rank, node, {"timed": [6]}, [usual | own], 8, 2, 0.01, 0.01, peak, kernel_s)
        for rank, (node, own) in enumerate(zip(nodes, spent * len(nodes), strict=False))
    ]
    first = Profile(plan, ranks, len(nodes)).advice()[0]
    return first.cause, f"{first.setting}={first.value}"


def test_the_advice_follows_the_cause_and_the_settings():
    sent, fsdp = [{"communication": 1}], "train.strategy=fsdp"
    assert advice([{"data": 1.5}]) == ("data", "train.loaders=4")
    assert advice([*sent, {"data": 1}]) == ("slow_rank", "train.loaders=3")
    uneven = advice([{"forward": 3}, {"communication": 2}], "train.micro_batches=3")
    assert uneven == ("slow_rank", "train.micro_batches=4")
    assert advice([{"validation": 2}]) == ("validation", "train.eval_every=50")
    assert advice(sent) == ("communication", "train.batch_size=16")
    assert advice([{"communication": 3}])[1] == "--workers=1"
    assert advice(sent, fsdp)[1] == "train.strategy=ddp"
    assert advice(sent, fsdp, "aabb")[1] == "train.strategy=hsdp"
    assert advice(sent, fsdp, "aabb", memory=0.7)[1] == "train.batch_size=16"
    assert advice([{}], "train.precision=fp32") == ("compute", "train.precision=bf16")
    assert advice([{}], "train.precision=fp32", kernel_s=0.5)[1] == "train.compile=true"
    assert advice([{}], "train.micro_batches=8")[1] == "train.micro_batches=4"
    assert advice([{}], "train.micro_batches=8", memory=0.7)[1] == "train.compile=true"


def test_two_machines_gpus_and_arrows_stay_apart_and_nccl_is_no_computing(tmp_path):
    def kernel(name, start, length):
        return {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "ts": start, "dur": length}

    events = [
        {"ph": "M", "name": "process_labels", "pid": 0, "args": {"labels": "GPU 0"}},
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 7, "pid": 99, "ts": 0},
        {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 7, "pid": 0, "ts": 10},
        *(kernel("gemm", 10, 30), kernel("add", 20, 5), kernel("mul", 30, 20)),
        kernel("ncclDevKernel_AllReduce", 0, 500),
    ]
    assert trace.kernel_seconds(events) == pytest.approx(40e-6)
    with (tmp_path / "joined").open("wb") as file:
        trace.join((trace.rank_part(events, 5000 * n, [], 0, n, "node") for n in (0, 1)), file)
    joined = json.loads((tmp_path / "joined").read_text())["traceEvents"]
    assert [(e["pid"], e["ts"]) for e in joined if e["name"] == "gemm"] == [(2, 10), (4, 15)]
    first, same, other, _ = (each["id"] for each in joined if "id" in each)
    assert first == same != other
