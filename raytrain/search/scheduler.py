"""Scheduling a search's trials. All state is in the folders, so it can restart at any time."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.search import pbt
from raytrain.search.ranking import Ranking
from raytrain.search.record import Ending, Search, Trial
from raytrain.search.sampler import next_point

HALVING = 3
"""ASHA promotes one trial in this many, to this many times the validations."""
RUNGS = 16
TIME_LIMIT = "the search's time limit"
PAUSE = "PBT, until the others have come as far"


@dataclass(frozen=True)
class TrialJob:
    """One trial's training, up to its end or a pause."""

    trial: Trial
    test: bool
    pause_points: tuple[int, ...] = ()
    """Counts of validations at which ASHA decides, or PBT pauses."""
    deadline: float | None = None


class TrialScheduler:
    """`jobs` yields None while all that is left has to wait for a trial that is running."""

    def __init__(self, search: Search) -> None:
        self.search, self.spec, self.ranking = search, search.spec, Ranking(search)
        self.attempt = search.run.attempts()[-1]
        left = search.seconds_left()
        self.deadline = None if left is None else self.attempt.state().heartbeat + left
        self.running: set[Trial] = set()

    @property
    def stopping(self) -> bool:
        return self.attempt.stop_reason() is not None

    @property
    def out_of_time(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def jobs(self) -> Iterator[TrialJob | None]:
        if self.search.winner() is None:
            yield from self._generations() if self.spec.scheduler == "pbt" else self._points()
            yield from self._wait()
            yield from self._choose()
        for trial in self._untested():
            self.search.reopen(trial.name)
            yield self._issue(TrialJob(trial, test=True))

    def done(self, trial: Trial, ending: Ending | None) -> None:
        """Take note that a job is over. With an ending, the trial gets no other."""
        if ending:
            self.search.end(trial.name, ending)
        self.running.discard(trial)

    def rungs(self) -> tuple[int, ...]:
        asha = self.spec.scheduler == "asha"
        return tuple(self.spec.interval * HALVING**n for n in range(RUNGS if asha else 0))

    def _issue(self, job: TrialJob) -> TrialJob:
        self.running.add(job.trial)
        return job

    def _train(self, trials: list[Trial], pause_points: tuple[int, ...]) -> Iterator[TrialJob]:
        for trial in trials:
            if not (self.stopping or self.out_of_time or self.ranking.row(trial).settled):
                yield self._issue(TrialJob(trial, self.spec.test_all, pause_points, self.deadline))

    def _wait(self) -> Iterator[None]:
        """Wait for the jobs, and then for trials that are saving or that a user has resumed."""
        while self.running or (
            not (self.stopping or self.out_of_time)
            and any(row.status == "running" for row in self.ranking.rows())
        ):
            yield None

    def _draw(self) -> bool:
        """Record one more point, if the limits allow."""
        spec, past = self.spec, self.search.points()
        if len(past) >= spec.points or self.stopping or self.out_of_time:
            return False
        costs = {
            point.number - 1: spec.cost(point.score[0]) if point.score else math.inf
            for point in (self.ranking.points() if spec.method == "optuna" else [])
            if all(row.settled for row in point.rows)
        }
        self.search.add_point(next_point(spec.space, spec.method, spec.seeds[0], past, costs))
        return True

    def _points(self) -> Iterator[TrialJob]:
        yield from self._train(list(self.search.trials()), self.rungs())
        while self._draw():
            newest = list(self.search.trials())[-len(self.spec.seeds) :]
            yield from self._train(newest, self.rungs())

    def _generations(self) -> Iterator[TrialJob | None]:
        search = self.search
        while self._draw():
            pass
        while True:
            pbt.hand_over(search)
            until = (len(search.generations()) + 1) * self.spec.interval
            yield from self._train(list(search.trials()), (until,))
            yield from self._wait()
            paused = [row.trial for row in self.ranking.rows() if not row.settled]
            if not paused or self.stopping or self.out_of_time:
                return
            pbt.decide(search, {t: run for t in paused if (run := search.open(t.name))})

    def _choose(self) -> Iterator[TrialJob | None]:
        """Make the leader the winner, once any of its seeds that ASHA cut short have finished."""
        while not self.stopping and (ranked := self.ranking.ranked()) and ranked[0].score:
            if not (unfinished := [r.trial for r in ranked[0].rows if r.status != "finished"]):
                self.search.choose(ranked[0].number)
            if not unfinished or self.out_of_time:
                return
            for trial in unfinished:
                self.search.reopen(trial.name)
                yield self._issue(TrialJob(trial, self.spec.test_all, (), self.deadline))
            yield from self._wait()

    def _untested(self) -> Iterator[Trial]:
        winner = self.search.winner()
        for row in self.ranking.rows():
            run = self.search.open(row.trial.name) if row.trial.point == winner else None
            tested = any(key.startswith("test/") for key in row.metrics)
            if run is None or self.stopping:
                continue
            if row.status != "finished" or (run.identity.examples["test"] and not tested):
                yield row.trial
