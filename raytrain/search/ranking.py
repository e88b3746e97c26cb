"""Ranking a search's trials and points. Only validation scores count."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from raytrain.errors import RaytrainError
from raytrain.runs.run import RunDir
from raytrain.runs.summary import summarise
from raytrain.search.record import BEST, CUT, Search, Trial, search_of
from raytrain.search.space import Params


def score_of(metrics: Mapping[str, float], objective: str) -> float | None:
    """Return the validation score of the weights that a run would test."""
    return metrics.get(objective.replace("val/", "val_averaged/", 1), metrics.get(objective))


def spread(numbers: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and the sample standard deviation if there are several."""
    return statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else None


@dataclass(frozen=True)
class Row:
    trial: Trial
    params: Params
    status: str = "queued"
    reason: str | None = None
    steps: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    score: float | None = None
    settled: bool = False
    """Whether it gets no further job, apart from a test."""
    not_finite: Mapping[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        name, point, seed = self.trial
        own = ("status", "steps", "params", "metrics", "not_finite", "score", "reason")
        return {
            "run": name,
            **{key: getattr(self, key) for key in own},
            "point": point,
            "seed": seed,
        }


@dataclass(frozen=True)
class Point:
    """The trials that differ only in their seed."""

    rows: Sequence[Row]

    @property
    def number(self) -> int:
        return self.rows[0].trial.point

    @property
    def status(self) -> str:
        precedence = ("failed", "running", "queued", "stopped", "finished")
        return min((row.status for row in self.rows), key=precedence.index)

    @property
    def score(self) -> tuple[float, float | None] | None:
        """None if a seed has failed or was dropped."""
        scores = [row.score for row in self.rows if row.score is not None]
        lost = any(row.settled and row.score is None for row in self.rows)
        return spread(scores) if scores and not lost else None

    @property
    def complete(self) -> bool:
        """Whether a seed has finished, and any others were ended by ASHA."""
        return all(row.settled for row in self.rows) and any(
            row.status == "finished" for row in self.rows
        )

    def not_finite(self) -> dict[str, str]:
        return {key: text for row in self.rows for key, text in row.not_finite.items()}

    def means(self) -> dict[str, tuple[float, float | None]]:
        """Return each metric that all seeds have."""
        keys = [key for key in self.rows[0].metrics if all(key in r.metrics for r in self.rows)]
        return {key: spread([row.metrics[key] for row in self.rows]) for key in keys}


class Ranking:
    """Reads the trials' folders. One that has settled is read again only if it is resumed."""

    def __init__(self, search: Search) -> None:
        self.search, self.spec = search, search.spec
        self._settled: dict[str, tuple[RunDir, object, Row]] = {}

    def row(self, trial: Trial) -> Row:
        known, ending = self._settled.get(trial.name), self.search.ending(trial.name)
        if known and (len(known[0].attempts()), ending) == known[1]:
            return known[2]
        params = self.search.params(trial)
        try:
            if (run := self.search.open(trial.name)) is None:
                return Row(trial, params, *ending, settled=True) if ending else Row(trial, params)
            attempts, summary = len(run.attempts()), summarise(run)
        except RaytrainError as error:
            return Row(trial, params, "failed", str(error), settled=True)
        status, reason, metrics = summary["status"], summary["reason"], summary["metrics"]
        if ending and status != "running" and (status != "finished" or ending.status == "failed"):
            status, reason = ending
        elif status == "failed":  # it was killed, and will be resumed
            status = "stopped"
        settled = status == "finished" or (ending is not None and status != "running")
        score = score_of(metrics, self.spec.objective)
        if status == "failed" or (status == "stopped" and ending and ending != CUT):
            score = None
        steps, not_finite = summary["steps"], summary["not_finite"]
        row = Row(trial, params, status, reason, steps, metrics, score, settled, not_finite)
        if settled:
            self._settled[trial.name] = run, (attempts, ending), row
        return row

    def rows(self) -> list[Row]:
        return [self.row(trial) for trial in self.search.trials()]

    def points(self) -> list[Point]:
        """Return the points in the order in which they were drawn."""
        return [Point(list(rows)) for _, rows in groupby(self.rows(), lambda row: row.trial.point)]

    def ranked(self) -> list[Point]:
        """Return the winner first, then the complete points, then the others, each best first.

        Under PBT, a trial that has finished before the others has only run out of patience.
        """
        winner = self.search.winner()

        def sort_key(point: Point) -> tuple[object, ...]:
            cost = self.spec.cost(point.score[0]) if point.score else 0
            behind = not point.complete and self.spec.scheduler != "pbt"
            return point.number != winner, not point.score, behind, cost

        return sorted(self.points(), key=sort_key)


def describe(run: RunDir) -> dict[str, Any]:
    """Return the JSON of a run, or of a search."""
    summary = summarise(run)
    if (search := search_of(run)) is None:
        return summary
    spec, ranking = search.spec, Ranking(search)
    rows, ranked, best = ranking.rows(), ranking.ranked(), None
    if ranked and (score := ranked[0].score):
        first, config = ranked[0].rows[0], run.folder.path / BEST
        best = {
            **{"run": first.trial.name, "params": first.params, "metrics": first.metrics},
            "config": str(config) if run.folder.exists(BEST) else None,
            "runs": [row.trial.name for row in ranked[0].rows],
            **{"score": score[0], "std": score[1]},
        }
    return summary | {
        "steps": sum(row.steps for row in rows),
        "metrics": best["metrics"] if best else {},
        "not_finite": ranked[0].not_finite() if best else {},
        **{"objective": spec.objective, "mode": spec.mode},
        **{"search": spec.method, "scheduler": spec.scheduler},
        "space": {key: str(each) for key, each in spec.space.items()},
        "trials": [row.as_json() for row in rows],
        "best": best,
    }


def best_run_of(run: RunDir) -> RunDir:
    """Return a run itself, or a search's winner."""
    if (search := search_of(run)) is None or (point := search.winner()) is None:
        return run
    return search.open(next(each.name for each in search.trials() if each.point == point)) or run
