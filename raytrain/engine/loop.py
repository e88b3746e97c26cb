"""The one training loop: it decides when to update, validate, save, stop and test."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from raytrain.engine.accord import Accord
from raytrain.engine.assessor import Assessor
from raytrain.engine.loading import ahead
from raytrain.engine.meter import Meter
from raytrain.engine.schedule import rate_factor
from raytrain.engine.session import Session


class Loop:
    """All ranks call every method together."""

    def __init__(self, session: Session, test: bool = True, holds: Sequence[int] = ()) -> None:
        self.session, self.test, self.holds = session, test, holds
        self.config, self.plan, self.progress = session.task.config, session.plan, session.progress
        self.meter = Meter(self.progress, session.task.loss_unit)
        self.accord, self.assessor = Accord(session, self.meter), Assessor(session, self.meter)
        self.stopping = self.save_wanted = False

    def run(self) -> Literal["finished", "stopped"]:
        session, progress, assessor = self.session, self.progress, self.assessor
        load = partial(session.step.load, session.data["train"], self.plan)
        steps = range(progress.step + 1, self.plan.steps + 1)
        self.stopping = not assessor.follow_code()
        with closing(ahead(load, steps, session.group.device)) as batches:
            while True:
                # This comes first because a run can stop between a step and its validation.
                if assessor.due() and not self.stopping:
                    self.stopping = not assessor.validate()
                    self.save_wanted |= assessor.worth_keeping()
                done = progress.step >= self.plan.steps or progress.out_of_patience(self.config)
                if self.stopping or done or not self._released():
                    break
                if self.save_wanted:
                    session.save()
                self._update(batches)
        session.group.pulse.phase = "saving"
        session.save(wait=True)
        self.meter.lap()
        return "stopped" if self.stopping or not assessor.conclude(self.test) else "finished"

    def _update(self, batches: Iterator[Any]) -> None:
        progress, meter, group = self.progress, self.meter, self.session.group
        group.pulse.phase, step = "training", progress.step + 1
        scheduled = self.plan.due(self.config.train.log_every, step)
        logged = scheduled or step == self.plan.steps
        work = meter.wait_for(batches)
        rate = rate_factor(self.plan, step, progress.plateaus(self.config))
        with group.stopwatch.step(group.device):
            outcome = self.session.apply(step, work, rate, self.accord.message(logged))
        progress.add(outcome)
        group.pulse.step, group.pulse.first_step_at = step, group.pulse.first_step_at or time.time()
        meter.lap()

        agreed = self.accord.reach(outcome.messages)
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
        if not (self.holds and progress.validated and progress.validations[-1].scheduled):
            return True
        if (count := progress.streaks().count) in self.holds:
            self.meter.lap()
            self.stopping = not self.session.hold(count)
            self.meter.skip()
        return not self.stopping
