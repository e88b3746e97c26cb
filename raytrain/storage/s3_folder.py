"""A run folder in S3, which has no append, rename or lock.

A file is written atomically by one request. A folder is hidden by a marker beside it while it is
filled or emptied. Two things keep a run from having two owners, and neither is enough alone:

- Each contender writes a claim file and lists the claims, and proceeds only if it sees no other. S3
  lists what was written before, so two cannot both see none. But a claim must expire after a crash,
  and a request may be delayed for longer.
- The files are then written with a conditional PUT. But some servers have none, and some let
  simultaneous ones all succeed: https://github.com/seaweedfs/seaweedfs/issues/8800
"""

import random
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, ClassVar

from raytrain.errors import RaytrainError, UsageError
from raytrain.storage import download, paths, s3
from raytrain.storage.local import TEMPORARY, Folder
from raytrain.storage.segments import Segments
from raytrain.system import optional

CLAIM = ".claim-"
CLAIM_S = 120
"""A claim this old was left by a crash."""
GROWING = (".jsonl", ".log")
LAST = ("run.json", "manifest.json")
"""Written after the other files of their folder."""
OWNED = ("run.json", "status.json")
"""Creating a folder with one of these makes an owner. Any other is created by the owner alone."""


def folder_at(path: Path) -> Folder:
    return S3Folder(path) if isinstance(path, s3.S3Path) else Folder(path)


@contextmanager
def written(name: str) -> Iterator[IO[bytes]]:
    """Yield a file on the cache's disk, which becomes the object at this URL if all goes well."""
    if not isinstance(url := s3.location(name, "-o"), s3.S3Path):
        raise UsageError(f"Cannot write {name}: expected a path or an s3:// URL.")
    optional.require("boto3", "An output in S3")
    if name.endswith("/") or _kind(url) == "Directory":
        raise UsageError(f"Cannot write {name}: it is a folder.")
    try:
        S3Folder(url.parent).ensure()
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}.") from None
    paths.cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=paths.cache()) as file:
        yield file
        file.seek(0)
        s3.upload(file, url)


def _marker(path: s3.S3Path) -> s3.S3Path:
    return path.with_name(TEMPORARY + path.name)


def _kind(path: s3.S3Path) -> str:
    return str(s3.info(path).type.name)


def _delete(path: s3.S3Path) -> None:
    store = s3.filesystem(path)
    with suppress(FileNotFoundError):
        if (kind := _kind(path)) != "NotFound":
            (store.delete_file if kind == "File" else store.delete_dir)(path.key)


def _replace(path: s3.S3Path, files: Mapping[str, Path]) -> None:
    """Empty a folder and copy these in, hiding it meanwhile. After a crash it stays hidden."""
    s3.write(_marker(path))
    _delete(path)
    for name in sorted(files, key=LAST.__contains__):
        s3.copy(files[name], path / name)
    _delete(_marker(path))


