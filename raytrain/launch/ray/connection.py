"""The command's end of the Ray host subprocess. It needs no torch, so Ray can start first."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from raytrain.launch.machine import MachineResources
from raytrain.launch.ray import env
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.launch.resources import cores, gpu_names, under_torchrun
from raytrain.runs.logs import LOG, Log
from raytrain.system import optional
from raytrain.system.subprocess import ManagedProcess

HOST = "raytrain.launch.ray.host"
_early: list["Connection"] = []


class Connection:
    """The host starts a private Ray, or else joins the cluster that this command runs on."""

    def __init__(self, *, private: bool, preload: Sequence[str] = ()) -> None:
        """`preload` has the modules that a private Ray's actors need for more than training."""
        self.private, self._preload = private, preload
        self._process: ManagedProcess | None = None
        self._replies: dict[str, Any] = {}
        self._held = ExitStack()
        self._threads = 1
        self.gpus: list[str] | None = None
        """The names of the only GPUs that a private Ray sees."""

    @classmethod
    def open(cls, *, private: bool, preload: Sequence[str] = ()) -> "Connection":
        """Return the one that was started early, or else a new one."""
        return _early.pop() if _early else cls(private=private, preload=preload)

    @property
    def alive(self) -> bool:
        return bool(self._process and self._process.alive)

    def connect(self, threads: int = 1) -> None:
        """Start a host, unless one is running."""
        if self.alive:
            return
        self.close()
        self._threads = threads
        self.log = self._held.enter_context(closing(Log(LOG)))
        if self.private:
            scratch, closed = env.scratch_folder(), self._held.enter_context(socket.socket())
            closed.bind(("127.0.0.1", 0))  # held, and never listened on
            port = closed.getsockname()[1]
            environment = env.private_environment(Path(scratch), port, threads, not self._preload)
            env.limit_gpus(environment, self.gpus)
        else:
            scratch, environment = tempfile.mkdtemp(prefix="raytrain-"), dict(os.environ)
        arguments = [
            scratch,
            "local" if self.private else os.environ["RAY_ADDRESS"],
            *self._preload,
        ]
        process = ManagedProcess(
            HOST, arguments, environment, self.log.path, Path(scratch), scratch
        )
        self._process, self._replies = self._held.enter_context(closing(process)), {}

    def keep_to(self, gpus: list[str], usable: list[str]) -> None:
        """Use only these GPUs. A Ray that was started early with others starts again."""
        seen, self.gpus = [name for name in self.gpus or usable if name in usable], gpus
        if self.alive and seen != gpus:
            self.close()
            self.connect(self._threads)

    def send(self, request: Call | LaunchRequest) -> None:
        assert self._process
        self._process.send(request)

    def take(self, call: Call) -> Any:
        """Return the latest reply from this call's function, or None if none has come."""
        while self._process and (reply := self._process.reply()):
            self._replies.update([reply])
        if isinstance(value := self._replies.pop(call.function, None), RayError):
            raise value
        return value

    def ask(self, call: Call) -> Any:
        self.connect()
        self.send(call)
        while True:
            alive = self.alive
            if (reply := self.take(call)) is not None:
                return reply
            if not alive:
                raise self.lost()
            time.sleep(0.02)

    def lost(self) -> RayError:
        return RayError(f"The connection to Ray has ended. The end of its log:\n{self.log.end()}")

    def close(self) -> None:
        self._held.close()
        self._process = None


def connect_early(*, private: bool, threads: int = 1, gpus: list[str] | None = None) -> None:
    """Start the host now, while the command is still importing torch and preparing the data."""
    _early.append(Connection(private=private))
    _early[-1].gpus = gpus
    _early[-1].connect(threads)


@contextmanager
def head_start(workers: object) -> Iterator[None]:
    """Start a private Ray early, if so many workers are likely to need one."""
    several = workers if type(workers) is int and workers > 1 else 0
    starts = several and not (_early or under_torchrun() or MachineResources.only_asking)
    if starts and optional.installed("ray"):  # on the GPUs that it gets if no other run has any
        connect_early(private=True, threads=max(1, cores() // several), gpus=gpu_names(several))
    try:
        yield
    finally:
        while _early:  # it was not needed after all
            _early.pop().close()
