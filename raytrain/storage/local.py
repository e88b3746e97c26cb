"""File operations on a run folder on a disk. Each write is atomic.

The folder may be somebody else's, so no operation follows a link or a `..` out of it.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from raytrain.errors import RaytrainError, UsageError, quote

TEMPORARY = ".partial-"
"""Starts the name of anything half written or half removed."""


class OutsideError(UsageError):
    """A link or a stored name leads out of the folder."""


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


def _temporary(beside: Path) -> Path:
    return beside.with_name(TEMPORARY + uuid.uuid4().hex[:12])


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Folder:
    path: Path
    root: Path | None = field(default=None, compare=False, repr=False)
    """The folder that this one was reached from. Links may lead anywhere within that."""
    on_disk: ClassVar[bool] = True
    poll_interval_s: ClassVar[float] = 0.1
    """Seconds between two polls of a process that waits for a change."""

    def __truediv__(self, name: str) -> "Folder":
        return type(self)(self._joined(name), self.root or self.path)

    def beside(self, name: str) -> "Folder":
        path = type(self)(self.path.parent)._joined(name)
        if path.parent != self.path.parent:
            raise OutsideError(f"{self.path} names {quote(name)}, which does not lie beside it.")
        return type(self)(path, self.root)

    def _joined(self, name: str) -> Path:
        if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
            raise OutsideError(f"The name {quote(name)} leads out of {self.path}.")
        return self.path / name

    def place(self, name: str = "") -> Path:
        """Return the path of an entry, which need not exist. Raises if it would lead outside."""
        path, root = self._joined(name), self.root or self.path
        prefix = str(root)
        for part in path.parts[len(root.parts) :]:
            link = os.path.islink(prefix := f"{prefix}/{part}")  # noqa: PTH114 (for speed)
            if link and not Path(os.path.realpath(prefix)).is_relative_to(os.path.realpath(root)):
                raise OutsideError(
                    f"{prefix} is a link out of {root}, which raytrain does not follow. If you "
                    "trust what it leads to, move or copy that into its place."
                )
        return path

    def local(self, name: str) -> Path:
        """Return a file as one on this machine, for a library to read."""
        return self.place(name)

    def ensure(self) -> None:
        """Make sure that files can be written here."""
        self.path.mkdir(parents=True, exist_ok=True)

    def files(self) -> list[str]:
        """List the files at any depth, by their paths from here."""
        found = (path for path in self.place().rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def exists(self, name: str = "") -> bool:
        return (self.path / name).exists()

    def names(self) -> list[str]:
        """List the entries that are complete."""
        try:
            return sorted(each.name for each in self.place().iterdir() if each.name[0] != ".")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def temporaries(self) -> list["Folder"]:
        """List what interrupted writes and removals left, at any depth."""
        return [Folder(path) for path in sorted(self.place().rglob(TEMPORARY + "*"))]

    def old_temporaries(self, seconds: float) -> list["Folder"]:
        """List the temporaries right here that nothing has touched for this long."""
        paths = sorted(self.path.glob(TEMPORARY + "*"))
        return [Folder(path) for path in paths if time.time() - path.stat().st_mtime > seconds]

    def size(self) -> int:
        paths = self.path.rglob("*") if self.path.is_dir() else [self.path]
        return sum(path.lstat().st_size for path in paths if path.is_file())

    def read(self, name: str, offset: int = 0, limit: int = -1) -> bytes:
        """Return a file's bytes, or none if it is absent."""
        try:
            with self.place(name).open("rb") as file:
                file.seek(offset)
                return file.read(limit)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def read_json(self, name: str) -> Any:
        """Return a file's value, or None if it is absent or empty."""
        data = self.read(name)
        try:
            return json.loads(data) if data else None
        except ValueError as error:
            raise RaytrainError(f"{self.path / name} is damaged: {error}.") from None

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Replace a file. A durable write also survives a loss of power."""
        target = self.place(name)
        if "/" in name:
            (self.path / name.partition("/")[0]).mkdir(exist_ok=True)  # never the folder itself
            target.parent.mkdir(parents=True, exist_ok=True)
        temporary = _temporary(target)
        try:
            temporary.write_bytes(data)
            if durable:
                fsync(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def append(self, name: str, line: bytes) -> None:
        """Add one line in a single write, so that two processes' lines do not mix."""
        with self.place(name).open("ab", buffering=0) as file:
            written = file.write(line)
            if written < len(line):  # the next write reports why: usually a full disk
                start = file.tell() - written
                try:
                    while written < len(line):
                        written += file.write(line[written:])
                except OSError:
                    file.truncate(start)
                    raise

    def append_soon(self, name: str, line: bytes, check: Callable[[], object]) -> None:
        """Check and append, in the background where that is slow. `sync` waits for it."""
        check()
        self.append(name, line)

    def rewrite(self, name: str, lines: bytes) -> None:
        """Replace all that was appended. Only the run's owner may."""
        self.write(name, lines)

    def merge_segments(self, name: str) -> None:
        """Leave all that was appended as one plain file, which on a disk it always is."""

    def drop_torn_line(self, name: str) -> None:
        """Cut off a last line that has no end. Only the run's owner may."""
        with suppress(FileNotFoundError), self.place(name).open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            while end:
                start = file.seek(max(0, end - 65536))
                if (newline := file.read(end - start).rfind(b"\n")) >= 0:
                    end = start + newline + 1
                    break
                end = start
            file.truncate(end)

    def sync(self, name: str) -> None:
        with suppress(FileNotFoundError):
            fsync(self.place(name))

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a directory to fill, which then becomes this folder all at once.

        Raises FileExistsError if the folder exists by then.
        """
        temporary = _temporary(self.place())
        temporary.mkdir(parents=True)
        try:
            yield temporary
            mode = temporary.stat().st_mode & 0o666
            for path in temporary.rglob("*"):
                if path.is_file():
                    with suppress(PermissionError):  # some network file systems have no modes
                        path.chmod(mode)  # safetensors writes files that only their owner can read
                fsync(path)
            fsync(temporary)
            try:
                temporary.rename(self.path)
            except OSError:
                if self.path.exists():
                    raise FileExistsError(self.path) from None
                raise
            fsync(self.path.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def create(self, files: Mapping[str, bytes]) -> bool:
        """Create this folder with these files. Of several callers, exactly one gets True."""
        try:
            with self.staged() as directory:
                write_files(directory, files)
        except FileExistsError:
            return False
        return True

    def copy_to(self, target: "Folder") -> None:
        """Copy a folder of files that are never changed in place, so that links will do."""
        with target.staged() as directory:
            for name in self.names():
                try:
                    (directory / name).hardlink_to(self.local(name).resolve())
                except OSError:
                    shutil.copyfile(self.local(name), directory / name)

    def remove(self) -> None:
        """Remove this folder or file. An interrupted removal leaves only a temporary."""
        if self.root:
            Folder(self.path.parent, self.root).place()  # a link itself may go
        with suppress(FileNotFoundError):
            temporary = self.path.rename(_temporary(self.path))
            if temporary.is_dir() and not temporary.is_symlink():
                shutil.rmtree(temporary)
            else:
                temporary.unlink()