@dataclass(frozen=True)
class S3Folder(Folder):
    path: s3.S3Path
    on_disk: ClassVar[bool] = False
    poll_interval_s: ClassVar[float] = 0.5

    @property
    def _target(self) -> s3.S3Path:
        """This path, or for a marker the folder that it hides."""
        return self.path.with_name(self.path.name.removeprefix(TEMPORARY))

    def _joined(self, name: str) -> s3.S3Path:
        super()._joined(name)  # which refuses a way out
        return self.path / name

    def local(self, name: str) -> Path:
        return download.run_file(self._joined(name), paths.cache())

    def ensure(self) -> None:
        try:
            s3.write(probe := self.path / f".probe-{uuid.uuid4().hex[:12]}")
            _delete(probe)
        except OSError as error:
            raise OSError(None, s3.cause(error).removesuffix(".")) from None

    def exists(self, name: str = "") -> bool:
        kind = _kind(path := self.path / name)
        return kind == "File" or (kind == "Directory" and _kind(_marker(path)) == "NotFound")

    def names(self) -> list[str]:
        found = {each.base_name for each in s3.entries(self.path)}
        return sorted(name for name in found if name[0] != "." and TEMPORARY + name not in found)

    def files(self) -> list[str]:
        return [each.path.removeprefix(f"{self.path.key}/") for each in s3.files_under(self.path)]

    def temporaries(self) -> list[Folder]:
        return [self / name for name in self.files() if Path(name).name.startswith(TEMPORARY)]

    def old_temporaries(self, seconds: float) -> list[Folder]:
        found = (each for each in s3.entries(self.path) if each.base_name.startswith(TEMPORARY))
        old = (each for each in found if time.time() - each.mtime_ns / 1e9 > seconds)
        return [self / each.base_name for each in old]

    def size(self) -> int:
        found = s3.info(self._target)
        return sum(e.size for e in ([found] if found.is_file else s3.files_under(self._target)))

    def read(self, name: str, offset: int = 0, limit: int = -1) -> bytes:
        if name.endswith(GROWING):
            return _segments(self.path, name).read(offset, limit)
        return s3.read(self._joined(name))[offset : None if limit < 0 else offset + limit]

    def read_json(self, name: str) -> Any:
        # A read asks for the size and then for that many bytes, and a write may come in between.
        for _ in range(5):
            with suppress(RaytrainError):
                return super().read_json(name)
        return super().read_json(name)

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        s3.write(self._joined(name), data)

    def append(self, name: str, line: bytes) -> None:
        _segments(self.path, name).append(line)

    def append_soon(self, name: str, line: bytes, check: Callable[[], object]) -> None:
        _segments(self.path, name).append_soon(line, check)

    def rewrite(self, name: str, lines: bytes) -> None:
        _segments(self.path, name).rewrite(lines)

    def merge_segments(self, name: str) -> None:
        if data := self.read(name):
            self.write(name, data)

    def drop_torn_line(self, name: str) -> None:
        """No line is ever torn here."""

    def sync(self, name: str) -> None:
        _segments(self.path, name).wait()

    def _fill(self, files: Mapping[str, Path]) -> None:
        if self.exists():
            raise FileExistsError(str(self.path))
        _replace(self.path, files)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        paths.cache().mkdir(parents=True, exist_ok=True)  # /tmp may be too small for a checkpoint
        with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=paths.cache()) as name:
            yield Path(name)
            self._fill({each: Path(name, each) for each in Folder(Path(name)).files()})

    def create(self, files: Mapping[str, bytes]) -> bool:
        prefix = f"{CLAIM}{self.path.name}@"
        while not self.exists():
            claim = self.path.with_name(prefix + uuid.uuid4().hex[:12])
            since = time.monotonic()
            s3.write(claim)
            try:
                listed = s3.entries(self.path.parent)
                made = {e.base_name: e.mtime_ns for e in listed if e.base_name.startswith(prefix)}
                now = made.pop(claim.name)
                if all(now - then > CLAIM_S * 1e9 for then in made.values()):
                    if files.keys().isdisjoint(OWNED):
                        return super().create(files)
                    taken, left_over = self.exists(), _kind(_marker(self.path)) != "NotFound"
                    if time.monotonic() - since < CLAIM_S / 2:  # or else it claims again
                        return not taken and self._fill_new(files, left_over)
            finally:
                _delete(claim)
            time.sleep(random.SystemRandom().uniform(0.05, 1))
        return False

    def _fill_new(self, files: Mapping[str, bytes], left_over: bool) -> bool:
        """Only one caller's last file can go through, whatever has become of the claims."""
        names = sorted(files, key=LAST.__contains__)
        if left_over:
            _delete(self.path)
        elif len(names) == 1:  # as in an attempt: one request decides, and needs no marker
            return s3.put_new(self.path / names[0], files[names[0]])
        s3.write(_marker(self.path))
        won = all(s3.put_new(self.path / name, files[name]) for name in names)
        if won or self.exists(names[-1]):
            _delete(_marker(self.path))
        return won

    def copy_to(self, target: Folder) -> None:
        if isinstance(target, S3Folder):
            target._fill({name: self.path / name for name in self.names()})
        else:
            super().copy_to(target)

    def remove(self) -> None:
        """Remove this folder or file. Removing a marker removes the folder that it hides."""
        if (kind := _kind(self._target)) == "File":
            _delete(self._target)
        elif kind == "Directory" or self._target != self.path:
            _replace(self._target, {})


@lru_cache(maxsize=512)
def _segments(folder: s3.S3Path, name: str) -> Segments:
    return Segments(folder / "segments" / name, lambda: s3.read(folder / name))
