"""Whole searches, in Ray Tune. Each command starts its own private Ray."""

import csv
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from harness import (
    curve,
    folder,
    heartbeat,
    raytrain,
    refused,
    results,
    start,
    strays,
    suspended,
    until,
    weights,
)
from safetensors.torch import load_file

from raytrain.runs.run import RunDir

pytestmark = pytest.mark.ray
TUNE = "tune task=toy --name s --json"


def attempts(name):
    return len(list(folder(name).glob("attempts/[0-9]*")))


def freeze_at(command, name, step):
    """Suspend a trial's actor, so that the trial cannot finish before what comes next."""
    command.wait_for(lambda: max(curve(name), default=0) >= step)
    pid = RunDir(folder(name)).state().pid
    os.kill(pid, signal.SIGSTOP)
    return pid


def frozen_at(command, name, step):
    """Wait until a trial's actor has suspended itself there."""
    command.wait_for(lambda: max(curve(name), default=0) >= step)
    pid = RunDir(folder(name)).state().pid
    command.wait_for(lambda: suspended(pid))
    return pid


def test_a_search_outlives_a_ray_that_does_not_start():
    command = start(f"{TUNE} train.steps=7 optim.lr=grid:0.01,0.02 --parallel 1")

    def hosts():
        with suppress(psutil.NoSuchProcess):  # a short-lived helper may end while it is asked
            return [each for each in strays() if each.ppid() == command.pid and each.children()]

    [host] = command.wait_for(hosts)
    host.kill()  # as Ray ends it, after 30 s without a raylet
    result = command.wait().expect(0)
    assert "Ray ended unexpectedly. Starting it again." in result.err
    assert [each["status"] for each in result.json["trials"]] == ["finished"] * 2


def finished():
    states = folder("").glob("s-*/attempts/*/status.json")
    return {
        path.parents[2].name
        for path in states
        if json.loads(path.read_text())["status"] == "finished"
    }


