"""Several workers in Ray. Each command starts its own private Ray."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from harness import (
    BIN,
    assert_same_bits,
    curve,
    each_living,
    folder,
    heartbeat,
    needs,
    raytrain,
    reach,
    saved_steps,
    start,
    start_installed,
    strays,
    until,
)

pytestmark = pytest.mark.ray
JOB = "submit task=toy model.batch_norm=true train.steps=90 checkpoint.every=10"


def raylets():
    named = each_living(strays(), lambda each: (each.name(), each))
    return [each for name, each in named if name == "raylet"]


def test_killing_a_worker_and_then_the_command_changes_no_bit(store):
    raytrain(f"{JOB} --name unbroken", ranks=3, tracked=True)
    command = start_installed(
        f"{JOB} --workers 3 --name run", TOY_FAULT="hang:0:70", TOY_SLEEP=0.05
    )
    reach(command, "run", 24)
    os.kill(heartbeat("run", 1)["pid"], signal.SIGKILL)
    command.wait_for(lambda: "Resuming from" in command.text("out"))
    reach(command, "run", 55)
    assert psutil.Process(heartbeat("run")["pid"]).nice() == psutil.Process().nice()
    assert psutil.Process(heartbeat("run")["pid"]).parent().cmdline()[3].endswith("fork_server")
    assert int(Path(f"/proc/{heartbeat('run')['pid']}/oom_score_adj").read_text()) == 1000
    scratch = Path(psutil.Process(heartbeat("run")["pid"]).environ()["RAY_TMPDIR"])
    os.kill(command.pid, signal.SIGKILL)
    out = command.wait().expect(-signal.SIGKILL).out
    assert "Rank 1 died near step" in out
    assert "Resuming from the checkpoint of step" in out
    until(lambda: not strays() and not scratch.exists())

    summary = start("resume run --json", tracked=True).wait().expect(0).json
    assert not strays()
    assert (summary["status"], summary["workers"], summary["steps"]) == ("finished", 3, 90)
    assert_same_bits("unbroken", "run")
    history = store.get_metric_history(summary["mlflow_run_id"], "train/loss")
    assert sorted((point.step, point.value) for point in history) == list(curve("run").items())
    assert store.get_run(summary["mlflow_run_id"]).info.status == "FINISHED"


def test_a_bug_is_shown_once_and_not_retried(store):
    command = start(f"{JOB} --workers 2 --name run --json", tracked=True, TOY_FAULT="bug:1:14")
    result = command.wait().expect(1)
    assert result.err.count("the toy's own bug\"\n") == 1
    assert "Rank 1 failed after step 13" in result.err
    assert "toy_task.py" in result.err
    assert "gloo" not in result.err
    assert len(list(folder("run").glob("attempts/*"))) == 1
    assert result.json["status"] == "failed"
    assert store.get_run(result.json["mlflow_run_id"]).info.status == "FAILED"


def test_a_worker_that_keeps_dying_is_given_up(store):
    line = f"{JOB} train.restarts=1 --workers 2 --name run"
    err = start(line, tracked=True, TOY_FAULT="die:0:5").wait().expect(1).err
    assert "Rank 0 died" in err
    assert "train.restarts" in err
    assert len(list(folder("run").glob("attempts/*"))) == 2


def test_a_frozen_worker_is_named_and_ended(store):
    line = f"{JOB} train.timeout=7 --workers 2 --name run"
    assert "Rank 1 hung" in start(line, tracked=True, TOY_FAULT="freeze:1:5").wait().expect(1).err
    assert not strays()


class Metadata(BaseHTTPRequestHandler):
    """Answers as EC2's service does, on loopback: first with a fault, then with no notice."""

    def do_PUT(self):
        asked = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds"
        self.answer(200 if asked in self.headers else 400, "t0ken")

    def do_GET(self):
        end = (datetime.now(UTC) + timedelta(seconds=300)).strftime("%Y-%m-%dT%H:%M:%SZ")
        known = self.headers["X-aws-ec2-metadata-token"] == "t0ken" and self.path == "/notice"
        status = self.server.statuses.pop(0) if known else 401
        self.answer(status, json.dumps({"action": "terminate", "time": end}))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


