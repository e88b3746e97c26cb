"""Holding out val and test pairs, so that no source sentence is in two of the splits made."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from raytrain.errors import UsageError

from ..config import ParallelData
from .text import Keys, Text

Mask = NDArray[np.bool_]


@dataclass
class Splits:
    members: dict[str, dict[str, Mask]]
    """For each split, the pairs that it takes from the files of each split."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0


def _among(keys: Keys, few: Keys) -> Mask:
    """`np.isin`, without sorting the many."""
    few = np.sort(few)
    blocks = (keys[start : start + (1 << 20)] for start in range(0, len(keys), 1 << 20))
    return np.concatenate([few[np.searchsorted(few, b) % len(few)] == b for b in blocks])


def assign_splits(text: Text, data: ParallelData) -> Splits:
    """Hold out the missing splits: the sources with the lowest hashes, which follow `data.seed`.

    The test split is the same whatever `data.val`, and in one direction or both.
    """
    keys = text.keys("train")
    train = np.ones(len(keys), bool)
    splits = Splits({"train": {"train": train}})
    sources = np.sort(keys[:, 0])
    sources = sources[np.append(True, sources[1:] != sources[:-1])]
    total = len(sources)
    for split, share in (("test", data.test), ("val", data.val)):
        if split in text.sizes:
            everything = np.ones(text.sizes[split], bool)
            if not isinstance(share, str):
                splits.members[split] = {split: everything}
                if shared := _shared(keys[:, 0], text.keys(split)[:, 0]):
                    splits.warnings.append(
                        f"{shared:,} of the {len(everything):,} {split} sources are also in the "
                        "training files. Given splits are taken as they are."
                    )
            elif split == "val":
                splits.members["train"]["val"] = everything
        elif not isinstance(share, str):
            size = min(max(1, round(share * total)), data.held_out)
            held, sources = train & _among(keys[:, 0], sources[:size]), sources[size:]
            train &= ~held
            if data.both_directions and held.any():  # the way back has the targets as its sources
                twins = train & _among(keys[:, 1], keys[held, 1])
                train &= ~twins
                splits.left_out += int(twins.sum())
            if not len(sources) or not train.any() or not held.any():
                raise UsageError(
                    f"Too few different sentences ({total:,}) to hold out a {split} split and "
                    f"still train. Add more, lower data.{split}, or set data.{split}=none."
                )
            splits.members[split] = {"train": held}
            size = len(np.unique(keys[held, 0]))
            splits.notes.append(f"Held out {size:,} of {total:,} sources as the {split} split.")
    return splits


def _shared(train: Keys, other: Keys) -> int:
    return int(np.isin(other, train[_among(train, other)]).sum())
