"""Seeing a run through: start the workers, watch them, replace dead ones, record the end."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from raytrain.config import Config
from raytrain.driver.watchdog import RunResult, Watchdog, classify_exit
from raytrain.engine.job import Job
from raytrain.launch.base import Launcher
from raytrain.launch.ray.link import LostError
from raytrain.launch.resources import count
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, PREEMPTION, Attempt, AttemptStatus, Heartbeat
from raytrain.runs.journal import EVENTS, METRICS, Level, note
from raytrain.runs.logs import LOG
from raytrain.runs.run import RunDir
from raytrain.system import optional
from raytrain.tracking.writer import Writer

POLL_S = 0.1
QUEUED_AFTER_S = 5.0
GROWTH = "room for more workers"
KILLED = "The system may be killing workers for lack of memory. "


class Reporter(Protocol):
    """Whoever watches a command."""

    def say(self, text: str, level: Level = "info") -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...

    def follow(self, run: RunDir) -> None:
        """Show what is added to this run from now on."""

    def refresh(self, heartbeat: Heartbeat | None) -> None:
        """Show what is new, and where rank 0 is."""


@dataclass(frozen=True)
class TrialOptions:
    """What a search asks of one of its trials. The defaults are those of any other run."""

    test: bool = True
    pause_points: tuple[int, ...] = ()
    own_writer: bool = True
    """A search has one MLflow writer for all its trials."""


ORDINARY = TrialOptions()


@dataclass
class Supervisor:
    run: RunDir
    attempt: Attempt
    state: AttemptStatus
    config: Config
    prepared: Path
    launcher: Launcher
    reporter: Reporter
    signals: Signals
    store: str | None
    _stop_reason: str | None = None
    trial_options: TrialOptions = ORDINARY
    _moving: bool = False
    """Whether the workers are saving in order to go on elsewhere, or as more or fewer."""

    def supervise(self) -> RunResult:
        """Run to the end. The verdict is in the run folder, and in MLflow if that can be."""
        self._started = self.state.started
        if not self.trial_options.own_writer:
            return self._see_through(None)
        if not optional.installed("mlflow"):
            self._note(
                "MLflow is not installed, so the run is recorded only in its folder. Where it is, "
                f"`raytrain sync {self.run.name}` sends it."
            )
        writer = Writer(self.run, self.store, tensorboard=self.config.tracking.tensorboard)
        try:
            result = self._see_through(writer)
            writer.finish()
            heard = len(self.signals.received)
            while writer.busy and not self.signals.insisted and len(self.signals.received) == heard:
                self.reporter.progress("Recording in MLflow", 0, 0)
                time.sleep(POLL_S / 2)
            self._relay(writer)
        finally:
            writer.close()
        if result.status == "stopped":
            return replace(result, exit_status=self.signals.exit_status)
        return result

    def _see_through(self, writer: Writer | None) -> RunResult:
        result = RunResult("failed", "The command ended unexpectedly.", 1)
        try:
            result = self._attempts(writer)
        except LostError as error:
            result = RunResult("failed", str(error), 1)
        finally:
            self.launcher.close()
            self._conclude(result)
        return result

    def _job(self) -> Job:
        state, trial_options = self.state, self.trial_options
        data = "" if self.launcher.on_cluster else str(self.prepared)
        where = str(self.run.folder.path), self.attempt.number, data
        return Job(
            *where,
            state.workers,
            state.threads,
            state.device,
            trial_options.test,
            trial_options.pause_points,
        )

    def _attempts(self, writer: Writer | None) -> RunResult:
        deaths, reached = 0, None
        while self._reserve(writer):
            self.launcher.start(self._job())
            result = self._watch(writer)
            if self._moving and result.status == "stopped" and not self._stop_reason:
                self._next_attempt(result)
                continue
            if not (result.retry and self.launcher.separate):
                return result
            if self._stop_reason:
                return self._stopped("; the workers ended before they could save")
            run_progress = self.run.run_progress()
            step = run_progress and run_progress.step
            deaths, reached = deaths + 1 if step == reached else 1, step
            if deaths > self.config.train.restarts:
                cause = "" if result.hardware else KILLED
                advice = (
                    f"That is {deaths} in a row without a new checkpoint, and train.restarts is "
                    f"{deaths - 1}. {cause}Their output is in {self.run.folder.path / LOG}."
                )
                return replace(result, reason=f"{result.reason} {advice}")
            self._note(f"{result.reason} Restarting the workers.", "warning")
            self._next_attempt(result)
        return self._stopped()

    def _next_attempt(self, result: RunResult) -> None:
        # The next attempt is claimed first, so that the run never looks ended.
        ended, state, now = self.attempt, self.state, time.time()
        self.state, self._moving = replace(state, started=now, heartbeat=now), False
        self.attempt = self.run.take_over(ended, self.state)
        ended.update(state, status=result.status, reason=result.reason)

    def _reserve(self, writer: Writer | None) -> bool:
        """Wait for room for the workers. Returns False if the run is asked to stop first."""
        since = time.monotonic()
        while (workers := self.launcher.reserve(self._job())) is None:
            self._attend(writer, None)
            if self._stop_reason:
                return False
            if self.state.status == "running" and time.monotonic() - since > QUEUED_AFTER_S:
                self.state = self.attempt.update(self.state, status="queued")
                least = count(min([self.launcher.workers, *self.launcher.elastic]), "worker")
                self._note(f"Waiting until the cluster has room for {least}.")
            time.sleep(self.run.folder.pace)
        if workers != self.state.workers:
            self._note(f"Going from {self.state.workers} to {count(workers, 'worker')}.")
        if (workers, "running") != (self.state.workers, self.state.status):
            self.state = self.attempt.update(self.state, workers=workers, status="running")
        return True

    def _attend(self, writer: Writer | None, leader: Heartbeat | None) -> None:
        """What is due at every look, whatever the workers are doing."""
        self.attempt.check_current()
        self._beat()
        self._pass_on_stop()
        self._relay(writer)
        while self.launcher.warnings:
            self._note(self.launcher.warnings.pop(0), "warning")
        self.reporter.refresh(leader)

    def _watch(self, writer: Writer | None) -> RunResult:
        watchdog = Watchdog(self.state.workers, self.config.train.timeout)
        last = time.monotonic()
        while True:
            ending = self.launcher.poll()
            heartbeats = self.attempt.heartbeats()
            self._note_first_step([*heartbeats.values(), *(ending.heartbeats if ending else [])])
            self._attend(writer, heartbeats.get(0))
            before, last = last, time.monotonic()
            if ending and ending.no_room and not heartbeats:
                self._moving = True
                return RunResult("stopped", "Another job took the room first.")
            result = classify_exit(heartbeats, ending, self.state.workers)
            # Workers that are to be replaced must be gone first.
            if result and (ending or not (result.retry and self.launcher.separate)):
                return self._stopped() if result.status == "stopped" else result
            if self.signals.insisted:
                return self._stopped(", at once and without saving")
            unstarted = all(heartbeat.phase == "starting" for heartbeat in heartbeats.values())
            if self._stop_reason and unstarted and self.launcher.separate:
                return self._stopped()
            if result := watchdog.check(heartbeats, last - before):
                return result
            self._grow(heartbeats.get(0))
            self.launcher.wait(self.run.folder.pace)

    def _grow(self, leader: Heartbeat | None) -> None:
        """Unlike Ray's own elastic training, this saves first, and so loses no step."""
        training = leader and leader.first_step_at and leader.phase != "testing"
        if training and not (self._moving or self._stop_reason) and self.launcher.spare():
            self.attempt.request_stop(GROWTH)

    def _stopped(self, how: str = "") -> RunResult:
        reason = self._stop_reason or self.attempt.stop_reason() or "request"
        return RunResult("stopped", f"Stopped by {reason}{how}.")

    def _note_first_step(self, heartbeats: list[Heartbeat]) -> None:
        """Any rank may tell: in a short run, the verdict can come before rank 0's next pulse."""
        told = [heartbeat.first_step_at for heartbeat in heartbeats if heartbeat.first_step_at]
        if told and self.state.first_step_s is None:
            self.state = replace(self.state, first_step_s=round(told[0] - self._started, 3))

    def _beat(self) -> None:
        if time.time() - self.state.heartbeat > HEARTBEAT_S:
            with suppress(OSError):  # a full disk is for the workers to report
                self.state = self.attempt.update(self.state)

    def _pass_on_stop(self) -> None:
        if self._stop_reason or not (reason := self.attempt.stop_reason() or self.signals.reason):
            return
        if self.launcher.on_cluster and reason in (GROWTH, PREEMPTION):
            if not self._moving and not self.signals.reason:
                self._moving = True
                self._note(f"There is {reason}: saving, to resume with other workers.")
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
            self.reporter.say(text, level)
        self.reporter.refresh(None)

    def _conclude(self, result: RunResult) -> None:
        self.reporter.refresh(None)
        with suppress(OSError):
            for name in (METRICS, EVENTS, LOG):
                self.run.folder.bind(name)
        with suppress(OSError):  # on a full disk, the next command finds the owner dead
            self.attempt.update(self.state, status=result.status, reason=result.reason)
