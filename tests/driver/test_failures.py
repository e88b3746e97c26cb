"""Damage, full disks, errors and hangs. The `home` fixture checks that no process is left."""

import glob
import json
import os
import pickle
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from harness import (
    assert_same_bits,
    checkpoint,
    curve,
    folder,
    needs,
    raytrain,
    reach,
    records,
    saved_steps,
    start,
    suspended,
)

from raytrain.engine.checkpoint import files, writer
from raytrain.engine.state import TrainState
from raytrain.runs.attempt import AttemptStatus
from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.run import RunDir

JOB = "submit task=toy train.steps=40 checkpoint.every=5 train.eval_every=10"


def crash(name, step=28, line=JOB):
    """Kill a run once its last save is wholly over, the pruning of older ones included."""
    command = start(f"{line} --name {name}", TOY_FAULT=f"hang:0:{step}")

    def settled():
        saved = saved_steps(name)
        pruned = len(saved) == 3 and not list(folder(name).glob("checkpoints/.partial-*"))
        return saved[-1:] == [step // 5 * 5] and pruned and step - 1 in curve(name)

    command.wait_for(settled)
    os.kill(command.pid, signal.SIGKILL)
    command.wait()


def truncate(file):
    file.write_bytes(file.read_bytes()[:-40])


def flip(file):
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


def edit_manifest(file):
    manifest = json.loads(file.read_text())
    manifest["progress"]["examples"] += 1
    file.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (truncate, "model.safetensors"),
        (flip, "state.safetensors"),
        (Path.unlink, "state.safetensors"),
        (truncate, "manifest.json"),
        (edit_manifest, "manifest.json"),
        (Path.unlink, "manifest.json"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(damage, file):
    raytrain(f"{JOB} --name unbroken")
    crash("run")
    damage(checkpoint("run", 25) / file)
    out = raytrain("resume run").out
    assert f"Checkpoint step-00000025 is damaged: {file}" in out
    assert "checkpoint of step 20" in out
    assert_same_bits("unbroken", "run")


@pytest.mark.parametrize("removed", [False, True])
def test_no_whole_checkpoint_is_an_error_and_never_a_fresh_start(removed):
    crash("run")
    for each in folder("run").glob("checkpoints/step-*"):
        shutil.rmtree(each) if removed else truncate(each / "model.safetensors")
    before = records("run")
    err = raytrain("resume run", status=1).err
    assert "no intact checkpoint" in err
    assert removed or "step-00000025" in err
    assert records("run") == before


def test_a_damaged_best_checkpoint_is_named_and_the_next_best_tested():
    line = f"{JOB} train.mode=max train.monitor=loss"  # so that the first is the best
    crash("run", line=line)
    flip(checkpoint("run", 10) / "model.safetensors")
    result = raytrain("resume run --json")
    assert "step-00000010 is damaged" in result.err
    assert result.json["best_step"] != 10


def test_a_pickle_in_place_of_a_checkpoint_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    crash("run")
    for file in checkpoint("run").glob("*.safetensors"):
        file.write_bytes(pickle.dumps(Trap()))
    raytrain(f"submit task=toy train.init_from={checkpoint('run')}", status=2)
    raytrain("resume run")
    assert not (tmp_path / "sprung").exists()


def test_half_written_lines_are_dropped_and_written_again(store):
    raytrain(f"{JOB} --name unbroken")
    crash("run")
    truncate(folder("run") / "metrics.jsonl")
    with (folder("run") / "events.jsonl").open("a") as events:
        events.write('{"level": "in')
    assert raytrain("show run --json", tracked=True).json["steps"] == 26
    summary = raytrain("resume run --json", tracked=True).json
    assert_same_bits("unbroken", "run")
    assert len(store.get_metric_history(summary["mlflow_run_id"], "train/loss")) == 40
    assert all(map(json.loads, (folder("run") / "events.jsonl").read_text().splitlines()))


def half_written(name):
    """Path.glob would raise when the saver renames a folder that it has listed."""
    return set(glob.glob("checkpoints/.partial-*/*", root_dir=folder(name)))  # noqa: PTH207


def test_kills_in_the_middle_of_saves_leave_only_whole_checkpoints():
    line = "submit task=toy model.width=100000 train.steps=30 checkpoint.every=1 optim.lr=1e-5"
    raytrain(f"{line} --name unbroken")
    for arguments in (f"{line} --name run", "resume run", "resume run"):
        before = half_written("run")
        step = max(curve("run"), default=0) + 2
        command = start(arguments, TOY_SLEEP=0.15)
        reach(command, "run", step)
        command.wait_for(lambda old=before: half_written("run") - old)
        os.kill(command.pid, signal.SIGKILL)
        command.wait()
        assert not any(each.damage() for each in checkpoints(RunDir(folder("run")).folder))
    assert "damaged" not in raytrain("resume run").out
    assert_same_bits("unbroken", "run")
    assert not list(folder("run").glob("checkpoints/.partial-*"))


@pytest.fixture
def small_disk(home):
    (runs := home / "runs").mkdir(parents=True)
    mount = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", runs], capture_output=True
    )
    needs(mount.returncode == 0, "the right to mount a tmpfs")
    yield runs
    subprocess.run(["umount", "--lazy", runs], check=True)


@pytest.mark.parametrize(
    ("room", "ranks", "settings"),
    [(50_000, 2, "model.width=2000"), (0, 1, "checkpoint.every=999 train.eval_every=999")],
    ids=["for a checkpoint", "for anything"],
)
def test_a_full_disk_ends_the_run_clearly_and_loses_nothing(small_disk, room, ranks, settings):
    line = f"{JOB} train.steps=100 optim.lr=1e-4 {settings}"
    raytrain(f"{line} --name unbroken", ranks=ranks)
    command = start(f"{line} --name run", ranks=ranks, TOY_FAULT="freeze:0:13")
    command.wait_for(lambda: suspended(command.pid))
    (small_disk / ".filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    os.kill(command.pid, signal.SIGCONT)
    err = command.wait().expect(1).err
    assert "No space left on device" in err
    assert "Traceback" not in err
    assert not any(each.damage() for each in checkpoints(RunDir(folder("run")).folder))
    assert raytrain("show run --json").json["status"] == "failed"
    (small_disk / ".filler").unlink()
    raytrain("resume run", ranks=ranks)
    assert_same_bits("unbroken", "run")


def test_a_save_returns_before_its_write_and_keeps_a_copy(monkeypatch):
    raytrain(f"{JOB} train.steps=1 --name run")
    run, gate, write = RunDir(folder("run")), threading.Event(), writer.save_file
    monkeypatch.setattr(writer, "save_file", lambda *args: (gate.wait(60), write(*args)))
    state = {"a": [1, (2.5, -float("inf")), None], 3: {"tensor": torch.ones(2), "b": True}}
    saving, tensor = writer.Writer(run, run.attempts()[-1], 2, None), torch.zeros(3)
    saving.save({"tied": tensor, "too": tensor}, state, TrainState(step=2))
    tensor += 1
    assert saved_steps("run")[-1] == 1
    gate.set()
    saving.wait()
    last = checkpoints(run.folder)[0]
    weights, restored = last.load(), files.read_state(last, torch.device("cpu"))
    step = last.manifest()["progress"]["step"]
    assert (weights["tied"].sum(), weights["too"].sum(), step) == (0, 0, 2)
    assert restored[3].pop("tensor").equal(state[3].pop("tensor"))
    assert restored == state


def test_a_run_does_not_look_ended_while_one_attempt_gives_way_to_the_next(monkeypatch):
    raytrain(f"{JOB} train.steps=1 --name run")
    run = RunDir(folder("run"))
    listed = run.attempts()
    run.take_over(listed[-1], AttemptStatus(1, 1, "cpu", time.time()))
    monkeypatch.setattr(RunDir, "attempts", lambda self: listed)  # from just before that
    assert run.state().status == "running"


def test_out_of_memory_comes_with_its_remedy():
    err = raytrain(f"{JOB} --name run", ranks=2, status=1, TOY_FAULT="memory:1:3").err
    assert "Rank 1 failed after step 2: out of memory" in err
    assert "train.micro_batches" in err
    assert "Traceback" not in err


@pytest.mark.parametrize(("fault", "ranks", "rank"), [("hang", 1, 0), ("hang_backward", 3, 2)])
def test_a_hung_rank_ends_in_a_timeout_that_names_it(fault, ranks, rank):
    command = start(f"{JOB} train.timeout=7 --name run", ranks=ranks, TOY_FAULT=f"{fault}:{rank}:8")
    command.processes[0].join(120)
    for process in command.processes[1:]:  # as torchrun does
        process.kill()
    err = command.wait().expect(1).err
    assert f"Rank {rank} hung while training after step 7" in err
    assert "train.timeout" in err
    assert raytrain("show run --json").json["status"] == "failed"


def test_under_torchrun_a_dead_rank_is_named():
    assert (
        "Rank 1 died" in raytrain(f"{JOB} --name run", ranks=2, status=1, TOY_FAULT="die:1:8").err
    )
