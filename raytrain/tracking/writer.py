"""The subprocess that mirrors a run into MLflow and TensorBoard while it trains.

It is a process, not a thread, so that MLflow never holds the interpreter of a worker that runs
inside the command, and so that a call that hangs can be left behind.
"""

import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from raytrain.runs.home import reference_to
from raytrain.runs.logs import Log
from raytrain.runs.run import RunDir
from raytrain.storage import s3
from raytrain.storage.paths import home
from raytrain.system import optional
from raytrain.system.subprocess import ManagedProcess, attach
from raytrain.tracking.board import TensorBoardWriter
from raytrain.tracking.cursor import Cursor
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import (
    CERTIFICATES,
    QUIET,
    brief,
    full_uri,
    named_uri,
    redact,
    refusal,
    sqlite_file,
    trusted,
)

PERIOD_S = 2.0
REMOTE_GRACE_S = 8.0
"""How long an ended run waits for a server. A file adds UPLOAD_S, and 1 s per UPLOAD_BYTES."""
UPLOAD_S = 3.0
UPLOAD_BYTES = 2_000_000
LOCAL_GRACE_S = 300.0
QUICK_S = 5.0
LOG = "logs/tracking.log"
_early: list[ManagedProcess] = []


def _new_process(log: Path) -> ManagedProcess:
    """It imports MLflow, and then waits for its orders."""
    return ManagedProcess(__name__, [], os.environ | QUIET, log, cwd=Path("/"))


@contextmanager
def writer_started(wanted: bool = True) -> Iterator[None]:
    """Start a coming `Writer`'s subprocess while the command imports torch, on another core.

    Beside the first steps, its imports would slow threads that fill the cores several times over.
    """
    if wanted and os.environ.get("RANK", "0") == "0" and optional.installed("mlflow"):
        _early.append(_new_process(Path(os.devnull)))
    try:
        yield
    finally:
        while _early:
            _early.pop().close()


class Writer:
    """The command's end of the subprocess. It sends nothing to a store that is not trusted."""

    def __init__(
        self, run: RunDir, uri: str | None, *, tensorboard: bool = False, quick: bool = False
    ) -> None:
        """A `quick` one gives the store QUICK_S in all, whatever there is to send."""
        self.run = run
        self.store = redact(full_uri(uri))
        self._warned = False
        sending = trusted(uri)
        self._warnings = [] if sending else [refusal(uri, reference_to(run))]
        self._ended = self._died = False
        Cursor.for_store(run, uri).write(run)  # names the store, should the command be killed
        self._environment = {
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
            **os.environ,
            **{
                name: str(Path(os.environ[name]).absolute())
                for name in CERTIFICATES
                if os.environ.get(name)
            },
            **QUIET,
            "MLFLOW_TRACKING_URI": (uri or "") if sending else "",
            "RAYTRAIN_HOME": str(home()),
        }
        self._options = {"tensorboard": tensorboard, "quick": quick, "sending": sending}
        self._log = Log(LOG, run.folder)
        home().mkdir(parents=True, exist_ok=True)
        self._start()

    def _start(self) -> None:
        (log := self._log.path).parent.mkdir(parents=True, exist_ok=True)
        self.process = _early.pop() if _early else _new_process(log)
        self.process.send((str(self.run.folder.path), log, self._environment, self._options))

    def _listen(self) -> None:
        gone = not self.process.alive
        remedy = (
            f"Nothing is lost: `raytrain sync {self.run.name}` sends whatever it still lacks at "
            "the end."
        )
        while reply := self.process.reply():
            kind, text = reply
            self._ended |= kind == "end"
            if kind == "warning":
                self._warnings.append(text)
            elif kind == "error" and not self._warned:
                self._warned = True
                self._warnings.append(
                    f"MLflow at {self.store} is not taking this run ({text}). {remedy}"
                )
        if gone and not (self._ended or self._died):
            self._died = True
            self._warnings.append(
                f"The process that sends this run to MLflow has died. Its output is in "
                f"{self.run.folder.path / LOG}. {remedy}"
            )

    def warning(self) -> str | None:
        """Return the next warning. A store's failures get only one."""
        self._listen()
        return self._warnings.pop(0) if self._warnings else None

    def finish(self) -> None:
        """Ask for the last push, restarting a dead subprocess. `busy` ends within the grace."""
        self._listen()
        if self._died:
            self.process.close()
            self._died = False
            self._start()
        self.process.send("finish")

    @property
    def busy(self) -> bool:
        return self.process.alive

    def close(self) -> None:
        self.process.close()
        self._log.close()


