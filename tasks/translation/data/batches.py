"""From sentences' pieces to the padded tensors that a model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.task import Indices

from .vocabulary import Marks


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

    def framed(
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
    """Pieces in each source, without its marks."""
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
    sources: Sentences, targets: Sentences, directions: Indices, marks: Marks, final: bool
) -> Batch:
    """A direction is 0 for source to target, and 1 for the way back."""
    frames = list(zip(marks.before, marks.after, strict=True))
    source, lengths = sources.framed(frames, directions, marks.pad)
    target, ends = targets.framed(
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
