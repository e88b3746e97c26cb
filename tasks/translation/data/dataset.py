"""A prepared split, read from its memory-mapped Arrow file."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.task import Dataset, Indices, Seeds

from .batches import Batch, Sentences, make_batch
from .languages import SIDES
from .vocabulary import Marks

FACTS = "facts.json"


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
        self.marks = Marks(**self.facts["marks"])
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

    def texts(self, side: int, count: int) -> list[str] | None:
        """Return a side's first sentences. The training split keeps only their pieces."""
        if SIDES[side] not in self.table.column_names:
            return None
        texts: list[str] = self.table[SIDES[side]][:count].to_pylist()
        return texts
