"""`TableTask`: a task on a table, which states only its columns, its network and its loss."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache as once
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.data import labelled
from raytrain.data.records import checked, plain
from raytrain.data.terms import GROUPS, jackknife, mean_of
from raytrain.data.typed import Record, as_table, read_rows
from raytrain.engine.loading import to_device
from raytrain.errors import RaytrainError, UsageError
from raytrain.simple.facts import FACTS as FACTS
from raytrain.simple.facts import dump_facts
from raytrain.simple.predictor import BLANK as BLANK
from raytrain.simple.predictor import RecordPredictor
from raytrain.task import (
    Assets,
    BadInput,
    Dataset,
    Indices,
    Loss,
    NewData,
    OnProgress,
    Prepared,
    ScoreTerms,
    Seeds,
    Task,
)
from raytrain.task import Field as Field

COMMA = "decimal-comma"
"""An asset that is there if the training table had decimal commas."""
IGNORED = -100
"""The position of an unknown value. torch's cross-entropy gives it no loss."""
UNKNOWN = "unknown_label"
REPORTED = 100_000
EAGER_BYTES = 1 << 27
"""`learn` and `measure` get a larger split as a mapping that reads each column on first use."""
Columns = dict[str, Any]
_FOUND: ContextVar[list[Tensor] | None] = ContextVar("positions", default=None)
"""While an evaluation asks for losses: what `positions` has returned."""


def positions(
    values: Iterable[Any], known: Sequence[Any], device: torch.device | None = None
) -> Tensor:
    """Return where each value is among the known ones, or IGNORED."""
    places = {value: place for place, value in enumerate(known)}
    found = torch.tensor([places.get(each, IGNORED) for each in plain(values)], dtype=torch.int64)
    found = found.to(device, non_blocking=True)
    if (seen := _FOUND.get()) is not None:
        seen.append(found)
    return found


def _usual_mark(assets: Assets) -> Literal["comma"] | None:
    return "comma" if COMMA in assets else None


def _array(column: pa.ChunkedArray) -> Any:
    """Numbers keep their type, also in lists of one length. All else becomes Python objects."""
    values, kind = column.to_pylist(), getattr(column.type, "value_type", column.type)
    if pa.types.is_primitive(kind) and not column.null_count:
        with suppress(ValueError):
            return np.array(values)
    return np.fromiter(values, object, len(values))


def _arrays(table: pa.Table) -> Columns:
    return dict(zip(table.column_names, map(_array, table.columns), strict=True))


