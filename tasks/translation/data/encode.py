"""Tokenizing each split, and writing its pieces (subword tokens) to Arrow."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.task import OnProgress

from .languages import SIDES
from .splits import Mask
from .text import OTHERS, ProblemCounts, Text
from .vocabulary import Vocabulary

PIECES = [(f"{side}_pieces", pa.list_(pa.int32())) for side in SIDES]
TEXTS = [(name, pa.large_string()) for name in (*SIDES, OTHERS)]
LONGEST_PIECE = 64
"""Characters. Text that would be over-long even in such pieces is cut before it is encoded."""


def encode(vocabulary: Vocabulary, texts: list[str], side: int, limit: int) -> list[list[int]]:
    """Return each text's pieces: one more than `limit` of them, for a text that has too many."""
    most = (limit + 1) * LONGEST_PIECE
    return [each[: limit + 1] for each in vocabulary.encode([t[:most] for t in texts], side)]


class Writer:
    """Training loses over-long pairs. The other splits keep all, with their whole text."""

    def __init__(
        self, text: Text, vocabulary: Vocabulary, limit: int, progress: OnProgress
    ) -> None:
        self.text, self.vocabulary, self.limit, self.progress = text, vocabulary, limit, progress
        self.tally, self.content, self.sizes = ProblemCounts(), hashlib.sha256(), Counter[str]()
        self.pieces = self.unknown = self.done = 0
        self.references: dict[str, int] = {}
        """By split, the most that a source has."""

    def write(self, split: str, members: Mapping[str, Mask], folder: Path) -> None:
        schema = pa.schema(PIECES if split == "train" else PIECES + TEXTS)
        with (
            pa.ipc.new_file(str(folder / f"{split}.arrow"), schema) as writer,
            (folder / f"{split}.lengths").open("wb") as lengths,
        ):
            for columns in self._batches(split, members):
                batch = pa.record_batch(columns[: len(schema)], schema=schema)
                writer.write_batch(batch)
                sides = [np.diff(batch[side].offsets.to_numpy()) for side in (0, 1)]
                lengths.write((np.maximum(*sides) + 1).astype("<u2").tobytes())
                for side in (0, 1):
                    pieces = batch[side].values.to_numpy()
                    self.content.update(pieces.tobytes())
                    self.pieces += len(pieces)
                    self.unknown += int((pieces == self.vocabulary.unknown).sum())
                self.sizes[split] += len(batch)

    def facts(self) -> dict[str, Any]:
        """Return what is known of all that has been written, as JSON values."""
        return {
            "marks": asdict(self.vocabulary.marks),
            "unknown": self.unknown / max(1, self.pieces),
            "sizes": self.sizes,
            "test_sets": self.text.test_sets,
            "references": self.references,
            "tally": asdict(self.tally),
        }

    def _batches(self, split: str, members: Mapping[str, Mask]) -> Iterator[list[object]]:
        for origin, wanted in members.items():
            for *texts, others in self.text.batches(origin, wanted, (*SIDES, OTHERS)):
                most = 1 + max(each.count("\t") for each in others)
                self.references[split] = max(most, self.references.get(split, 1))
                sides = [encode(self.vocabulary, t, n, self.limit) for n, t in enumerate(texts)]
                sizes = np.array([[len(each) for each in side] for side in sides])
                long, empty = sizes.max(0) > self.limit, sizes.min(0) == 0
                self.tally.add(split, "over-long", int(long.sum()))
                self.done += len(long)
                self.progress("Encoding pairs", self.done, sum(self.text.sizes.values()))
                if split != "train":
                    cut = ([each[: self.limit] for each in side] for side in sides)
                    yield [*cut, *texts, others]
                    continue
                self.tally.add(split, "without pieces", int((empty & ~long).sum()))
                if (kept := ~(long | empty)).any():
                    yield [list(compress(side, kept)) for side in sides]
