"""The helper process that mirrors a run while it trains.

It is a process, not a thread, so that MLflow never holds the interpreter of a worker that runs
inside the command, and so that a call that hangs can be left behind.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from raytrain import optional, s3
from raytrain.processes import Helper, attach
from raytrain.runs.home import home
from raytrain.runs.logs import Log
from raytrain.runs.run import Run
from raytrain.tracking.board import Board
from raytrain.tracking.cursor import Cursor
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import QUIET, full_uri, named_uri, redact, sqlite_file

PERIOD_S = 2.0
REMOTE_GRACE_S = 8.0
"""How long an ended run waits for a server. A file adds UPLOAD_S, and 1 s per UPLOAD_BYTES."""
UPLOAD_S = 3.0
UPLOAD_BYTES = 2_000_000
LOCAL_GRACE_S = 300.0


class Writer:
    """The command's end of the helper."""

    def __init__(self, run: Run, uri: str | None, *, tensorboard: bool = False) -> None:
        self.run = run
        self.store = redact(full_uri(uri))
        self.warned = False
        Cursor.for_store(run, uri).write(run)  # names the store, should the command be killed
        environment = {
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
            **os.environ,
            **QUIET,
            "MLFLOW_TRACKING_URI": uri or "",
            "RAYTRAIN_HOME": str(home()),
        }
        arguments = [str(run.folder.path), *(["tensorboard"] if tensorboard else [])]
        self._log = Log("logs/tracking.log", run.folder)
        home().mkdir(parents=True, exist_ok=True)
        self.helper = Helper(__name__, arguments, environment, self._log.path, cwd=home())

    def warning(self) -> str | None:
        """Return a warning the first time that the store fails."""
        if (error := self.helper.reply()) is None or self.warned:
            return None
        self.warned = True
        return (
            f"MLflow at {self.store} is not taking this run ({error}). Nothing is lost: "
            f"`raytrain sync {self.run.name}` sends whatever it still lacks at the end."
        )

    def finish(self) -> None:
        """Ask for the last push. `busy` turns False within the grace."""
        self.helper.send("finish")

    @property
    def busy(self) -> bool:
        return self.helper.alive

    def close(self) -> None:
        self.helper.close()
        self._log.close()


def brief(error: BaseException) -> str:
    """Return the root cause of an error, on one line and without credentials."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(redact(text or type(error).__name__).split())[:200]


class _Process:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.uri = named_uri()
        self.finishing = threading.Event()
        self.reply = attach(lambda line: self.finishing.set())
        self.grace_s = LOCAL_GRACE_S if sqlite_file(full_uri(self.uri)) else REMOTE_GRACE_S
        self.last_error: str | None = None

    def fail(self, error: str, *, final: bool) -> None:
        with suppress(OSError):
            cursor = Cursor.for_store(self.run, self.uri)
            cursor.error = error
            cursor.abandoned = self.run.attempts()[-1].number if final else cursor.abandoned
            cursor.write(self.run)
        if error != self.last_error:
            self.reply(error)
        self.last_error = error

    def allow_upload(self, size: int) -> None:
        self.grace_s += size / UPLOAD_BYTES + (UPLOAD_S if self.finishing.is_set() else 0)

    def mirror(self) -> None:
        mirror = None
        while True:
            last = self.finishing.is_set()
            try:
                mirror = mirror or Mirror(self.run, self.uri, self.allow_upload)
                mirror.push()
            except Exception as error:  # noqa: BLE001 (no failure of a store may end a run)
                if brief(error) != self.last_error:
                    print(redact(traceback.format_exc()), file=sys.stderr)
                self.fail(brief(error), final=last)
                mirror = None  # a server that comes back may have another database
            if last:
                return
            self.finishing.wait(PERIOD_S)

    def main(self, tensorboard: bool) -> None:
        os.nice(5)
        thread = threading.Thread(target=self.mirror, daemon=True)
        if optional.installed("mlflow"):
            import mlflow  # noqa: F401 (its slow import must not count as the server's delay)

            thread.start()
        board = Board(self.run) if tensorboard else None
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
        os._exit(0)


if __name__ == "__main__":
    _Process(Run(s3.parse(sys.argv[1]))).main("tensorboard" in sys.argv[2:])
