"""Running commands on simulated GPUs (simulated/), or with `pytest --gpu` on real ones."""

import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import nullcontext
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import harness
import torch
from filelock import FileLock

SIMULATED = Path(__file__).parent / "simulated"
ALONE = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
ALONE |= {"WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "RANK": 0, "LOCAL_RANK": 0}
"""As under torchrun, so that a single rank has a process group over NCCL."""
SERVER = forkserver.ForkServer()
"""The simulation must come before torch, so its commands have a fork server of their own."""
SERVER.set_forkserver_preload(["preloaded"])


def build_guard(folder):
    harness.needs(
        torch.__version__.startswith("2.13.") and not torch.version.cuda, "torch 2.13+cpu"
    )
    harness.needs(shutil.which("g++"), "g++")
    guard, library = folder / "guard.so", Path(torch.__file__).parent
    with FileLock(folder / "guard.lock"):
        if not guard.exists():
            options = ["-std=c++20", "-shared", "-fPIC", f"-I{library}/include", f"-L{library}/lib"]
            options += [f"-Wl,-rpath,{library}/lib", "-lc10", "-ltorch_cpu", "-o", guard]
            subprocess.run(["g++", SIMULATED / "guard.cpp", *options], check=True)
    return guard


class Machine:
    """A machine with some simulated GPUs."""

    real = False

    def __init__(self, guard, gpus=1, **settings):
        self.log = Path(os.environ["TEST_OUTPUT"], "simulated.jsonl")
        self.environment = {
            "PYTHONPATH": f"{SIMULATED}{os.pathsep}{os.environ['PYTHONPATH']}",
            "SIMULATED_GUARD": str(guard),
            "SIMULATED_LOG": str(self.log),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
            "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": gpus}),
            **{f"SIMULATED_{name.upper()}": str(value) for name, value in settings.items()},
        }

    def forking(self):
        """Within it, the harness forks from the simulation's server."""
        _start_server(self.environment["PYTHONPATH"], self.environment["SIMULATED_GUARD"])
        return mock.patch.object(
            forkserver, "connect_to_new_process", SERVER.connect_to_new_process
        )

    def start(self, line, **options):
        with self.forking():
            return harness.start(line, **self.environment | options)

    def raytrain(self, line, *, status=0, **options):
        return self.start(line, **options).wait().expect(status)

    def call(self, function, *arguments):
        """Call a function of a test's module in a process of this machine. It must not raise."""
        environment = os.environ | self.environment
        process = harness.FORKS.Process(
            target=_call, args=(function, arguments, environment, Path.cwd())
        )
        with self.forking():
            process.start()
        process.join()
        assert process.exitcode == 0, "its traceback is in the fork server's output"

    def events(self, kind, within=""):
        """Count the logged waits or hazards by their place, of those under a certain function."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return Counter(
            f"{each['calls'][0]} {each['what']}"
            for each in map(json.loads, lines)
            if each["kind"] == kind and any(call.startswith(within) for call in each["calls"])
        )


class RealMachine(Machine):
    """This machine. Ranks for which it has no GPU share one, and so do the tests."""

    real = True

    def __init__(self, gpus=1):
        self.log = Path(os.environ["TEST_OUTPUT"], "waits.jsonl")
        visible = os.environ["REAL_GPUS"].split(",")[:gpus]
        self.environment = {"CUDA_VISIBLE_DEVICES": ",".join(visible), "RAYTRAIN_SHARE_GPUS": "1"}
        if gpus == 1:  # gloo waits for a shared GPU, in threads of its own
            self.environment["WAITS_LOG"] = str(self.log)

    def forking(self):
        return nullcontext()


@cache
def _start_server(path, guard):
    with mock.patch.dict(os.environ, PYTHONPATH=path, SIMULATED_GUARD=guard):
        SERVER.ensure_running()


def _call(function, arguments, environment, cwd):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    function(*arguments)
