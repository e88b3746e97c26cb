"""Downloading files and folders from S3 into the cache, once on each machine."""

import json
import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal

from raytrain.errors import UsageError
from raytrain.storage import cache, disk, paths, patterns, s3
from raytrain.storage.cache import OnProgress
from raytrain.storage.ranges import File

MAX_LEASES = 16
"""Files of runs that a process keeps leased. Each download removes the copies with no lease."""
_leased: deque[Path] = deque()
Fetched = Literal["all", "all but Parquet", "nothing"]
WHOLE, POINTERS = "s3", "s3-pointers"
"""The kinds of cache entry."""
POINTER, MAX_POINTER = b"This file is in S3: ", 8192


def is_parquet(path: PurePath) -> bool:
    return path.suffix.lower() in (".parquet", ".parq", ".pq")


def _kind(copy: Path) -> str | None:
    """Return the kind of cache entry that a file lies in."""
    copy, root = copy.resolve(), paths.cache().resolve()
    inside = copy.is_relative_to(root) and copy != root
    return copy.relative_to(root).parts[0].rpartition("-")[0] if inside else None


def is_whole_copy(copy: Path) -> bool:
    return _kind(copy) == WHOLE


def has_pointers(copy: Path) -> bool:
    return _kind(copy) == POINTERS


def described(file: Path) -> File:
    """Return a local file, or the one in S3 that it points to, as it was when it was listed."""
    found = file.stat()
    small = found.st_size < MAX_POINTER
    if small and has_pointers(file) and (text := file.read_bytes()).startswith(POINTER):
        key, size, mtime_ns = json.loads(text.removeprefix(POINTER))
        return File(s3.S3Path(f"/{key}"), size, mtime_ns)
    return File(file, found.st_size, found.st_mtime_ns)


def data(url: s3.S3Path, root: Path, progress: OnProgress, fetched: Fetched = "all") -> Path:
    """Return a copy of a file or a folder. It is fetched again when anything in it has changed.

    Of a pattern, the folder in which it starts is fetched. A file that is not `fetched` is there
    as a small pointer, so that the copy can be listed and searched all the same.
    """
    if (start := patterns.root(url)) != url:
        assert isinstance(start, s3.S3Path)
        return data(start, root, progress, fetched).joinpath(*url.parts[len(start.parts) :])
    try:
        found = s3.info(url)
        listed = [found] if found.is_file else s3.files_under(url)
        above = PurePosixPath(url.key).parent
        files = {PurePosixPath(each.path).relative_to(above): each for each in listed}
        if not files:
            raise UsageError(f"There is no file or folder {url}.")
        if outside := [name for name in files if ".." in name.parts]:
            raise UsageError(f"{url} holds a name that leads out of it: {outside[0]}.")
        listing = {name: (each.path, each.size, each.mtime_ns) for name, each in files.items()}
        key = s3.endpoint(), list(listing.values())
        left = set(files if fetched == "nothing" else filter(is_parquet, files))
        left = set() if fetched == "all" else left
        earlier = root / f"{POINTERS}-{cache.digest([key, 'all but Parquet'])}"

        def fetch(folder: Path) -> None:
            needed = sum(files[name].size for name in files.keys() - left)
            disk.require_room(root, needed, f"A copy of {url}")

            def one(name: PurePosixPath) -> None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if name in left:
                    (folder / name).write_bytes(POINTER + json.dumps(listing[name]).encode())
                elif not is_parquet(name) and (earlier / name).exists():
                    _link(earlier / name, folder / name)
                else:
                    s3.copy(url.parent / name, folder / name)

            with ThreadPoolExecutor(16) as pool:
                for done, _ in enumerate(pool.map(one, files), 1):
                    progress(f"Fetching {url}", done, len(files))

        if left:
            return cache.entry(root, POINTERS, [key, fetched], fetch) / url.name
        return cache.entry(root, WHOLE, key, fetch) / url.name
    except OSError as error:
        if error.errno:  # this machine's own, such as a full disk
            raise
        raise UsageError(f"Cannot read {url}: {s3.cause(error)}") from None


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def run_file(url: s3.S3Path, root: Path) -> Path:
    """Return a copy of one file of a run, such as a checkpoint's weights, for use right now."""
    found = s3.info(url)
    if not found.is_file:
        raise FileNotFoundError(2, "No such file or directory", str(url))

    def fetch(folder: Path) -> None:
        for old in root.glob("fetched-*[0-9a-f]"):
            cache.remove_if_idle(old)
        disk.require_room(root, found.size, f"A copy of {url}")
        s3.copy(url, folder / url.name)

    key = s3.endpoint(), url.key, found.size, found.mtime_ns
    if (folder := cache.entry(root, "fetched", key, fetch)) not in _leased:
        _leased.append(folder)
    if len(_leased) > MAX_LEASES:
        cache.release(_leased.popleft())
    return folder / url.name
