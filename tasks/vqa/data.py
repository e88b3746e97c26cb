"""A prepared split, and its batches."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raytrain.task import Dataset, Indices, Seeds

from .config import VideoData
from .frames import Frames
from .media import Pixels
from .vocabulary import FILE, Vocabulary
from .words import PAD


class Batch(NamedTuple):
    clips: Tensor
    """(batch, clips, frames, height, width, 3), bytes."""
    tokens: Tensor
    """(batch, choices, words). Without choices, that axis has length 1."""
    segments: Tensor
    """Like `tokens`: 0 in the question, 1 in the choice."""
    labels: Tensor


class Questions(Dataset):
    def __init__(self, folder: Path, split: str, data: VideoData) -> None:
        self.table = pa.ipc.open_file(pa.memory_map(str(folder / f"{split}.arrow"))).read_all()
        self.vocabulary = Vocabulary.from_assets({FILE: (folder / FILE).read_bytes()})
        self.synthetic = data.path is None
        self._frames = Frames(folder.parent / json.loads((folder / "frames.json").read_text()))
        self._tokens = np.load(folder / f"{split}.tokens.npy", mmap_mode="r")
        self._firsts = np.load(folder / f"{split}.firsts.npy")
        self._labels = self._integers("label")
        self._media = self._integers("media_number")
        self._blank = data.frames == "blank"
        self._rows = self._frames.index
        if self.vocabulary.clips == self.vocabulary.clip_frames == 1:  # a model of stills
            clip, frame = (size // 2 for size in self._rows.shape[1:])
            self._rows = self._rows[:, clip : clip + 1, frame : frame + 1]
        if data.frames == "shuffled":
            flat = self._rows.reshape(len(self._rows), -1)
            self._rows = (
                np.random.default_rng(data.seed).permuted(flat, axis=1).reshape(self._rows.shape)
            )

    def _integers(self, column: str) -> Indices:
        return np.array(self.table[column].to_pylist(), np.int64)  # to_numpy would import pandas

    def __len__(self) -> int:
        return len(self._labels)

    def clips(self, indices: Indices) -> Pixels:
        pixels = self._frames.take(self._rows[self._media[indices]])
        return np.zeros_like(pixels) if self._blank else pixels

    def batch(self, indices: Indices, seeds: Seeds | None) -> Batch:
        tokens = self._tokens[indices]
        tokens = tokens[:, :, : (tokens != PAD).sum(-1).max()].astype(np.int64)
        segments = (np.arange(tokens.shape[-1]) >= self._firsts[indices][..., None]).astype(
            np.int64
        )
        arrays = (self.clips(indices), tokens, segments, self._labels[indices])
        return Batch(*map(torch.from_numpy, arrays))
