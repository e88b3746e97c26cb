"""The memory-mapped cache of sampled frames."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raytrain.data import cache
from raytrain.errors import RaytrainError
from raytrain.task import Indices, OnProgress

from .config import VideoData
from .media import BadMediaError, Pixels, decode
from .sampling import clip_indices

VERSION = 2
CHUNK = 64
"""Files decoded before their frames are written, which bounds the memory."""


class _Clips(NamedTuple):
    """One file's frames, the rows of them that make its clips, and a digest of its bytes."""

    frames: Pixels
    rows: Indices
    digest: str


class Frames:
    """The frames of a list of files. A frame that several clips share is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kind = folder.name.rpartition("-")[0]
        """Shared by the entries that sample and scale alike."""
        stored = json.loads((folder / "media.json").read_text())
        self.digests: list[str | None] = stored["digests"]
        self.problems: list[str | None] = stored["problems"]
        self.keys: list[str] = stored["keys"]
        self.size: int = stored["size"]
        self.index = np.load(folder / "index.npy")  # (files, clips, frames in a clip)
        self._pixels: Pixels | None = None

    def take(self, rows: Indices) -> Pixels:
        """Return frames by their rows, as found in `index`, with (size, size, 3) appended."""
        if self._pixels is None:
            mapped = np.memmap(self.folder / "frames.u8", np.uint8, "r")
            self._pixels = np.asarray(mapped).reshape(-1, self.size, self.size, 3)
        return self._pixels.take(rows, axis=0)

    def all_still(self, files: Sequence[int]) -> bool:
        return not np.ptp(self.index[list(files)], axis=(1, 2)).any()

    def clips_of(self, file: int) -> _Clips:
        rows = self.index[file]
        frames = self.take(np.arange(rows.min(), rows.max() + 1))
        return _Clips(frames, rows - rows.min(), self.digests[file] or "")


def cached_frames(
    root: Path, files: Sequence[Path], data: VideoData, progress: OnProgress
) -> Frames:
    kind = f"vqa-frames-{cache.digest(VERSION, data.frame_size, data.clip_frames, data.scales)[:8]}"
    keys = [cache.digest(stamp) for stamp in cache.stamps(files)]

    def build(folder: Path) -> None:
        earlier = _earlier(root, kind)

        def get(number: int) -> _Clips | str:
            with suppress(KeyError, OSError):  # an earlier entry may be cleaned away meanwhile
                frames, file = earlier[keys[number]]
                return frames.clips_of(file)
            return _decode_file(files[number], data)

        _write(get, keys, data, progress, folder)

    return Frames(cache.entry(root, kind, keys, build))


def _earlier(root: Path, kind: str) -> dict[str, tuple[Frames, int]]:
    """Find files that were decoded for other lists, so that a new file costs only itself."""
    found: dict[str, tuple[Frames, int]] = {}
    for folder in cache.finished(root, kind):
        with suppress(OSError):
            frames = Frames(folder)
            whole = (n for n, digest in enumerate(frames.digests) if digest)
            found |= {frames.keys[number]: (frames, number) for number in whole}
    return found


def _decode_file(path: Path, data: VideoData) -> _Clips | str:
    """Return a file's clips, or what is wrong with it."""
    sampler = partial(clip_indices, length=data.clip_frames, scales=data.scales)
    try:
        with path.open("rb") as file:
            decoded = decode(file, data.frame_size, sampler)
        return _Clips(decoded.frames, decoded.clips, cache.file_digest(path))
    except BadMediaError as error:
        return str(error)
    except PermissionError as error:
        return f"cannot be read ({error.strerror})"
    except OSError as error:  # it may pass, so it must not be cached as the file's fault
        raise RaytrainError(f"Cannot read {path}: {error.strerror}.") from None


def _write(
    get: Callable[[int], _Clips | str],
    keys: list[str],
    data: VideoData,
    progress: OnProgress,
    folder: Path,
) -> None:
    index = np.zeros((len(keys), sum(data.scales), data.clip_frames), np.int64)
    digests: list[str | None] = [None] * len(keys)
    problems: list[str | None] = [None] * len(keys)
    rows = 0
    # FFmpeg and Pillow release the interpreter while they decode, so threads are enough.
    pool = ThreadPoolExecutor(min(32, os.cpu_count() or 1))
    with pool, (folder / "frames.u8").open("wb") as pixels:
        for start in range(0, len(keys), CHUNK):
            chunk = range(start, min(start + CHUNK, len(keys)))
            for number, result in zip(chunk, pool.map(get, chunk), strict=True):
                if isinstance(result, str):
                    problems[number] = result
                else:
                    pixels.write(result.frames.tobytes())
                    index[number], digests[number] = rows + result.rows, result.digest
                    rows += len(result.frames)
                progress("Decoding media", number + 1, len(keys))
    np.save(folder / "index.npy", index)
    stored = {"keys": keys, "digests": digests, "problems": problems, "size": data.frame_size}
    (folder / "media.json").write_text(json.dumps(stored))
