"""Running out of memory: under a real `ulimit -d`, on a simulated GPU, and killed for it."""

import errno
import json
import sys
from pathlib import Path

import pytest
import torch
from harness import Quiet, curve, folder, needs, raytrain, results, saved_steps
from record_kit import in_mlflow

from raytrain.config import values
from raytrain.driver.memory import Shortage
from raytrain.driver.plan import plan_run
from raytrain.driver.resume import changed_task
from raytrain.driver.watchdog import RunResult, classify_exit
from raytrain.engine.monitor.failures import out_of_memory
from raytrain.errors import UsageError
from raytrain.launch.request import LaunchResult
from raytrain.launch.resources import Resources
from raytrain.runs.attempt import Heartbeat
from raytrain.runs.journal import memory_changes
from raytrain.runs.run import RunDir
from raytrain.settings import registry
from raytrain.system import memory

HUNGRY = '''
"""HUNGRY says how memory ends: `cap` is RLIMIT_DATA, and `kill` stands in for the kernel.

There is room for the model and for passes of two examples, but not for two models. The tensors
that take it are never written, so they cost no time.
"""

import os
import resource
import signal
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from toy_task import Toy

from raytrain.nn import Dropout
from raytrain.system import memory

UNIT, HOW, HERE = 1 << 30, os.environ.get("HUNGRY"), Path(os.environ["TEST_OUTPUT"])
NONE = 1 << 50
if HOW == "cap" and resource.getrlimit(resource.RLIMIT_DATA)[0] < 0:
    resource.setrlimit(resource.RLIMIT_DATA, (NONE, -1))
if HOW == "kill":
    memory._kill_counter = lambda: HERE / "memory.events"


def take(units, device):
    rank = str(dist.get_rank() if dist.is_initialized() else 0)
    if HOW == "kill" and units > 2:
        kills = int((HERE / "memory.events").read_text().split()[-1])
        (HERE / "memory.events").write_text(f"oom_kill {kills + 1}")
        os.kill(os.getpid(), signal.SIGKILL)
    if HOW in ("cap", "gpu") and os.environ.get("HUNGRY_RANK", rank) == rank:
        if os.environ.get("HUNGRY_IN") == "pieces" and units > 2:
            return [torch.empty(UNIT // 64, dtype=torch.uint8) for _ in range(64 * units)]
        return torch.empty(units * UNIT, dtype=torch.uint8, device=device)


class Hungry(Toy):
    def build_model(self, assets):
        if resource.getrlimit(resource.RLIMIT_DATA)[0] == NONE:
            cap = psutil.Process().memory_info().data + int(5.9 * UNIT)
            resource.setrlimit(resource.RLIMIT_DATA, (cap, -1))
        model = super().build_model(assets)
        if self.config.model.name != "torch":
            model.dropout = Dropout(self.config.model.dropout)
        device = "cuda" if HOW == "gpu" else "cpu"
        model.cycle = [model, take(2, device), take(1, device)]
        if os.environ.get("HUNGRY_IN") == "model":
            take(9, device)
        return model

    def optimizers(self, model):
        optimizer = torch.optim.Adam(model.parameters(), self.config.optim.lr)
        if os.environ.get("HUNGRY_IN") == "optimizer":
            optimizer.register_step_pre_hook(lambda *_: take(9, "cpu"))
        return optimizer

    def loss(self, model, batch):
        each = 9 if os.environ.get("HUNGRY_IN") == "example" else 1
        if self.updates >= 3:
            take(len(batch["x"]) * each, batch["x"].device)
        return super().loss(model, batch)

    def predict(self, model, batch):
        take(len(batch["x"]), batch["x"].device)
        return super().predict(model, batch)

    def score(self, data, predictions):
        if os.environ.get("HUNGRY_IN") == "scoring":
            take(9, "cpu")
        return super().score(data, predictions)

    def state_dict(self):
        if os.environ.get("HUNGRY_IN") == "saving" and self.updates:
            take(9, "cpu")
        return super().state_dict()
'''
SETTINGS = "task=hungry.py train.steps=6 train.eval_every=5 checkpoint.every=2"
JOB = f"submit {SETTINGS}"
AUTO = f"{JOB} train.micro_batches=auto --name run"
MICRO, EVAL = "train.micro_batches", "train.eval_batch_size"


@pytest.fixture(autouse=True)
def task_file(tmp_path):
    Path("hungry.py").write_text(HUNGRY)
    (tmp_path / "output/memory.events").write_text("oom 7\noom_kill 3")


def changes(name="run"):
    found = memory_changes(RunDir(folder(name)).folder)
    return [(each["step"], each["setting"], each["to"]) for each in found]


def assert_trained_as_uncapped(name="run"):
    raytrain(f"{JOB} --name uncapped")
    expected, found = results("uncapped"), results(name)
    assert list(curve(name)) == [1, 2, 3, 4, 5, 6]
    for key in ("train/loss", "train/grad_norm", "val/loss", "test/loss"):
        assert found[key] == pytest.approx(expected[key], rel=1e-5)


