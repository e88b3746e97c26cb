"""The dataset of a prepared split: its batches, padding and image augmentation."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from raytrain.task import Dataset, Indices, Seeds

from ..config import LabelledData
from .schema import FILE, Schema
from .words import PAD

MARGIN = 4
UNSEEN = -1
"""The label of an example whose class is not in the training split."""


class Batch(NamedTuple):
    inputs: Tensor
    """Pixels (batch, height, width, channels), floats (batch, numbers) or (batch, texts, words)."""
    labels: Tensor


def flip_and_crop(images: NDArray[np.uint8], seeds: Seeds) -> NDArray[np.uint8]:
    """Shift each image by up to MARGIN pixels over black, and mirror half of them."""
    shifts = 2 * MARGIN + 1
    down, right, mirrored = np.unravel_index(
        (seeds % np.uint64(2 * shifts**2)).astype(np.int64), (shifts, shifts, 2)
    )
    padded = np.pad(images, [(0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)])
    windows = sliding_window_view(padded, images.shape[1:], (1, 2, 3))
    crops: NDArray[np.uint8] = windows[np.arange(len(images)), down, right, 0]
    crops[mirrored == 1] = crops[mirrored == 1, :, ::-1]
    return crops


def pad_texts(words: NDArray[np.integer], spans: Indices) -> Indices:
    """Return (batch, texts, longest) from a run of words and (batch, texts, 2) starts and ends."""
    starts, ends = spans[..., :1], spans[..., 1:]
    places = starts + np.arange((ends - starts).max())
    return np.where(places < ends, words[np.minimum(places, ends - 1)], PAD).astype(np.int64)


def has_training(folder: Path) -> bool:
    return (folder / "train.labels.npy").exists()


class Examples(Dataset):
    def __init__(self, folder: Path, split: str, data: LabelledData) -> None:
        self.folder = folder
        self.split = split
        self.schema = schema = Schema.from_assets({FILE: (folder / FILE).read_bytes()})
        self.labels: Indices = self._array("labels")
        self._inputs = self._array("inputs")
        self._words = self._array("words") if schema.kind == "text" else None
        has_users = (folder / f"{split}.users.npy").exists()
        self.users: Indices | None = self._array("users") if has_users else None
        colour = schema.kind == "images" and schema.shape[-1] == 3
        self._augment = colour if data.augment is None else data.augment

    def _array(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / f"{self.split}.{name}.npy", mmap_mode="r"))

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """Text for reports: each example's `origin` and `label`."""
        names: dict[str, list[str]] = json.loads((self.folder / f"{self.split}.json").read_bytes())
        return names

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Indices, seeds: Seeds | None) -> Batch:
        inputs = self._inputs.take(indices, 0)
        if self._words is not None:
            inputs = pad_texts(self._words, inputs)
        elif self._augment and seeds is not None:
            inputs = flip_and_crop(inputs, seeds)
        return Batch(torch.from_numpy(inputs), torch.from_numpy(self.labels[indices]))
