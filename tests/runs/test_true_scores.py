"""The folder, the summary and MLflow describe the weights that are kept."""

import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from harness import curve, folder, heartbeat, raytrain, reach, records, start, until
from record_kit import (
    JOB,
    SCORES,
    edit,
    evaluated,
    in_mlflow,
    kill,
    kill_after,
    latest_points,
    mine,
)

from raytrain.tracking.store import connect, full_uri

NOISY = "optim.lr=0.15 train.eval_every=2 checkpoint.every=99 checkpoint.keep=1"
"""Many validations are no new best and so save nothing, until they are made again otherwise."""


def assert_true(client, name="run"):
    summary = raytrain(f"show {name} --json").json
    metrics, best, steps = summary["metrics"], summary["best_step"], summary["steps"]
    mean = "val_averaged" if summary["averaged_steps"] else "val"
    if best is not None:
        for split in ("val", "test") if summary["status"] == "finished" else ("val",):
            for key, value in evaluated(name, split).items():
                assert metrics[key.replace("val/", f"{mean}/")] == value, key
    for step in set(summary["checkpoints"]) & curve(name, "val/loss").keys() - {best}:
        scores = evaluated(f"{name} --checkpoint {step}", "val")
        assert curve(name, "val/loss")[step] == scores["val/loss"]
    run = in_mlflow(client, name)
    status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[summary["status"]]
    assert (run.info.status, run.data.tags["best_step"]) == (status, str(best).lower())
    for key in {key for record in records(name) for key in record if "/" in key}:
        points = curve(name, key)
        assert points.items() <= latest_points(client, run, key).items(), key
        if status == "FINISHED" and (key in metrics or not key.startswith("val_averaged/")):
            assert max(points) <= steps
            assert run.data.metrics[key] == points[max(points)], key
    return summary, run


def test_steps_that_are_made_again_otherwise_replace_their_records(store):
    line = f"{JOB} train.eval_every=5 checkpoint.every=99"
    kill(kill_after(f"{line} --name run", 8))
    shutil.copytree(folder("run") / "checkpoints", "early")
    kill(kill_after("resume run", 29))
    raytrain("sync run")
    shutil.rmtree(folder("run") / "checkpoints")  # as if the saves since had been cut short
    shutil.copytree("early", folder("run") / "checkpoints")
    before = curve("run", "val/loss")
    raytrain("resume run train.micro_batches=2", tracked=True)
    assert_true(store)
    assert list(curve("run")) == list(range(1, 31))
    assert all(curve("run", "val/loss")[step] != before[step] for step in (10, 15, 20, 25))

    sizes = len(store.get_metric_history(in_mlflow(store).info.run_id, "val/loss"))
    raytrain("sync run")
    assert len(store.get_metric_history(in_mlflow(store).info.run_id, "val/loss")) == sizes


@pytest.mark.parametrize(("first", "then"), [(1, 2), (2, 1)])
def test_another_mean_after_a_kill_in_the_test(store, first, then):
    raytrain(f"{JOB} checkpoint.average={first} --name run", tracked=True)
    edit(folder("run") / "attempts/0001/status.json", status="failed")
    raytrain(f"resume run checkpoint.average={then}", tracked=True)
    summary, run = assert_true(store)
    assert ("val_averaged/loss" in summary["metrics"]) == (then == 2)
    assert (folder("run") / "checkpoints/mean").exists() == (then == 2)
    assert math.isnan(run.data.metrics["val_averaged/loss"]) == (then == 1)


def test_a_run_that_ends_before_its_lost_steps_keeps_nothing_of_them(store):
    line = f"{JOB} train.steps=99 optim.lr=0.3 train.eval_every=2 checkpoint.every=999"
    raytrain(f"{line} train.patience=1 --name short")
    kill(kill_after(f"{line} --name run", 60))
    raytrain("sync run")
    for name in ("checkpoints", "progress.json"):
        shutil.move(folder("run") / name, name)
        (folder("short") / name).rename(folder("run") / name)
    raytrain("resume run train.patience=1", tracked=True)
    summary, _ = assert_true(store)
    assert summary["steps"] < 60


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_accidents_leaves_a_true_record(seed, store, home, monkeypatch):
    draws, steps, line = random.Random(seed), 0, f"{JOB} {NOISY} --name run"
    for number, ending in enumerate([*draws.choices(["kill", "kill", "stop", "finish"], k=3), ""]):
        steps += draws.randint(3, 14)
        changes = [
            f"train.micro_batches={draws.randint(1, 3)}",
            f"checkpoint.average={draws.randint(1, 2)}",
            f"train.eval_every={draws.choice([1, 2, 3])}",
        ]
        line += f" {' '.join(draws.sample(changes, draws.randint(1, 3)))}"
        if ending == "kill":
            command = start(f"{line} train.steps=99", TOY_FAULT=f"hang:0:{steps + 1}")
            command.wait_for(lambda at=steps: heartbeat("run").get("step") == at and running())
            kill(command)
        elif ending == "stop":
            command = start(f"{line} train.steps=99", TOY_FAULT=f"await_stop:0:{steps}")
            command.wait_for(lambda at=steps: heartbeat("run").get("step") == at - 1 and running())
            raytrain("stop run")
            command.wait().expect(0)
        else:
            raytrain(f"{line} train.steps={steps}")
        if draws.random() < 0.4:
            home = home.rename(home.with_name(f"moved {number}"))
            monkeypatch.setenv("RAYTRAIN_HOME", str(home))
        raytrain(draws.choice(["sync", "sync run"]))
        assert_true(connect(full_uri(None)))
        line = "resume run"


