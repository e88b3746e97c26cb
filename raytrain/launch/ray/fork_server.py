"""A process that has imported Ray Train and torch, and forks Ray's actors.

A TorchTrainer starts several actors beside its workers, one after another, and each would spend
seconds on the same imports. So Ray is given `fork_client.py` as its `py_executable`:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/runtime_env/py_executable.py

A private Ray starts its server. On a cluster, a command's first actor on each node does.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.launch.ray import fork_client, libraries
from raytrain.system import memory

ACTORS_IMPORT = (
    "raytrain.launch.ray.lean",
    "raytrain.launch.ray.worker",
    "raytrain.launch.training",
)
FOR_DDP = "torch._dynamo"
WANTED = "RAYTRAIN_IMPORTS"
"""In a caller's environment: more modules, which the server imports before it forks."""
LINGER_S = 60.0
"""A server on a cluster ends when it has had no fork for this long."""
_set_by_imports: dict[str, str] = {}


class Caller(NamedTuple):
    connection: socket.socket
    streams: list[int]
    told: dict[str, Any]

    def close(self) -> None:
        self.connection.close()
        for stream in self.streams:
            os.close(stream)


def start(scratch: Path, modules: list[str]) -> str:
    """Start a server that imports these modules. Returns the command that stands for Python."""
    address = str(scratch / "forks")
    fork_client.start_server(address, modules)
    return shlex.join([sys.executable, "-I", "-S", fork_client.__file__, address])


def on_demand(name: str, threads: int) -> dict[str, Any]:
    """Return the runtime environment of a job's actors that share each node's server `name`."""
    client = Path(*fork_client.__name__.split(".")).with_suffix(".py")  # in the job's folder
    address = ",".join([fork_client.ON_DEMAND + name, *ACTORS_IMPORT])
    # Ray sets this in each actor, which is too late for the libraries that a fork has loaded.
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
    return {"py_executable": f"python -I -S {client} {address}", "env_vars": variables}


def _cuda_started() -> bool:
    """Ask the driver, which knows whichever library has called `cuInit`. Asking starts nothing.

    https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__INITIALIZE.html
    """
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    return False


def _import(modules: Sequence[str]) -> None:
    memory.tune_for_imports()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a fork's first collection would copy every page


def preload(modules: list[str]) -> None:
    """Nothing here may start CUDA or a pool of threads, which no fork could use."""
    _import(modules)
    torch = sys.modules.get("torch")
    if torch and not (torch.version.cuda or torch.version.hip):
        _import([FOR_DDP])  # with GPUs, it might look at them


def _try_to_import(module: str) -> None:
    """Import in a fork, which goes on as the server unless that has left it unfit to be forked.

    Then this process goes on without the module, and each actor imports it for itself.
    """
    torch = sys.modules.get("torch")
    if module in sys.modules or (torch and torch.version.hip):  # ROCm cannot be asked
        return
    reading, writing = os.pipe()
    if (successor := os.fork()) == 0:
        try:
            libraries.prepare_to_import()
            before = dict(os.environ)
            _import([module])
            if _cuda_started() or threading.active_count() > 1:
                os._exit(0)
        except BaseException:  # noqa: BLE001 (the actor meets the same error, and reports it)
            os._exit(0)
        _set_by_imports.update(os.environ.items() - before.items())
        os.write(writing, b"!")
    os.close(writing)
    if successor and os.read(reading, 1):
        _retire()
    os.close(reading)


def _retire() -> None:
    """Let go of the callers' sockets, and stay only as the parent of the forks."""
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _has_forks() -> bool:
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return False


def _next_caller(listener: socket.socket, on_demand: bool) -> Caller:
    needed = time.monotonic()
    listener.settimeout(LINGER_S / 10 if on_demand else None)
    while time.monotonic() - needed < LINGER_S or not on_demand:
        with suppress(OSError, ValueError):  # a timeout, or a caller that was killed
            connection, _ = listener.accept()
            with connection, connection.makefile("rb") as lines:
                if not on_demand or fork_client.same_user(connection):
                    streams = socket.recv_fds(connection, 1, 3)[1]
                    return Caller(connection.dup(), streams, json.loads(lines.readline()))
        needed = time.monotonic() if _has_forks() else needed
    os._exit(0)


def _serve(listener: socket.socket) -> Caller:
    """Fork for each caller. Only the forks return, each with its caller."""
    tried, on_demand = set(), isinstance(listener.getsockname(), bytes)
    while True:
        caller = _next_caller(listener, on_demand)
        for module in caller.told["environment"].get(WANTED, "").split():
            if module not in tried:
                tried.add(module)
                _try_to_import(module)
        if os.fork() == 0:
            return caller
        caller.close()


def _stand_in(caller: Caller) -> None:
    """Take on the caller's streams, group, folder and environment, and run its script."""
    told = caller.told
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(caller.streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setpgid(0, told["group"])
    with suppress(OSError):  # Ray marks its workers as the first to go when memory runs out
        score = Path(f"/proc/{told['pid']}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)
    os.chdir(told["cwd"])
    os.environ.clear()
    os.environ.update(_set_by_imports | told["environment"])
    sys.argv = told["arguments"]
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # as a new process would; Python's own generator does so itself
    caller.connection.sendall(fork_client.BEGUN)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _leave() -> None:
    """A fork's last act. Taking the interpreter apart would copy every page that it shares."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)  # nobody collects the status


def main() -> None:
    atexit.register(_leave)
    with socket.socket(fileno=os.dup(0)) as listener:
        _import(sys.argv[1:])
        if _cuda_started():
            sys.exit("An import has started CUDA, so Ray's actors are not forked.")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the forks
        if "torch" in sys.modules:
            _try_to_import(FOR_DDP)
        caller = _serve(listener)
    with caller.connection:
        _stand_in(caller)


if __name__ == "__main__":
    main()
