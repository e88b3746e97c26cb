"""Supervising a run: start the workers, watch them, restart dead ones, and record the end."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from raytrain.driver.memory import MICRO_BATCHES, Change, Shortage, restart_note, verdict
from raytrain.driver.plan import RunPlan
from raytrain.driver.reporter import Reporter
from raytrain.driver.watchdog import RunResult, Watchdog, classify_exit, owner_killed
from raytrain.engine.job import Job
from raytrain.launch.base import Launcher
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.launch.resources import count
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, PREEMPTION, Attempt, Heartbeat
from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.journal import EVENTS, METRICS, SYSTEM, Level, note
from raytrain.runs.logs import LOG
from raytrain.runs.run import RunDir, RunMetadata, code_files
from raytrain.runs.system_metrics import SystemRecorder
from raytrain.settings import opening, registry
from raytrain.settings.resolve import dump
from raytrain.system import optional
from raytrain.tracking.sync import correct_killed
from raytrain.tracking.writer import Writer

POLL_S = 0.1
QUEUED_AFTER_S = 5.0
GROWTH = "room for more workers"
KILLED = "The system may be killing workers for lack of memory. "


@dataclass(frozen=True)
class TrialOptions:
    """What a search asks of a trial, or `profile` of its run. The defaults are any other run's."""

    test: bool = True
    pause_points: tuple[int, ...] = ()
    own_writer: bool = True
    """A search has one MLflow writer for all its trials."""
    timed_steps: int = 0


ORDINARY = TrialOptions()


def record_killed_runs(reporter: Reporter, resumed: RunDir | None = None) -> None:
    """Record the end of runs whose command was killed, in their folders and in MLflow."""
    for warning in correct_killed(resumed, [resumed] if resumed else []):
        reporter.say(warning, "warning")