def running():
    last = sorted(folder("run").glob("attempts/[0-9]*/status.json"))[-1]
    return json.loads(last.read_text())["status"] == "running"


def test_a_score_that_is_not_finite_is_named_everywhere(store):
    line = mine((SCORES, f'{SCORES} | {{"f1": float("nan"), "odds": -float("inf")}}'))
    result = raytrain(f"{line} --name run --json", tracked=True)
    assert result.err.count("val/f1 is nan") == result.err.count("test/odds is -inf") == 1
    named = {"val/f1": "nan", "val/odds": "-inf", "test/f1": "nan", "test/odds": "-inf"}
    assert result.json["not_finite"] == named
    assert ["f1", "nan", "nan"] in [each.split() for each in raytrain("show run").out.splitlines()]
    assert ["f1", "nan"] in [each.split() for each in raytrain("evaluate run").out.splitlines()]
    compared = raytrain("compare run --metric f1")
    assert compared.out.split()[-2:] == ["nan", "nan"]
    assert "run: test/f1 is nan" in compared.err
    assert math.isnan(in_mlflow(store).data.metrics["test/f1"])
    raytrain("sync run")
    assert len(store.get_metric_history(result.json["mlflow_run_id"], "test/odds")) == 1


@pytest.mark.ray
def test_and_so_in_a_search():
    line = mine((SCORES, f'{SCORES} | {{"f1": float("nan")}}')).replace("submit", "tune")
    assert "val/f1 is nan" in raytrain(f"{line} --trials 1 --name s").out
    assert raytrain("show s --json").json["not_finite"] == {"val/f1": "nan", "test/f1": "nan"}
    assert ["f1", "nan", "nan"] in [each.split() for each in raytrain("show s").out.splitlines()]


def test_mended_code_scores_the_kept_checkpoints_again(store):
    raytrain(f"{mine()} train.steps=40 --name run", tracked=True)
    before = curve("run", "val/loss")
    mine(("nn.ReLU", "nn.Tanh"))
    raytrain("resume run task=mine.py train.steps=41", ranks=2, tracked=True)
    assert_true(store)
    assert curve("run", "val/loss")[40] != before[40]


def rows(*names):
    return [
        (row["runs"], row["settings"]) for row in raytrain(f"compare {' '.join(names)} --json").json
    ]


def test_other_code_is_no_other_seed():
    raytrain(f"{mine()} --name a")
    raytrain(f"{mine(more='# only a comment')} seed=1 --name b")
    raytrain(f"{mine()} seed=2 train.steps=6 --name mended")
    raytrain(f"{mine(('nn.ReLU', 'nn.Tanh'))} seed=3 --name c")
    raytrain("resume mended task=mine.py train.steps=12")
    (relu, old), (tanh, new), (_, both) = rows("a", "b", "c", "mended")
    assert (relu, tanh) == (["a", "b"], ["c"])
    assert both["code"] == f"{old['code']}→{new['code']}"
    assert "code" in raytrain("compare a c").out.split()


def test_nor_is_an_edited_package_that_the_task_imports():
    Path("library").mkdir()
    path = f"import sys\nsys.path.append({str(Path('library').absolute())!r})\nimport ours"
    line = mine(("nn.ReLU()", "ours.Activation()"), more=path)
    for seed, kind in enumerate(("ReLU", "Sigmoid")):
        Path("library/ours.py").write_text(f"from torch.nn import {kind} as Activation")
        raytrain(f"{line} seed={seed} --name run{seed}")
    assert len(rows("run0", "run1")) == 2


def test_stop_says_why_a_suspended_run_does_not_answer():
    command = start(f"{JOB} train.steps=9999 --name run", TOY_SLEEP=0.01)
    reach(command, "run", 2)
    os.kill(command.pid, signal.SIGSTOP)
    stop = start("stop run")
    try:
        until(lambda: f"kill -CONT {command.pid}" in stop.text("out"), 30)
    finally:
        os.kill(command.pid, signal.SIGCONT)
    assert "run stopped" in stop.wait().expect(0).out
    command.wait().expect(0)
