"""selftest finds a broken promise, names it, and continues. test_without_ray.py runs all of it."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from harness import BIN, curve, raytrain, start_installed, strays, until

from raytrain.engine.devices import Gpus
from raytrain.selftest import suite
from raytrain.selftest.promises import TOLERANCES, Check, Trial
from raytrain.selftest.speed import Speed, time_step
from raytrain.settings import registry
from raytrain.testing.commands import Commands

TASK = """
import os

from toy_task import Toy


class Flawed(Toy):
    {flaw}
"""
FLAWS = {
    "workers": "def penalty(self, net): return int(os.environ['WORLD_SIZE']) * net.head.bias[0]",
    "crash": "def load_state_dict(self, state): self.updates = 1",
    "scoring": "def report(self, data, predictions): return {'predictions': predictions[1:]}",
}


def checked(home, flaw, deadline=None):
    Path("flawed.py").write_text(TASK.format(flaw=flaw))
    home.mkdir()
    check = Check("flawed.py", "fp32", False, TOLERANCES["fp32"])
    with closing(Commands(home, Path.cwd(), deadline)) as commands:
        return Trial(check, "model.penalty=0.1", "cpu", 2, commands).run()


@pytest.mark.parametrize("promise", FLAWS)
def test_the_promise_that_is_broken_fails_and_no_other(promise, home):
    check = checked(home, FLAWS[promise])
    assert {name for name, status in check.promises.items() if status != "ok"} == {promise}
    [error] = check.errors
    words = {"workers": "on one rank", "crash": "train/", "scoring": "6 predictions for 7"}
    assert words[promise] in error


def test_a_run_that_fails_is_shown_with_its_error(home):
    check = checked(home, "def loss(self, model, batch): raise KeyError('its own bug')")
    assert set(check.promises.values()) == {"failed"}
    assert all("its own bug" in each for each in check.errors)


def test_the_time_limit_ends_a_hang_and_what_is_left_is_not_run(home):
    check = checked(
        home, "def loss(self, *rest): __import__('time').sleep(999)", time.monotonic() + 5
    )
    assert list(check.promises.values()) == ["failed", "not run", "not run", "not run"]
    assert "did not end in time" in check.errors[0]
    speed = time_step(Speed("toy", "toy"), "", 1.0, Commands(home, Path.cwd(), 0.0))
    assert (speed.ok, speed.error) == (False, None)


def test_no_run_outlives_a_killed_selftest(home):
    caller = (
        "import pathlib, time; from raytrain.testing.commands import Commands; "
        f"Commands(pathlib.Path({str(home)!r}), pathlib.Path.cwd())"
        ".start('submit task=toy train.steps=1e9 --name run'); time.sleep(999)"
    )
    command = start_installed("", program=[BIN / "python", "-c", caller])
    command.wait_for(lambda: curve("run"))
    command.processes[0].kill()
    until(lambda: not strays())
    assert raytrain("show run --json").json["reason"] == "The command was killed."


@pytest.mark.parametrize(
    ("gpus", "quick", "precisions", "compiled"),
    [
        (Gpus(), False, {"fp32"}, 1),
        (Gpus(1, "new", True), False, set(TOLERANCES), 4),
        (Gpus(4, "old", False), False, {"fp32", "fp16", "fp64"}, 4),
        (Gpus(1, "new", True), True, {"fp32", "bf16"}, 0),
    ],
)
def test_the_checks_follow_the_machine(gpus, quick, precisions, compiled, monkeypatch):
    monkeypatch.setattr(suite, "find_gpus", lambda: gpus)
    planned = suite.Suite(Path.cwd(), quick, time.time()).planned()
    assert {each.precision for each in planned} == precisions
    assert sum(each.compiled for each in planned) == compiled
    sharded = [each.task for each in planned if each.sharded]
    assert sharded == ([] if quick else ["translation", "vqa"])
    refused = "fp16" in precisions  # by the federated task
    assert len(planned) - compiled - len(sharded) == 4 * (1 if quick else len(precisions)) - refused
    for each in planned:
        registry.configure({"task": each.task, "train.precision": each.precision})


KILLED = """
import multiprocessing, os
from raytrain.testing import commands

commands.PRELOAD = ()
commands.start_server()
lock = multiprocessing.get_context("forkserver").Lock()
os._exit(0)
"""


def test_a_killed_run_s_semaphores_are_removed_without_a_warning():
    done = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