def test_under_a_cap_one_worker_finishes_in_its_process_with_the_uncapped_losses(store):
    result = raytrain(f"{AUTO} --json", tracked=True, HUNGRY="cap")
    assert changes() == [(2, MICRO, 2), (2, MICRO, 4), (5, EVAL, 4), (5, EVAL, 2)]
    assert "Restarting from step 2 with train.micro_batches=4, from 2." in result.err
    assert result.err.count("With 4 micro-batches the training is the same") == 1
    attempts = RunDir(folder("run")).attempts()
    assert {each.heartbeats()[0].pid for each in attempts} == {attempts[0].state().pid}
    assert_trained_as_uncapped()
    recorded = in_mlflow(store)
    assert (recorded.info.status, recorded.data.tags[MICRO]) == ("FINISHED", "auto:4")
    assert recorded.data.tags["raytrain.out_of_memory"].startswith(f"after step 2: {MICRO} 1→2; ")
    points = store.get_metric_history(recorded.info.run_id, "train/loss")
    assert sorted(each.step for each in points) == [1, 2, 3, 4, 5, 6]

    raytrain("resume run train.steps=8", HUNGRY="cap")
    run = RunDir(folder("run"))
    assert (len(changes()), run.settings()[MICRO], run.settings()[EVAL]) == (4, "auto:4", "2")
    for typed, kept in {"auto": "auto:4", "auto:1": "auto:1", "4": 4}.items():
        assert values(changed_task(run, {MICRO: typed}).config)[MICRO] == kept


def test_a_pass_that_fills_the_cap_with_small_tensors_leaves_room_for_the_next_attempt():
    raytrain(f"{AUTO} {EVAL}=2 train.batch_size=4", HUNGRY="cap", HUNGRY_IN="pieces")
    assert changes() == [(2, MICRO, 2)]


def test_it_says_why_the_training_will_not_be_the_same():
    line = f"{AUTO} {EVAL}=2 model.name=torch model.batch_norm=true"
    out = raytrain(line, HUNGRY="cap").out
    assert (
        "After step 2 the training is not what it would be with 1 micro-batch, because the model "
        "draws from torch's generator and has BatchNorm (norm)."
    ) in out
    assert "training is the same" not in out


def test_on_a_gpu_the_failed_attempts_tensors_are_freed(machine):
    gpu = machine(1, cap=int(5.9 * 2**30))
    assert "CUDA out of memory" in gpu.raytrain(f"{AUTO} {EVAL}=4", HUNGRY="gpu").out
    assert changes() == [(2, MICRO, 2), (2, MICRO, 4), (5, EVAL, 2)]
    assert_trained_as_uncapped()


@pytest.mark.parametrize(("rank", "strategy"), [("0", "ddp"), ("1", "fsdp")])
def test_under_torchrun_all_ranks_restart_when_one_is_out_of_memory(rank, strategy):
    line = f"{AUTO} {EVAL}=4 train.strategy={strategy}"
    command = raytrain(line, ranks=2, HUNGRY="cap", HUNGRY_RANK=rank)
    assert changes() == [(2, MICRO, 4), (5, EVAL, 2)]
    assert "Traceback" not in command.err
    assert_trained_as_uncapped()


def test_under_torchrun_a_killed_rank_leaves_the_new_number_for_a_resume():
    line = f"{AUTO} {EVAL}=2 train.batch_size=5"  # only rank 0, the command, gets three examples
    raytrain(line, ranks=2, status=-9, HUNGRY="kill")
    saved = saved_steps("run")[-1]  # the kill may come before step 2 is written in the background
    assert "killed by the kernel" in raytrain("resume run", ranks=2, HUNGRY="kill").out
    assert changes() == [(saved, MICRO, 4)]


def test_the_command_outlives_one_worker_that_the_kernel_kills():
    out = raytrain(f"{AUTO} {EVAL}=4 {MICRO}=auto:2 train.restarts=0", HUNGRY="kill").out
    assert "Rank 0 ran out of memory while validating near step 5: killed by the kernel." in out
    assert [each[1:] for each in changes()] == [(MICRO, 4), (EVAL, 2)]
    assert_trained_as_uncapped()


@pytest.mark.ray
def test_rays_workers_restart_with_more_micro_batches():
    raytrain(f"{AUTO} {EVAL}=2 --workers 2", HUNGRY="cap")
    assert [each[1:] for each in changes()] == [(MICRO, 4)]
    assert_trained_as_uncapped()


@pytest.mark.ray
def test_each_trial_of_a_search_finds_its_own_number():
    line = f"tune {SETTINGS} {MICRO}=auto:1 {EVAL}=2 train.batch_size=grid:4,2 --parallel 1"
    trials = raytrain(f"{line} --name s --json", HUNGRY="cap").json["trials"]
    found = {
        int(each["params"]["train.batch_size"]): RunDir(folder(each["run"])).settings()[MICRO]
        for each in trials
        if each["status"] == "finished"
    }
    assert found == {4: "auto:2", 2: "auto:1"}


