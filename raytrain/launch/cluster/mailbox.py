"""What rank 0 of `evaluate` or `predict` sends to the head: numbered files in the shared storage.

A file is one line of JSON with events, and then a part of the output. The head removes each file
that it has read, so neither side holds more than one.
"""

import io
import itertools
import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raytrain.storage.local import Folder
from raytrain.storage.paths import storage
from raytrain.storage.s3_folder import folder_at

PART_BYTES = 8 << 20


class Sender(io.RawIOBase):
    """A file for the output, which also takes events. A thread posts what has gathered."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._number = folder, 0
        self._events: list[list[Any]] = []
        self._data = bytearray()
        self._lock, self._over = threading.Lock(), threading.Event()
        threading.Thread(target=self._post_often, name="mailbox", daemon=True).start()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._lock:
            self._data += data
        if len(self._data) >= PART_BYTES:
            self._post()
        return len(data)

    def send(self, kind: str, *values: Any) -> None:
        """Of the `progress` events in a row, only the last is kept."""
        with self._lock:
            if self._events and self._events[-1][0] == kind == "progress":
                self._events.pop()
            self._events.append([kind, *values])

    def _post(self) -> None:
        with self._lock:
            if self._events or self._data:
                part = json.dumps(self._events).encode() + b"\n" + self._data
                self._folder.write(str(self._number), part, durable=False)
                self._number, self._events, self._data = self._number + 1, [], bytearray()

    def _post_often(self) -> None:
        while not self._over.wait(5 * self._folder.poll_interval_s):
            with suppress(OSError):  # it is kept, and a full part or the last raises the error
                self._post()

    def close(self) -> None:
        if not self._over.is_set():
            self._over.set()
            self._post()
        super().close()


class Receiver:
    def __init__(self, folder: Folder) -> None:
        self.folder, self._number = folder, 0

    def take(self) -> Iterator[tuple[bytes, list[list[Any]]]]:
        """Yield the output and the events of each file that has come, in order."""
        for name in map(str, itertools.count(self._number)):
            if not (part := self.folder.read(name)):
                return
            self._number += 1
            (self.folder / name).remove()
            events, _, data = part.partition(b"\n")
            yield data, json.loads(events)


@contextmanager
def temporary() -> Iterator[Folder]:
    folder = folder_at(storage() / f".mailbox-{uuid.uuid4().hex[:12]}")
    folder.ensure()
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.remove()
