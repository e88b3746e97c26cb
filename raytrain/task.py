"""The task API: the data, model, loss, optimizers and metrics that a task gives the engine."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
)

import numpy as np
from numpy.typing import NDArray

from raytrain.config import Config
from raytrain.errors import UsageError
from raytrain.storage.cache import OnProgress as OnProgress

if TYPE_CHECKING:  # commands that only read a run should not wait for these
    import pyarrow as pa
    import torch
    from torch import Tensor, nn
    from torch.optim.lr_scheduler import LRScheduler

    from raytrain.engine.group import Group
    from raytrain.engine.update import Update

Indices: TypeAlias = NDArray[np.int64]
Seeds: TypeAlias = NDArray[np.uint64]
Weights: TypeAlias = "dict[str, Tensor]"
Assets: TypeAlias = Mapping[str, bytes]
"""Small files, such as a vocabulary, that a model needs beside its config and weights."""


class Loss(NamedTuple):
    """A loss summed over a batch, and the number of things (examples, tokens) in the sum."""

    total: Tensor
    items: Tensor | int


class LossWithMetrics(Loss):
    """A loss with further sums and their counts. Each becomes the curve `train/NAME`."""

    metrics: Mapping[str, Loss]

    def __new__(cls, total: Tensor, items: Tensor | int, metrics: Mapping[str, Loss]) -> Self:
        made = super().__new__(cls, total, items)
        made.metrics = metrics
        return made


class Scheduled(NamedTuple):
    """For `Task.optimizers`: a scheduler that steps at an interval, like 100 or "1ep"."""

    scheduler: LRScheduler
    every: int | str = 1


class HuggingFaceParts(NamedTuple):
    """What `export --format huggingface` writes."""

    model: Any
    """A model of transformers within the network, or peft's wrapper of one."""
    tokenizer: Any
    """Or a processor, or None."""
    notes: Sequence[str] = ()
    """What a user of the folder must know, such as a prefix that inputs need."""


class CTranslate2Parts(NamedTuple):
    """What `export --format ctranslate2` writes for a sequence-to-sequence model."""

    spec: Any
    """A `ctranslate2.specs.ModelSpec`, with its weights and vocabularies."""
    files: Mapping[str, bytes]
    """To put beside it, such as the tokenizer's."""
    options: Mapping[str, Any]
    """The arguments with which `translate_batch` searches as `predict` does."""
    notes: Sequence[str] = ()


Formula: TypeAlias = Literal["mean", "root", "exp", "bleu", "chrf", "chrf++"]
BATCHES = "batches"
"""A unit that follows `train.eval_batch_size`."""


class Terms(NamedTuple):
    """What each example adds to one score."""

    rows: Any
    """An array or a SciPy sparse array, with a row for each example."""
    formula: Formula = "mean"
    """What makes the score of the columns' sums. For `mean` they are a total and a count, or
    several such pairs, whose ratios are averaged. `root` and `exp` are applied to that mean. The
    others take sacreBLEU's statistics."""


class ScoreTerms(NamedTuple):
    """What `compare --significance` resamples."""

    terms: Mapping[str, Terms]
    """By the names that `score` gives."""
    unit: str = "examples"
    """What is drawn independently, in the plural, like "videos"."""
    units: Sequence[Any] | NDArray[Any] | None = None
    """Each row's unit, as a number or a name. None: each row is one."""
    digest: str | None = None
    """Of the examples, whatever the model. Runs whose digests differ are not paired."""


class RunLength(NamedTuple):
    steps: int
    steps_per_epoch: int


class OwnSteps(NamedTuple):
    """What a step is, where a task's own update does not take one batch of the plan."""

    per_epoch: int
    description: str
    """Follows "200 steps" in the printed plan, like "of 20 clients each"."""
    most_micro_batches: int = 1
    """The `train.micro_batches` beyond which a step needs no less memory."""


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
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that follow from the data, by dotted key. They join the recorded config, and
    preparing again with them must give the same result."""
    protocol: Mapping[str, str] = field(default_factory=dict)
    """How the scores are made, by name. It is shown and recorded beside them."""
    own_steps: OwnSteps | None = None


@dataclass(frozen=True)
class NewData:
    """What `Task.prepare_new` found and built."""

    folder: Path
    """`Task.open(folder, "test")` gives all its examples."""
    examples: int
    skipped: int = 0
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    protocol: Mapping[str, str] = field(default_factory=dict)


class Dataset(ABC):
    """One split."""

    uses_global_generators = False
    """Whether `batch` seeds and draws from those of torch, NumPy and Python. It then runs in
    loader processes or in the step's own thread, and never in a thread ahead of the step."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Indices, seeds: Seeds | None) -> Any:
        """Return these examples as tensors, alone or in dicts, lists, tuples and dataclasses.

        Other objects reach the device by their own `to`, or as registered pytrees.
        In training, `seeds` has one number per example, from its position in the run: draw all
        augmentation from it. In evaluation it is None. This may run in a thread ahead of the step,
        so it must not use torch's or NumPy's global generator, unless the class says so.
        """

    def row_seeds(self, indices: Indices, seeds: Seeds) -> Seeds:
        """If `batch` reorders its examples, return the seeds in that order, for `raytrain.nn`."""
        return seeds

    def lengths(self) -> NDArray[np.integer] | None:
        """Return each example's length, if training batches should group similar ones."""
        return None