@pytest.mark.parametrize(
    ("stage", "cause", "setting"),
    [
        ("model", "building or loading the model", "train.strategy=fsdp"),
        ("optimizer", "the optimizer's state", "train.strategy=fsdp"),
        ("saving", "saving a checkpoint", "train.strategy=fsdp"),
        ("scoring", "scoring a whole split", "data.val"),
        ("example", "has one example", "train.activation_checkpointing=true"),
    ],
)
def test_where_more_micro_batches_cannot_help_it_names_what_would(stage, cause, setting):
    line = f"{AUTO} {EVAL}=2 {MICRO}=auto:4"
    err = raytrain(line, status=1, HUNGRY="cap", HUNGRY_IN=stage).err
    assert cause in err
    assert setting in err.partition("cannot help")[2]
    assert [each[2] for each in changes()] == ([8] if stage == "example" else [])
    assert "Traceback" not in err


def test_without_auto_it_ends_and_names_the_next_number():
    err = raytrain(f"{JOB} --name run", status=1, HUNGRY="cap").err
    assert f"Resume with {MICRO}=2" in err
    assert f"{MICRO}=auto" in err
    assert (len(RunDir(folder("run")).attempts()), changes()) == (1, [])


def shortage(stage, workers=1, **settings):
    given = {key.replace("__", "."): value for key, value in settings.items()}
    plan = plan_run(registry.configure({"task": "toy", **given}), Resources(workers), Quiet)
    return Shortage(plan, workers, RunResult("failed", short_in=stage))


def test_the_number_doubles_to_a_multiple_of_the_workers_and_ends_at_one_example_each():
    found = [
        shortage("step", 3, train__micro_batches=f"auto:{n}", train__batch_size=20).change
        for n in (1, 3, 4, 12, 20)
    ]
    assert [each and each.new for each in found] == [3, 6, 9, 20, None]
    assert shortage("step", train__batch_size=999, train__micro_batches=50).change is None
    assert shortage("evaluation", train__eval_batch_size=999).change.new == 5
    assert "one example at a time" in shortage("evaluation", train__eval_batch_size=1).remedy()


def test_a_remedy_leaves_out_what_the_run_has_or_cannot_use():
    assert "train.precision=bf16" in shortage("example").remedy()
    assert "train.precision" not in shortage("example", train__precision="bf16").remedy()
    assert "train.ema=0" in shortage("optimizer", train__ema=0.5).remedy()
    assert "checkpointing" not in shortage("optimizer").remedy()
    rounds = {"task": "federated", "federated__sampled": 4}
    assert shortage("step", train__micro_batches=3, **rounds).change.new == 4
    assert "fsdp" not in shortage("step", train__micro_batches=4, **rounds).remedy()


@pytest.mark.parametrize(
    ("typed", "recorded"), [("auto", "auto:3"), ("AUTO:5", "auto:5"), ("none", 3), ("2", 2)]
)
def test_the_setting_is_a_number_to_a_task_and_keeps_auto_in_the_config(typed, recorded):
    config = shortage("step", 3, train__micro_batches=typed).plan.task.config
    assert json.loads(config.model_dump_json())["train"]["micro_batches"] == recorded
    assert config.train.micro_batches == int(str(recorded).removeprefix("auto:"))


@pytest.mark.parametrize("typed", ["auto:0", "auto:", "auto:-1", "auto:x", "0", "automatic"])
def test_other_words_are_refused(typed):
    with pytest.raises(UsageError, match=rf"^{MICRO}='{typed}': expected [^\n]*$"):
        registry.configure({"task": "toy", MICRO: typed})


def test_a_death_is_put_down_to_memory_only_where_that_can_be_told():
    beats = {n: Heartbeat(n, 1, "training", 7, oom_kills={f"node {n}": 2}) for n in range(2)}

    def result(told, counts):
        ended = LaunchResult([Heartbeat(0, 1, outcome="lost")], {1: told}, complete=True)
        return classify_exit(beats, ended, 2, lambda: counts)

    assert result("died", {"node 0": 2, "node 1": 3}).short_in == "step"
    assert result("died", {"node 0": 3, "node 1": 2}).short_in is None
    assert result("died", {}).short_in is None
    assert "killed by Ray" in result("OutOfMemoryError: 1 worker(s) were killed", {}).reason
    everything = LaunchResult(error="Ray failed: OutOfMemoryError: 7 worker(s) were killed")
    assert classify_exit(beats, everything, 2).short_in == "step"


def test_this_machines_count_of_kills_is_found():
    needs(sys.platform == "linux", "Linux")
    assert len(counts := memory.oom_kills()) == 1
    assert counts.keys() == memory.oom_kills().keys()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (torch.distributed.DistBackendError("NCCL error\nCuda failure 2 'out of memory'"), True),
        (RuntimeError("std::bad_alloc"), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (RuntimeError("could not create a primitive descriptor for a convolution"), False),
        (KeyError("CUDA out of memory"), False),
    ],
)
def test_each_librarys_words_for_it_are_known_also_as_a_cause(error, expected):
    wrapper = ValueError("it failed")
    wrapper.__cause__ = error
    assert out_of_memory(error) == out_of_memory(wrapper) == expected
