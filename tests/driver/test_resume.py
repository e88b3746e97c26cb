"""Stopping, resuming and extending."""

import os
import signal

import pytest
from harness import (
    assert_same_bits,
    checkpoint,
    curve,
    folder,
    heartbeat,
    raytrain,
    reach,
    refused,
    results,
    saved_steps,
    start,
    until,
)

JOB = "submit task=toy train.steps=60 optim.schedule=cosine optim.warmup=5"
SLOW = {"TOY_SLEEP": 0.03}


def test_stopped_on_2_resumed_on_3_and_finished_on_1(tmp_path):
    line = f"{JOB} train.micro_batches=3"
    raytrain(f"{line} --name unbroken", TOY_SEEN=tmp_path / "unbroken")
    seen = {"TOY_SEEN": tmp_path / "moved"}
    for arguments, ranks, step in ((f"{line} --name moved", 2, 9), ("resume moved", 3, 30)):
        command = start(arguments, ranks=ranks, TOY_FAULT=f"await_stop:0:{step + 1}", **seen)
        reach(command, "moved", step)
        assert raytrain("stop moved --json").json["status"] == "stopped"
        assert "raytrain resume moved" in command.wait().expect(0).out
        assert saved_steps("moved")[-1] == max(curve("moved")) < 60
    raytrain("resume moved --workers 1", **seen)

    def passes(name):
        lines = (tmp_path / name).read_text().splitlines()
        # An epoch's last batch has two examples, so a third rank repeats one with no weight.
        return sorted(line for line in lines if int(line.split()[0]) % 7), set(lines)

    assert passes("moved") == passes("unbroken")
    for key, points in results("unbroken").items():
        assert results("moved")[key] == pytest.approx(points, abs=1e-4)


@pytest.mark.parametrize(
    ("number", "status", "reason"),
    [
        (signal.SIGINT, 130, "Ctrl-C"),
        (signal.SIGTERM, 143, "SIGTERM"),
        (signal.SIGHUP, 143, "a closed terminal"),
        (signal.SIGUSR1, 143, "a preemption notice"),
    ],
)
def test_a_signal_saves_the_last_finished_step(number, status, reason):
    line = f"{JOB} train.precision=fp16 train.log_every=4"
    raytrain(f"{line} --name unbroken")
    command = start(f"{line} --name run --json", TOY_FAULT="await_stop:0:9")
    reach(command, "run", 8)
    os.kill(command.pid, number)
    result = command.wait().expect(status)
    assert (result.json["status"], result.json["reason"]) == ("stopped", f"Stopped by {reason}.")
    assert result.json["steps"] == saved_steps("run")[-1] == heartbeat("run")["step"]
    assert "raytrain resume run" in result.err
    raytrain("resume run")
    assert_same_bits("unbroken", "run")


@pytest.mark.parametrize(("phase", "sizes"), [("validating", "50,300,2"), ("testing", "50,2,300")])
def test_a_stop_does_not_wait_for_an_evaluation_and_loses_none(phase, sizes):
    line = f"{JOB} train.steps=20 train.eval_every=10 data.sizes={sizes} train.eval_batch_size=1"
    raytrain(f"{line} --name unbroken", ranks=2)
    command = start(f"{line} --name run", ranks=2, TOY_EVAL_SLEEP=0.08)
    command.wait_for(lambda: heartbeat("run").get("phase") == phase)
    os.kill(command.processes[1].pid, signal.SIGTERM)  # any rank may be the one that is told
    command.wait().expect(0)
    assert not curve("run", "val/loss" if phase == "validating" else "test/loss")
    raytrain("resume run", ranks=2)
    assert_same_bits("unbroken", "run")


def test_a_second_ctrl_c_leaves_at_once():
    command = start(f"{JOB} checkpoint.every=2 --name run", TOY_FAULT="hang:0:6")
    reach(command, "run", 5)
    command.wait_for(lambda: 4 in saved_steps("run"))
    os.kill(command.pid, signal.SIGINT)
    command.wait_for(lambda: "Ctrl-C again" in command.text("out"))
    os.kill(command.pid, signal.SIGINT)
    assert "raytrain resume run" in command.wait().expect(130).out
    assert raytrain("show run --json").json["status"] == "stopped"
    assert "checkpoint of step 4" in raytrain("resume run").out


