"""Carrying out one order of a search: an ordinary run, supervised from the trial's actor."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from raytrain import registry
from raytrain.errors import RaytrainError
from raytrain.launch import driver
from raytrain.launch.crew import Crew
from raytrain.launch.diagnosis import Verdict
from raytrain.launch.resume import check_same_data
from raytrain.launch.signals import Signals
from raytrain.launch.supervisor import POLL_S, Terms
from raytrain.runs.attempt import BY_COMMAND, Attempt, Pulse, State
from raytrain.runs.journal import Journal, Level, note
from raytrain.runs.run import Run, code_files
from raytrain.search.agenda import PAUSE, TIME_LIMIT, Order
from raytrain.search.record import Ending, Search
from raytrain.search.space import listed
from raytrain.tracking.board import Board
from raytrain.tracking.cursor import Cursor

SEARCH_STOPS = "the search's own stop"


class TrialRun(Signals):
    """To the trial's supervisor, this is both the `View` and the source of reasons to stop."""

    def __init__(self, search: Search, order: Order, on_hold: Callable[[int], object]) -> None:
        super().__init__()
        self.search, self.order, self.on_hold = search, order, on_hold
        self.name, self.owner = order.trial.name, search.run.attempts()[-1]
        self.run: Run | None = None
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

    def follow(self, run: Run) -> None:
        self.run = run

    def refresh(self, pulse: Pulse | None) -> None:
        if not (pulse and pulse.held and self.run):
            return
        if pulse.held <= self.cleared:  # the workers were replaced, and have come this far again
            self.go_on()
        elif pulse.held > self.reached:
            self.reached = pulse.held
            self.on_hold(pulse.held)

    def go_on(self) -> None:
        """Release the workers from every hold that they have reached."""
        self.cleared = self.reached
        for hold in self.order.holds:
            if self.run and hold <= self.cleared:
                self.run.attempts()[-1].release(hold)

    def carry_out(self, crew: Crew) -> None:
        """Train, and record in the search if the trial has come to an end other than finishing."""
        if self.search.ending(self.name):
            return
        try:
            verdict = self._train(crew)
        except RaytrainError as error:
            verdict = Verdict("failed", str(error))
        finally:
            self._let_go()
        why = self.run and self.run.attempts()[-1].stop_reason()
        if verdict.hardware and not crew.separate:
            self.hardware_failed = True
        elif verdict.status == "failed":
            self.search.end(self.name, Ending("failed", verdict.reason or ""))
        elif verdict.status == "stopped" and why == BY_COMMAND:
            self.search.end(self.name, Ending("stopped", verdict.reason or ""))
        elif verdict.status == "stopped" and why and not self.reason:  # a signal to the workers
            self.owner.request_stop(why)

    def _let_go(self) -> None:
        """This process lives on, so an attempt that an error left open would seem to run."""
        if run := self.search.open(self.name):
            state = (attempt := run.attempts()[-1]).state()
            if not state.ended and state.pid == os.getpid():
                attempt.update(state, status="failed", reason="It could not be started.")

    def _train(self, crew: Crew) -> Verdict:
        run = self.search.open(self.name)
        while run and not run.state().ended:  # its last actor is leaving, or a user has resumed it
            if self.reason:
                return Verdict("stopped")
            time.sleep(POLL_S)
        blueprint, run, attempt, state = self._take_up(run, crew) if run else self._create(crew)
        store = Cursor.read(self.search.run).store
        Cursor.for_store(run, store).write(run)
        if self.search.spec.scheduler == "pbt":
            self._record_values(run, attempt)
        terms = Terms(self.order.test, self.order.holds, own_writer=False)
        verdict = driver.oversee(run, attempt, state, blueprint, crew, self, self, store, terms)
        if blueprint.task.config.tracking.tensorboard:
            Board(run).close()
        return verdict

    def _create(self, crew: Crew) -> tuple[driver.Blueprint, Run, Attempt, State]:
        search, parent, started = self.search, self.search.run.identity, time.time()
        # The search's own, so that a default which follows the GPU is the same for all trials.
        precision = {"train.precision": search.run.settings()["train.precision"]}
        task = registry.configure(precision | search.settings(self.order.trial), search.run.code())
        labels = driver.Labels(None, parent.experiment, {**parent.tags, "search": search.run.name})
        blueprint = driver.check_new(task, labels, crew, self)
        identity = driver.identify(blueprint, labels, parent.provenance)
        changing = list(search.spec.space) if search.spec.scheduler == "pbt" else []
        identity = replace(identity, parent=parent.id, resumable=identity.resumable + changing)
        state, path = blueprint.state(started), search.folder.path.with_name(self.name)
        config, code = blueprint.task.config, code_files(registry.code_of(task))
        run = Run.create(path, identity, config, blueprint.prepared.assets, state, code)
        return blueprint, run, run.attempts()[-1], state

    def _take_up(self, run: Run, crew: Crew) -> tuple[driver.Blueprint, Run, Attempt, State]:
        last = run.require_ended()
        started, params = time.time(), self.search.params(self.order.trial)
        changed = params if self.search.spec.scheduler == "pbt" else {}
        blueprint = driver.draw_up(run.task(changed), crew, self)
        check_same_data(run, blueprint)
        state = blueprint.state(started)
        attempt = run.take_over(last, state)
        run.record_config(blueprint.task.config)
        return blueprint, run, attempt, state

    def _record_values(self, run: Run, attempt: Attempt) -> None:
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
