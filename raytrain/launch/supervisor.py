"""Seeing a run through: start the workers, watch them, replace dead ones, record the end."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from raytrain.config import Config
from raytrain.engine.job import Job
from raytrain.launch.crew import Crew
from raytrain.launch.diagnosis import Verdict, Watchdog, judge
from raytrain.launch.local_ray import LOG
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, Attempt, Pulse, State
from raytrain.runs.journal import Level, note
from raytrain.runs.run import Run
from raytrain.tracking.writer import Writer

POLL_S = 0.1


class View(Protocol):
    """Whoever watches a command."""

    def say(self, text: str, level: Level = "info") -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...

    def follow(self, run: Run) -> None:
        """Show what is added to this run from now on."""

    def refresh(self, pulse: Pulse | None) -> None:
        """Show what is new, and where rank 0 is."""


@dataclass(frozen=True)
class Terms:
    """What a search asks of one of its trials. The defaults are those of any other run."""

    test: bool = True
    holds: tuple[int, ...] = ()
    own_writer: bool = True
    """A search has one MLflow writer for all its trials."""


ORDINARY = Terms()


@dataclass
class Supervisor:
    run: Run
    attempt: Attempt
    state: State
    config: Config
    prepared: Path
    crew: Crew
    view: View
    signals: Signals
    store: str | None
    _stop_reason: str | None = None
    terms: Terms = ORDINARY

    def supervise(self) -> Verdict:
        """Run to the end. The verdict is in the run folder, and in MLflow if that can be."""
        self._started = self.state.started
        if not self.terms.own_writer:
            return self._see_through(None)
        writer = Writer(self.run, self.store, tensorboard=self.config.tracking.tensorboard)
        try:
            verdict = self._see_through(writer)
            writer.finish()
            heard = len(self.signals.received)
            while writer.busy and not self.signals.insisted and len(self.signals.received) == heard:
                self.view.progress("Recording in MLflow", 0, 0)
                time.sleep(POLL_S / 2)
            self._relay(writer)
        finally:
            writer.close()
        if verdict.status == "stopped":
            return replace(verdict, exit_status=self.signals.exit_status)
        return verdict

    def _see_through(self, writer: Writer | None) -> Verdict:
        verdict = Verdict("failed", "The command ended unexpectedly.", 1)
        try:
            verdict = self._attempts(writer)
        finally:
            self.crew.close()
            self._conclude(verdict)
        return verdict

    def _job(self) -> Job:
        state, terms = self.state, self.terms
        where = str(self.run.folder.path), self.attempt.number, str(self.prepared)
        return Job(*where, state.workers, state.threads, state.device, terms.test, terms.holds)

    def _attempts(self, writer: Writer | None) -> Verdict:
        deaths, reached = 0, None
        while True:
            state = self.state
            self.crew.start(self._job())
            verdict = self._watch(writer)
            if not (verdict.retry and self.crew.separate):
                return verdict
            if self._stop_reason:
                return self._stopped("; the workers ended before they could save")
            standing = self.run.standing()
            step = standing and standing.step
            deaths, reached = deaths + 1 if step == reached else 1, step
            if deaths > self.config.train.restarts:
                advice = (
                    f"That is {deaths} in a row without a new checkpoint, and train.restarts is "
                    f"{deaths - 1}. The system may be killing workers for lack of memory. "
                    f"Their output is in {self.run.folder.path / LOG}."
                )
                return replace(verdict, reason=f"{verdict.reason} {advice}")
            self._note(f"{verdict.reason} Restarting the workers.", "warning")
            # The next attempt is claimed first, so that the run never looks ended.
            ended, self.state = self.attempt, replace(self.state, started=time.time())
            self.attempt = self.run.take_over(ended, self.state)
            ended.update(state, status="failed", reason=verdict.reason)

    def _watch(self, writer: Writer | None) -> Verdict:
        watchdog = Watchdog(self.state.workers, self.config.train.timeout)
        last = time.monotonic()
        while True:
            ending = self.crew.poll()
            pulses = self.attempt.pulses()
            self.attempt.check_current()
            self._beat(pulses.get(0))
            self._pass_on_stop()
            self._relay(writer)
            self.view.refresh(pulses.get(0))
            before, last = last, time.monotonic()
            if verdict := judge(pulses, ending, self.state.workers):
                return self._stopped() if verdict.status == "stopped" else verdict
            if self.signals.insisted:
                return self._stopped(", at once and without saving")
            unstarted = all(pulse.phase == "starting" for pulse in pulses.values())
            if self._stop_reason and unstarted and self.crew.separate:
                return self._stopped()
            if verdict := watchdog.check(pulses, last - before):
                return verdict
            self.crew.wait(POLL_S)

    def _stopped(self, how: str = "") -> Verdict:
        return Verdict("stopped", f"Stopped by {self._stop_reason or 'request'}{how}.")

    def _beat(self, leader: Pulse | None) -> None:
        if leader and leader.first_step_at and self.state.first_step_s is None:
            seconds = round(leader.first_step_at - self._started, 3)
            self.state = replace(self.state, first_step_s=seconds)
        if time.time() - self.state.heartbeat > HEARTBEAT_S:
            with suppress(OSError):  # a full disk is for the workers to report
                self.state = self.attempt.update(self.state)

    def _pass_on_stop(self) -> None:
        if self._stop_reason or not (reason := self.attempt.stop_reason() or self.signals.reason):
            return
        self._stop_reason = reason
        with suppress(OSError):
            self.attempt.request_stop(reason)
        hint = " Ctrl-C again leaves at once." if reason == "Ctrl-C" else ""
        self._note(f"Stopping ({reason}): saving the last finished step.{hint}")

    def _relay(self, writer: Writer | None) -> None:
        if writer and (warning := writer.warning()):
            self._note(warning, "warning")

    def _note(self, text: str, level: Level = "info") -> None:
        try:
            note(self.run.folder, text, level)
        except OSError:
            self.view.say(text, level)
        self.view.refresh(None)

    def _conclude(self, verdict: Verdict) -> None:
        self.view.refresh(None)
        with suppress(OSError):  # on a full disk, the next command finds the owner dead
            self.attempt.update(self.state, status=verdict.status, reason=verdict.reason)
