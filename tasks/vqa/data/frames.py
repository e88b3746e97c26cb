"""The memory-mapped cache of sampled frames."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from functools import partial
from pathlib import Path

import numpy as np

from raytrain.errors import RaytrainError
from raytrain.storage import cache, disk
from raytrain.task import Indices, OnProgress

from ..config import VideoData
from .clips import Media, Segment, Whole, decode_media, digest_of, stamp_of, whole_of
from .media import BadMediaError, Pixels, sampler_of
from .rowstore import Item, RowStore, mapped

VERSION = 3
CHUNK = 64
"""Files decoded before their frames are written, which bounds the memory."""


class Frames:
    """The frames of a list of files. A frame that several clips share is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        stored = json.loads((folder / "media.json").read_text())
        self.kind: str = stored["store"]
        """The entry with the pixels, shared by all lists that are sampled and scaled alike."""
        self.digests: list[str | None] = stored["digests"]
        """A segment's is its video's, then `@` and its span."""
        self.problems: list[str | None] = stored["problems"]
        self.size: int = stored["size"]
        self.index = np.load(folder / "index.npy")  # (files, clips, frames in a clip)
        self._pixels: Pixels | None = None

    def take(self, rows: Indices) -> Pixels:
        """Return frames by their rows, as found in `index`, with (size, size, 3) appended."""
        if self._pixels is None:
            store, shape = self.folder.with_name(self.kind), (self.size, self.size, 3)
            self._pixels = mapped(store, self.index.max() + 1, shape, np.uint8)
        return self._pixels.take(rows, axis=0)

    def all_still(self, files: Sequence[int]) -> bool:
        return not np.ptp(self.index[list(files)], axis=(1, 2)).any()


def cached_frames(
    root: Path, files: Sequence[Media], data: VideoData, progress: OnProgress
) -> Frames:
    """The store has a file's digest by its stamp, and its frames by that digest.

    So a file that was touched, moved or copied is read again, and not decoded.
    """
    sampling = data.clip_frames, data.scales, data.spread_one_clip and sum(data.scales) == 1
    kind = f"vqa-frames-{cache.digest(VERSION, data.frame_size, *sampling)[:8]}"
    store, stamp = RowStore(root, kind), once(lambda whole: cache.digest(stamp_of(whole)))
    keys = [stamp(whole_of(each)) + _part(each) for each in files]
    new = {key: file for key, file in zip(keys, files, strict=True) if key not in store.notes}
    _add(store, new, data, progress)

    index = np.zeros((len(keys), sum(data.scales), data.clip_frames), np.int64)
    digests: list[str | None] = [store.notes[key].get("digest") for key in keys]
    if good := {number: store.notes[digest] for number, digest in enumerate(digests) if digest}:
        clips, firsts = ([note[part] for note in good.values()] for part in ("clips", "first"))
        index[list(good)] = np.array(clips) + np.array(firsts)[:, None, None]
    problems = [store.notes[key].get("problem") for key in keys]
    stored = {"store": store.folder.name, "digests": digests, "problems": problems}

    def build(folder: Path) -> None:
        np.save(folder / "index.npy", index)
        (folder / "media.json").write_text(json.dumps(stored | {"size": data.frame_size}))

    key = stored, hashlib.sha256(index.tobytes()).hexdigest()
    return Frames(cache.entry(root, "vqa-media", key, build))


def _part(media: Media) -> str:
    return f"@{cache.digest(media.span)}" if isinstance(media, Segment) else ""


def _read(
    store: RowStore, data: VideoData, hashed: Callable[[Whole], str], key: str, media: Media
) -> list[Item]:
    """Return what the store lacks of a file, or what is wrong with the file."""
    try:
        if (digest := hashed(whole_of(media)) + _part(media)) in store.notes:
            return [(key, {"digest": digest}, None)]
        decoded = decode_media(media, data.frame_size, sampler_of(data))
    except BadMediaError as error:
        return [(key, {"problem": str(error)}, None)]
    except PermissionError as error:
        return [(key, {"problem": f"cannot be read ({error.strerror})"}, None)]
    except OSError as error:  # it may pass, so it must not be cached as the file's fault
        name = error.filename or getattr(whole_of(media), "file", whole_of(media))
        raise RaytrainError(f"Cannot read {name!s}: {error.strerror}.") from None
    frames: Item = digest, {"clips": decoded.clips.tolist()}, decoded.frames
    return [frames, (key, {"digest": digest}, None)]


def _add(store: RowStore, files: dict[str, Media], data: VideoData, progress: OnProgress) -> None:
    """Each chunk is spread over the whole list, so that the first tells the size of all."""
    keys, done, read = list(files), 0, partial(_read, store, data, once(digest_of))
    chunks = -(-len(keys) // CHUNK)
    # FFmpeg and Pillow release the interpreter while they decode, so threads are enough.
    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as pool:
        for chunk in (keys[start::chunks] for start in range(chunks)):
            items: list[Item] = []
            for found in pool.map(read, chunk, map(files.get, chunk)):
                items += found
                progress("Decoding media", done := done + 1, len(keys))
            if done == len(chunk):
                size = sum({key: x.nbytes for key, _, x in items if x is not None}.values())
                what = f"The cache of frames for {len(keys):,} files"
                disk.require_room(store.folder, size * len(keys) / done, what)
            store.add(items)
