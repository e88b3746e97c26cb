"""Running raytrain commands in real processes.

`start` forks them from a server that has torch and MLflow loaded (preloaded.py), which
saves five seconds each, and more for their helpers (forked.py). With `ranks` it sets the
variables that torchrun would. `start_installed` runs the installed command itself.
"""

import itertools
import json
import multiprocessing
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import forked
import psutil
import pytest

from raytrain.runs.checkpoints import Checkpoint
from raytrain.storage.local import Folder

BIN = Path(sys.executable).parent
SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])
_FIRST_PORT = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 500))


def shared(name):
    needs((SHARED / name).exists(), f"the real data at {SHARED / name}")
    return SHARED / name


def free_port():
    """Below the range that the system hands out, and apart for each of pytest's workers."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


def until(condition, seconds=300):
    """The limit only ends a hang, and allows for tests that share the cores."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return value


class Quiet:
    """A view for checks that are called without a command."""

    say = progress = staticmethod(lambda *anything: None)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def expect(self, status):
        assert self.status == status, f"exit {self.status}\n{self.out}\n{self.err}"
        return self


class Command:
    def __init__(self):
        self.output = Path(tempfile.mkdtemp(dir=os.environ["TEST_OUTPUT"]))
        for name in ("out", "err"):
            (self.output / name).touch()
        self.processes = []

    @property
    def pid(self):
        return self.processes[0].pid

    def text(self, name):
        return (self.output / name).read_text()

    def statuses(self):
        return [
            each.poll() if isinstance(each, subprocess.Popen) else each.exitcode
            for each in self.processes
        ]

    def wait_for(self, condition):
        """Wait for a condition, which must come true while the command runs."""

        def check():
            over = None not in self.statuses()
            value = condition()
            assert value or not over, f"ended early\n{self.text('out')}\n{self.text('err')}"
            return value

        return until(check)

    def wait(self):
        until(lambda: None not in self.statuses())
        return Result(self.statuses()[0], self.text("out"), self.text("err"))


def start(line, *, ranks=1, tracked=False, **env):
    command, port = Command(), free_port()
    for rank in range(ranks):
        torchrun = {
            **{"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
            **{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks},
        }
        environment = {**os.environ, **env, **(torchrun if ranks > 1 else {})}
        environment = {key: str(value) for key, value in environment.items()}
        arguments = (shlex.split(line), environment, Path.cwd(), command.output, tracked)
        command.processes.append(FORKS.Process(target=forked.command, args=arguments))
        command.processes[-1].start()
    return command


def start_mlflow(line, **env):
    """Fork MLflow's own command. A server's workers are still started by it."""
    command = Command()
    arguments = shlex.split(line), {**os.environ, **env}, Path.cwd(), command.output
    command.processes.append(FORKS.Process(target=forked.mlflow, args=arguments))
    command.processes[0].start()
    return command


def start_installed(line, *, program=(BIN / "raytrain",), **env):
    command = Command()
    environment = {**os.environ, **{key: str(value) for key, value in env.items()}}
    with (command.output / "out").open("w") as out, (command.output / "err").open("w") as err:
        process = subprocess.Popen(
            [*program, *shlex.split(line)],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env=environment,
            start_new_session=True,
        )
    command.processes.append(process)
    return command


def raytrain(line, *, status=0, **options):
    return start(line, **options).wait().expect(status)


def refused(line, *fragments, **options):
    """Check that a command exits 2 with these words and no traceback, and starts no run."""
    before = sorted(folder("").glob("*/attempts/*"))
    err = raytrain(line, status=2, **options).err
    assert "Traceback" not in err
    for fragment in fragments:
        assert fragment in err
    assert sorted(folder("").glob("*/attempts/*")) == before
    return err


def folder(name):
    return Path(os.environ["RAYTRAIN_HOME"]) / "runs" / name


def records(name):
    file = folder(name) / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def curve(name, key="train/loss"):
    points = [(record["step"], record[key]) for record in records(name) if key in record]
    assert len(dict(points)) == len(points), f"a step has two points of {key}"
    return dict(points)


def results(name):
    """All that a run recorded, but for what depends on the clock."""
    keys = {key for record in records(name) for key in record if "/" in key}
    return {key: curve(name, key) for key in keys if not key.startswith("perf/")}


def saved_steps(name):
    return sorted(int(path.name[5:]) for path in folder(name).glob("checkpoints/step-*"))


def checkpoint(name, step=None):
    return folder(name) / f"checkpoints/step-{saved_steps(name)[-1] if step is None else step:08d}"


def weights(name, step=None):
    return Checkpoint(Folder(checkpoint(name, step))).load()


def assert_same_bits(one, other):
    assert results(one) == results(other)
    for file in ("model.safetensors", "state.safetensors"):
        assert (checkpoint(one) / file).read_bytes() == (checkpoint(other) / file).read_bytes()


def predictions(name):
    table = json.loads((folder(name) / "reports/predictions.table.json").read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def heartbeat(name, rank=0):
    """A rank's pulse in the latest attempt, or {}."""
    attempts = sorted(folder(name).glob("attempts/[0-9]*"))
    file = attempts[-1] / f"rank-{rank}.json" if attempts else None
    return json.loads(file.read_text()) if file and file.exists() else {}


def reach(command, name, step):
    command.wait_for(lambda: max(curve(name), default=0) >= step)


def suspended(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def each_living(processes, act):
    """Any process may end between being listed and being touched."""
    outcomes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            outcomes.append(act(process))
    return outcomes


def strays():
    """List the live processes below this one, other than the fork server and its tracker."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            own = process.ppid() == os.getpid() and "multiprocessing" in " ".join(process.cmdline())
            if not own and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.NoSuchProcess:
            pass
    return found


def needs(available, what):
    """Skip a test whose means are absent, except in CI, where that is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