def test_an_extended_run_is_the_longer_run_with_the_first_horizon():
    line = f"{JOB} train.log_every=4 train.patience=50"
    raytrain(f"{line} optim.horizon=23 --name long")
    raytrain(f"{line} train.steps=23 --name run")
    before = curve("run", "train/lr")
    assert "To extend it" in raytrain("resume run").out
    result = raytrain("resume run train.steps=60 --json")
    assert "schedule ends at step 23" in result.err
    assert before.items() <= curve("run", "train/lr").items()
    assert curve("long").items() <= curve("run").items()
    assert result.json["metrics"]["test/loss"] == curve("run", "test/loss")[60]
    file = "model.safetensors"
    assert (checkpoint("run") / file).read_bytes() == (checkpoint("long") / file).read_bytes()

    raytrain(f"submit --config {folder('run')}/config.yaml --name again")
    assert_same_bits("long", "again")
    assert raytrain("resume run train.epochs=10 --json").json["steps"] == 70


def test_a_run_that_stopped_early_goes_on_with_more_patience():
    line = "submit task=toy optim.lr=0.5 train.steps=80 train.eval_every=2 train.patience=2"
    assert raytrain(f"{line} --name run --json").json["steps"] < 80
    assert "train.patience" in raytrain("resume run train.steps=90").out
    assert raytrain("resume run train.patience=0 --json").json["steps"] == 80


def test_what_would_change_the_past_is_refused_by_name(tmp_path):
    data = tmp_path / "data"
    data.write_text("one")
    raytrain(f"{JOB} train.steps=10 data.path={data} --name run")
    config = (folder("run") / "config.yaml").read_text()
    for key in ("seed=1", "optim.lr=1", "train.batch_size=3", "model.width=8", "task=vqa"):
        refused(f"resume run train.steps=20 {key}", key.partition("=")[0], "change")
    refused("resume run train.steps=5", "train.steps", "10 have been taken")
    refused("resume run train.stpes=5", "Did you mean train.steps?")
    data.write_text("two")
    refused("resume run train.steps=20", "data.path", "has changed")
    assert (folder("run") / "config.yaml").read_text() == config

    (tmp_path / "moved").write_text("one")
    raytrain(f"resume run train.steps=20 optim.lr=2e-2 data.path={tmp_path}/moved")


def test_a_resume_keeps_the_micro_batches_and_warns_of_idle_workers():
    raytrain(f"{JOB} train.steps=4 --name run")
    out = raytrain("resume run train.steps=8", ranks=2).out
    assert "Only 1 of 2 workers" in out
    assert "train.micro_batches=2" in out
    assert "Only" not in raytrain("resume run train.steps=9 train.micro_batches=2", ranks=2).out


def test_two_commands_cannot_write_one_run():
    raytrain(f"{JOB} train.steps=4 --name run")
    commands = [start("resume run train.steps=9999", **SLOW) for _ in range(4)]
    until(lambda: sum(command.statuses() == [None] for command in commands) <= 1)
    reach(next(each for each in commands if each.statuses() == [None]), "run", 8)
    refused("resume run", "run is running", "raytrain stop run")
    refused(f"{JOB} --name run", "exists")
    raytrain("stop run")
    assert sorted(command.wait().status for command in commands) == [0, 2, 2, 2]
    assert list(curve("run")) == list(range(1, saved_steps("run")[-1] + 1))


def test_of_simultaneous_submits_with_one_name_one_runs():
    commands = [start(f"{JOB} --name run") for _ in range(3)]
    assert sorted(command.wait().status for command in commands) == [0, 2, 2]


def test_a_superseded_attempt_stops_writing():
    command = start(f"{JOB} train.steps=9999 --name run", **SLOW)
    reach(command, "run", 3)
    os.kill(command.pid, signal.SIGSTOP)
    (folder("run") / "attempts/0002").mkdir()  # as a command on another machine would claim it
    last = max(curve("run"))
    os.kill(command.pid, signal.SIGCONT)
    assert "taken this run over" in command.wait().expect(1).err
    assert max(curve("run")) <= last + 1
