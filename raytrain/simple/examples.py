"""A torch data set as a split: each example is loaded under a seed of its own, and collated."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from raytrain.engine.generators import kept_globals, seed_globals
from raytrain.engine.losses import described
from raytrain.engine.monitor.failures import first_line, users_traceback
from raytrain.engine.plan import derive_seed, shuffled, spread
from raytrain.errors import RaytrainError, UsageError
from raytrain.task import Dataset, Indices, Seeds


class Collated(NamedTuple):
    batch: Any
    numbers: Indices
    """The examples' indices in the user's data set."""


def indexable(source: Any, split: str) -> Any:
    """Return a data set, or None for an absent or empty one. Raises if it has no index."""
    if source is None:
        return None
    if isinstance(source, DataLoader):
        remedy = "Return its data set. Batches are made for you, by the task's `collate`."
    elif isinstance(source, Mapping):
        remedy = "Return the one split that is asked for."
    elif isinstance(source, IterableDataset) or not (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    ):
        remedy = "It needs a length and an index, or no run could resume: `list(...)` gives both."
    else:
        return source if len(source) else None
    raise UsageError(f"dataset({split!r}) returned {described(source)}. {remedy}")


def is_numbers(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Number) or (first is not None and is_numbers(first))


def stacked(examples: list[Any]) -> Any:
    """torch's `default_collate`, and also for dataclasses and for the lists of numbers in a row.

    Hugging Face's rows have those, which torch would transpose. Python's floats become float32.
    """
    first = examples[0]
    if is_dataclass(first) and not isinstance(first, type):
        names = [each.name for each in fields(first)]
        return replace(first, **stacked([{k: getattr(e, k) for k in names} for e in examples]))
    if all(isinstance(each, str | None) for each in examples):  # a column of text may have gaps
        return examples
    if not isinstance(first, dict):
        return default_collate(examples)
    columns = {key: [each[key] for each in examples] for key in first}
    return {
        key: torch.tensor(column) if is_numbers(column) else stacked(column)
        for key, column in columns.items()
    }


def default_batch(examples: list[Any]) -> Any:
    try:
        return stacked(examples)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise UsageError(
            f"The examples cannot be stacked into a batch: {first_line(error).rstrip('.')}. "
            "Give the task a `collate(examples)` that pads or converts them."
        ) from None


@dataclass(frozen=True)
class Examples(Dataset):
    source: Any
    origin: str
    """The split that the task gave `source` as."""
    collate: Callable[[list[Any]], Any]
    seed: int
    """Of the examples in an evaluation, which are then the same every time."""
    numbers: Indices | None = None
    """The part of `source` that this is, if some of it is held out."""
    uses_global_generators = True

    def __len__(self) -> int:
        return len(self.source if self.numbers is None else self.numbers)

    def numbers_of(self, indices: Indices) -> Indices:
        return indices if self.numbers is None else self.numbers[indices]

    def divided(self, held: Mapping[str, slice]) -> dict[str, Self]:
        """Return the splits that `held_out` asks for, and the rest as "train"."""
        order = shuffled(derive_seed(self.seed, "held out"), len(self))
        parts = {**held, "train": slice(max(each.stop for each in held.values()), None)}
        return {name: replace(self, numbers=np.sort(order[part])) for name, part in parts.items()}

    def probed(self, count: int) -> Indices:
        """Return the examples by which the data is recognised."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(np.int64))

    def identity(self) -> object:
        """Return what is known of the data without loading an example."""
        return len(self)

    def example(self, number: int, seed: int) -> Any:
        """Call it within `kept_globals`."""
        seed_globals(seed)
        try:
            return self.source[number]
        except Exception as error:  # noqa: BLE001 (a user's code: shown as theirs)
            kind = UsageError if isinstance(error, UsageError) else RaytrainError
            where = f"example {number} of dataset({self.origin!r})"
            raise kind(f"Loading {where} failed:\n{users_traceback(error)}") from None

    def batch(self, indices: Indices, seeds: Seeds | None) -> Collated:
        numbers = self.numbers_of(indices)
        if seeds is None:
            seeds = numbers.astype(np.uint64) + np.uint64(derive_seed(self.seed, "evaluate"))
        own, collating = spread(seeds, 2).T.tolist()
        with kept_globals():
            examples = list(map(self.example, numbers.tolist(), own))
            seed_globals(collating[0])
            try:
                return Collated(self.collate(examples), numbers)
            except Exception as error:  # noqa: BLE001 (as above)
                shown = ", ".join(map(str, numbers[:40].tolist())) + ", …" * (len(numbers) > 40)
                where = f"examples {shown} of dataset({self.origin!r})"
                if isinstance(error, RaytrainError):
                    raise type(error)(f"{error} They are {where}.") from None
                raise RaytrainError(
                    f"`collate` failed on {where}:\n{users_traceback(error)}"
                ) from None
