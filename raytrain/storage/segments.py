"""Appending to a file in S3, which has no append: numbered segments, read as one.

A writer replaces its own segment with a longer one, and begins the next when it is full or when
another writer has come after it. So the segments stay few, and nothing written ever changes. A
segment that is marked as a rewrite takes the place of all before it.
"""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from raytrain.storage import s3

FULL = 128 << 10
REWRITE = "-whole"


class Segments:
    def __init__(self, folder: s3.S3Path, before: Callable[[], bytes]) -> None:
        self.folder, self.before = folder, before
        """`before` returns the plain file, which a run that was copied from a disk has."""
        self._lock = threading.Lock()
        self._text, self._seen = bytearray(), dict[str, int]()
        self._own, self._body = "", b""
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="journal")
        self._waiting: list[bytes] = []
        self._pending: list[Future[None]] = []

    def _list(self) -> list[Any]:
        found = [each for each in s3.entries(self.folder) if each.is_file]
        starts = (number for number, each in enumerate(found) if each.path.endswith(REWRITE))
        return found[max(starts, default=0) :]

    @staticmethod
    def _after(last: str | None) -> str:
        return f"{int(last.partition('-')[0]) + 1 if last else 1:08d}-{uuid.uuid4().hex[:8]}"

    def _put(self, own: str, body: bytes) -> None:
        s3.write(self.folder / own, body)
        self._own, self._body = own, body

    def read(self, offset: int, limit: int) -> bytes:
        """What is new goes to the end, so offsets hold even while two processes write."""
        with self._lock:
            found = self._list()
            if self._seen.keys() - {each.path for each in found}:  # rewritten, or another run
                self._text, self._seen = bytearray(), {}
            for each in found:
                if each.size > (seen := self._seen.get(each.path, 0)):
                    with s3.filesystem(self.folder).open_input_file(each.path) as file:
                        self._text += file.read_at(each.size - seen, seen)
                    self._seen[each.path] = each.size
            text = self._text if found else self.before()
            return bytes(text[offset : None if limit < 0 else offset + limit])

    def append(self, lines: bytes) -> None:
        with self._lock:
            own, body = self._own, self._body
            last = found[-1].base_name if (found := self._list()) else None
            if last != own or len(body) >= FULL:
                own, body = self._after(last), b"" if last else self.before()
            self._put(own, body + lines)

    def rewrite(self, lines: bytes) -> None:
        with self._lock:
            found = self._list()
            self._put(self._after(found[-1].base_name if found else None) + REWRITE, lines)

    def append_soon(self, line: bytes, check: Callable[[], object]) -> None:
        """Raises the error of an earlier one. Lines that pile up are sent together."""

        def send() -> None:
            if lines := self._waiting[:]:
                try:
                    check()
                    self.append(b"".join(lines))
                finally:
                    del self._waiting[: len(lines)]

        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        self._waiting.append(line)
        self._pending.append(self._pool.submit(send))

    def wait(self) -> None:
        for pending in self._pending[:]:
            pending.result()
