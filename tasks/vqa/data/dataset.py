"""The dataset of a prepared split: batches of frames and tokens, or of cached features."""

import json
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.task import Dataset, Indices, Seeds

from ..config import VideoData
from .frames import Frames
from .media import Pixels
from .rowstore import mapped
from .tokens import Tokens
from .vocabulary import FILE, PAD, Vocabulary

LINKS = "links.json"
"""All that a prepared folder holds: the names of the cache entries that make up the data."""
Floats: TypeAlias = NDArray[np.float32]


class Batch(NamedTuple):
    clips: Tensor
    """(batch, clips, frames, height, width, 3), bytes. Empty if `video` is given."""
    tokens: Tensor
    """(batch, choices, words). Without choices, that axis has length 1."""
    segments: Tensor
    """Like `tokens`: 0 in the question, 1 in the choice."""
    labels: Tensor
    video: Tensor | None = None
    """(batch, clips, steps, cells, width): the video encoder's output, if it is known already."""
    text: Tensor | None = None
    """(batch, choices, words, width): the text encoder's."""
    origin: str | None = None
    """Identifies the pretrained encoders that the tokens and features come from."""
    targets: Tensor | None = None
    """(batch, answers or choices): what to learn in place of `labels`, given several answers."""


class Features:
    """A frozen encoder's cached output: rows of floats, and an index into them."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / "features.json").read_text())
        self.index: Indices = np.load(folder / "index.npy")
        store = folder.with_name(stored["store"] or folder.name)
        self.rows: Floats = mapped(store, stored["count"], stored["shape"], np.float32)

    def of_videos(self, files: Indices) -> Floats:
        """(n,) numbers of files → (n, clips, steps, cells, width)."""
        return self.rows[self.index[files]]

    def of_texts(self, examples: Indices, tokens: NDArray[np.integer]) -> Floats:
        """→ (n, choices, words, width). Padding, which the fusion masks, gets the first row."""
        rows = self.index[examples][..., None] + np.arange(tokens.shape[-1])
        found: Floats = self.rows[rows * (tokens != PAD)]
        return found


def links_of(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / LINKS).read_text()))


def input_rows(index: Indices, vocabulary: Vocabulary, data: VideoData) -> Indices:
    """(files, clips, frames) sampled rows → those that the model sees."""
    if vocabulary.clips == vocabulary.clip_frames == 1:  # a model of stills
        clip, frame = (size // 2 for size in index.shape[1:])
        index = index[:, clip : clip + 1, frame : frame + 1]
    if data.frames == "shuffled":
        flat = index.reshape(len(index), -1)
        index = np.random.default_rng(data.seed).permuted(flat, axis=1).reshape(index.shape)
    return index


class Questions(Dataset):
    def __init__(self, folder: Path, split: str, data: VideoData) -> None:
        links, root = links_of(folder), folder.parent
        texts = root / links["questions"]
        self.table = pa.ipc.open_file(pa.memory_map(str(texts / f"{split}.arrow"))).read_all()
        self.vocabulary = Vocabulary.from_assets({FILE: (texts / FILE).read_bytes()})
        self.synthetic = data.path is None
        self._frames = Frames(root / links["frames"])
        self._tokens = np.load(texts / f"{split}.tokens.npy", mmap_mode="r")
        self._firsts = np.load(texts / f"{split}.firsts.npy")
        self._labels = self._integers("label")
        self._media = self._integers("media_number")
        self._blank = data.frames == "blank"
        self._rows = input_rows(self._frames.index, self.vocabulary, data)
        self._video = Features(root / links["video"]) if "video" in links else None
        self._text = Features(root / links["text"][split]) if "text" in links else None
        self._origin = links.get("origin")

    def _integers(self, column: str) -> Indices:
        return np.array(self.table[column].to_pylist(), np.int64)  # to_numpy would import pandas

    def __len__(self) -> int:
        return len(self._labels)

    def clips(self, indices: Indices) -> Pixels:
        pixels = self._frames.take(self._rows[self._media[indices]])
        return np.zeros_like(pixels) if self._blank else pixels

    def _targets(self, indices: Indices, choices: int) -> Tensor | None:
        if "targets" not in self.table.column_names:
            return None
        dense = np.zeros((len(indices), len(self.vocabulary.answers) or choices))
        targets, shares = self.table["targets"], self.table["shares"]
        for row, index in zip(dense, indices.tolist(), strict=True):
            row[targets[index].as_py()] = shares[index].as_py()
        return torch.from_numpy(dense.astype(np.float32))

    def batch(self, indices: Indices, seeds: Seeds | None) -> Batch:
        tokens, segments = Tokens(self._tokens[indices], self._firsts[indices]).trimmed()
        video, text = self._video, self._text
        return Batch(
            clips=torch.from_numpy(self.clips(indices[:0] if video else indices)),
            tokens=torch.from_numpy(tokens),
            segments=torch.from_numpy(segments),
            labels=torch.from_numpy(self._labels[indices]),
            video=torch.from_numpy(video.of_videos(self._media[indices])) if video else None,
            text=torch.from_numpy(text.of_texts(indices, tokens)) if text else None,
            origin=self._origin,
            targets=self._targets(indices, tokens.shape[1]),
        )
