"""Running commands on several ranks, as torchrun would, from a fork server with torch loaded."""

import json
import multiprocessing
import os
import runpy
import shlex
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from raytrain.launch.claims import SHARE
from raytrain.runs.journal import Journal
from raytrain.runs.run import SECRET_VARIABLE

FORKS = multiprocessing.get_context("forkserver")
PRELOAD = ("raytrain.cli.main", "raytrain.testing.commands", "raytrain.testing.preload")
PATIENCE_S = 600  # it only ends a hang
ELSEWHERE = ("MLFLOW_TRACKING_URI", "RAYTRAIN_STORAGE", "RAYTRAIN_ADDRESS")
STREAMS = ("out", "err")
_POLLING = threading.Lock()
"""Starting a process polls all others, and two threads polling one would lose its exit code."""


def start_server() -> None:
    """Start the server's imports now, beside the caller's."""
    # It removes the semaphores of runs that were killed on purpose, and would call those leaked.
    with mock.patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
    FORKS.set_forkserver_preload(list(PRELOAD))
    forkserver.ensure_running()


class NoWriter:
    """Stands in for the MLflow writer, which takes seconds to start."""

    busy = False

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    warning = finish = close = __init__


def _end_with_caller() -> None:
    """Or a killed selftest would leave its runs going."""
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(1)


def _seed_anew() -> None:
    """As in a new process. All forks would draw alike from a generator that nothing has seeded."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _score_at_most(most: int) -> None:
    from raytrain.engine.evaluator import predict_split

    def first(task: Any, model: Any, data: Any, examples: int, *rest: Any) -> Any:
        return predict_split(task, model, data, min(examples, most), *rest)

    for user in ("inference.evaluate", "engine.evaluator"):
        mock.patch(f"raytrain.{user}.predict_split", first).start()


def _rank(
    argv: list[str],
    environment: Mapping[str, object],
    cwd: Path,
    output: Path,
    tracked: bool,
    halt_at: int | None,
    most_scored: int | None = None,
) -> None:
    threading.Thread(target=_end_with_caller, daemon=True).start()
    os.environ.clear()
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.chdir(cwd)
    for descriptor, name in enumerate(STREAMS, 1):
        os.dup2(os.open(output / name, os.O_WRONLY | os.O_APPEND), descriptor)
    write = Journal.write

    def slowly(journal: Journal, step: int, *rest: Any) -> None:
        time.sleep(0.02 if step < (halt_at or 0) else PATIENCE_S)
        write(journal, step, *rest)

    starters = "driver.supervisor.Writer", "tracking.sync.Writer", "tracking.writer._new_process"
    for name in () if tracked or argv[0] != "raytrain" else starters:
        mock.patch(f"raytrain.{name}", NoWriter).start()
    if halt_at:
        mock.patch.object(Journal, "write", slowly).start()
    if most_scored:
        _score_at_most(most_scored)
    _seed_anew()
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__")


@dataclass(frozen=True)
class Command:
    processes: list[BaseProcess]
    output: Path
    out_of_time: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        for name in STREAMS:
            (self.output / name).touch()

    def fork(
        self,
        line: str,
        environment: Mapping[str, object],
        cwd: Path,
        port: int,
        ranks: int = 1,
        *,
        tracked: bool = False,
        halt_at: int | None = None,
        grouped: bool = False,
        module: str = "raytrain",
        most_scored: int | None = None,
        fresh: bool = False,
    ) -> None:
        """Start the ranks. With `halt_at`, the run goes slowly and waits at that step for a kill.

        A `grouped` single rank has a process group and DDP too. An evaluation takes the first
        `most_scored` examples. A `fresh` rank is a new Python, whose sets have another order.
        """
        group = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        group |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        argv = [module, *shlex.split(line)]
        for rank in range(ranks):
            torchrun = group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 or grouped else {}
            arguments = argv, {**environment, **torchrun}, cwd, self.output, tracked, halt_at
            kind = multiprocessing.get_context("spawn").Process if fresh else FORKS.Process
            with _POLLING:
                (process := kind(target=_rank, args=(*arguments, most_scored))).start()
            self.processes.append(process)

    def text(self, *streams: str) -> str:
        return "\n".join((self.output / name).read_text() for name in streams or STREAMS)

    def exit_codes(self) -> list[int | None]:
        with _POLLING:
            return [each.exitcode for each in self.processes]

    def ended(self) -> bool:
        return None not in self.exit_codes()

    def wait_for(self, condition: Callable[[], object], every_s: float = 0.02) -> Any:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            over = self.ended() or self.exit_codes()[0]
            if value := condition():
                return value
            if over or time.monotonic() > deadline or self.out_of_time():
                how = "failed or ended early" if over else "did not end in time"
                raise AssertionError(f"The command {how}:\n{self.text()}")
            time.sleep(every_s)

    def kill(self) -> list[int | None]:
        """Return the ranks' exit codes."""
        with _POLLING:
            for process in self.processes:
                process.kill()
        while not self.ended():
            time.sleep(0.005)
        return self.exit_codes()


class Commands:
    """Runs commands in `cwd`, with their own RAYTRAIN_HOME. Close it to end the rest."""

    def __init__(self, home: Path, cwd: Path, deadline: float | None = None) -> None:
        """No command is waited for beyond `deadline`, in `time.monotonic`."""
        self.home, self.cwd, self.deadline = home, cwd, deadline
        self._started: list[Command] = []
        self._held = ExitStack()

    def out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def _port(self) -> int:
        """Hold a port without listening, so that only rank 0's server can take it."""
        held = self._held.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return int(held.getsockname()[1])

    def start(self, line: str, ranks: int = 1, **options: Any) -> Command:
        output = Path(tempfile.mkdtemp(prefix="output-", dir=self.home.parent))
        self._started.append(command := Command([], output, self.out_of_time))
        environment = {key: value for key, value in os.environ.items() if key not in ELSEWHERE}
        environment["RAYTRAIN_HOME"] = str(self.home)
        environment[SHARE] = "1"  # these small runs go side by side, and some wait to be killed
        environment[SECRET_VARIABLE] = "test"  # or no two private runs could be compared
        command.fork(line, environment, self.cwd, self._port(), ranks, **options)
        return command

    def run(self, line: str, ranks: int = 1, **options: Any) -> Any:
        """Return the JSON of a command, which must succeed."""
        command = self.start(f"{line} --json", ranks, **options)
        command.wait_for(lambda: set(command.exit_codes()) == {0})
        return json.loads(command.text("out"))

    def close(self) -> None:
        for command in self._started:
            command.kill()
        self._held.close()
