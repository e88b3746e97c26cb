"""A run's validations and its one test."""

import math
from collections.abc import Mapping

import pyarrow as pa

from raytrain.engine.best import choose
from raytrain.engine.buffers import load_weights
from raytrain.engine.evaluate import predict_split
from raytrain.engine.meter import Meter
from raytrain.engine.progress import Validation
from raytrain.engine.reports import write_reports
from raytrain.engine.session import Session
from raytrain.engine.update import DivergedError
from raytrain.runs.checkpoints import stored
from raytrain.runs.journal import FINAL


class Assessor:
    """All ranks call every method together."""

    def __init__(self, session: Session, meter: Meter) -> None:
        self.session, self.meter = session, meter
        self.config, self.plan, self.progress = session.task.config, session.plan, session.progress

    def due(self) -> bool:
        step = self.progress.step
        due = self.plan.due(self.config.train.eval_every, step) or step == self.plan.steps
        return due and "val" in self.session.data and not self.progress.validated

    def worth_keeping(self) -> bool:
        return self.progress.step in self.progress.ranking()[: self.config.checkpoint.kept]

    def validate(self) -> bool:
        """Returns False if interrupted."""
        progress, train = self.progress, self.config.train
        self.session.group.pulse.phase = "validating"
        scores, _ = self._score("val")
        if scores is None:
            return False
        for name in ("val/loss", train.monitor):
            if not math.isfinite(scores.get(name, 0.0)):
                raise DivergedError(f"metric {name}", progress.step)
        cost = scores[train.monitor] * (1 if train.mode == "min" else -1)
        scheduled = self.plan.due(train.eval_every, progress.step)
        progress.add_validation(
            Validation(progress.step, cost, scheduled), self.config.checkpoint.kept
        )
        self.session.log(scores)
        if progress.out_of_patience(self.config) and progress.step < self.plan.steps:
            self.session.note(
                f"Stopping early: no better {train.monitor} in {train.patience} validations."
            )
        return True

    def _score(
        self, split: str, label: str | None = None
    ) -> tuple[Mapping[str, float] | None, pa.Table | None]:
        """Return the scores on all ranks (None if interrupted), and the predictions on rank 0."""
        session, data = self.session, self.session.data[split]
        examples = self.plan.examples if self.config.train.overfit and split == "val" else len(data)
        self.meter.lap()
        interrupted, changing = session.stop.is_set, session.step.changing_buffers()
        table = predict_split(
            session.task, session.model, data, examples, session.group, interrupted, changing
        )
        scores = None
        if table is not None and session.group.leader:
            scored = session.task.score(data, table)
            scores = {f"{label or split}/{name}": float(value) for name, value in scored.items()}
        scores = session.group.share(scores)
        self.meter.lap(evaluating=True)
        return scores, table

    def conclude(self, test: bool) -> bool:
        """Test the best checkpoint, or the mean of the best, once. Returns False if interrupted."""
        session = self.session
        session.group.pulse.phase = "testing"
        steps = session.group.share(choose(session) if session.group.leader else [])
        splits: dict[str, str] = {"val": "val_averaged"} if len(steps) > 1 else {}
        if test and "test" in session.data:
            splits["test"] = "test"
        if splits:
            load_weights(session.model, stored(session.run.folder, steps).load())
        for split, label in splits.items():
            scores, table = self._score(split, label)
            if scores is None:
                return False
            if split == "test" and session.group.leader:
                write_reports(session.attempt, session.task.report(session.data[split], table))
            session.log(scores)
        if session.saver and session.journal:
            session.journal.conclude(self.progress.step, FINAL if test else FINAL[:1])
            session.flush()
            session.saver.record(self.progress, steps, concluded=True)
        return True
