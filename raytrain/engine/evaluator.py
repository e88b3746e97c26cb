"""Evaluation: predicting each example of a split once, for a run's validations and its test."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from raytrain.engine.buffers import BufferSnapshot
from raytrain.engine.checkpoint.checkpointer import Checkpointer
from raytrain.engine.group import Group
from raytrain.engine.loader import load_ahead, own_batches
from raytrain.engine.loading import autocast
from raytrain.engine.modes import evaluating
from raytrain.engine.monitor.metrics import TrainMetrics
from raytrain.engine.plan import Plan, derive_seed
from raytrain.engine.state import Validation
from raytrain.engine.strategy.base import Strategy
from raytrain.engine.update import DivergedError
from raytrain.errors import RaytrainError
from raytrain.runs.journal import FINAL
from raytrain.runs.run import EARLIER_CODE
from raytrain.runs.terms import UnitTerms, adds_up
from raytrain.task import AnyTask, Dataset


class Evaluator:
    """All ranks call every method together. Those that evaluate return False if interrupted."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        data: Mapping[str, Dataset],
        plan: Plan,
        metrics: TrainMetrics,
        interrupted: Callable[[], bool],
    ) -> None:
        """It evaluates the model that `checkpointer` loads into."""
        self.checkpointer, self.data, self.plan = checkpointer, data, plan
        self.task, self.group = checkpointer.task, checkpointer.group
        self.logger, self.config = checkpointer.logger, self.task.config
        self.metrics, self.state, self.interrupted = metrics, metrics.state, interrupted
        self._tested: pa.Table | None = None
        """On rank 0: the test's predictions."""

    def due(self, last_step: int) -> bool:
        step = self.state.step
        due = self.plan.due(self.config.train.eval_every, step) or step == last_step
        return due and "val" in self.data and not self.state.validated

    def validate(self) -> bool:
        state, train = self.state, self.config.train
        if train.auto and not state.validations:  # or running out of memory would lose the steps
            self.checkpointer.save(state, wait=True)
        self.group.enter("validating")
        with self.checkpointer.ema.applied():
            scores = self._score("val")
        if scores is None:
            return False
        scheduled = self.plan.due(train.eval_every, state.step)
        validation = Validation(state.step, self._cost(scores, state.step), scheduled)
        state.add_validation(validation, self.config.checkpoint.kept)
        self.logger.log(state.step, scores)
        if state.out_of_patience(self.config) and state.step < self.plan.steps:
            self.logger.note(
                f"Stopping early: no better {train.monitor} in {train.patience} validations."
            )
        return True

    def revalidate_if_code_changed(self) -> bool:
        """Validate the kept checkpoints again if other code scored them."""
        state, checkpointer = self.state, self.checkpointer
        code_changes = len(checkpointer.run.folder.read_json(EARLIER_CODE) or ())
        if code_changes == state.mendings:
            return True
        if steps := checkpointer.intact(state.ranking()):
            self.logger.note("The code has changed, so the kept checkpoints are validated again.")
        self.group.enter("validating")
        costs = {}
        with checkpointer.ema.applied():
            for step in steps:
                checkpointer.load_weights([step])
                if (scores := self._score("val")) is None:
                    break
                costs[step] = self._cost(scores, step)
                self.logger.log(step, scores, again=True)
            checkpointer.load_weights([state.step])
        if len(costs) < len(steps):
            return False
        state.rescore(costs)
        state.mendings = code_changes
        checkpointer.save(state)
        return True

    def test(self, test: bool) -> bool:
        """Test the best checkpoint, or the mean of the best, once."""
        self.group.enter("testing")
        steps = self.checkpointer.choose_best(self.state)
        splits: dict[str, str] = {"val": "val_averaged"} if len(steps) > 1 else {}
        if test and "test" in self.data:
            splits["test"] = "test"
        if splits:
            self.checkpointer.load_weights(steps)
        for split, label in splits.items():
            if (scores := self._score(split, label)) is None:
                return False
            self.logger.log(self.state.step, scores)
            if self._tested is not None:
                self._keep_terms(self._tested, scores)
        if self.logger.journal:
            self.logger.journal.conclude(self.state.step, FINAL if test else FINAL[:1])
            self.logger.flush()
        self.checkpointer.conclude(self.state, steps)
        return True

    def _cost(self, scores: Mapping[str, float], step: int) -> float:
        monitor = self.config.train.monitor
        for name in ("val/loss", monitor):
            if not math.isfinite(scores.get(name, 0.0)):
                raise DivergedError(f"metric {name}", step)
        return float(scores[monitor] * (1 if self.config.train.mode == "min" else -1))

    def _score(self, split: str, label: str = "val") -> Mapping[str, float] | None:
        """Return the scores on all ranks, or None if interrupted. A test also writes reports."""
        task, model, data = self.task, self.checkpointer.model, self.data[split]
        examples = self.plan.examples if self.config.train.overfit and split == "val" else len(data)
        self.metrics.lap()
        changing = self.checkpointer.update.changing_buffers()
        table = predict_split(
            *(task, model, data, examples, self.group, self.interrupted),
            *(changing, self.checkpointer.strategy),
        )
        scores = None
        if table is not None and self.group.is_rank_zero:
            scores = {f"{label}/{name}": float(x) for name, x in task.score(data, table).items()}
        scores = self.group.broadcast(scores)
        self.metrics.lap(evaluating=True)
        if split == "test" and scores is not None and self.group.is_rank_zero:
            for name, report in task.report(data, table).items():
                self.logger.report(name, report)
            self._tested = table
        return scores

    def _keep_terms(self, table: pa.Table, scores: Mapping[str, float]) -> None:
        named = {key.removeprefix("test/"): score for key, score in scores.items()}
        try:
            terms = unit_terms(self.task, self.data["test"], table, named)
        except Exception as error:  # noqa: BLE001 (a task's code, and not worth a finished run)
            self.logger.warn(f"Nothing is kept for `compare --significance`: {error!r}")
        else:
            self.logger.keep(terms)