@dataclass
class Supervisor:
    """Call `create` or `take_over`, and then `supervise`."""

    plan: RunPlan
    launcher: Launcher
    reporter: Reporter
    signals: Signals
    started: float
    options: TrialOptions = ORDINARY

    def __post_init__(self) -> None:
        self.config, self.resources = self.plan.task.config, self.launcher.resources
        self.started += self.resources.waited_s  # a wait for GPUs is not the run's time
        self.state = self.plan.state(self.started)
        self._stop_reason: str | None = None
        self._moving = False
        """Whether the workers are saving in order to resume elsewhere, or as more or fewer."""
        self._inherited: RunResult | None = None
        """Of the attempt before this command's, if that was killed for memory."""
        self._untold: tuple[Change, int] | None = None
        """More micro-batches from a step on, until it is known whether they train the same."""

    def create(self, path: Path, metadata: RunMetadata, files: Mapping[str, bytes] = {}) -> RunDir:
        assets = {} if metadata.kind == "search" else self.plan.prepared.assets
        files = {**files, **code_files(registry.code_of(self.plan.task))}
        self.run = RunDir.create(path, metadata, self.config, assets, self.state, files)
        self.attempt = self.run.attempts()[-1]
        return self.run

    def take_over(self, run: RunDir, last: Attempt) -> None:
        self.run, self.attempt = run, run.take_over(last, self.state)
        if self.config.train.auto and last.state().workers == self.state.workers:
            same = run.folder.read("config.yaml") == dump(self.config).encode()
            self._inherited = owner_killed(last, self.resources.oom_kills) if same else None

    def _introduction(self) -> list[str]:
        return [f"Run {self.run.name}, in {self.run.folder.path}", *self.plan.describe()]

    def supervise(self, store: str | None) -> RunResult:
        """Run to the end. The result is in the run folder, and in MLflow's `store` if it can be."""
        self.resources.begin(self.run)
        self.reporter.follow(self.run)
        for line in self._introduction():
            note(self.run.folder, line)
        for line in self.plan.warnings():
            note(self.run.folder, line, "warning")
        if not self.options.own_writer:
            return self._run_to_end(None)
        if not optional.installed("mlflow"):
            self._note(
                "MLflow is not installed, so the run is recorded only in its folder. Where it is, "
                f"`raytrain sync {self.run.name}` sends it."
            )
        writer = Writer(self.run, store, tensorboard=self.config.tracking.tensorboard)
        try:
            result = self._run_to_end(writer)
            writer.finish()
            heard = len(self.signals.received)
            while writer.busy and not self.signals.insisted and len(self.signals.received) == heard:
                self.reporter.progress("Recording in MLflow", 0, 0)
                time.sleep(POLL_S / 2)
            self._pass_on_warnings(writer)
        finally:
            writer.close()
        if result.status == "stopped":
            return replace(result, exit_status=self.signals.exit_status)
        return result

    def _run_to_end(self, writer: Writer | None) -> RunResult:
        result = RunResult("failed", "The command ended unexpectedly.", 1)
        try:
            result = self._attempts(writer)
            if result.status == "failed" and result.reason and registry.code_of(self.plan.task):
                result = replace(result, reason=result.reason + opening.remedy(result.reason))
        except RayError as error:
            result = RunResult("failed", str(error), 1)
        finally:
            self.launcher.close()
            self._record_end(result)
        return result

    def _request(self) -> LaunchRequest:
        size = self.state.workers, self.state.threads, self.state.device
        data = "" if self.resources.on_cluster else str(self.plan.prepared.folder)
        where = str(self.run.folder.path), self.attempt.number, data
        options = self.options
        job = Job(*where, *size, options.test, options.pause_points, options.timed_steps)
        call = Call("raytrain.launch.training:train", (job,))
        return LaunchRequest(call, *size, self.attempt, repeatable=self.config.train.auto)

    def _attempts(self, writer: Writer | None) -> RunResult:
        deaths, reached = 0, None
        if self._inherited and self._shrink(self._inherited):
            self._next_attempt(self._inherited)  # which is when MLflow reads the settings
        while self._reserve(writer):
            self.launcher.start(self._request())
            system = SystemRecorder(self.attempt, self.run.identity.created, self.state.workers)
            result = self._watch(writer, system)
            with suppress(OSError):
                system.record(self.attempt.heartbeats(), last=True)
            if self._moving and result.status == "stopped" and not self._stop_reason:
                self._next_attempt(result)
                continue
            shrunk, restartable = self._shrink(result), self.launcher.restartable
            if shrunk and not self._recover(result):
                return replace(result, reason=f"{result.reason}\n{self._by_hand()}")
            if not (shrunk or (result.retry and restartable)):
                return self._with_remedy(result)
            if self._stop_reason == "SIGTERM" and restartable and not self.signals.reason:
                self._stop_reason = None  # Ray's own, with which it ends a failed rank's peers
            if self._stop_reason:
                return self._stopped("; the workers ended before they could save")
            if shrunk:  # it cannot go on for ever, so train.restarts does not count it
                self._next_attempt(result)
                continue
            run_progress = self.run.run_progress()
            step = run_progress and run_progress.step
            deaths, reached = deaths + 1 if step == reached else 1, step
            if deaths > self.config.train.restarts:
                cause = "" if result.hardware or result.short_in else KILLED
                advice = (
                    f"That is {deaths} in a row without a new checkpoint, and train.restarts is "
                    f"{deaths - 1}. {cause}Their output is in {self.run.folder.path / LOG}."
                )
                return self._with_remedy(replace(result, reason=f"{result.reason} {advice}"))
            self._note(f"{result.reason} Restarting the workers.", "warning")
            self._next_attempt(result)
        return self._stopped()

    def _with_remedy(self, result: RunResult) -> RunResult:
        if not result.short_in:
            return result
        remedy = Shortage(self.plan, self.state.workers, result).remedy()
        return replace(result, reason=f"{result.reason}\n{remedy}")

    def _shrink(self, result: RunResult) -> bool:
        """Under `auto`, record smaller passes for the next attempt, if those can help."""
        auto = result.short_in and self.config.train.auto
        if not (change := auto and Shortage(self.plan, self.state.workers, result).change):
            return False
        task = registry.amend(self.plan.task, {change.setting: change.value})
        self.plan, self.config = replace(self.plan, task=task), task.config
        self.attempt.check_current()
        self.run.record_config(self.config)
        step = next((each.step for each in checkpoints(self.run.folder)), 0)
        facts = {"step": step, "setting": change.setting, "from": change.old, "to": change.new}
        text = f"{result.reason} {restart_note(change, step)}"
        self._note(text, "warning", out_of_memory=facts)
        if change.setting == MICRO_BATCHES:
            first = self._untold[0] if self._untold else change
            self._untold = change._replace(old=first.old), step
        return True

    def _recover(self, result: RunResult) -> bool:
        if self.launcher.restartable:
            return True
        self.attempt.request_stop("a lack of memory")  # for ranks that are amid an evaluation
        return not result.killed and self.launcher.recover()

    def _by_hand(self) -> str:
        return (
            "The ranks could not all be restarted in their processes. The new setting is recorded: "
            f"start them again as before, with `resume {self.run.name}`."
        )

    def _next_attempt(self, result: RunResult) -> None:
        # The next attempt is claimed first, so that the run never looks ended.
        ended, state, now = self.attempt, self.state, time.time()
        self.state, self._moving = replace(state, started=now, heartbeat=now), False
        self.attempt = self.run.take_over(ended, self.state)
        ended.update(state, status=result.status, reason=result.reason)

    def _reserve(self, writer: Writer | None) -> bool:
        """Wait for room for the workers. Returns False if the run is asked to stop first."""
        since = time.monotonic()
        while (workers := self.launcher.reserve(self._request())) is None:
            self._tick(writer, None)
            if self._stop_reason:
                return False
            if self.state.status == "running" and time.monotonic() - since > QUEUED_AFTER_S:
                self.state = self.attempt.update(self.state, status="queued")
                least = count(min([self.resources.workers, *self.resources.elastic]), "worker")
                self._note(f"Waiting until the cluster has room for {least}.")
            time.sleep(self.run.folder.poll_interval_s)
        if workers != self.state.workers:
            self._note(f"Going from {self.state.workers} to {count(workers, 'worker')}.")
        if (workers, "running") != (self.state.workers, self.state.status):
            self.state = self.attempt.update(self.state, workers=workers, status="running")
        return True

    def _tick(self, writer: Writer | None, rank_zero: Heartbeat | None) -> None:
        """What is due at every poll, whatever the workers are doing."""
        self.attempt.check_current()
        self._beat()
        self._pass_on_stop()
        self._pass_on_warnings(writer)
        while self.resources.warnings:
            self._note(self.resources.warnings.pop(0), "warning")
        self.reporter.refresh(rank_zero)

    def _watch(self, writer: Writer | None, system: SystemRecorder) -> RunResult:
        watchdog = Watchdog(self.state.workers, self.config.train.timeout)
        last = time.monotonic()
        while True:
            ended = self.launcher.poll()
            try:
                heartbeats = self.attempt.heartbeats()
                self._tick(writer, heartbeats.get(0))
            except (OSError, MemoryError):  # an outage, or a worker in a thread took all memory
                if ended or self.signals.reason:
                    raise
                self.launcher.wait(self.run.folder.poll_interval_s)
                continue
            with suppress(OSError):  # a full disk is for the workers to report
                system.record(heartbeats)
            self._note_first_step([*heartbeats.values(), *(ended.heartbeats if ended else [])])
            before, last = last, time.monotonic()
            if ended and ended.no_room and not heartbeats:
                self._moving = True
                return RunResult("stopped", "Another job took the room first.")
            result = classify_exit(heartbeats, ended, self.state.workers, self.resources.oom_kills)
            # Workers that are to be replaced must be gone first.
            if result and (ended or not (result.retry and self.launcher.restartable)):
                return self._stopped() if result.status == "stopped" else result
            if self.signals.insisted:
                return self._stopped(", at once and without saving")
            unstarted = all(heartbeat.phase == "starting" for heartbeat in heartbeats.values())
            if self._stop_reason and unstarted and self.launcher.restartable:
                return self._stopped()
            if result := watchdog.check(heartbeats, last - before):
                with suppress(OSError):  # a worker in a thread that was only slow cannot be killed
                    self.attempt.request_stop("train.timeout")
                return result
            self._grow(heartbeats.get(0))
            self.launcher.wait(self.run.folder.poll_interval_s)

    def _grow(self, rank_zero: Heartbeat | None) -> None:
        """Unlike Ray's own elastic training, this saves first, and so loses no step."""
        training = rank_zero and rank_zero.first_step_at and rank_zero.phase != "testing"
        free = training and self.resources.elastic and not (self._moving or self._stop_reason)
        if free and self.resources.spare(self._request()):
            self.attempt.request_stop(GROWTH)

    def _stopped(self, how: str = "") -> RunResult:
        reason = self._stop_reason or self.attempt.stop_reason() or "request"
        return RunResult("stopped", f"Stopped by {reason}{how}.")

    def _note_first_step(self, heartbeats: list[Heartbeat]) -> None:
        """Any rank's counts: in a short run, the result can come before rank 0's heartbeat."""
        told = [heartbeat.first_step_at for heartbeat in heartbeats if heartbeat.first_step_at]
        if told and self.state.first_step_s is None:
            self.state = replace(self.state, first_step_s=round(told[0] - self.started, 3))
        if told and self._untold:
            found = next((each.depends_on for each in heartbeats if each.depends_on), None)
            self._note(verdict(*self._untold, found), "warning" if found else "info")
            self._untold = None

    def _beat(self) -> None:
        if time.time() - self.state.heartbeat > HEARTBEAT_S:
            with suppress(OSError):  # a full disk is for the workers to report
                self.state = self.attempt.update(self.state)

    def _pass_on_stop(self) -> None:
        if self._stop_reason or not (reason := self.attempt.stop_reason() or self.signals.reason):
            return
        if self.resources.on_cluster and reason in (GROWTH, PREEMPTION):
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

    def _pass_on_warnings(self, writer: Writer | None) -> None:
        while writer and (warning := writer.warning()):
            self._note(warning, "warning")

    def _note(self, text: str, level: Level = "info", **facts: object) -> None:
        try:
            note(self.run.folder, text, level, **facts)
        except OSError:
            self.reporter.say(text, level)
        self.reporter.refresh(None)

    def _record_end(self, result: RunResult) -> None:
        self.reporter.refresh(None)
        with suppress(OSError):
            for name in (METRICS, EVENTS, SYSTEM, LOG):
                self.run.folder.merge_segments(name)
        with suppress(OSError):  # on a full disk, the next command finds the owner dead
            self.attempt.update(self.state, status=result.status, reason=result.reason)
