"""The dataset of a prepared split, read from memory-mapped Arrow, and its padded batches."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.task import Dataset, Indices, Seeds

from .vocabulary import SpecialTokens

FACTS = "facts.json"


class Sentences(NamedTuple):
    """Pieces as runs within one flat array, which may be a whole memory-mapped file."""

    flat: NDArray[np.int32]
    starts: Indices
    lengths: Indices

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]]) -> "Sentences":
        lengths = np.array([len(each) for each in sentences], np.int64)
        flat = np.array([piece for each in sentences for piece in each], np.int32)
        return cls(flat, lengths.cumsum() - lengths, lengths)

    def padded(
        self, frames: Sequence[tuple[Sequence[int], Sequence[int]]], kinds: Indices, pad: int
    ) -> tuple[Indices, Indices]:
        """Put each sentence between the tokens of its kind's frame. Returns rows and lengths."""
        before, after = (np.array([len(f[side]) for f in frames])[kinds] for side in (0, 1))
        ends = before + self.lengths
        rows = np.full((len(kinds), (ends + after).max()), pad, np.int64)
        row, column = np.nonzero(np.arange(self.lengths.max()) < self.lengths[:, None])
        rows[row, before[row] + column] = self.flat[self.starts[row] + column]
        for kind, (head, tail) in enumerate(frames):
            if len(own := np.flatnonzero(kinds == kind)):
                rows[own, : len(head)] = head
                rows[own[:, None], ends[own, None] + np.arange(len(tail))] = tail
        return rows, ends + after


class Batch(NamedTuple):
    source: Tensor
    """[sentences, length]"""
    mask: Tensor
    """True at the source's real tokens."""
    lengths: Tensor
    """Pieces in each source, without its special tokens."""
    target: Tensor
    """[sentences, length]: the decoder's input, which starts with `lead` given tokens."""
    lead: int
    places: Tensor
    """The positions of the flattened target that predict a real token."""
    labels: Tensor
    """Those tokens."""
    final: bool
    """Whether it is decoded in full, as a test is, or greedily."""

    def labelled(self, x: Tensor) -> Tensor:
        """[sentences, length, n] to [labels, n]."""
        return x.flatten(0, 1).index_select(0, self.places)


def make_batch(
    sources: Sentences, targets: Sentences, directions: Indices, marks: SpecialTokens, final: bool
) -> Batch:
    """A direction is 0 for source to target, and 1 for the way back."""
    frames = list(zip(marks.before, marks.after, strict=True))
    source, lengths = sources.padded(frames, directions, marks.pad)
    target, ends = targets.padded(
        [(each, [marks.end]) for each in marks.lead], directions, marks.pad
    )
    lead, steps = len(marks.lead[0]), np.arange(1, target.shape[1])
    real = (steps >= lead) & (steps < ends[:, None])
    return Batch(
        source=torch.from_numpy(source),
        mask=torch.from_numpy(np.arange(source.shape[1]) < lengths[:, None]),
        lengths=torch.from_numpy(sources.lengths),
        target=torch.from_numpy(target[:, :-1].copy()),
        lead=lead,
        places=torch.from_numpy(np.flatnonzero(real)),
        labels=torch.from_numpy(target[:, 1:][real]),
        final=final,
    )


def facts_in(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / FACTS).read_text()))


class Pairs(Dataset):
    """With both directions, example 2n is pair n and example 2n + 1 is the same pair turned round.

    The whole file is seen as one array of 32-bit words. A batch is then gathered from any of its
    record batches at once, and no index of the sentences is held in memory.
    """

    def __init__(self, folder: Path, split: str, both_directions: bool) -> None:
        self.folder, self.split, self.ways = folder, split, 1 + both_directions
        self.facts = facts_in(folder)
        self.sets: dict[str, int] = self.facts.get("test_sets", {}) if split == "test" else {}
        """The pairs of each of several test sets, in order."""
        self.marks = SpecialTokens(**self.facts["marks"])
        whole = pa.memory_map(str(folder / f"{split}.arrow")).read_buffer()
        self.table = pa.ipc.open_file(whole).read_all()
        self.words = np.frombuffer(whole, np.int32, whole.size // 4)
        batches = self.table.to_batches()
        self.firsts = np.cumsum([0, *map(len, batches)])

        def place(array: pa.Array) -> int:
            # A column with no pieces at all has a buffer outside the file, and is never read.
            return int(array.buffers()[1].address - whole.address) // 4 if len(array) else 0

        # [record batches, sides]: where the offsets of the lists start, and where their values do.
        self.offsets = np.array([[place(each[side]) for side in (0, 1)] for each in batches])
        self.values = np.array([[place(each[side].values) for side in (0, 1)] for each in batches])

    def __len__(self) -> int:
        return len(self.table) * self.ways

    def lengths(self) -> NDArray[np.uint16]:
        return np.fromfile(self.folder / f"{self.split}.lengths", "<u2").repeat(self.ways)

    def sentences(self, pairs: Indices, sides: Indices) -> Sentences:
        batch = np.searchsorted(self.firsts, pairs, "right") - 1
        at = self.offsets[batch, sides] + pairs - self.firsts[batch]
        start, end = self.words[at].astype(np.int64), self.words[at + 1]
        return Sentences(self.words, self.values[batch, sides] + start, end - start)

    def batch(self, indices: Indices, seeds: Seeds | None) -> Batch:
        pairs, ways = np.divmod(indices, self.ways)
        sources, targets = self.sentences(pairs, ways), self.sentences(pairs, 1 - ways)
        return make_batch(sources, targets, ways, self.marks, final=self.split == "test")
