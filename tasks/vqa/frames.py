"""The memory-mapped cache of sampled frames."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from raytrain.data import cache
from raytrain.task import Indices, OnProgress

from .config import VideoData
from .media import BadMediaError, Decoded, Pixels, decode
from .sampling import clip_indices

VERSION = 1
CHUNK = 64
"""Files decoded before their frames are written, which bounds the memory."""


class Frames:
    """The frames of a list of files. A frame that several clips share is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        stored = json.loads((folder / "media.json").read_text())
        self.digests: list[str | None] = stored["digests"]
        self.problems: list[str | None] = stored["problems"]
        self.size: int = stored["size"]
        self.index = np.load(folder / "index.npy")  # (files, clips, frames in a clip)
        self._pixels: Pixels | None = None

    def take(self, rows: Indices) -> Pixels:
        """Return frames by their rows, as found in `index`, with (size, size, 3) appended."""
        if self._pixels is None:
            mapped = np.memmap(self.folder / "frames.u8", np.uint8, "r")
            self._pixels = np.asarray(mapped).reshape(-1, self.size, self.size, 3)
        return self._pixels.take(rows, axis=0)


def cached_frames(
    root: Path, files: Sequence[Path], data: VideoData, progress: OnProgress
) -> Frames:
    key = (VERSION, data.frame_size, data.clip_frames, data.scales, cache.stamps(files))
    return Frames(cache.entry(root, "vqa-frames", key, partial(_build, files, data, progress)))


def _decode_file(data: VideoData, path: Path) -> tuple[Decoded, str] | str:
    """Return the frames and a digest of the file, or what is wrong with it."""
    sampler = partial(clip_indices, length=data.clip_frames, scales=data.scales)
    try:
        with path.open("rb") as file:
            return decode(file, data.frame_size, sampler), cache.file_digest(path)
    except BadMediaError as error:
        return str(error)
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _build(files: Sequence[Path], data: VideoData, progress: OnProgress, folder: Path) -> None:
    index = np.zeros((len(files), sum(data.scales), data.clip_frames), np.int64)
    digests: list[str | None] = [None] * len(files)
    problems: list[str | None] = [None] * len(files)
    rows, still = 0, True
    # FFmpeg and Pillow release the interpreter while they decode, so threads are enough.
    pool = ThreadPoolExecutor(min(32, os.cpu_count() or 1))
    with pool, (folder / "frames.u8").open("wb") as pixels:
        for start in range(0, len(files), CHUNK):
            results = pool.map(partial(_decode_file, data), files[start : start + CHUNK])
            for number, result in enumerate(results, start):
                if isinstance(result, str):
                    problems[number] = result
                else:
                    decoded, digests[number] = result
                    pixels.write(decoded.frames.tobytes())
                    index[number] = rows + decoded.clips
                    rows += len(decoded.frames)
                    still &= decoded.length == 1
                progress("Decoding media", number + 1, len(files))
    # Data of stills alone needs one clip of one frame.
    np.save(folder / "index.npy", index[:, :1, :1] if still else index)
    stored = {"digests": digests, "problems": problems, "size": data.frame_size}
    (folder / "media.json").write_text(json.dumps(stored))
