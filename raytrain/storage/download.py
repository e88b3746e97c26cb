"""Downloading files and folders from S3 into the cache, once on each machine."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from raytrain.errors import UsageError
from raytrain.storage import cache, disk, patterns, s3
from raytrain.storage.cache import OnProgress

MAX_LEASES = 16
"""Files of runs that a process keeps leased. Each download removes the copies with no lease."""
_leased: deque[Path] = deque()


def data(url: s3.S3Path, root: Path, progress: OnProgress) -> Path:
    """Return a copy of a file or a folder. It is fetched again when anything in it has changed.

    Of a pattern, the folder in which it starts is fetched.
    """
    if (start := patterns.root(url)) != url:
        assert isinstance(start, s3.S3Path)
        return data(start, root, progress).joinpath(*url.parts[len(start.parts) :])
    try:
        found = s3.info(url)
        listed = [found] if found.is_file else s3.files_under(url)
        above = PurePosixPath(url.key).parent
        files = {PurePosixPath(each.path).relative_to(above): each for each in listed}
        if not files:
            raise UsageError(f"There is no file or folder {url}.")
        if outside := [name for name in files if ".." in name.parts]:
            raise UsageError(f"{url} holds a name that leads out of it: {outside[0]}.")

        def fetch(folder: Path) -> None:
            disk.require_room(root, sum(each.size for each in files.values()), f"A copy of {url}")

            def one(name: PurePosixPath) -> None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                s3.copy(url.parent / name, folder / name)

            with ThreadPoolExecutor(16) as pool:
                for done, _ in enumerate(pool.map(one, files), 1):
                    progress(f"Fetching {url}", done, len(files))

        key = s3.endpoint(), [(each.path, each.size, each.mtime_ns) for each in files.values()]
        return cache.entry(root, "s3", key, fetch) / url.name
    except OSError as error:
        if error.errno:  # this machine's own, such as a full disk
            raise
        raise UsageError(f"Cannot read {url}: {s3.cause(error)}") from None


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
