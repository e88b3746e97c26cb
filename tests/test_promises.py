"""The four promises, for every task. A new task joins by adding a file to cases/."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from harness import (
    assert_same_bits,
    curve,
    predictions,
    raytrain,
    reach,
    results,
    saved_steps,
    start,
    weights,
)

from raytrain import registry


@dataclass(frozen=True)
class Case:
    task: str
    settings: str
    """A small job with dropout on, and with few test examples."""
    no_dropout: str
    learns: str
    """Settings with which the validation loss must fall by half."""


CASES = {
    path.stem: Case(**yaml.safe_load(path.read_text()))
    for path in sorted(Path(__file__).with_name("cases").glob("*.yaml"))
}
COMMON = "train.log_every=1 train.threads=1 train.eval_every=8 train.eval_batch_size=3"


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def job(case):
    return f"submit task={case.task} {COMMON} {case.settings}"


def assert_same_training(one, other, tolerance):
    ours, theirs = results(one), results(other)
    assert ours.keys() == theirs.keys()
    for key, points in ours.items():
        assert theirs[key] == pytest.approx(points, abs=tolerance), key
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance * 100, rtol=0)


def test_every_task_is_held_to_the_promises():
    assert set(registry.names()) <= {case.task for case in CASES.values()}


def test_the_task_learns(job, case):
    raytrain(f"{job} {case.learns} train.eval_every=2 --name run")
    losses = list(curve("run", "val/loss").values())
    assert min(losses) < losses[0] / 2


def test_1_the_worker_count_changes_nothing(job):
    for ranks in (1, 2, 3):
        raytrain(f"{job} train.micro_batches=3 train.steps=30 --name on{ranks}", ranks=ranks)
    assert list(curve("on1")) == list(range(1, 31))
    assert curve("on2") == pytest.approx(curve("on1"), abs=1e-4)
    assert curve("on3") == pytest.approx(curve("on1"), abs=1e-4)


def test_1_nor_anything_else_in_float64_with_idle_workers(job):
    for ranks in (1, 3):
        line = f"{job} train.precision=fp64 train.batch_size=2 train.micro_batches=2 train.steps=16"
        raytrain(f"{line} --name on{ranks}", ranks=ranks)
    assert_same_training("on1", "on3", 1e-9)


def test_1_without_dropout_the_slicing_changes_nothing(job, case):
    line = f"{job} {case.no_dropout} train.precision=fp64 train.steps=12"
    raytrain(f"{line} --name whole")
    raytrain(f"{line} train.micro_batches=5 --name sliced", ranks=2)
    assert_same_training("whole", "sliced", 1e-9)


def test_2_and_4_a_crash_changes_nothing_and_the_record_is_true(job, store):
    line = f"{job} train.steps=60 checkpoint.every=7 optim.schedule=cosine"
    raytrain(f"{line} --name unbroken", ranks=3)
    command = start(f"{line} --name broken", ranks=3, tracked=True, TOY_SLEEP=0.02)
    reach(command, "broken", 18)
    for process in command.processes:
        os.kill(process.pid, signal.SIGKILL)
    command.wait().expect(-signal.SIGKILL)
    assert 0 < saved_steps("broken")[-1] < 60

    summary = raytrain("resume broken --json", ranks=3, tracked=True).json
    assert_same_bits("unbroken", "broken")
    experiment = store.get_experiment_by_name(summary["task"]).experiment_id
    [run] = store.search_runs([experiment], "attributes.run_name = 'broken'")
    assert (run.info.run_id, run.info.status) == (summary["mlflow_run_id"], "FINISHED")
    for key, points in results("unbroken").items():
        history = store.get_metric_history(run.info.run_id, key)
        assert sorted((point.step, point.value) for point in history) == sorted(points.items())


def test_3_each_example_is_scored_once(job):
    summaries = {}
    for ranks in (1, 3):
        line = f"{job} train.precision=fp64 train.micro_batches=3 train.steps=4"
        summaries[ranks] = raytrain(f"{line} --name on{ranks} --json", ranks=ranks).json
    assert summaries[3]["examples"]["test"] % 3, "the shards should be uneven"
    assert len(predictions("on3")) == summaries[3]["examples"]["test"]
    for ours, theirs in zip(predictions("on3"), predictions("on1"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-9)
    assert summaries[3]["metrics"] == pytest.approx(summaries[1]["metrics"], abs=1e-9)
    assert all(
        len(points) == 1 for key, points in results("on3").items() if key.startswith("test/")
    )
