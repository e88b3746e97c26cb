"""A run's validations and its one test."""

import math
from collections.abc import Mapping

import pyarrow as pa

from raytrain.engine.buffers import load_weights
from raytrain.engine.checkpoint.average import choose
from raytrain.engine.evaluate import predict_split
from raytrain.engine.monitor.metrics import Meter
from raytrain.engine.monitor.reports import write_reports
from raytrain.engine.session import Session
from raytrain.engine.state import Validation
from raytrain.engine.update import DivergedError
from raytrain.runs.checkpoints import WEIGHTS, Checkpoint, checkpoints, stored
from raytrain.runs.journal import FINAL
from raytrain.runs.run import EARLIER_CODE


class Evaluator:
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
        self.session.group.heartbeat.phase = "validating"
        scores, _ = self._score("val")
        if scores is None:
            return False
        cost = self._cost(scores, progress.step)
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

    def _cost(self, scores: Mapping[str, float], step: int) -> float:
        monitor = self.config.train.monitor
        for name in ("val/loss", monitor):
            if not math.isfinite(scores.get(name, 0.0)):
                raise DivergedError(f"metric {name}", step)
        return float(scores[monitor] * (1 if self.config.train.mode == "min" else -1))

    def follow_code(self) -> bool:
        """Validate the kept checkpoints again if other code scored them. False if interrupted."""
        session, progress, folder = self.session, self.progress, self.session.run.folder
        mendings = len(folder.read_json(EARLIER_CODE) or ())
        if mendings == progress.mendings:
            return True
        kept = [each.step for each in checkpoints(folder)] if session.group.is_rank_zero else []
        steps = [step for step in progress.ranking() if step in kept]
        steps = session.group.broadcast(
            [s for s in steps if not Checkpoint.at(folder, s).damage(WEIGHTS)]
        )
        if steps:
            session.note("The code has changed, so the kept checkpoints are validated again.")
        session.group.heartbeat.phase, costs = "validating", {}
        for step in steps:
            load_weights(session.model, Checkpoint.at(folder, step).load())
            if (scores := self._score("val")[0]) is None:
                break
            costs[step] = self._cost(scores, step)
            if session.journal:
                session.journal.restate(step, step / self.plan.per_epoch, scores)
        load_weights(session.model, Checkpoint.at(folder, progress.step).load())
        if len(costs) < len(steps):
            return False
        progress.rescore(costs)
        progress.mendings = mendings
        session.save()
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
        if table is not None and session.group.is_rank_zero:
            scored = session.task.score(data, table)
            scores = {f"{label or split}/{name}": float(value) for name, value in scored.items()}
        scores = session.group.broadcast(scores)
        self.meter.lap(evaluating=True)
        return scores, table

    def test(self, test: bool) -> bool:
        """Test the best checkpoint, or the mean of the best, once. Returns False if interrupted."""
        session = self.session
        session.group.heartbeat.phase = "testing"
        steps = session.group.broadcast(choose(session) if session.group.is_rank_zero else [])
        splits: dict[str, str] = {"val": "val_averaged"} if len(steps) > 1 else {}
        if test and "test" in session.data:
            splits["test"] = "test"
        if splits:
            load_weights(session.model, stored(session.run.folder, steps).load())
        for split, label in splits.items():
            scores, table = self._score(split, label)
            if scores is None:
                return False
            if split == "test" and session.group.is_rank_zero:
                write_reports(session.attempt, session.task.report(session.data[split], table))
            session.log(scores)
        if session.checkpointer and session.journal:
            session.journal.conclude(self.progress.step, FINAL if test else FINAL[:1])
            session.flush()
            session.checkpointer.record(self.progress, steps, concluded=True)
        return True
