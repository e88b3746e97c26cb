"""Running commands on several ranks, as torchrun would, from a server that has torch loaded."""

import json
import multiprocessing
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from raytrain.runs.journal import Journal

FORKS = multiprocessing.get_context("forkserver")
PRELOAD = ("torch._dynamo", "raytrain.cli.main", "raytrain.launch.resume", "raytrain.testing")
PATIENCE_S = 600
"""It only ends a hang."""
ELSEWHERE = ("MLFLOW_TRACKING_URI", "RAYTRAIN_STORAGE", "RAYTRAIN_ADDRESS")


class _NoWriter:
    """Stands in for the MLflow writer, which takes seconds to start."""

    busy = False

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    warning = finish = close = __init__


@dataclass(frozen=True)
class _Rank:
    arguments: list[str]
    environment: Mapping[str, str]
    cwd: Path
    output: Path
    tracked: bool
    halt_at: int | None

    def __call__(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.cwd)
        for descriptor, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(self.output / name, os.O_WRONLY | os.O_APPEND), descriptor)
        from raytrain.cli.main import main

        write = Journal.write

        def slowly(journal: Journal, step: int, *rest: Any) -> None:
            time.sleep(0.02 if step < (self.halt_at or 0) else PATIENCE_S)
            write(journal, step, *rest)

        with ExitStack() as patches:
            for user in () if self.tracked else ("launch.supervisor", "tracking.sync"):
                patches.enter_context(mock.patch(f"raytrain.{user}.Writer", _NoWriter))
            if self.halt_at:
                patches.enter_context(mock.patch.object(Journal, "write", slowly))
            sys.argv = ["raytrain", *self.arguments]
            main()


@dataclass(frozen=True)
class Command:
    processes: list[BaseProcess]
    output: Path

    def text(self) -> str:
        return "\n".join((self.output / name).read_text() for name in ("out", "err"))

    def ended(self) -> bool:
        return all(each.exitcode is not None for each in self.processes)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            over = self.ended() or time.monotonic() > deadline
            if condition():
                return
            if over or any(each.exitcode for each in self.processes[:1]):
                raise AssertionError(f"The command failed, hung or ended early:\n{self.text()}")
            time.sleep(0.02)

    def kill(self) -> list[int | None]:
        """Return the ranks' exit codes."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        return [each.exitcode for each in self.processes]


class Commands:
    """Runs commands in `cwd`, with a RAYTRAIN_HOME of their own. Close it to end what is left."""

    def __init__(self, home: Path, cwd: Path) -> None:
        self.home, self.cwd = home, cwd
        self._started: list[Command] = []
        self._held = ExitStack()

    def _port(self) -> int:
        """Hold a port without listening, so that only rank 0's server can take it."""
        held = self._held.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return int(held.getsockname()[1])

    def start(
        self, line: str, ranks: int = 1, *, tracked: bool = False, halt_at: int | None = None
    ) -> Command:
        """With `halt_at`, the run goes slowly and stands still at that step, to be killed."""
        command = Command([], Path(tempfile.mkdtemp(prefix="output-", dir=self.home.parent)))
        self._started.append(command)
        for name in ("out", "err"):
            (command.output / name).touch()
        port = self._port()
        shared = {key: value for key, value in os.environ.items() if key not in ELSEWHERE}
        shared["RAYTRAIN_HOME"] = str(self.home)
        for rank in range(ranks):
            torchrun = {
                **{"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
                **{
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": ranks,
                    "LOCAL_WORLD_SIZE": ranks,
                },
            }
            own = shared | {key: str(value) for key, value in torchrun.items() if ranks > 1}
            target = _Rank(shlex.split(line), own, self.cwd, command.output, tracked, halt_at)
            command.processes.append(FORKS.Process(target=target))
            command.processes[-1].start()
        return command

    def run(self, line: str, ranks: int = 1, *, tracked: bool = False) -> Any:
        """Return the JSON of a command, which must succeed."""
        command = self.start(f"{line} --json", ranks, tracked=tracked)
        command.wait_for(lambda: all(each.exitcode == 0 for each in command.processes))
        return json.loads((command.output / "out").read_text())

    def close(self) -> None:
        for command in self._started:
            command.kill()
        self._held.close()
