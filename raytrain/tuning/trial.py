"""Carrying out one order of a search: an ordinary run, supervised from the trial's actor."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from raytrain.driver import submit
from raytrain.driver.resume import check_same_data
from raytrain.driver.supervisor import POLL_S, TrialOptions
from raytrain.driver.watchdog import RunResult
from raytrain.errors import RaytrainError
from raytrain.launch.base import Launcher
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import BY_COMMAND, Attempt, AttemptStatus, Heartbeat
from raytrain.runs.journal import Journal, Level, note
from raytrain.runs.run import RunDir, code_files
from raytrain.search.record import Ending, Search
from raytrain.search.scheduler import PAUSE, TIME_LIMIT, TrialJob
from raytrain.search.space import listed
from raytrain.settings import registry
from raytrain.tracking.board import Board
from raytrain.tracking.cursor import Cursor

SEARCH_STOPS = "the search's own stop"


class TrialRun(Signals):
    """To the trial's supervisor, this is both the `View` and the source of reasons to stop."""

    def __init__(self, search: Search, order: TrialJob, on_pause: Callable[[int], object]) -> None:
        super().__init__()
        self.search, self.order, self.on_pause = search, order, on_pause
        self.name, self.owner = order.trial.name, search.run.attempts()[-1]
        self.run: RunDir | None = None
        self.reached = self.cleared = 0
        self.hardware_failed = False
        """Whether the trial is to go on in a new process, since this one's GPU has failed."""

    @property
    def reason(self) -> str | None:
        if self.search.ending(self.name):  # nothing else ends a trial from outside
            return "ASHA"
        if self.reached and self.search.spec.scheduler == "pbt":
            return PAUSE
        if self.order.deadline and time.time() > self.order.deadline:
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
        """Release the workers from every hold that they have reached."""
        self.cleared = self.reached
        for hold in self.order.pause_points:
            if self.run and hold <= self.cleared:
                self.run.attempts()[-1].release(hold)

    def carry_out(self, launcher: Launcher) -> None:
        """Train, and record in the search if the trial has come to an end other than finishing."""
        if self.search.ending(self.name):
            return
        try:
            result = self._train(launcher)
        except RaytrainError as error:
            result = RunResult("failed", str(error))
        finally:
            self._let_go()
        why = self.run and self.run.attempts()[-1].stop_reason()
        if result.hardware and not launcher.separate:
            self.hardware_failed = True
        elif result.status == "failed":
            self.search.end(self.name, Ending("failed", result.reason or ""))
        elif result.status == "stopped" and why == BY_COMMAND:
            self.search.end(self.name, Ending("stopped", result.reason or ""))
        elif result.status == "stopped" and why and not self.reason:  # a signal to the workers
            self.owner.request_stop(why)

    def _let_go(self) -> None:
        """This process lives on, so an attempt that an error left open would seem to run."""
        if run := self.search.open(self.name):
            state = (attempt := run.attempts()[-1]).state()
            if not state.ended and state.pid == os.getpid():
                attempt.update(state, status="failed", reason="It could not be started.")

    def _train(self, launcher: Launcher) -> RunResult:
        run = self.search.open(self.name)
        while run and not run.state().ended:  # its last actor is leaving, or a user has resumed it
            if self.reason:
                return RunResult("stopped")
            time.sleep(POLL_S)
        run_plan, run, attempt, state = (
            self._take_up(run, launcher) if run else self._create(launcher)
        )
        store = Cursor.read(self.search.run).store
        Cursor.for_store(run, store).write(run)
        if self.search.spec.scheduler == "pbt":
            self._record_values(run, attempt)
        trial_options = TrialOptions(self.order.test, self.order.pause_points, own_writer=False)
        result = submit.supervise(
            run, attempt, state, run_plan, launcher, self, self, store, trial_options
        )
        if run_plan.task.config.tracking.tensorboard:
            Board(run).close()
        return result

    def _create(self, launcher: Launcher) -> tuple[submit.RunPlan, RunDir, Attempt, AttemptStatus]:
        search, parent, started = self.search, self.search.run.identity, time.time()
        # The search's own, so that a default which follows the GPU is the same for all trials.
        precision = {"train.precision": search.run.settings()["train.precision"]}
        task = registry.configure(precision | search.settings(self.order.trial), search.run.code())
        labels = submit.Labels(None, parent.experiment, {**parent.tags, "search": search.run.name})
        run_plan = submit.check_new(task, labels, launcher, self)
        identity = submit.identify(run_plan, labels, parent.provenance)
        changing = list(search.spec.space) if search.spec.scheduler == "pbt" else []
        identity = replace(identity, parent=parent.id, resumable=identity.resumable + changing)
        state, path = run_plan.state(started), search.folder.path.with_name(self.name)
        config, code = run_plan.task.config, code_files(registry.code_of(task))
        run = RunDir.create(path, identity, config, run_plan.prepared.assets, state, code)
        return run_plan, run, run.attempts()[-1], state

    def _take_up(
        self, run: RunDir, launcher: Launcher
    ) -> tuple[submit.RunPlan, RunDir, Attempt, AttemptStatus]:
        last = run.require_ended()
        started, params = time.time(), self.search.params(self.order.trial)
        changed = params if self.search.spec.scheduler == "pbt" else {}
        run_plan = submit.plan_run(run.task(changed), launcher, self)
        check_same_data(run, run_plan)
        state = run_plan.state(started)
        attempt = run.take_over(last, state)
        run.record_config(run_plan.task.config)
        return run_plan, run, attempt, state

    def _record_values(self, run: RunDir, attempt: Attempt) -> None:
        """Under PBT the searched settings are curves, with a point at each change."""
        change = {"step": 0, **(self.search.changes(self.name) or [{}])[-1]}
        step, params = change["step"], self.search.params(self.order.trial)
        journal = Journal(attempt, step)
        values = {f"setting/{key}": float(value) for key, value in params.items()}
        if step and (step, next(iter(values))) not in journal.recorded:
            told = f"takes over the state of {change['from']}, with {listed(params)}"
            note(run.folder, f"After step {step:,}, this trial {told}.")
        journal.write(step, step / (run.identity.steps_per_epoch or 1), values)
        journal.flush()
