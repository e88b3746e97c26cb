"""Subprocesses that cannot outlive the command, and take all that they started with them.

Each leads a POSIX session of its own. So Ctrl-C reaches only the command, and its descendants can
be told from every other process, even after their parents have gone. Messages on the two pipes are
pickled: they never leave the command's own processes.
"""

import ctypes
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from raytrain.system import memory


def _members(session: int) -> set[psutil.Process]:
    found = set()
    with suppress(psutil.Error):
        found.update(psutil.Process(session).children(recursive=True))
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session:
                found.add(psutil.Process(pid))
    return found - {psutil.Process()}


def adopt_orphans(adopt: bool) -> None:
    """Linux's PR_SET_CHILD_SUBREAPER. A container may have no init that would reap them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, int(adopt), 0, 0, 0)


def end_session(session: int, scratch: str | None) -> None:
    """Kill every process of a session but the caller, then remove its scratch folder."""
    adopt_orphans(True)
    deadline = time.monotonic() + 30  # a process stuck in the kernel cannot be killed
    settled = 0
    while settled < 2 and time.monotonic() < deadline:  # the last round only reaps
        settled += 1
        for process in _members(session):
            with suppress(psutil.Error, ChildProcessError):
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    settled = 0
                    process.kill()
                elif process.pid != session:
                    os.waitpid(process.pid, os.WNOHANG)
        time.sleep(0 if settled else 0.02)
    adopt_orphans(False)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _shielded() -> Iterator[None]:
    """Processes started in here, and all of theirs, have these signals blocked.

    Slurm and systemd signal every process of a job, and Ray must last until the run is saved.
    """
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def python_path(environment: Mapping[str, str]) -> str:
    """Return PYTHONPATH for a process that starts in another folder."""
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(str(Path(path).absolute()) for path in paths if path)


def _write(descriptor: int, message: object) -> None:
    # A file, because os.write may stop short. A reader that has gone shows in other ways.
    with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as pipe:
        pipe.write(pickle.dumps(message))


def _read(pipe: IO[bytes], on_message: Callable[[Any], object]) -> None:
    with pipe, suppress(EOFError, pickle.UnpicklingError):  # a writer may be killed part-way
        while True:
            on_message(pickle.load(pipe))


class ManagedProcess:
    """The command's end of a subprocess: `python -m MODULE ARGUMENTS`, which must call `attach`."""

    def __init__(
        self,
        module: str,
        arguments: list[str],
        environment: Mapping[str, str],
        log: Path | None,
        cwd: Path,
        scratch: str | None = None,
    ) -> None:
        """Without a `log`, its output goes to this process's stderr."""
        self._scratch = scratch
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.alive = True
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") if log else nullcontext() as output, _shielded():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**environment, "PYTHONPATH": python_path(environment)},
                cwd=cwd,
                start_new_session=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        _read(self._process.stdout, self._replies.put)
        self.alive = False

    def send(self, message: object) -> None:
        assert self._process.stdin
        _write(self._process.stdin.fileno(), message)

    def reply(self) -> Any:
        """Return the oldest reply not yet taken, or None."""
        return None if self._replies.empty() else self._replies.get()

    def await_reply(self) -> Any:
        """Wait for the next reply. None if the subprocess ends first."""
        while self.alive:
            with suppress(queue.Empty):
                return self._replies.get(timeout=0.1)
        return self.reply()

    def close(self) -> None:
        # It is reaped only afterwards, so its id cannot have passed to a stranger.
        if self._process.returncode is None:
            end_session(self._process.pid, self._scratch)
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait()


def attach(
    on_message: Callable[[Any], object], scratch: str | None = None
) -> Callable[[object], None]:
    """In a subprocess: listen to the command, and end when it does. Returns the way to reply."""
    memory.tune_for_imports()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def listen() -> None:
        _read(requests, on_message)
        # Becoming another program ends all threads at once, so none can start a process late.
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, scratch or ""])

    def reply(message: object) -> None:
        with lock:
            _write(replies, message)

    lock = threading.Lock()
    threading.Thread(target=listen, daemon=True).start()
    return reply


if __name__ == "__main__" and os.getsid(0) == os.getpid():
    end_session(os.getpid(), sys.argv[1])