class _Subprocess:
    def __init__(
        self, run: RunDir, quick: bool, finishing: threading.Event, reply: Callable[[object], None]
    ) -> None:
        self.run, self.quick, self.finishing, self._reply = run, quick, finishing, reply
        self.uri = named_uri()
        grace_s = LOCAL_GRACE_S if sqlite_file(full_uri(self.uri)) else REMOTE_GRACE_S
        self.grace_s = QUICK_S if quick else grace_s
        self.last_error: str | None = None

    def reply(self, kind: str, text: str = "") -> None:
        self._reply((kind, text))

    def fail(self, error: str, *, final: bool) -> None:
        with suppress(OSError):
            cursor = Cursor.for_store(self.run, self.uri)
            cursor.error = error
            cursor.abandoned = self.run.attempts()[-1].number if final else cursor.abandoned
            cursor.write(self.run)
        if error != self.last_error:
            self.reply("error", error)
        self.last_error = error

    def allow_upload(self, size: int) -> None:
        if not self.quick:
            self.grace_s += size / UPLOAD_BYTES + (UPLOAD_S if self.finishing.is_set() else 0)

    def mirror(self) -> None:
        mirror, warn = None, partial(self.reply, "warning")
        while True:
            last = self.finishing.is_set()
            try:
                mirror = mirror or Mirror(self.run, self.uri, self.allow_upload, warn)
                mirror.push(status_first=self.quick)
            except Exception as error:  # noqa: BLE001 (no failure of a store may end a run)
                if brief(error) != self.last_error:
                    print(redact(traceback.format_exc()), file=sys.stderr)
                self.fail(brief(error), final=last)
                mirror = None  # a server that comes back may have another database
            if last:
                return
            self.finishing.wait(PERIOD_S)

    def main(self, tensorboard: bool, sending: bool) -> None:
        if not self.quick:  # where somebody waits, there is no training to yield to
            os.nice(5)
        thread = threading.Thread(target=self.mirror, daemon=True)
        if sending and optional.installed("mlflow"):
            _import_mlflow()
            thread.start()
        board = TensorBoardWriter(self.run) if tensorboard else None
        while not self.finishing.wait(PERIOD_S):
            if board:
                board.push()
        if board:
            board.close()
        since = time.monotonic()
        while thread.is_alive() and time.monotonic() - since < self.grace_s:
            thread.join(0.05)
        if thread.is_alive():
            self.fail("it is too slow", final=True)
        self.reply("end")
        os._exit(0)


def _import_mlflow() -> None:
    """Ahead of its use, so that the slow import does not count as a server's delay."""
    local = sqlite_file(full_uri(named_uri()))
    import_module("mlflow.store.tracking.sqlalchemy_store" if local else "mlflow")


def _main() -> None:
    orders: queue.SimpleQueue[tuple[str, Path, Mapping[str, str], Mapping[str, bool]]]
    orders, finishing = queue.SimpleQueue(), threading.Event()
    reply = attach(lambda each: finishing.set() if each == "finish" else orders.put(each))
    if orders.empty() and optional.installed("mlflow"):
        _import_mlflow()
    folder, log, environment, options = orders.get()
    os.environ.update(environment)
    os.chdir(home())
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    process = _Subprocess(RunDir(s3.parse(folder)), options["quick"], finishing, reply)
    process.main(options["tensorboard"], options["sending"])


if __name__ == "__main__":
    _main()
