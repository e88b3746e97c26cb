"""Running frozen encoders once, and caching their features in memory-mapped files.

Sampling is the same in every epoch, so the features are too. Each piece of work has one thread
and a fixed content, so that a cache which is built again has the same bits on any number of cores.
"""

import json
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor, nn

from raytrain.engine.precision import matmul_precision
from raytrain.storage import cache, disk
from raytrain.task import Indices, OnProgress

from ..data.dataset import Features, Floats
from ..data.frames import Frames
from ..data.media import Pixels
from ..data.rowstore import ROWS, RowStore
from ..data.vocabulary import PAD
from .backbones import WEIGHTS, VideoBackbone

VERSION = 2
TEXTS = {"cpu": 64, "cuda": 512}
"""Encoded at once."""
T = TypeVar("T")


class FrozenEncoder(NamedTuple):
    """An encoder, which is loaded only if something is not cached yet."""

    identity: object
    load: Callable[[], Any]
    devices: Sequence[torch.device]


@contextmanager
def _threads(encoder: FrozenEncoder) -> Iterator[tuple[ThreadPoolExecutor, threading.local]]:
    """Yield a thread for each GPU, or else for each core, and where each finds its `network`."""
    before, own, devices = torch.get_num_threads(), threading.local(), encoder.devices
    if devices[0].type == "cuda":
        copies = [(device, encoder.load().to(device)) for device in devices]
    else:
        copies = [(devices[0], encoder.load())] * min(16, before, os.cpu_count() or 1)

    def begin() -> None:
        device, own.network = copies.pop()
        torch.set_num_threads(1)
        if device.type == "cuda":
            torch.cuda.set_device(device)

    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(len(copies), initializer=begin)
    try:
        with matmul_precision(devices[0], "fp32"):
            yield pool, own
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
        copies.clear()
        torch.cuda.empty_cache()  # the workers need the room


def _chunks(
    encode: Callable[[Any, T], Floats],
    work: Sequence[T],
    encoder: FrozenEncoder,
    progress: Callable[[int, int], None],
) -> Generator[list[tuple[T, Floats]]]:
    """Yield each piece with its rows, in order, and few enough at a time for the memory."""
    with _threads(encoder) as (pool, own):
        for start in range(0, len(work), 64):
            some, chunk = work[start : start + 64], []
            for pair in zip(
                some, pool.map(lambda piece: encode(own.network, piece), some), strict=True
            ):
                chunk.append(pair)
                progress(start + len(chunk), len(work))
            yield chunk


def _write_index(
    folder: Path, shape: Sequence[int], count: int, index: Indices, store: str = ""
) -> None:
    """The rows are in another entry, or else in this one."""
    np.save(folder / "index.npy", index)
    (folder / "features.json").write_text(
        json.dumps({"shape": shape, "count": count, "store": store})
    )


@torch.no_grad()
def encode_clips(
    encoder: VideoBackbone, take: Callable[[Indices], Pixels], rows: Indices
) -> Tensor:
    """(clips, frames) rows of one file → (clips, steps, cells, width). Repeats cost nothing."""
    units = rows.reshape(-1, 1) if encoder.framewise else rows
    distinct, places = np.unique(units, axis=0, return_inverse=True)
    device = next(encoder.parameters()).device
    features: Tensor = encoder(torch.from_numpy(take(distinct)).to(device))
    return features[places.ravel().tolist()].reshape(len(rows), -1, *features.shape[2:])