def test_a_spot_notice_reaches_ray_and_the_run_saves_and_stops(store):
    line = f"{JOB} train.steps=9999 --workers 2 --name run"
    command = start(line, tracked=True, TOY_SLEEP=0.05, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER=1)
    reach(command, "run", 3)
    [raylet] = raylets()
    options = dict(word.partition("=")[::2] for word in raylet.cmdline())
    with HTTPServer(("127.0.0.1", 0), Metadata) as mock:
        mock.statuses = [500, 404, 200]
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        watch = [BIN / "raytrain", "cluster", "watch-spot", options["--gcs-address"]]
        watch += ["--notice-url", f"http://127.0.0.1:{mock.server_port}/notice"]
        done = subprocess.run(watch, env=raylet.environ(), capture_output=True, text=True)
        mock.shutdown()
    assert (done.returncode, mock.statuses) == (0, []), done.stderr
    assert done.stderr.count("Warning: no notice can be read") == 1
    assert f"for node {options['--node_id'][:6]}" in done.stderr
    out = command.wait().expect(0).out
    assert "Stopped by a preemption notice." in out
    assert "raytrain resume run" in out
    assert saved_steps("run")[-1] == max(curve("run"))


def test_sigterm_to_every_process_of_the_job_still_saves(store):
    line = (
        f"{JOB} train.steps=9999 checkpoint.every=999 data.val=none --workers 2 --name run --json"
    )
    command = start(line, tracked=True, TOY_SLEEP=0.05)
    reach(command, "run", 3)
    each_living(strays(), psutil.Process.terminate)  # as Slurm and systemd send it
    summary = command.wait().expect(143).json
    assert summary["reason"] == "Stopped by SIGTERM."
    assert summary["steps"] == saved_steps("run")[-1] == max(curve("run"))
    assert store.get_run(summary["mlflow_run_id"]).info.status == "KILLED"


def _counters(pid):
    """The kernel's counts, in a network namespace, of packets that had nowhere to go."""
    lines = [line.split() for line in Path(f"/proc/{pid}/net/snmp").read_text().splitlines()]
    counts = {
        names[0] + name: int(number)
        for names, numbers in zip(lines[::2], lines[1::2], strict=True)
        for name, number in zip(names[1:], numbers[1:], strict=True)
    }
    return counts["Ip:OutNoRoutes"] + counts["Udp:NoPorts"]


def _listeners(pid):
    files = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        line.split() for file in files if file.exists() for line in file.read_text().splitlines()
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}


def test_a_local_run_stays_on_loopback_and_ctrl_c_saves(store, tmp_path):
    """In a namespace with only loopback, any packet for elsewhere is refused, and counted."""
    isolated = shutil.which("ip") and not subprocess.run(["unshare", "-rn", "true"]).returncode
    needs(isolated, "network namespaces")
    script = 'ip link set lo up && exec env -i PATH="$PATH" HOME="$HOME" "$@"'
    settings = [
        f"{key}={os.environ[key]}"
        for key in ("RAYTRAIN_HOME", "PYTHONPATH", "CUDA_VISIBLE_DEVICES")
    ]
    program = ["unshare", "-rn", "sh", "-c", script, "sh", *settings, "TOY_SLEEP=0.05"]
    program += ["RAY_ADDRESS=127.0.0.1:1", BIN / "raytrain"]
    line = f"{JOB} train.steps=9999 --workers 2 --name run --json"
    command = start_installed(line, program=program, HOME=tmp_path / "work")
    reach(command, "run", 14)
    command.wait_for(lambda: json.loads((folder("run") / "tracking.json").read_text())["offset"])
    assert _counters(command.pid) == 0
    assert _listeners(command.pid) <= {"0100007F", "0000000000000000FFFF00000100007F"}

    os.killpg(command.pid, signal.SIGINT)  # as a terminal sends it
    result = command.wait().expect(130)
    assert not strays()
    assert result.json["status"] == "stopped"
    assert result.json["steps"] == saved_steps("run")[-1] == max(curve("run"))
    assert "raytrain resume run" in result.err
    assert "TrainController" not in result.err
    assert "TrainController" in raytrain("logs run --raw").out
    assert not list((tmp_path / "work").iterdir()), "the user's home and folder are left alone"


def test_a_stop_while_ray_starts_is_prompt_and_resumable(store):
    with socket.create_server(("127.0.0.1", 0)) as other_ray:
        address = f"127.0.0.1:{other_ray.getsockname()[1]}"
        command = start_installed(f"{JOB} --workers 2 --name run", RAY_ADDRESS=address)
        command.wait_for(raylets)
        command.wait_for(folder("run").exists)
        os.kill(command.pid, signal.SIGTERM)
        assert "raytrain resume run" in command.wait().expect(143).out
        other_ray.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_ray.accept()
    assert not strays()
    assert raytrain("resume run --workers 1 --json").json["steps"] == 90
