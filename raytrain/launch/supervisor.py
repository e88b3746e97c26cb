"""Seeing a run through: start the workers, watch them, replace dead ones, record the end."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from raytrain import optional
from raytrain.config import Config
from raytrain.engine.job import Job
from raytrain.launch.crew import Crew
from raytrain.launch.diagnosis import Verdict, Watchdog, judge
from raytrain.launch.link import LostError
from raytrain.launch.resources import count
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, PREEMPTION, Attempt, Pulse, State
from raytrain.runs.journal import EVENTS, METRICS, Level, note
from raytrain.runs.logs import LOG
from raytrain.runs.run import Run
from raytrain.tracking.writer import Writer

POLL_S = 0.1
QUEUED_AFTER_S = 5.0
GROWTH = "room for more workers"
KILLED = "The system may be killing workers for lack of memory. "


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
    _moving: bool = False
    """Whether the workers are saving in order to go on elsewhere, or as more or fewer."""

    def supervise(self) -> Verdict:
        """Run to the end. The verdict is in the run folder, and in MLflow if that can be."""
        self._started = self.state.started
        if not self.terms.own_writer:
            return self._see_through(None)
        if not optional.installed("mlflow"):
            self._note(
                "MLflow is not installed, so the run is recorded only in its folder. Where it is, "
                f"`raytrain sync {self.run.name}` sends it."
            )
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
        except LostError as error:
            verdict = Verdict("failed", str(error), 1)
        finally:
            self.crew.close()
            self._conclude(verdict)
        return verdict

    def _job(self) -> Job:
        state, terms = self.state, self.terms
        data = "" if self.crew.on_cluster else str(self.prepared)
        where = str(self.run.folder.path), self.attempt.number, data
        return Job(*where, state.workers, state.threads, state.device, terms.test, terms.holds)

    def _attempts(self, writer: Writer | None) -> Verdict:
        deaths, reached = 0, None
        while self._muster(writer):
            self.crew.start(self._job())
            verdict = self._watch(writer)
            if self._moving and verdict.status == "stopped" and not self._stop_reason:
                self._next_attempt(verdict)
                continue
            if not (verdict.retry and self.crew.separate):
                return verdict
            if self._stop_reason:
                return self._stopped("; the workers ended before they could save")
            standing = self.run.standing()
            step = standing and standing.step
            deaths, reached = deaths + 1 if step == reached else 1, step
            if deaths > self.config.train.restarts:
                cause = "" if verdict.hardware else KILLED
                advice = (
                    f"That is {deaths} in a row without a new checkpoint, and train.restarts is "
                    f"{deaths - 1}. {cause}Their output is in {self.run.folder.path / LOG}."
                )
                return replace(verdict, reason=f"{verdict.reason} {advice}")
            self._note(f"{verdict.reason} Restarting the workers.", "warning")
            self._next_attempt(verdict)
        return self._stopped()

    def _next_attempt(self, verdict: Verdict) -> None:
        # The next attempt is claimed first, so that the run never looks ended.
        ended, state, now = self.attempt, self.state, time.time()
        self.state, self._moving = replace(state, started=now, heartbeat=now), False
        self.attempt = self.run.take_over(ended, self.state)
        ended.update(state, status=verdict.status, reason=verdict.reason)

    def _muster(self, writer: Writer | None) -> bool:
        """Wait for room for the workers. Returns False if the run is asked to stop first."""
        since = time.monotonic()
        while (workers := self.crew.muster(self._job())) is None:
            self._attend(writer, None)
            if self._stop_reason:
                return False
            if self.state.status == "running" and time.monotonic() - since > QUEUED_AFTER_S:
                self.state = self.attempt.update(self.state, status="queued")
                least = count(min([self.crew.workers, *self.crew.elastic]), "worker")
                self._note(f"Waiting until the cluster has room for {least}.")
            time.sleep(self.run.folder.pace)
        if workers != self.state.workers:
            self._note(f"Going from {self.state.workers} to {count(workers, 'worker')}.")
        if (workers, "running") != (self.state.workers, self.state.status):
            self.state = self.attempt.update(self.state, workers=workers, status="running")
        return True

    def _attend(self, writer: Writer | None, leader: Pulse | None) -> None:
        """What is due at every look, whatever the workers are doing."""
        self.attempt.check_current()
        self._beat()
        self._pass_on_stop()
        self._relay(writer)
        while self.crew.warnings:
            self._note(self.crew.warnings.pop(0), "warning")
        self.view.refresh(leader)

    def _watch(self, writer: Writer | None) -> Verdict:
        watchdog = Watchdog(self.state.workers, self.config.train.timeout)
        last = time.monotonic()
        while True:
            ending = self.crew.poll()
            pulses = self.attempt.pulses()
            self._note_first_step([*pulses.values(), *(ending.pulses if ending else [])])
            self._attend(writer, pulses.get(0))
            before, last = last, time.monotonic()
            if ending and ending.no_room and not pulses:
                self._moving = True
                return Verdict("stopped", "Another job took the room first.")
            verdict = judge(pulses, ending, self.state.workers)
            # Workers that are to be replaced must be gone first.
            if verdict and (ending or not (verdict.retry and self.crew.separate)):
                return self._stopped() if verdict.status == "stopped" else verdict
            if self.signals.insisted:
                return self._stopped(", at once and without saving")
            unstarted = all(pulse.phase == "starting" for pulse in pulses.values())
            if self._stop_reason and unstarted and self.crew.separate:
                return self._stopped()
            if verdict := watchdog.check(pulses, last - before):
                return verdict
            self._grow(pulses.get(0))
            self.crew.wait(self.run.folder.pace)

    def _grow(self, leader: Pulse | None) -> None:
        """Unlike Ray's own elastic training, this saves first, and so loses no step."""
        training = leader and leader.first_step_at and leader.phase != "testing"
        if training and not (self._moving or self._stop_reason) and self.crew.spare():
            self.attempt.request_stop(GROWTH)

    def _stopped(self, how: str = "") -> Verdict:
        reason = self._stop_reason or self.attempt.stop_reason() or "request"
        return Verdict("stopped", f"Stopped by {reason}{how}.")

    def _note_first_step(self, pulses: list[Pulse]) -> None:
        """Any rank may tell: in a short run, the verdict can come before rank 0's next pulse."""
        told = [pulse.first_step_at for pulse in pulses if pulse.first_step_at]
        if told and self.state.first_step_s is None:
            self.state = replace(self.state, first_step_s=round(told[0] - self._started, 3))

    def _beat(self) -> None:
        if time.time() - self.state.heartbeat > HEARTBEAT_S:
            with suppress(OSError):  # a full disk is for the workers to report
                self.state = self.attempt.update(self.state)

    def _pass_on_stop(self) -> None:
        if self._stop_reason or not (reason := self.attempt.stop_reason() or self.signals.reason):
            return
        if self.crew.on_cluster and reason in (GROWTH, PREEMPTION):
            if not self._moving and not self.signals.reason:
                self._moving = True
                self._note(f"There is {reason}: saving, to go on with other workers.")
            if not (reason := self.signals.reason):
                return
        self._stop_reason = reason
        with suppress(OSError):
            self.attempt.request_stop(reason)
        hint = " Ctrl-C again leaves at once." if reason == "Ctrl-C" else ""
        self._note(f"Stopping ({reason}): saving the last finished step.{hint}")

    def _relay(self, writer: Writer | None) -> None:
        while writer and (warning := writer.warning()):
            self._note(warning, "warning")

    def _note(self, text: str, level: Level = "info") -> None:
        try:
            note(self.run.folder, text, level)
        except OSError:
            self.view.say(text, level)
        self.view.refresh(None)

    def _conclude(self, verdict: Verdict) -> None:
        self.view.refresh(None)
        with suppress(OSError):
            for name in (METRICS, EVENTS, LOG):
                self.run.folder.bind(name)
        with suppress(OSError):  # on a full disk, the next command finds the owner dead
            self.attempt.update(self.state, status=verdict.status, reason=verdict.reason)
