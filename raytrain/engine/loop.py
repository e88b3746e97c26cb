"""The one training loop: it decides when to update, validate, save, stop and test."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from safetensors.torch import load_file

from raytrain.engine.best import choose
from raytrain.engine.evaluate import predict_split
from raytrain.engine.loading import ahead
from raytrain.engine.meter import Meter, peak_memory_mb
from raytrain.engine.progress import Validation
from raytrain.engine.reports import write_reports
from raytrain.engine.schedule import rate_factor
from raytrain.engine.session import Session
from raytrain.engine.stragglers import Spent, Stragglers
from raytrain.engine.update import DivergedError
from raytrain.runs.checkpoints import stored

NOTICE_EVERY_S = 5.0


class Message(NamedTuple):
    """What a rank tells the others in each step. All that depends on a clock is agreed this way."""

    stop: float
    save: float
    ask_notice: float
    waited_s: float
    memory_mb: float
    data_s: float = 0.0
    compute_s: float = 0.0


class Loop:
    """All ranks call every method together."""

    def __init__(self, session: Session, test: bool = True, holds: Sequence[int] = ()) -> None:
        self.session = session
        self.test = test
        self.holds = holds
        self.config = session.task.config
        self.plan = session.plan
        self.progress = session.progress
        self.pulse = session.group.pulse
        self.meter = Meter(self.progress, session.task.loss_unit)
        self.stopping = False
        self.save_wanted = False
        self.asked_at = time.monotonic()
        self.data_s = 0.0
        nodes = session.group.gather(self.pulse.node)
        self.stragglers = Stragglers(nodes, self.config.train.micro_batches or len(nodes))

    def run(self) -> Literal["finished", "stopped"]:
        session, progress = self.session, self.progress
        load = partial(session.step.load, session.data["train"], self.plan)
        steps = range(progress.step + 1, self.plan.steps + 1)
        with closing(ahead(load, steps, session.group.device)) as batches:
            while True:
                # This comes first because a run can stop between a step and its validation.
                if self._validation_due():
                    self._validate()
                if self.stopping or self._done() or not self._released():
                    break
                if self.save_wanted:
                    session.save()
                self._update(batches)
        self.pulse.phase = "saving"
        session.save(wait=True)
        self.meter.lap()
        if self.stopping or not self._test():
            return "stopped"
        return "finished"

    def _done(self) -> bool:
        progress = self.progress
        return progress.step >= self.plan.steps or progress.out_of_patience(self.config)

    def _released(self) -> bool:
        """At a hold, wait for a search's decision. Returns whether to go on."""
        progress = self.progress
        if not (self.holds and progress.validated and progress.validations[-1].scheduled):
            return True
        if (count := sum(each.scheduled for each in progress.validations)) in self.holds:
            self.meter.lap()
            self.stopping = not self.session.hold(count)
            self.meter.skip()
        return not self.stopping

    def _update(self, batches: Iterator[Any]) -> None:
        progress, meter = self.progress, self.meter
        self.pulse.phase = "training"
        before = time.perf_counter()
        work = next(batches)
        meter.waited_s += (waited := time.perf_counter() - before)
        self.data_s += waited

        step = progress.step + 1
        rate = rate_factor(self.plan, step, progress.plateaus(self.config))
        with self.session.group.stopwatch.step(self.session.group.device):
            outcome = self.session.step.apply(step, work, rate, self._message())
        progress.add(outcome)
        self.pulse.step = step
        self.pulse.first_step_at = self.pulse.first_step_at or time.time()
        meter.lap()

        self._name_straggler([Message(*row) for row in outcome.messages])
        agreed = Message(*map(max, zip(*outcome.messages, strict=True)))
        self.stopping = bool(agreed.stop)
        self.save_wanted = bool(agreed.save) or self.plan.due(self.config.checkpoint.every, step)
        if agreed.ask_notice:
            self.asked_at = time.monotonic()
            self.stopping |= self.session.preempted()
        scheduled = self.plan.due(self.config.train.log_every, step)
        if scheduled or step == self.plan.steps:
            optim = self.config.optim
            self.session.log(meter.point(outcome, optim, rate, agreed.waited_s, agreed.memory_mb))
        if scheduled:
            progress.begin_point()
            meter.restart()

    def _name_straggler(self, messages: list[Message]) -> None:
        if len(self.stragglers.nodes) > 1:
            spent = [Spent(each.data_s, each.compute_s) for each in messages]
            if warning := self.stragglers.observe(self.progress.step, spent, time.monotonic()):
                self.session.note(warning, "warning")

    def _message(self) -> Message:
        session = self.session
        return Message(
            stop=session.stop.is_set(),
            save=session.save_overdue(),
            ask_notice=session.group.leader and time.monotonic() - self.asked_at > NOTICE_EVERY_S,
            waited_s=self.meter.waited_s,
            memory_mb=peak_memory_mb(session.group.device),
            data_s=self.data_s,
            compute_s=session.group.stopwatch.seconds,
        )

    def _validation_due(self) -> bool:
        step = self.progress.step
        due = self.plan.due(self.config.train.eval_every, step) or step == self.plan.steps
        return due and "val" in self.session.data and not (self.progress.validated or self.stopping)

    def _validate(self) -> None:
        progress, train = self.progress, self.config.train
        self.pulse.phase = "validating"
        scores, _ = self._score("val")
        if scores is None:
            self.stopping = True
            return
        for name in ("val/loss", train.monitor):
            if not math.isfinite(scores.get(name, 0.0)):
                raise DivergedError(f"metric {name}", progress.step)
        cost = scores[train.monitor] * (1 if train.mode == "min" else -1)
        scheduled = self.plan.due(train.eval_every, progress.step)
        progress.validations.append(Validation(progress.step, cost, scheduled))
        self.session.log(scores)
        self.save_wanted |= progress.step in progress.ranking()[: self.config.checkpoint.kept]
        if progress.out_of_patience(self.config) and progress.step < self.plan.steps:
            self.session.note(
                f"Stopping early: no better {train.monitor} in {train.patience} validations."
            )

    def _score(
        self, split: str, label: str | None = None
    ) -> tuple[Mapping[str, float] | None, pa.Table | None]:
        """Return the scores on all ranks (None if interrupted), and the predictions on rank 0."""
        session, data = self.session, self.session.data[split]
        examples = self.plan.examples if self.config.train.overfit and split == "val" else len(data)
        self.meter.lap()
        table = predict_split(
            session.task, session.model, data, examples, session.group, session.stop.is_set
        )
        scores = None
        if table is not None and session.group.leader:
            scored = session.task.score(data, table)
            scores = {f"{label or split}/{name}": float(value) for name, value in scored.items()}
        scores = session.group.share(scores)
        self.meter.lap(evaluating=True)
        return scores, table

    def _test(self) -> bool:
        """Test the best checkpoint, or the mean of the best, once. Returns False if interrupted."""
        session = self.session
        self.pulse.phase = "testing"
        steps = session.group.share(choose(session) if session.group.leader else [])
        splits: dict[str, str] = {"val": "val_averaged"} if len(steps) > 1 else {}
        if self.test and "test" in session.data:
            splits["test"] = "test"
        if splits:
            session.model.load_state_dict(load_file(stored(session.run.folder, steps).weights))
        for split, label in splits.items():
            scores, table = self._score(split, label)
            if scores is None:
                return False
            if split == "test" and session.group.leader:
                write_reports(session.attempt, session.task.report(session.data[split], table))
            session.log(scores)
        if session.saver:
            session.saver.record(self.progress, steps)
        return True