def video_features(
    frames: Frames,
    files: Sequence[int],
    rows: Indices,
    blank: bool,
    encoder: FrozenEncoder,
    progress: OnProgress,
) -> Path:
    """Cache the features of these files, each seen as its `rows`."""
    identity, _, (device, *_) = encoder
    root = frames.folder.parent
    kind = (
        f"vqa-seen-{cache.digest(VERSION, identity, device.type, frames.kind, rows.shape[1:])[:8]}"
    )
    keys = {
        n: cache.digest(rows[n].shape)
        if blank
        else cache.digest(frames.digests[n], (rows[n] - frames.index[n].min()).tolist())
        for n in files
    }

    store = RowStore(root, kind)
    new = {key: number for number, key in keys.items() if key not in store.notes}

    def take(wanted: Indices) -> Pixels:
        return frames.take(wanted) * np.uint8(not blank)

    def encode(network: VideoBackbone, key: str) -> Floats:
        return encode_clips(network, take, rows[new[key]] * (not blank)).cpu().numpy()[None]

    if new:
        chunks = _chunks(encode, list(new), encoder, partial(progress, "Encoding media"))
        with closing(chunks):
            for number, chunk in enumerate(chunks):
                if not number:
                    what = f"The cache of features for {len(new):,} files"
                    disk.require_room(root, chunk[0][1].nbytes * len(new), what)
                store.add((key, {"shape": each.shape[1:]}, each) for key, each in chunk)
    index = np.zeros(len(rows), np.int64)
    index[list(files)] = [store.notes[keys[number]]["first"] for number in files]
    shape, count = store.notes[keys[files[0]]]["shape"], int(index.max()) + 1
    build = partial(_write_index, shape=shape, count=count, index=index, store=store.folder.name)
    return cache.entry(root, "vqa-videos", (kind, index.tolist(), list(keys.values())), build)


def video_statistics(entry: Path, files: Sequence[int]) -> Path:
    """Cache these files' mean of each cell and channel, and one deviation around all of them."""

    def build(folder: Path) -> None:
        features = Features(entry)
        each = [features.rows[features.index[number]] for number in files]
        mean = sum(rows.mean((0, 1), np.float64) for rows in each) / len(each)
        deviation = np.sqrt(np.mean([np.square(rows - mean).mean() for rows in each]))
        alike = deviation <= 1e-4 * np.abs(mean).mean()  # so that rounding is not magnified
        found = {"mean": torch.tensor(mean), "deviation": torch.tensor(1.0 if alike else deviation)}
        save_file({name: value.float() for name, value in found.items()}, folder / WEIGHTS)

    return cache.entry(entry.parent, "vqa-statistics", (VERSION, entry.name, files), build)


def text_features(
    questions: Path,
    splits: Sequence[str],
    encoder: FrozenEncoder,
    progress: OnProgress,
) -> dict[str, Path]:
    """Cache a row for each token of each distinct text, by split."""
    identity, _, (device, *_) = encoder

    def entry(split: str) -> Path:
        files = [questions / f"{split}.{name}.npy" for name in ("tokens", "firsts")]

        def build(folder: Path) -> None:
            tokens, firsts = map(np.load, files)
            _encode_texts(encoder, tokens, firsts, progress, folder)

        key = (VERSION, identity, device.type, [cache.file_digest(file) for file in files])
        return cache.entry(questions.parent, "vqa-read", key, build)

    return {split: entry(split) for split in splits}


def _encode_texts(
    encoder: FrozenEncoder,
    tokens: NDArray[np.int32],
    firsts: NDArray[np.int32],
    progress: OnProgress,
    folder: Path,
) -> None:
    """Texts of one length go together, so that none is padded."""
    table = np.dstack([(tokens != PAD).sum(-1), firsts, tokens]).reshape(firsts.size, -1)
    texts, places = np.unique(table, axis=0, return_inverse=True)  # sorted by length
    lengths = texts[:, 0]
    groups = [list(same) for n, same in groupby(range(len(texts)), lengths.__getitem__) if n]
    size = TEXTS[encoder.devices[0].type]
    work = [same[at : at + size] for same in groups for at in range(0, len(same), size)]

    @torch.no_grad()
    def encode(network: nn.Module, numbers: list[int]) -> Floats:
        device = next(network.parameters()).device
        chosen, length = torch.from_numpy(texts[numbers]).to(device), int(lengths[numbers[0]])
        segments = (torch.arange(length, device=device) >= chosen[:, 1:2]).long()
        states: Floats = network(chosen[:, 2 : 2 + length], segments).flatten(0, 1).cpu().numpy()
        return states

    chunks = _chunks(encode, work, encoder, partial(progress, "Encoding questions"))
    with closing(chunks), (folder / ROWS).open("wb") as file:
        for _, rows in chain.from_iterable(chunks):
            if not file.tell():
                what = f"The cache of features for {len(texts):,} texts"
                disk.require_room(folder.parent, rows[0].nbytes * int(lengths.sum()), what)
            file.write(rows.tobytes())
    starts = np.cumsum(lengths) - lengths
    index = starts[places.ravel()].reshape(firsts.shape)
    _write_index(folder, rows.shape[1:], int(lengths.sum()), index)
