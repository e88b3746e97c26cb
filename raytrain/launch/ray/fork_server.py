"""A process that has imported Ray Train and torch, and forks the workers of a private Ray.

A TorchTrainer starts five actors beside its workers, one after another, and each would spend
seconds on the same imports. So Ray is given `fork_client.py` as its `py_executable`:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/runtime_env/py_executable.py
"""

import gc
import importlib
import json
import os
import runpy
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from raytrain.launch.ray import fork_client
from raytrain.system import memory


def start(scratch: Path, modules: list[str]) -> str:
    """Start a server that imports these modules. Returns the command that stands for Python."""
    address = str(scratch / "forks")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)  # callers wait here while the server imports
        command = [sys.executable, "-P", "-m", __name__, *modules]
        subprocess.Popen(command, stdin=listener.fileno(), env=os.environ.copy())
    return shlex.join([sys.executable, "-I", "-S", fork_client.__file__, address])


def preload(modules: list[str]) -> None:
    """Nothing here may start CUDA or a pool of threads, which no fork could use."""
    memory.tune_for_imports()
    for module in modules:
        importlib.import_module(module)
    torch = sys.modules.get("torch")
    if torch and not (torch.version.cuda or torch.version.hip):
        importlib.import_module("torch._dynamo")  # for DDP. With GPUs, it might look at them
    gc.freeze()  # or a fork's first collection would copy every page


def _serve(listener: socket.socket) -> socket.socket:
    """Fork for each caller. Only the forks return, each with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps them
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def _stand_in(connection: socket.socket) -> None:
    """Take on the caller's streams, group, folder and environment, and run its script."""
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile("rb") as lines:
        caller = json.loads(lines.readline())
    os.setpgid(0, caller["group"])
    with suppress(OSError):  # Ray marks its workers as the first to go when memory runs out
        score = Path(f"/proc/{caller['pid']}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)
    os.chdir(caller["cwd"])
    os.environ.clear()
    os.environ.update(caller["environment"])
    sys.argv = caller["arguments"]
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # as a new process would; Python's own generator does so itself
    connection.sendall(fork_client.BEGUN)
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    with socket.socket(fileno=os.dup(0)) as listener:
        preload(sys.argv[1:])
        connection = _serve(listener)
    with connection:
        _stand_in(connection)


if __name__ == "__main__":
    main()