class _LazyColumns(Mapping[str, Any]):
    """Makes a column's array when it is asked for, so that those never used take no memory."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Any]) -> None:
        self.names, self.array = list(names), once(make)

    def __getitem__(self, name: str) -> Any:
        return self.array(name)

    def __iter__(self) -> Iterator[str]:
        yield from self.names

    def __len__(self) -> int:
        return len(self.names)


def _batch(table: pa.Table, fields: Sequence[Field], precision: str) -> Columns:
    """Required single numbers become tensors, and all else lists."""
    real = torch.float64 if precision == "fp64" else torch.float32
    kinds = {"number": real, "integer": torch.int64, "boolean": torch.bool}
    batch = {}
    for field in fields:
        values = table[field.name].to_pylist()
        dense = field.kind in kinds and field.required and not field.many
        batch[field.name] = torch.tensor(values, dtype=kinds[field.kind]) if dense else values
    return batch


class Rows(Dataset):
    def __init__(self, task: TableTask, file: Path) -> None:
        self.task = task
        self.table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()

    def __len__(self) -> int:
        return len(self.table)

    def batch(self, indices: Indices, seeds: Seeds | None) -> Any:
        task, table = self.task, self.table
        if table[0].num_chunks > 1:  # `take` would first join the chunks, which copies all media
            table = pa.concat_tables([table.slice(index, 1) for index in indices.tolist()])
        else:
            table = table.take(indices)
        columns = _batch(table, task.fields, task.config.train.precision)
        return task.encode(columns, seeds)


class Answering(RecordPredictor):
    def __init__(
        self, task: TableTask, model: nn.Module, device: torch.device, assets: Assets
    ) -> None:
        super().__init__(task, task.inputs)
        self.task, self.model, self.device, self.usual = task, model, device, _usual_mark(assets)

    def read(self, path: Path) -> Iterator[Record | BadInput]:
        encoding, mark = labelled.reading(self.task.config.data)
        return read_rows(path, self.takes, encoding, mark, self.usual, also=[Path.cwd()])

    def example(self) -> Mapping[str, Any]:
        return self.task.example()

    def columns(self, inputs: Sequence[Record]) -> Mapping[str, Any]:
        task, precision = self.task, self.task.config.train.precision
        batch = task.encode(_batch(as_table(inputs, self.takes), self.takes, precision), None)
        batch = to_device(batch, self.device, precision)
        return task.answers(task.forward(self.model, batch), batch)


class TableTask(Task[Any, Rows, nn.Module]):
    """A task on a table."""

    inputs: ClassVar[Sequence[Field]]
    """The columns that a prediction is given. In a table, a `bytes` column names files."""
    targets: ClassVar[Sequence[Field]] = ()
    """The columns that only labelled data has."""
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {}
    """Scores that may pick a checkpoint, and which way. The first does, or else the loss."""
    adjustable = ("data.encoding", "data.decimal", "data.on_bad")
    facts: Mapping[str, Any]
    """What `learn` returned. It is stored with the run, and is there from `network` on."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.settings = labelled.with_table_settings(cls.settings)

    def sample(self, random: np.random.Generator) -> Iterable[Mapping[str, Any]]:
        """Yield the rows that stand in for an absent `data.path`. Draw only from `random`."""
        raise UsageError("This task has no built-in sample. Name a table with data.path.")

    def learn(self, train: Columns) -> Mapping[str, Any]:
        """Return JSON values, such as classes or means, from the training split's NumPy columns.

        Media are left out, as they are in `measure`.
        """
        return {}

    @abstractmethod
    def network(self) -> nn.Module:
        """Build the model from `self.config` and `self.facts` alone."""

    def encode(self, columns: Columns, seeds: Seeds | None) -> Any:
        """Make a batch of some rows, on the CPU and ahead of the step: decode, tokenise, augment.

        A prediction has no targets among its columns, and a ValueError or OSError becomes the
        answer of the row that causes it. In training, `seeds` has one number for each row: draw
        all that is random from those.
        """
        return columns

    @abstractmethod
    def forward(self, model: nn.Module, batch: Any) -> Any:
        """Return the model's outputs, from the batch's inputs alone."""

    @abstractmethod
    def losses(self, outputs: Any, batch: Any) -> Tensor:
        """Return one loss for each example, and not their mean."""

    @abstractmethod
    def answers(self, outputs: Any, batch: Any) -> Mapping[str, Any]:
        """Return the columns of a prediction: tensors or lists, with one row for each example."""

    def measure(self, answers: Columns, truth: Columns) -> Mapping[str, float]:
        """Score a whole split, from its answers and its own columns. The loss is added."""
        return {}

    def example(self) -> Mapping[str, Any]:
        """Return inputs for an export's example: the sample's first, or else blanks."""
        try:
            row = checked(self.inputs, next(iter(self.sample(np.random.default_rng(0)))))
        except UsageError:
            if any(each.kind == "bytes" and each.required for each in self.inputs):
                raise UsageError(
                    "To export a task with media, give it `example` or `sample`."
                ) from None
            needed = (each for each in self.inputs if each.required)
            row = {f.name: [BLANK[f.kind]] if f.many else BLANK[f.kind] for f in needed}
        return checked(self.inputs, row)

    # The rest is the engine's side of the above.

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fields = fields = [*getattr(self, "inputs", ()), *self.targets]
        names = {each.name for each in fields if isinstance(each, Field) and each.kind in BLANK}
        if len(names) < len(fields) or len(fields) == len(self.targets):
            raise UsageError(
                f"{type(self).__name__} needs `inputs`, and may have `targets`: tuples of Field, "
                f"each with a name of its own and one of the kinds {', '.join(BLANK)}."
            )

    def _columns(self, table: pa.Table) -> Columns:
        table = table.select([each.name for each in self.fields if each.kind != "bytes"])
        lazy = table.get_total_buffer_size() > EAGER_BYTES
        columns = _LazyColumns(table.column_names, lambda name: _array(table[name]))
        return cast(Columns, columns) if lazy else dict(columns)

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        data = self.config.data
        drawn = None if data.path else self.sample(np.random.default_rng(data.seed))
        folder, found = labelled.training(data, self.inputs, self.targets, drawn, cache)
        facts = self.learn(self._columns(self.open(folder, "train").table))
        return Prepared(
            folder=folder,
            fingerprint=found.fingerprint,
            examples=found.examples,
            metrics={**self.metrics, "loss": "min"},
            assets={FACTS: dump_facts(facts), **({COMMA: b","} if found.comma else {})},
            skipped=found.skipped,
            synthetic=data.path is None,
            notes=found.notes,
            warnings=found.warnings,
        )

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        return labelled.new(path, split, self.config.data, self.fields, cache, _usual_mark(assets))

    def open(self, folder: Path, split: str) -> Rows:
        return Rows(self, folder / f"{split}.arrow")

    def build_model(self, assets: Assets) -> nn.Module:
        self.facts = json.loads(assets[FACTS])
        return self.network()

    def _each(self, outputs: Any, batch: Any) -> Tensor:
        if (losses := self.losses(outputs, batch)).ndim != 1:
            raise RaytrainError(
                f"`losses` must return one number for each example, and returned the shape "
                f"{tuple(losses.shape)}. Use reduction='none', and reduce only the other axes."
            )
        return losses

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        losses = self._each(self.forward(model, batch), batch)
        return Loss(losses.sum(), len(losses))

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        outputs = self.forward(model, batch)
        token = _FOUND.set(seen := list[Tensor]())
        try:
            losses = self._each(outputs, batch)
        finally:
            _FOUND.reset(token)
        unknown = torch.zeros_like(losses, dtype=torch.bool)
        for found in (each for each in seen if each.shape == losses.shape):
            unknown |= (found.to(losses.device) == IGNORED) & (losses == 0)
        return {**self.answers(outputs, batch), "loss": losses, UNKNOWN: unknown}

    def score(self, data: Rows, predictions: pa.Table) -> Mapping[str, float]:
        answers = _arrays(predictions)
        scores = self.measure(answers, self._columns(data.table.slice(0, len(predictions))))
        if missing := [name for name in self.metrics if name not in (*scores, "loss")]:
            raise RaytrainError(f"`metrics` names {missing[0]!r}, which `measure` did not return.")
        if (unknown := answers[UNKNOWN]).all():
            raise UsageError(
                "None of the labels that are to be scored occurs in the training data."
            )
        share = {UNKNOWN: unknown.mean()} if unknown.any() else {}
        return {**scores, "loss": answers["loss"][~unknown].mean(), **share}

    def score_terms(self, data: Rows, predictions: pa.Table) -> ScoreTerms | None:
        """`measure` may compute anything, so it is asked again without each group of rows."""
        answers, truth = _arrays(predictions), self._columns(data.table)

        def score(rows: Indices) -> Mapping[str, float]:
            own = {name: column[rows] for name, column in answers.items()}
            columns = _LazyColumns(truth, lambda name: truth[name][rows])
            return self.measure(
                own, dict(columns) if type(truth) is dict else cast(Columns, columns)
            )

        found = jackknife(score, np.ones(len(predictions), np.int64), "groups of rows")
        known = ~answers[UNKNOWN]
        groups = np.arange(len(known)) % GROUPS
        loss = mean_of(np.bincount(groups, answers["loss"] * known), np.bincount(groups, known))
        return found._replace(terms={**found.terms, "loss": loss})

    def report(self, data: Rows, predictions: pa.Table) -> Mapping[str, pa.Table]:
        predictions = predictions.slice(0, REPORTED).drop_columns(UNKNOWN)
        table = {
            f"true_{each.name}" if each.name in predictions.column_names else each.name: column
            for each in self.fields
            if each.kind != "bytes"
            for column in [data.table[each.name].slice(0, len(predictions))]
        }
        answers = dict(zip(predictions.column_names, predictions.columns, strict=True))
        return {"predictions": pa.table(table | answers)}

    def predictor(self, model: nn.Module, assets: Assets) -> Answering:
        tensors = [*model.parameters(), *model.buffers(), torch.zeros(0)]
        return Answering(self, model, tensors[0].device, assets)
