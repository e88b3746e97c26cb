"""`--detach` on one machine. `bench.py queue` has five runs beside one in the foreground."""

import json
import os
import signal
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest
from harness import each_living, folder, raytrain, refused, start, strays, until
from queue_kit import JOB, gpus_of, hold, seen, statuses, write_task

from raytrain.launch.cluster import nodes
from raytrain.launch.queue import control
from raytrain.runs import home as runs
from raytrain.runs import queued

TOY = "submit task=toy train.steps=2"


@pytest.fixture
def busy():
    """This process passes for the queue's daemon, so that entries wait and no Ray starts."""
    (host := queued.host_folder()).ensure()
    host.write(control.RECORD, json.dumps(asdict(queued.Process.of(os.getpid()))).encode())
    return host.path / control.RECORD


def give_turn(name):
    """Run what Ray would."""
    module = "raytrain.launch.queue.entrypoint"
    return subprocess.Popen([sys.executable, "-m", module, name, queued.named(name).id])


def test_a_queued_run_is_listed_keeps_its_name_and_can_be_taken_out(busy, home, store):
    both = [start(f"{TOY} optim.lr=0.5 --name next --tag a=b --detach --json") for _ in range(2)]
    won, lost = sorted((each.wait() for each in both), key=lambda result: result.status)
    assert (won.status, lost.status) == (0, 2)
    assert "next is in the queue" in lost.err
    assert (won.json["status"], won.json["reason"]) == ("queued", "Waiting for 1 core.")
    assert stat.S_IMODE((home / "queue/runs/next/private").stat().st_mode) == 0o700

    done = raytrain(f"{TOY} --name next-door --json").json
    assert won.json.keys() == done.keys()
    chosen = raytrain("runs --status queued --tag a=b --columns optim.lr --json").json
    assert chosen == [{"run": "next", "optim.lr": 0.5}]
    assert "next queued. Waiting for 1 core." in raytrain("show next").out
    refused(f"{TOY} --name next", "next is in the queue")
    refused("evaluate next", "next has not begun: it is queued")
    refused("clean next --yes", "Stop it first")
    refused(f"{TOY} optim.lrr=1 --detach", "Did you mean optim.lr?")
    refused(f"{TOY} --name next-door --detach", "A run named next-door exists")

    assert raytrain("resume next-d --detach --json").json["status"] == "finished"
    assert raytrain("resume next-d train.steps=4 --detach --json").json["status"] == "queued"
    search = raytrain("tune task=toy optim.lr=choice:0.1,0.2 --detach --json").json["run"]
    for command in ("rerun", "fork"):
        raytrain(f"{command} next-d train.steps=3 --name {command} --detach")
    assert statuses() == dict.fromkeys(["next", "next-door", search, "rerun", "fork"], "queued")

    busy.unlink()  # as after a reboot
    assert "5 queued runs cannot start" in raytrain("runs").err
    following = start("logs -f next")
    following.wait_for(lambda: "raytrain queue start" in following.text())
    assert raytrain("stop next --json").json["status"] == "stopped"
    assert "next stopped" in following.wait().expect(0).out
    assert not (home / "queue/runs/next/private").exists()
    assert raytrain("stop next-door --json").json["status"] == "finished"
    raytrain("clean next --yes")
    assert give_turn("fork").wait() == 0
    left = {search: "queued", "rerun": "queued"}
    assert statuses() == {"next-door": "finished", "fork": "finished", **left}


def test_a_run_that_cannot_begin_is_failed_with_the_reason(busy, monkeypatch):
    result = raytrain("submit task=toy data.path=absent.csv --name bad --detach")
    assert "absent.csv does not exist now" in result.err
    raytrain(f"{TOY} --name killed --detach")
    (gone := Path("gone").absolute()).mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(gone)
        raytrain(f"{TOY} --name homeless --detach")
    gone.rmdir()
    jobs = list(map(give_turn, ("bad", "homeless", "killed")))
    until(queued.named("killed").owner).signal(signal.SIGKILL)
    assert [job.wait() for job in jobs] == [0, 0, 0]

    listed = raytrain("runs --status failed --json").json
    reasons = {each["run"]: each["reason"] for each in listed}
    assert "absent.csv" in reasons["bad"]
    assert str(gone) in reasons["homeless"]
    assert "killed before the run began" in reasons["killed"]
    assert raytrain("logs bad").out.count("absent.csv") == 1
    raytrain("clean --failed --yes")
    assert statuses() == {}


def status_of(name):
    return runs.find(name).state().status if folder(name).exists() else "queued"


@pytest.mark.ray
@pytest.mark.long
def test_queued_runs_wait_run_as_submitted_and_outlive_the_queue(machine, store):
    two, user = machine(2), {"RAYTRAIN_QUEUE_IDLE_S": "0", "HOME": str(Path("me").absolute())}
    write_task("first")
    gates = {name: hold(name) for name in ("typed", "early")}
    typed = two.start(f"submit {JOB} --name typed", WITNESS="typed")
    typed.wait_for(lambda: seen("typed"))
    Path("job.yaml").write_text("train: {steps: 3}")
    line = "submit task=witness.py --config job.yaml --name early --detach"
    two.raytrain(line, WITNESS="early", **user)
    write_task("second")
    Path("job.yaml").unlink()
    following = start("logs -f early")
    until(lambda: seen("early"))
    assert seen("early") == [
        {"gpu": "1", "version": "first", "cwd": str(Path.cwd()), "home": user["HOME"]}
    ]

    (head,) = nodes.own_nodes(queued.this_host())
    assert head.address.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{head.address}/api/jobs/"
        )
    below = psutil.Process(control.running().pid).children(recursive=True)
    raylets = each_living(below, lambda each: each.name() == "raylet" and each.environ())
    assert next(filter(None, raylets))["RAY_JOB_START_TIMEOUT_SECONDS"] == "inf"

    each_living([psutil.Process(control.running().pid), *below], psutil.Process.kill)
    until(lambda: not control.running())
    two.raytrain(f"submit {JOB} --name late --detach", WITNESS="late", **user)
    until(lambda: b"in use" in queued.named("late").folder.read(queued.OUTPUT))
    reason = raytrain("show late --json").json["reason"]
    assert reason == "Waiting for 1 GPU: 2 of 2 in use by typed, early."
    gates["early"].unlink()
    until(lambda: status_of("late") == "finished")
    assert gpus_of("late") == ["1"]
    assert seen("late")[0]["version"] == "second"
    assert "early finished" in following.wait().expect(0).out
    assert raytrain("show early --json").json["steps"] == 3
    assert "early has a batch" in raytrain("logs early --raw").out

    gates["typed"].unlink()
    typed.wait().expect(0)
    until(lambda: not strays())
    assert (queued.names(), nodes.own_nodes(queued.this_host())) == ([], [])
    assert not Path(head.scratch).exists()
