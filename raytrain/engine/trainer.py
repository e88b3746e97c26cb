"""The one training loop: it decides when to update, validate, save, stop and test."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from raytrain.engine.evaluator import Evaluator
from raytrain.engine.loading import prefetch
from raytrain.engine.monitor.metrics import Meter
from raytrain.engine.optim.scheduler import rate_factor
from raytrain.engine.session import Session
from raytrain.engine.sync import StepSync


class Trainer:
    """All ranks call every method together."""

    def __init__(
        self, session: Session, test: bool = True, pause_points: Sequence[int] = ()
    ) -> None:
        self.session, self.test, self.pause_points = session, test, pause_points
        self.config, self.plan, self.progress = session.task.config, session.plan, session.progress
        self.meter = Meter(self.progress, session.task.loss_unit)
        self.sync, self.evaluator = StepSync(session, self.meter), Evaluator(session, self.meter)
        self.stopping = self.save_wanted = False

    def run(self) -> Literal["finished", "stopped"]:
        session, progress, evaluator = self.session, self.progress, self.evaluator
        load = partial(session.step.load, session.data["train"], self.plan)
        steps = range(progress.step + 1, self.plan.steps + 1)
        self.stopping = not evaluator.follow_code()
        with closing(prefetch(load, steps, session.group.device)) as batches:
            while True:
                # This comes first because a run can stop between a step and its validation.
                if evaluator.due() and not self.stopping:
                    self.stopping = not evaluator.validate()
                    self.save_wanted |= evaluator.worth_keeping()
                done = progress.step >= self.plan.steps or progress.out_of_patience(self.config)
                if self.stopping or done or not self._released():
                    break
                if self.save_wanted:
                    session.save()
                self._update(batches)
        session.group.heartbeat.phase = "saving"
        session.save(wait=True)
        self.meter.lap()
        return "stopped" if self.stopping or not evaluator.test(self.test) else "finished"

    def _update(self, batches: Iterator[Any]) -> None:
        progress, meter, group = self.progress, self.meter, self.session.group
        group.heartbeat.phase, step = "training", progress.step + 1
        scheduled = self.plan.due(self.config.train.log_every, step)
        logged = scheduled or step == self.plan.steps
        work = meter.wait_for(batches)
        rate = rate_factor(self.plan, step, progress.plateaus(self.config))
        with group.stopwatch.step(group.device):
            outcome = self.session.apply(step, work, rate, self.sync.message(logged))
        progress.add(outcome)
        group.heartbeat.step, group.heartbeat.first_step_at = (
            step,
            group.heartbeat.first_step_at or time.time(),
        )
        meter.lap()

        agreed = self.sync.reach(outcome.messages)
        self.stopping = bool(agreed.stop)
        self.save_wanted = bool(agreed.save) or self.plan.due(self.config.checkpoint.every, step)
        if logged:
            optim = self.config.optim
            self.session.log(meter.point(outcome, optim, rate, agreed.waited_s, agreed.memory_mb))
        if scheduled:
            progress.begin_point()
            meter.restart()

    def _released(self) -> bool:
        """At a hold, wait for a search's decision. Returns whether to go on."""
        progress = self.progress
        if not (self.pause_points and progress.validated and progress.validations[-1].scheduled):
            return True
        if (count := progress.streaks().count) in self.pause_points:
            self.meter.lap()
            self.stopping = not self.session.hold(count)
            self.meter.skip()
        return not self.stopping
