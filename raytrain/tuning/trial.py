"""One job of a search: an ordinary run, supervised from the trial's actor."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from raytrain.driver.past import check_same_data
from raytrain.driver.plan import Labels, RunPlan, new_metadata, plan_new_run, plan_run
from raytrain.driver.supervisor import POLL_S, Supervisor, TrialOptions
from raytrain.driver.watchdog import RunResult
from raytrain.engine.devices import Gpus
from raytrain.errors import RaytrainError
from raytrain.launch.base import Launcher
from raytrain.launch.cluster.resources import ClusterResources
from raytrain.launch.local import LocalLauncher
from raytrain.launch.ray.connection import Connection
from raytrain.launch.ray.launcher import RayLauncher
from raytrain.launch.request import LaunchRequest
from raytrain.launch.resources import Resources
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import BY_COMMAND, Attempt, Heartbeat
from raytrain.runs.journal import Journal, Level, note
from raytrain.runs.run import RunDir
from raytrain.search.record import Ending, Search
from raytrain.search.scheduler import PAUSE, TIME_LIMIT, TrialJob
from raytrain.search.space import listed
from raytrain.settings import registry
from raytrain.tracking.board import TensorBoardWriter
from raytrain.tracking.cursor import Cursor

SEARCH_STOPS = "the search's own stop"


def trial_launcher(search: LaunchRequest, gpus: int) -> Launcher:
    """For a trial's actor. With several workers, it sees none of Ray's `gpus` itself."""
    if (workers := search.workers) == 1:
        return LocalLauncher(Resources())
    if search.on_cluster:
        host = Connection(private=False)
        return RayLauncher(ClusterResources(host, workers, workers, search), host)
    return RayLauncher(Resources(workers, gpus=Gpus(gpus)), search.scratch)


class TrialRun(Signals):
    """To the trial's supervisor, this is both the `Reporter` and the source of reasons to stop."""

    def __init__(self, search: Search, job: TrialJob, on_pause: Callable[[int], object]) -> None:
        super().__init__()
        self.search, self.job, self.on_pause = search, job, on_pause
        self.name, self.owner = job.trial.name, search.run.attempts()[-1]
        self.run: RunDir | None = None
        self.reached = self.cleared = 0
        self.hardware_failed = False
        """Whether the trial is to resume in a new process, since this one's GPU has failed."""

    @property
    def reason(self) -> str | None:
        if self.search.ending(self.name):  # nothing else ends a trial from outside
            return "ASHA"
        if self.reached and self.search.spec.scheduler == "pbt":
            return PAUSE
        if self.job.deadline and time.time() > self.job.deadline:
            return TIME_LIMIT
        return SEARCH_STOPS if self.owner.stop_reason() else None

    def say(self, text: str, level: Level = "info") -> None:
        print(f"{self.name}: {text}")

    def progress(self, label: str, done: int, total: int) -> None:
        """Nobody watches a trial prepare its data."""

    def follow(self, run: RunDir) -> None:
        self.run = run

    def refresh(self, heartbeat: Heartbeat | None) -> None:
        if not (heartbeat and heartbeat.held and self.run):
            return
        if (
            heartbeat.held <= self.cleared
        ):  # the workers were replaced, and have come this far again
            self.resume()
        elif heartbeat.held > self.reached:
            self.reached = heartbeat.held
            self.on_pause(heartbeat.held)

    def resume(self) -> None:
        """Release the workers from every pause point that they have reached."""
        self.cleared = self.reached
        for point in self.job.pause_points:
            if self.run and point <= self.cleared:
                self.run.attempts()[-1].release(point)

    def train(self, launcher: Launcher) -> None:
        """Train, and record in the search if the trial has come to an end other than finishing."""
        if self.search.ending(self.name):
            return
        try:
            result = self._train(launcher)
        except RaytrainError as error:
            result = RunResult("failed", str(error))
        finally:
            self._close_attempt()
        why = self.run and self.run.attempts()[-1].stop_reason()
        if result.hardware and not launcher.restartable:
            self.hardware_failed = True
        elif result.status == "failed":
            self.search.end(self.name, Ending("failed", result.reason or ""))
        elif result.status == "stopped" and why == BY_COMMAND:
            self.search.end(self.name, Ending("stopped", result.reason or ""))
        elif result.status == "stopped" and why and not self.reason:  # a signal to the workers
            self.owner.request_stop(why)

    def _close_attempt(self) -> None:
        """This process lives on, so an attempt that an error left open would seem to run."""
        if run := self.search.open(self.name):
            state = (attempt := run.attempts()[-1]).state()
            if not state.ended and not state.elsewhere and state.pid == os.getpid():
                attempt.update(state, status="failed", reason="It could not be started.")

    def _train(self, launcher: Launcher) -> RunResult:
        run = self.search.open(self.name)
        while run and not run.state().ended:  # its last actor is leaving, or a user has resumed it
            if self.reason:
                return RunResult("stopped")
            time.sleep(POLL_S)
        supervisor = self._take_over(run, launcher) if run else self._create(launcher)
        run, store = supervisor.run, Cursor.read(self.search.run).store
        Cursor.for_store(run, store).write(run)
        if self.search.spec.scheduler == "pbt":
            self._record_values(run, supervisor.attempt)
        result = supervisor.supervise(store)
        if supervisor.config.tracking.tensorboard:
            TensorBoardWriter(run).close()
        return result

    def _supervisor(self, plan: RunPlan, launcher: Launcher, started: float) -> Supervisor:
        options = TrialOptions(self.job.test, self.job.pause_points, own_writer=False)
        return Supervisor(plan, launcher, self, self, started, options)

    def _create(self, launcher: Launcher) -> Supervisor:
        search, parent, started = self.search, self.search.run.identity, time.time()
        # The search's own, so that a default which follows the GPU is the same for all trials.
        precision = {"train.precision": search.run.settings()["train.precision"]}
        task = registry.configure(precision | search.settings(self.job.trial), search.run.code())
        labels = Labels(None, parent.experiment, {**parent.tags, "search": search.run.name})
        plan = plan_new_run(task, labels, launcher.resources, self)
        metadata = new_metadata(plan, labels, parent.provenance)
        changing = list(search.spec.space) if search.spec.scheduler == "pbt" else []
        metadata = replace(metadata, parent=parent.id, resumable=metadata.resumable + changing)
        supervisor = self._supervisor(plan, launcher, started)
        supervisor.create(search.folder.path.with_name(self.name), metadata)
        return supervisor

    def _take_over(self, run: RunDir, launcher: Launcher) -> Supervisor:
        last = run.require_ended()
        started, params = time.time(), self.search.params(self.job.trial)
        changed = params if self.search.spec.scheduler == "pbt" else {}
        plan = plan_run(run.task(changed), launcher.resources, self, run)
        check_same_data(run, plan)
        supervisor = self._supervisor(plan, launcher, started)
        supervisor.take_over(run, last)
        run.record_config(supervisor.config)
        return supervisor

    def _record_values(self, run: RunDir, attempt: Attempt) -> None:
        """Under PBT the searched settings are curves, with a point at each change."""
        change = {"step": 0, **(self.search.changes(self.name) or [{}])[-1]}
        step, params = change["step"], self.search.params(self.job.trial)
        journal = Journal(attempt, step)
        values = {f"setting/{key}": float(value) for key, value in params.items()}
        if step and (step, next(iter(values))) not in journal.recorded:
            told = f"takes over the state of {change['from']}, with {listed(params)}"
            note(run.folder, f"After step {step:,}, this trial {told}.")
        journal.write(step, step / (run.identity.steps_per_epoch or 1), values)
        journal.flush()
