"""The cache of prepared data: each entry is built once, however many commands want it."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from raytrain.storage import disk
from raytrain.storage.local import fsync

OnProgress = Callable[[str, int, int], None]
"""Takes a label, how much is done and how much there is."""
_LEASES: dict[Path, int] = {}
"""Open, share-locked files, one per entry that this process uses. They end with the process."""


def digest(*parts: object) -> str:
    """Hash JSON values into a short key."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    return sha256(path)[:32]


def asset_digests(assets: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(assets[name]).hexdigest() for name in sorted(assets)}


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Describe files well enough to notice a change, without reading them."""
    stats = ((path, path.stat()) for path in paths)
    return [(str(path), each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in stats]


def _lock(entry: Path, kind: str) -> Path:
    folder = entry.parent / ".locks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{entry.name.removesuffix('.partial')}.{kind}"


def entry(cache: Path, kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the folder for `key`, which `build` fills if there is none. It appears atomically."""
    folder = cache / f"{kind}-{digest(key)}"
    if folder not in _LEASES:
        _LEASES[folder] = os.open(_lock(folder, "use"), os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(_LEASES[folder], fcntl.LOCK_SH)
    with FileLock(_lock(folder, "build")):
        if not folder.exists():
            partial = folder.with_name(folder.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                for file in filter(Path.is_file, partial.iterdir()):
                    fsync(file)  # or a loss of power could leave it empty
                partial.rename(folder)
            except OSError as error:
                if error.errno == errno.ENOSPC:  # its size could not be known before
                    raise disk.filled_by(partial, f"The cache entry {kind}") from error
                raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def finished(cache: Path, kind: str) -> list[Path]:
    """List the complete entries of a kind. They are not leased, so any may vanish meanwhile."""
    return [folder for folder in cache.glob(f"{kind}-*") if folder.suffix != ".partial"]


def release(folder: Path) -> None:
    """End this process's lease of an entry, which may then be removed."""
    if folder in _LEASES:
        os.close(_LEASES.pop(folder))


@contextmanager
def _exclusive(folder: Path) -> Iterator[bool]:
    with _lock(folder, "use").open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def idle_entries(cache: Path) -> list[Path]:
    """List the entries that no process is using or building."""
    idle = []
    for folder in sorted(cache.glob("[!.]*/")):
        with _exclusive(folder) as free:
            if free:
                idle.append(folder)
    return idle


def remove_if_idle(folder: Path) -> bool:
    with _exclusive(folder) as free:
        if free and folder.exists():
            partial = folder.with_name(folder.name.removesuffix(".partial") + ".partial")
            if partial != folder:  # so that an interrupted removal leaves no half entry
                shutil.rmtree(partial, ignore_errors=True)
                folder.rename(partial)
            shutil.rmtree(partial)
        return free
