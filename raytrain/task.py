"""What a task gives the engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from raytrain.config import Config

if TYPE_CHECKING:  # commands that only read a run should not wait for these
    import pyarrow as pa
    from torch import Tensor, nn

Indices: TypeAlias = NDArray[np.int64]
Seeds: TypeAlias = NDArray[np.uint64]
Weights: TypeAlias = "dict[str, Tensor]"
Assets: TypeAlias = Mapping[str, bytes]
"""Small files, such as a vocabulary, that a model needs beside its config and weights."""
OnProgress: TypeAlias = Callable[[str, int, int], None]
"""Takes a label, how much is done and how much there is."""


class Loss(NamedTuple):
    """A loss summed over a batch, and the number of things (examples, tokens) in the sum."""

    total: Tensor
    items: Tensor | int


@dataclass(frozen=True)
class Prepared:
    """What `Task.prepare` found and built."""

    folder: Path
    """Passed to `Task.open` on every worker."""
    fingerprint: str
    """Changes when the data does, and not when it is only moved or touched."""
    examples: Mapping[str, int]
    """Sizes of the `train`, `val` and `test` splits. An absent one has size 0."""
    metrics: Mapping[str, Literal["min", "max"]]
    """Scores that can pick a checkpoint, and which way is better. The first is the default."""
    assets: Assets
    skipped: int = 0
    synthetic: bool = False
    notes: Sequence[str] = ()
    """What was recognised or chosen, for the user to read."""
    warnings: Sequence[str] = ()


class Dataset(ABC):
    """One split."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Indices, seeds: Seeds | None) -> Any:
        """Return these examples as tensors, alone or in dicts, lists and tuples.

        In training, `seeds` has one number per example, from its position in the run: draw all
        augmentation from it. In evaluation it is None. This runs in a thread ahead of the step, so
        it must not use torch's or NumPy's global generator.
        """


C = TypeVar("C", bound=Config)
D = TypeVar("D", bound=Dataset)
M = TypeVar("M", bound="nn.Module")


class Task(ABC, Generic[C, D, M]):
    """A kind of problem. Found by name in the `raytrain.tasks` entry-point group.

    The first line of a subclass's docstring describes it in `raytrain tasks`.
    """

    settings: ClassVar[type[Config]] = Config
    defaults: ClassVar[Mapping[str, Any]] = {}
    """This task's defaults for shared settings, by dotted key."""

    def __init__(self, config: C) -> None:
        self.config = config

    @abstractmethod
    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        """Check the data and cache it, once per command. Raise UsageError for bad data."""

    @abstractmethod
    def open(self, folder: Path, split: str) -> D:
        """Open a non-empty split of the prepared data."""

    @abstractmethod
    def build_model(self, assets: Assets) -> M:
        """Build the model from the config and the assets alone."""

    @abstractmethod
    def loss(self, model: M, batch: Any) -> Loss:
        """Return the summed loss. The engine divides, once, by the count over all workers."""

    def penalty(self, model: M) -> Tensor | None:
        """Return a penalty on the weights, added once per update."""
        return None

    @abstractmethod
    def predict(self, model: M, batch: Any) -> Mapping[str, Any]:
        """Return columns (tensors, arrays or lists) with one row per example of the batch."""

    @abstractmethod
    def score(self, data: D, predictions: pa.Table) -> Mapping[str, float]:
        """Score the predictions for the first `len(predictions)` examples, in order. Rank 0."""

    def report(self, data: D, predictions: pa.Table) -> Mapping[str, bytes | pa.Table]:
        """Return files and tables, by name, that show the test predictions to a person. Rank 0."""
        return {}

    def adapt(self, weights: Weights, theirs: Assets, model: M, ours: Assets) -> Weights:
        """Fit another run's weights to this model, where their assets differ."""
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Return state to checkpoint: tensors and JSON values, equal on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


AnyTask: TypeAlias = Task[Any, Any, Any]
