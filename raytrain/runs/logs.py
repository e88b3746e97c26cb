"""A subprocess's log file in a run folder, on a disk or in S3."""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from raytrain.storage.local import Folder

LOG = "logs/workers.log"


class Log:
    """`path` is the file in the folder, or else a temporary one whose lines are sent there."""

    def __init__(self, name: str, folder: Folder | None = None) -> None:
        self.name, self._folder = name, folder
        self._thread: threading.Thread | None = None
        if folder and folder.on_disk:
            self.path = folder.place(name)
            return
        self._file = tempfile.NamedTemporaryFile(prefix="raytrain-", suffix=".log")  # noqa: SIM115
        self.path, self._sent = Path(self._file.name), 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._relay, name="log", daemon=True)
        self._thread.start()

    def send_to(self, folder: Folder) -> None:
        """Name the folder, for a subprocess that was started before there was one."""
        if folder.on_disk:
            folder.place(self.name).parent.mkdir(exist_ok=True)
        self._folder = folder

    def end(self) -> str:
        """Return the log tail."""
        return self.path.read_bytes()[-2000:].decode(errors="replace").strip()

    def _relay(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(2.0)
            with suppress(OSError), self.path.open("rb") as file:
                file.seek(self._sent)
                data = file.read()
                data = data if last else data[: data.rfind(b"\n") + 1]
                if data and self._folder:
                    self._folder.append(self.name, data)
                    self._sent += len(data)

    def close(self) -> None:
        if self._thread and not self._closing.is_set():
            self._closing.set()
            self._thread.join()
            self._file.close()
