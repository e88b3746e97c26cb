"""A cache of Arrow tables, of bounded size, that all processes of a machine share."""

import fcntl
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from raytrain.errors import UsageError
from raytrain.storage import cache, disk, paths

DEFAULT_BYTES = 20e9
KEPT = 0.9
"""A full cache is emptied down to this share, so that its files are not listed for each new one."""
LOCKS = 256


@contextmanager
def _locked(file: Path) -> Iterator[int]:
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a fork
        os.close(descriptor)


def _write(table: pa.Table, sink: pa.NativeFile) -> int:
    with sink:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return int(sink.tell())


class TableCache:
    """Tables are memory-mapped, so readers share their pages. The least recently used go first."""

    def __init__(self, limit: float | None) -> None:
        """`limit` is in bytes. Without one, it also leaves half of the disk's room free."""
        # On a network disk, removing a file that another machine has mapped would crash that one.
        host = socket.gethostname()
        self.folder = cache.entry(paths.cache(), "row-groups", host, lambda folder: None)
        with _locked(self.folder / ".size") as ledger:
            room = int(os.read(ledger, 20) or 0) + disk.free(self.folder)
        self.limit = limit or min(DEFAULT_BYTES, room / 2)

    def touch(self, name: str) -> bool:
        """Mark a table as used. Returns whether it is there."""
        try:
            os.utime(f"{self.folder}/{name}", ns=(now := time.time_ns(), now))
        except FileNotFoundError:
            return False
        return True

    def get(self, name: str, make: Callable[[], pa.Table], what: str) -> pa.Table:
        """Return a table. Of all who miss it at once, one calls `make`. `what` is for errors."""
        if (table := self._mapped(name)) is None:
            with _locked(self.folder / f".lock-{zlib.crc32(name.encode()) % LOCKS}"):
                if (table := self._mapped(name)) is None:
                    self._store(name, table := make(), what)
        return table

    def _mapped(self, name: str) -> pa.Table | None:
        # Files are not synced, so a loss of power may have cut one short. It is then made again.
        with suppress(OSError, pa.ArrowInvalid), pa.memory_map(f"{self.folder}/{name}") as file:
            table = pa.ipc.open_stream(file).read_all()
            if table.num_rows and self.touch(name):
                return table
        return None

    def _store(self, name: str, table: pa.Table, what: str) -> None:
        if (size := _write(table, pa.MockOutputStream())) > self.limit:
            raise UsageError(
                f"{what} takes {disk.size(size)} when decoded, and the cache holds "
                f"{disk.size(self.limit)}. Raise train.shard_cache_gb, choose fewer `columns`, or "
                "write smaller row groups."
            )
        with _locked(self.folder / ".size") as ledger:
            if (used := int(os.read(ledger, 20) or 0)) + size > self.limit:
                used = self._evict(min(self.limit * KEPT, self.limit - size))
            disk.require_room(self.folder, size, f"{what}, within train.shard_cache_gb,")
            os.pwrite(ledger, b"%20d" % (used + size), 0)  # first: a crash may only overcount
            _write(table, pa.OSFile(str(partial := self.folder / ".partial"), "wb"))
            partial.replace(self.folder / name)
            self.touch(name)

    def _evict(self, most: float) -> int:
        """Remove tables until they take at most so many bytes. Returns how many they take."""
        found = [(file.stat(), file) for file in self.folder.glob("[!.]*")]
        used = sum(stat.st_size for stat, _ in found)
        for stat, file in sorted(found, key=lambda each: each[0].st_mtime_ns):
            if used <= most:
                break
            file.unlink()
            used -= stat.st_size
        return used
