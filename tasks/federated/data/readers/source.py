"""What the readers share: the examples that they return, and finding each split's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raytrain.data import files as shared
from raytrain.data.splits import files_by_split, is_held_out, likely_split
from raytrain.data.values import Mark
from raytrain.errors import UsageError, listing
from raytrain.storage import patterns
from raytrain.system.memory import free_memory
from raytrain.task import OnProgress

from ...config import LabelledData

MAX_BYTES = 4 << 30
"""Of one file, unpacked, and of all decoded images."""
Texts: TypeAlias = list[tuple[str, ...]]
Files: TypeAlias = Mapping[str, list[Path]]
"""By split."""
NO_TEST = "To go without the test split, set data.test=none."


def room(copies: int) -> int:
    """Return how many bytes may be read, if they come to take so many times as much memory."""
    return min(MAX_BYTES, free_memory() // copies)


@dataclass(frozen=True)
class Part:
    """The examples of a file or a split."""

    inputs: NDArray[Any] | Texts
    """Pixels (examples, height, width, channels), `features.Cells`, or 1 or 2 texts."""
    labels: list[str]
    origins: list[str]
    """How a report names each example."""
    users: list[str] = field(default_factory=list)
    """Empty if the data has none."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Sequence[int]) -> "Part":
        def pick(column: list[Any]) -> list[Any]:
            return [column[row] for row in rows] if column else []

        inputs = pick(self.inputs) if isinstance(self.inputs, list) else self.inputs[list(rows)]
        return Part(inputs, pick(self.labels), pick(self.origins), pick(self.users))

    def form(self) -> str:
        if isinstance(self.inputs, list):
            return f"{len(self.inputs[0])} texts"
        return f"{' × '.join(map(str, self.inputs.shape[1:]))} values"


def join(named: Mapping[str, Part]) -> Part:
    """Put parts one after another. If only some have users, the others' is empty."""
    named = {name: part for name, part in named.items() if len(part)}
    parts = list(named.values())
    if not parts:
        return Part([], [], [])
    if len({part.form() for part in parts}) > 1:
        forms = ", ".join(f"{part.form()} in {name}" for name, part in named.items())
        raise UsageError(f"All examples must have one form, and these have {forms}.")
    inputs: list[Any] = [part.inputs for part in parts]
    text, users = isinstance(inputs[0], list), (p.users or [""] * len(p) for p in parts)
    if len(parts) == 1:
        return parts[0]
    return Part(
        [row for each in inputs for row in each] if text else np.concatenate(inputs),
        [label for part in parts for label in part.labels],
        [origin for part in parts for origin in part.origins],
        list(chain(*users)) if any(part.users for part in parts) else [],
    )


def text_part(texts: Texts, labels: list[str], users: Sequence[str] = ()) -> Part:
    return Part(texts, labels, [" | ".join(row)[:500] for row in texts], list(users))


def wanted(splits: Files, data: LabelledData) -> Files:
    """Leave a test unread that `data.test=none` would drop, as it may have no labels."""
    unread = "test" if data.test == "none" and len(splits) > 1 else None
    return {split: each for split, each in splits.items() if split != unread}


def numbered(path: Path, count: int) -> list[str]:
    return [f"{path.name} #{number}" for number in range(count)]


@dataclass(frozen=True)
class Source:
    name: str
    parts: Mapping[str, Part]
    """By split."""
    classes: list[str] = field(default_factory=list)
    """Where the format fixes them. Otherwise they are those of the training split."""
    columns: list[str] = field(default_factory=list)
    natural_users: bool = True
    """Whether any users are meant to be the clients."""
    unlabelled: int = 0
    """Examples that the data set's own rules leave out."""
    problems: list[str] = field(default_factory=list)
    """One for each example that could not be read."""
    warnings: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    """For readers of release 0.1.0. `Found.splits` has the files."""
    decimal: Mark | None = None
    """The training table's mark, if it shows one."""
    levels: tuple[int, int] | None = None
    """Those of 16-bit images that became black and white."""
    notes: list[str] = field(default_factory=list)
    hint: str = ""
    """What may settle the problems."""
    media: list[Path] = field(default_factory=list)
    """The image files that the data names."""
    characters: bool = False
    """Whether each label is the next character of its text."""
    unlabelled_row: list[str] = field(default_factory=list)
    """Of a table without a header: its columns but the label."""

    @property
    def skipped(self) -> int:
        return self.unlabelled + len(self.problems)


class Found(NamedTuple):
    """Data that has been recognised, and not read yet."""

    files: Sequence[Path]
    read: Callable[[LabelledData, OnProgress], Source]
    splits: Files = MappingProxyType({})
    """Those of the files that belong to a split."""


def named_splits(paths: Sequence[Path]) -> dict[str, Path]:
    """Beside a val or a test and no train, the one path that names no split is for training."""
    named = files_by_split(paths, lambda path: likely_split(path.name))
    others = [path for path in paths if not likely_split(path.name) and not is_held_out(path.name)]
    if not named or not others or "train" in named:
        return named
    if len(others) > 1:
        raise UsageError(
            f"data.path: cannot tell which of these in {paths[0].parent} to train on:"
            f"{listing([path.name for path in paths])}\nName it with data.train_files."
        )
    return {"train": others[0], **named}


def by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """A file on its own is training data, whatever its name."""
    named = {"train": files[0]} if len(files) == 1 else named_splits(files)
    return {split: [file] for split, file in named.items()}


def sorted_into_splits(files: Sequence[Path], path: Path) -> Files:
    """Sort files of one format by their names, and by those of their folders below `path`."""
    root = patterns.root(path)
    splits = shared.by_split(files, root, {}, patterns.is_pattern(path))
    if "train" not in splits and sum(map(len, splits.values())) < len(files):
        raise UsageError(
            f"data.path: cannot tell which of these in {root} to train on:"
            f"{listing([file.name for file in files])}\nName it with data.train_files."
        )
    return splits


def found_in(splits: Files, read: Callable[[Files, LabelledData, OnProgress], Source]) -> Found:
    """`read` gets the splits that are wanted."""
    files = [file for each in splits.values() for file in each]
    return Found(files, lambda data, progress: read(wanted(splits, data), data, progress), splits)