class Field(NamedTuple):
    """One value of a request or an answer. A model's signature is made of these."""

    name: str
    kind: Literal["text", "number", "integer", "boolean", "bytes"] = "text"
    many: bool = False
    """A list of such values."""
    required: bool = True


@dataclass(frozen=True)
class BadInput:
    """Stands in for an input that cannot be used. Its answer is `{"error": reason}`."""

    reason: str


R = TypeVar("R")


class Predictor(ABC, Generic[R]):
    """Answers new inputs with a trained model, and without the training data.

    An input comes from a file, through `read`, or from a request, through `parse`. A request is a
    record sent to a served model, passed in Python, or spelled as `--FIELD VALUE` on the command
    line, where the value of a `bytes` field is a file's name and the command reads it.
    """

    chunk = 1024
    """The most inputs that `answer` gets at once. Workers share the work in such pieces."""
    takes: Sequence[Field] = ()
    """The fields of a request. Media are `bytes`. Without any, the model cannot be exported."""
    gives: Sequence[Field] = ()
    """All that an answer may hold beside `error` and `warning`: the columns of CSV and Parquet."""
    requires: Sequence[str] = ()
    """Packages that an exported model needs although the task's code does not import them."""

    @abstractmethod
    def read(self, path: Path) -> Iterable[R | BadInput]:
        """Yield a file's inputs in order. Raise UsageError for a file that cannot be read.

        Rank 0 reads, and pickles the inputs for the others. So leave costly work, such as decoding
        media, to `answer`.
        """

    def parse(self, request: Mapping[str, Any]) -> R:
        """Return a request's input, or raise UsageError, which becomes that request's answer.

        The values have the types that `takes` states, and an absent one has no key. Requests come
        from strangers: never open a path or URL that one names, not even from inside its bytes.
        """
        raise UsageError("this model takes its inputs only from a file.")

    def example(self) -> Mapping[str, Any]:
        """Return a small request that gets an answer, made without the training data."""
        raise UsageError("This task gives no example of a request.")

    @abstractmethod
    def answer(self, inputs: Sequence[R]) -> Sequence[Mapping[str, Any]]:
        """Return JSON values for each input, in order. It never gets a `BadInput`.

        An `error` or a `warning` among them is also shown to the user.
        """

    def line(self, answer: Mapping[str, Any]) -> str:
        """Return an answer as one line of output."""
        return json.dumps(answer, ensure_ascii=False, allow_nan=False)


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
    unrecorded: ClassVar[Mapping[str, Any]] = {}
    """For settings that came later: the value of a stored run that has none, if not the default."""
    loss_unit: ClassVar[str | None] = None
    """What `Loss.items` counts, like "tokens", if that has a throughput of its own."""
    adjustable: ClassVar[Sequence[str]] = ()
    """Settings that only say how files are read or results scored. With the resumable ones, they
    may be given to `evaluate`, `predict` and `export`."""
    mixed_precision: ClassVar[bool] = False
    """Whether a new run takes bf16 on GPUs that have it, unless `train.precision` is given."""
    compiled_methods: ClassVar[Sequence[str]] = ("forward",)
    """The model's methods that `train.compile` compiles: those that a step calls.

    With a path, as in `layers.*.forward`, equal blocks are compiled once for them all.
    """
    files: ClassVar[Sequence[str | Path]] = ()
    """For a task in a file: paths, folders or globs from its folder, to store with a run."""
    requirements: ClassVar[Sequence[str | Path] | None] = None
    """For a task in a file: pip's specifiers, options and requirements files. None stands for
    those dependencies in the project's pyproject.toml that the task imports."""
    worker_devices: Sequence[torch.device] | None = None
    """For `prepare`: the devices of this machine's workers, which it may use, or None if unknown.

    A cluster's head has none. There `prepare` may leave out what only `Dataset.batch` and
    `load_pretrained` read, since every node prepares for itself.
    """
    trained_assets: Assets | None = None
    """For `prepare`, when a run has a checkpoint: its assets, which need not be fetched again.

    `load_pretrained` will not be called.
    """

    unchosen: frozenset[str] = frozenset()
    """For `prepare`: the settings of a new run that neither the user nor `defaults` gave."""

    run_length: RunLength
    """In training, from `optimizers` on: what a scheduler must know of the run."""
    run_secret: Callable[[], bytes]
    """In `update`, on all ranks together: random bytes that only this run's folder keeps."""
    gatherer: Callable[[Tensor], Tensor] | None = None
    """The engine's side of `gather`."""

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return defaults that depend on a user's settings, which are not checked yet."""
        return cls.defaults

    def __init__(self, config: C) -> None:
        self.config = config

    @abstractmethod
    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        """Check the data and cache it, once per command. Raise UsageError for bad data."""

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        """Cache other labelled data for `raytrain evaluate`, encoded with a run's own assets.

        All of `path` is scored, or its `split` if it holds several. The training data may be gone,
        so `score` leaves out what needs it, such as baselines. A label that the model cannot give
        counts as wrong. Raise UsageError for data that does not fit the model.
        """
        raise UsageError(f"The {self.config.task} task can be scored only on its own splits.")

    @abstractmethod
    def open(self, folder: Path, split: str) -> D:
        """Open a non-empty split of the prepared data."""

    @abstractmethod
    def build_model(self, assets: Assets) -> M:
        """Build the model from the config and the assets alone."""

    def load_pretrained(self, model: M, folder: Path) -> str | None:
        """Give a new run's model any weights that `prepare` fetched. A resumed run has its own.

        It may return a note for the user.
        """
        return None

    @abstractmethod
    def loss(self, model: M, batch: Any) -> Loss:
        """Return the summed loss. The engine divides, once, by the count over all workers."""

    def penalty(self, model: M) -> Tensor | None:
        """Return a penalty on the weights, added once per update."""
        return None

    def gather(self, tensor: Tensor) -> Tensor:
        """In `loss`: return these rows for the whole batch, in its order and with gradients.

        Every micro-batch must make the same calls. In an evaluation it returns its argument.
        """
        return self.gatherer(tensor) if self.gatherer else tensor

    def optimizers(self, model: M) -> Any:
        """Return torch optimizers in place of the one that `optim.*` describes. All ranks.

        Each trainable parameter must be in one. Their `lr_scheduler` objects may be among them,
        and step after each update, unless they are `Scheduled`. `optim.schedule` scales all rates.
        """
        return None

    def after_step(self, model: M, step: int) -> None:
        """Act once after each update, which counts from 1. All ranks, without gradients."""

    def blocks(self, model: M) -> Iterable[nn.Module] | None:
        """Return the parts that are sharded and recomputed one at a time, if not the usual ones.

        Those are the members of the model's outermost `ModuleList` and `Sequential` containers.
        """
        return None

    def update(self, model: M, group: Group) -> Update[Any] | None:
        """Return the task's own update, in place of a gradient step on `loss`. All ranks."""
        return None

    @abstractmethod
    def predict(self, model: M, batch: Any) -> Mapping[str, Any]:
        """Return columns (tensors, arrays or lists) with one row per example of the batch."""

    @abstractmethod
    def score(self, data: D, predictions: pa.Table) -> Mapping[str, float]:
        """Score the predictions for the first `len(predictions)` examples, in order. Rank 0."""

    def score_terms(self, data: D, predictions: pa.Table) -> ScoreTerms | None:
        """Return what each test example adds to the scores, for intervals and tests. Rank 0.

        Terms that do not add up to the score of their name are dropped. So by default each column
        of numbers is offered, for the score that is its mean.
        """
        from pyarrow import types

        kinds, terms = (types.is_floating, types.is_integer, types.is_boolean), {}
        for name, column in zip(predictions.column_names, predictions.columns, strict=True):
            if any(is_kind(column.type) for is_kind in kinds):
                terms[name] = Terms(np.stack([np.array(column, float), np.ones(len(column))], 1))
        return ScoreTerms(terms)

    def report(self, data: D, predictions: pa.Table) -> Mapping[str, bytes | pa.Table]:
        """Return files and tables, by name, that show the test predictions to a person. Rank 0."""
        return {}

    def predictor(self, model: M, assets: Assets) -> Predictor[Any]:
        """Return what `raytrain predict` uses. The model is on its device, in eval mode."""
        raise UsageError(f"The {self.config.task} task cannot predict for new inputs.")

    def huggingface_parts(self, model: M) -> HuggingFaceParts | None:
        """Return what `export --format huggingface` writes. None: it is looked for in the model."""
        return None

    def ctranslate2_parts(self, model: M, assets: Assets) -> CTranslate2Parts | None:
        """Return what `export --format ctranslate2` writes. None: convert `huggingface_parts`."""
        return None

    def adapt(self, weights: Weights, theirs: Assets, model: M, ours: Assets) -> Weights:
        """Fit another run's weights to this model, where their assets differ."""
        return weights

    def model_family(self) -> str:
        """Return the name under which the model may have a search space of its own."""
        name: str = self.config.model.name
        return name

    def state_dict(self) -> dict[str, Any]:
        """Return state to checkpoint: tensors and JSON values, equal on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. A tensor from a GPU is on this rank's device."""


AnyTask: TypeAlias = Task[Any, Any, Any]