def test_a_killed_search_goes_on_and_only_its_winner_is_tested(store, tmp_path):
    line = f"{TUNE} optim.lr=grid:1e-4,1e30,1e-3,3e-2,2e-4,1e-2 train.epochs=6 --parallel 1"
    for mark in ("0.001-9", "0.03-16"):
        (tmp_path / mark).touch()
    command = start(line, tracked=True, TOY_FREEZE=tmp_path)
    os.kill(frozen_at(command, "s-003", 9), signal.SIGKILL)
    frozen_at(command, "s-004", 16)
    os.kill(command.pid, signal.SIGKILL)
    command.wait().expect(-signal.SIGKILL)
    until(lambda: not strays())
    assert finished() == {"s-001", "s-003"}
    refused("resume s optim.lr=1", "only --trials and --time", tracked=True)

    summary = raytrain("resume s --json", tracked=True).json
    trials, best = summary["trials"], summary["best"]
    assert [each["status"] for each in trials] == ["finished", "failed", *["finished"] * 4]
    assert "not finite" in trials[1]["reason"]
    assert [attempts(f"s-00{n}") for n in (1, 3)] == [1, 2], "s-003 lost its actor once"
    assert "Resuming from the checkpoint of step" in raytrain("logs s-004").out
    scored = [each for each in trials if each["status"] == "finished"]
    assert (
        best["run"] == min(scored, key=lambda each: each["metrics"]["val/loss"])["run"] == "s-004"
    )
    assert [each["run"] for each in trials if "test/loss" in each["metrics"]] == [best["run"]]

    assert "test/loss" in raytrain("logs s").out.splitlines()[-2]

    again = raytrain(f"submit --config {best['config']} --name again --json").json
    assert again["metrics"] == best["metrics"]
    assert results("again") == results(best["run"])
    raytrain("submit task=toy train.init_from=s train.steps=1 --name next")
    assert raytrain("logs next").out.count("s-004/checkpoints") == 1

    parent = store.get_run(summary["mlflow_run_id"])
    nested = store.search_runs(
        [parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'"
    )
    statuses = {run.info.run_name: run.info.status for run in nested}
    assert statuses == {each["run"]: each["status"].upper() for each in trials}
    assert len(store.search_runs([parent.info.experiment_id])) == 7
    assert (parent.info.status, parent.data.tags["search.winner"]) == ("FINISHED", "s-004")
    assert parent.data.metrics["search/best"] == best["metrics"]["val/loss"]
    assert parent.data.params["optim.lr"].startswith("grid(0.0001, 1e+30")
    artifacts = {each.path for each in store.list_artifacts(parent.info.run_id)}
    assert {"best.yaml", "leaderboard.table.json", "progress.png", "settings.png"} <= artifacts
    with (folder("s") / "reports/leaderboard.csv").open() as file:
        order = [row["run"] for row in csv.DictReader(file)]
    assert (order[0], order[-1]) == ("s-004", "s-002")

    raytrain("clean s --yes")
    assert sorted(path.name for path in folder("").iterdir()) == ["again", "next"]


def test_asha_stops_a_weak_trial_of_two_workers_and_nothing_is_left():
    line = f"{TUNE} optim.lr=grid:2e-2,1e-6 --scheduler asha --workers 2 --test-all --parallel 1"
    summary = raytrain(line).json
    assert not strays()
    strong, weak = summary["trials"]
    assert (strong["status"], strong["steps"], summary["best"]["run"]) == ("finished", 70, "s-001")
    assert (weak["status"], weak["steps"], weak["reason"]) == ("stopped", 7, "Stopped by ASHA.")
    assert heartbeat("s-002", 1)["outcome"] == "stopped"
    assert ("test/loss" in strong["metrics"], "test/loss" in weak["metrics"]) == (True, False)


def test_under_pbt_the_weak_trial_goes_on_from_the_strong_one_through_a_stop(store):
    line = f"{TUNE} optim.lr=grid:1e-2,1e-8 train.epochs=4 checkpoint.keep=9 --scheduler pbt"
    command = start(f"{line} --interval 2 --parallel 1", tracked=True, TOY_SLEEP=0.1)
    actor, stop = freeze_at(command, "s-002", 15), start("stop s --json")
    until((folder("s") / "attempts/0001/stop").exists)
    os.kill(actor, signal.SIGCONT)
    assert stop.wait().expect(0).json["status"] == "stopped"
    assert "raytrain resume s" in command.wait().expect(0).err
    assert 15 <= max(curve("s-002")) < 28
    summary = raytrain("resume s --json", tracked=True).json

    taken = load_file(folder("s-002") / "adopted/step-00000014/model.safetensors")
    torch.testing.assert_close(taken, weights("s-001", 14), atol=0, rtol=0)
    assert curve("s-002")[15] == curve("s-001")[15]
    assert curve("s-002")[14] != curve("s-001")[14]
    rate = summary["trials"][1]["params"]["optim.lr"]
    assert curve("s-002", "train/lr") == {n: 1e-8 if n <= 14 else rate for n in range(1, 29)}
    assert curve("s-002", "setting/optim.lr") == {0: 1e-8, 14: rate}
    assert rate == 1e-2
    # With the donor's optimiser state and rate, it takes the donor's very steps.
    torch.testing.assert_close(weights("s-002"), weights("s-001"), atol=0, rtol=0)
    logged = store.get_run(raytrain("show s-002 --json").json["mlflow_run_id"]).data
    assert (logged.tags["optim.lr"], logged.metrics["train/lr"]) == ("0.01", 0.01)

    raytrain("rerun s-002 --name replay")
    assert curve("replay") == curve("s-001")
    torch.testing.assert_close(weights("replay"), weights("s-002"), atol=0, rtol=0)
    raytrain("fork s-002 --step 7 train.steps=14 --name before")  # with its own rate of the time
    torch.testing.assert_close(weights("before"), weights("s-002", 14), atol=0, rtol=0)


def test_when_all_trials_fail_it_says_why_and_a_resume_tries_them_again():
    line = f"{TUNE} model.width=grid:4,8 train.epochs=2 --seeds 2 --test-all --parallel 1"
    result = raytrain(line, status=1, TOY_FAULT="bug:0:3")
    assert "Every trial failed" in result.err
    assert "4 trials: Rank 0 failed after step 2" in result.err
    assert "the toy's own bug" in result.err
    assert (result.json["status"], result.json["best"]) == ("failed", None)

    summary = raytrain("resume s --json").json
    tests = [each["metrics"]["test/loss"] for each in summary["trials"]]
    assert len(set(tests)) == 4
    scores = [each["score"] for each in summary["trials"]]
    means = {1: sum(scores[:2]) / 2, 2: sum(scores[2:]) / 2}
    point = min(means, key=means.get)
    assert summary["best"]["runs"] == [f"s-00{point}-s0", f"s-00{point}-s1"]
    assert summary["best"]["score"] == pytest.approx(means[point])
    assert "has finished" in raytrain("resume s").out
    raytrain("compare s -o table.json")
    groups = json.loads(Path("table.json").read_text())
    assert [each["settings"] for each in groups] == [{"model.width": "4"}, {"model.width": "8"}]
    assert groups[0]["metrics"]["test/loss"]["mean"] == pytest.approx(sum(tests[:2]) / 2)