def unit_terms(
    task: AnyTask, data: Dataset, predictions: pa.Table, scores: Mapping[str, float]
) -> UnitTerms | None:
    """Return the task's terms for those of the scores that they add up to."""
    if (given := task.score_terms(data, predictions)) is None:
        return None
    right = {
        name: terms
        for name, terms in given.terms.items()
        if name in scores and adds_up(terms.rows, terms.formula, float(scores[name]))
    }
    return UnitTerms.of(given._replace(terms=right)) if right else None


def predict_split(
    task: AnyTask,
    model: nn.Module,
    data: Dataset,
    examples: int,
    group: Group,
    interrupted: Callable[[], bool],
    changing: Iterable[str] = (),
    strategy: Strategy | None = None,
) -> pa.Table | None:
    """Predict the first `examples` examples. All ranks call it, and rank 0 gets them in order.

    The ranks share out entire batches, so those are the same on any number of workers and none
    is padded. If any rank is interrupted, rank 0 gets None too. `changing` names buffers that
    training is known to write.
    """
    train = task.config.train
    size = train.eval_batch_size or train.batch_size
    starts = range(0, examples, size)
    own = own_batches(starts, data, group)
    group.heartbeat.done, group.heartbeat.total = 0, len(own)

    def load(start: int) -> Any:
        return data.batch(np.arange(start, min(start + size, examples)), None)

    tables, buffers = {}, BufferSnapshot(model, changing)

    def predict(batches: Iterable[Any]) -> None:
        for start, batch in zip(own, batches, strict=True):
            if interrupted():
                break
            group.seed(derive_seed("evaluate", start))
            with autocast(group.device, train.precision):
                columns = task.predict(model, group.to_device(batch, train.precision))
            tables[start] = _table(columns, min(size, examples - start))
            buffers.restore()
            group.heartbeat.done += 1

    loaded = load_ahead(load, own, data, train, group.device)
    with closing(loaded), evaluating(model), torch.no_grad():
        (strategy or Strategy(group)).evaluate(lambda: predict(loaded))
    tables = {start: table for part in group.gather(tables) for start, table in part.items()}
    if len(tables) < len(starts):
        return None
    return pa.concat_tables([tables[start] for start in starts], promote_options="permissive")


def _table(columns: Mapping[str, Any], rows: int) -> pa.Table:
    arrays = {}
    for name, column in columns.items():
        if isinstance(column, Tensor):
            column = (column.double() if column.is_floating_point() else column).cpu().numpy()
        if len(column) != rows:
            raise RaytrainError(
                f"The task predicted {len(column)} values of {name!r} for {rows} examples."
            )
        arrays[name] = list(column) if getattr(column, "ndim", 1) > 1 else column
    return pa.table(arrays)
