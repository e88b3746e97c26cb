"""A run folder in S3, which has no append, rename or lock.

A file is written whole by one request. A folder is hidden by a marker beside it while it is filled
or emptied. Of several who would create one, each leaves a claim and lists the claims, and only one
who sees no other goes on: S3 lists what was written before, so two cannot both see none. But a
claim must lapse after a crash, and a request may be held up for longer. So a run's or an
attempt's files are then written on the condition that they do not exist, which the server decides.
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
from typing import Any, ClassVar

from raytrain.errors import RaytrainError
from raytrain.storage import download, paths, s3
from raytrain.storage.local import TEMPORARY, Folder
from raytrain.storage.segments import Segments

CLAIM = ".claim-"
CLAIM_S = 120
"""A claim this old was left by a crash."""
GROWING = (".jsonl", ".log")
LAST = ("run.json", "manifest.json")
"""Written after the other files of their folder."""
OWNED = ("run.json", "status.json")
"""Creating a folder with one of these makes an owner. Any other is created by the owner alone."""


def folder_at(path: Path) -> Folder:
    return Bucket(path) if isinstance(path, s3.S3Path) else Folder(path)


@dataclass(frozen=True)
class Bucket(Folder):
    path: s3.S3Path
    on_disk: ClassVar[bool] = False
    pace: ClassVar[float] = 0.5

    @property
    def _fs(self) -> Any:
        return s3.filesystem(self.path)

    @property
    def _marker(self) -> "Bucket":
        return Bucket(self.path.with_name(TEMPORARY + self.path.name))

    def _joined(self, name: str) -> s3.S3Path:
        super()._joined(name)  # which refuses a way out
        return self.path / name

    def _kind(self) -> str:
        kind: str = self._fs.get_file_info(self.path.key).type.name
        return kind

    def _get(self) -> bytes:
        with suppress(FileNotFoundError), self._fs.open_input_file(self.path.key) as file:
            return bytes(file.read())
        return b""

    def _put(self, data: bytes = b"") -> None:
        with self._fs.open_output_stream(self.path.key, compression=None) as file:
            file.write(data)

    def _delete(self) -> None:
        with suppress(FileNotFoundError):
            if (kind := self._kind()) != "NotFound":
                (self._fs.delete_file if kind == "File" else self._fs.delete_dir)(self.path.key)

    def local(self, name: str) -> Path:
        return download.passing(self._joined(name), paths.cache())

    def ensure(self) -> None:
        probe = Bucket(self.path / f".probe-{uuid.uuid4().hex[:12]}")
        try:
            probe._put()
            probe._delete()
        except OSError as error:
            raise OSError(None, s3.cause(error).removesuffix(".")) from None

    def exists(self, name: str = "") -> bool:
        target = Bucket(self.path / name)
        kind = target._kind()
        return kind == "File" or (kind == "Directory" and target._marker._kind() == "NotFound")

    def names(self) -> list[str]:
        found = {each.base_name for each in s3.entries(self.path)}
        return sorted(name for name in found if name[0] != "." and TEMPORARY + name not in found)

    def _deep(self) -> list[Any]:
        return [each for each in s3.entries(self.path, deep=True) if each.is_file]

    def files(self) -> list[str]:
        return [each.path.removeprefix(f"{self.path.key}/") for each in self._deep()]

    def temporaries(self) -> list[Folder]:
        return [self / name for name in self.files() if Path(name).name.startswith(TEMPORARY)]

    def old_temporaries(self, seconds: float) -> list[Folder]:
        found = (each for each in s3.entries(self.path) if each.base_name.startswith(TEMPORARY))
        old = (each for each in found if time.time() - each.mtime_ns / 1e9 > seconds)
        return [self / each.base_name for each in old]

    def size(self) -> int:
        hidden = Bucket(self.path.with_name(self.path.name.removeprefix(TEMPORARY)))
        found = self._fs.get_file_info(hidden.path.key)
        return sum(each.size for each in ([found] if found.is_file else hidden._deep()))

    def read(self, name: str, offset: int = 0, limit: int = -1) -> bytes:
        if name.endswith(GROWING):
            return _segments(self, name).read(offset, limit)
        return Bucket(self._joined(name))._get()[offset : None if limit < 0 else offset + limit]

    def read_json(self, name: str) -> Any:
        # A read asks for the size and then for that many bytes, and a write may come in between.
        for _ in range(5):
            with suppress(RaytrainError):
                return super().read_json(name)
        return super().read_json(name)

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        Bucket(self._joined(name))._put(data)

    def append(self, name: str, line: bytes) -> None:
        _segments(self, name).append(line)

    def append_soon(self, name: str, line: bytes, check: Callable[[], object]) -> None:
        _segments(self, name).append_soon(line, check)

    def rewrite(self, name: str, lines: bytes) -> None:
        _segments(self, name).rewrite(lines)

    def bind(self, name: str) -> None:
        if data := self.read(name):
            self.write(name, data)

    def drop_torn_line(self, name: str) -> None:
        """No line is ever torn here."""

    def sync(self, name: str) -> None:
        _segments(self, name).wait()

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        """Empty this folder, and hide it meanwhile. After a crash it stays hidden."""
        self._marker._put()
        self._delete()
        yield
        self._marker._delete()

    def _fill(self, files: Mapping[str, Path]) -> None:
        if self.exists():
            raise FileExistsError(str(self.path))
        with self._hidden():
            for name in sorted(files, key=LAST.__contains__):
                s3.copy(files[name], self.path / name)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        paths.cache().mkdir(parents=True, exist_ok=True)  # /tmp may be too small for a checkpoint
        with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=paths.cache()) as name:
            yield Path(name)
            self._fill({each: Path(name, each) for each in Folder(Path(name)).files()})

    def create(self, files: Mapping[str, bytes]) -> bool:
        prefix = f"{CLAIM}{self.path.name}@"
        while not self.exists():
            claim = Bucket(self.path.with_name(prefix + uuid.uuid4().hex[:12]))
            since = time.monotonic()
            claim._put()
            try:
                listed = s3.entries(self.path.parent)
                made = {e.base_name: e.mtime_ns for e in listed if e.base_name.startswith(prefix)}
                now = made.pop(claim.path.name)
                if all(now - then > CLAIM_S * 1e9 for then in made.values()):
                    if files.keys().isdisjoint(OWNED):
                        return super().create(files)
                    taken, left_over = self.exists(), self._marker._kind() != "NotFound"
                    if time.monotonic() - since < CLAIM_S / 2:  # or else it claims again
                        return not taken and self._fill_new(files, left_over)
            finally:
                claim._delete()
            time.sleep(random.SystemRandom().uniform(0.05, 1))
        return False

    def _fill_new(self, files: Mapping[str, bytes], left_over: bool) -> bool:
        """Only one caller's last file can go through, whatever has become of the claims."""
        names = sorted(files, key=LAST.__contains__)
        if left_over:
            self._delete()
        elif len(names) == 1:  # as in an attempt: one request decides, and needs no marker
            return s3.put_new(self.path / names[0], files[names[0]])
        self._marker._put()
        won = all(s3.put_new(self.path / name, files[name]) for name in names)
        if won or self.exists(names[-1]):
            self._marker._delete()
        return won

    def copy_to(self, target: Folder) -> None:
        assert isinstance(target, Bucket)
        target._fill({name: self.path / name for name in self.names()})

    def remove(self) -> None:
        """Remove this folder or file. Removing a scrap removes the folder that it hides."""
        target = Bucket(self.path.with_name(self.path.name.removeprefix(TEMPORARY)))
        if target._kind() == "File":
            target._delete()
        elif target != self or target._kind() == "Directory":
            with target._hidden():
                pass


@lru_cache(maxsize=512)
def _segments(folder: Bucket, name: str) -> Segments:
    return Segments(folder.path / "segments" / name, Bucket(folder.path / name)._get)
