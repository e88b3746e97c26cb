"""Running raytrain commands in real processes, and reading what they record.

It builds on `raytrain.testing`, whose commands are forked from a server that has torch loaded.
Here that server has MLflow and the tasks too (preloaded.py), which saves five seconds a command,
and more for its subprocesses (forked.py). With `ranks`, `start` sets the variables that torchrun
would. `start_installed` runs the installed command itself.
"""

import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from raytrain.runs.checkpoints import STATE, WEIGHTS, Checkpoint
from raytrain.storage.local import Folder
from raytrain.testing import commands
from raytrain.testing.commands import FORKS
from raytrain.testing.recorded import Recorded

BIN = Path(sys.executable).parent
FORKS.set_forkserver_preload(["preloaded"])
_FIRST_PORT = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 500))


def needs(available, what):
    """Skip a test whose means are absent. Under .ci/run, which provides them all, fail it."""
    if not available:
        (pytest.fail if os.environ.get("RAYTRAIN_TEST_STRICT") else pytest.skip)(f"needs {what}")


def shared(name):
    """Return the folder of a real data set. CONTRIBUTING.md says where each comes from."""
    root = os.environ.get("RAYTRAIN_TEST_DATA")
    needs(root and Path(root, name).exists(), f"the data set {name} in $RAYTRAIN_TEST_DATA")
    return Path(root, name)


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
    """A reporter for checks that are called without a command."""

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


class Command(commands.Command):
    def __init__(self):
        super().__init__([], Path(tempfile.mkdtemp(dir=os.environ["TEST_OUTPUT"])))

    statuses = commands.Command.exit_codes

    @property
    def pid(self):
        return self.processes[0].pid

    def wait(self):
        until(self.ended)
        return Result(self.exit_codes()[0], self.text("out"), self.text("err"))


class _Installed(subprocess.Popen):
    exitcode = property(subprocess.Popen.poll)  # as a forked process has it


def start(line, *, ranks=1, tracked=False, module="raytrain", **env):
    if "train.compile=true" in line and "CXX" not in env:
        needs(shutil.which("g++"), "g++")
    command, environment = Command(), {**os.environ, **env}
    command.fork(line, environment, Path.cwd(), free_port(), ranks, tracked=tracked, module=module)
    return command


def start_mlflow(line, **env):
    """Fork MLflow's own command. A server's workers are still started by it."""
    return start(line, tracked=True, module="mlflow", **env)


def start_installed(line, *, program=(BIN / "raytrain",), **env):
    command = Command()
    environment = {**os.environ, **{key: str(value) for key, value in env.items()}}
    with (command.output / "out").open("w") as out, (command.output / "err").open("w") as err:
        process = _Installed(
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


def _recorded(name):
    return Recorded(commands.Commands(Path(os.environ["RAYTRAIN_HOME"]), Path.cwd()), name)


def records(name):
    return _recorded(name).records()


def curve(name, key="train/loss"):
    return _recorded(name).curve(key)


def results(name):
    return _recorded(name).curves()


def predictions(name):
    return _recorded(name).predictions()


def saved_steps(name):
    return sorted(int(path.name[5:]) for path in folder(name).glob("checkpoints/step-*"))


def checkpoint(name, step=None):
    return folder(name) / f"checkpoints/step-{saved_steps(name)[-1] if step is None else step:08d}"


def weights(name, step=None):
    return Checkpoint(Folder(checkpoint(name, step))).load()


def assert_same_bits(one, other):
    assert results(one) == results(other)
    for file in (WEIGHTS, STATE):
        assert (checkpoint(one) / file).read_bytes() == (checkpoint(other) / file).read_bytes()


def heartbeat(name, rank=0):
    """A rank's heartbeat in the latest attempt, or {}."""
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
