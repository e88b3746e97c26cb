"""Reporting on a search: a message for each trial, its curves, and the final leaderboard."""

import json
import time
from itertools import pairwise

from raytrain.runs.attempt import Attempt
from raytrain.runs.journal import Journal, curve, not_finite_text, note
from raytrain.search.ranking import Point, Ranking, Row
from raytrain.search.record import BEST, Search
from raytrain.search.report import plots, tables
from raytrain.search.space import listed, shown

PERIOD_S = 0.5


def _cells(row: Row, rank: int, keys: list[str]) -> list[object]:
    values = [v if type(v := row.params[key]) in (int, float) else shown(v) for key in keys]
    seed = row.params.get("seed", row.trial.seed)
    return [row.trial.name, row.score, *values, rank, row.status, row.steps, seed, row.reason or ""]


class SearchReporter:
    def __init__(self, search: Search, attempt: Attempt) -> None:
        self.search, self.spec, self.attempt = search, search.spec, attempt
        self.ranking = Ranking(search)
        self._reported = {row.trial for row in self.ranking.rows() if row.settled}
        self._warned: set[str] = set()
        self._generations = len(search.generations())
        self._journal = Journal(attempt, 0)
        self._logged, self._best, self._updated_at = 0, list[float](), 0.0

    def update(self, *, now: bool = False) -> None:
        if not now and time.monotonic() - self._updated_at < PERIOD_S:
            return
        generations = self.search.generations()
        for name, change in (c for each in generations[self._generations :] for c in each.items()):
            text = f"takes over from {change['from']} after step {change['step']:,}"
            note(self.search.folder, f"{name} {text}, with {listed(change['params'])}")
        points = self.ranking.points()
        for row in (row for point in points for row in point.rows):
            if row.settled and row.trial not in self._reported:
                self._reported.add(row.trial)
                self._report(row)
        for point in points[self._logged :]:
            if not all(row.settled for row in point.rows):
                break
            self._log_score(point)
        self._generations, self._updated_at = len(generations), time.monotonic()

    def _report(self, row: Row) -> None:
        total = f"/{self.spec.total}" if self.spec.total else ""
        head = f"[{len(self._reported)}{total}] {row.trial.name}"
        if row.status == "failed":
            first, *rest = (row.reason or "").splitlines() or [""]
            # In a traceback, the error follows the last frame, and a remedy may follow the error.
            errors = [line for above, line in pairwise(rest) if above[:1] == " " != line[:1]]
            why = " … ".join([first, *(errors or rest)[-1:]])
            note(self.search.folder, f"{head} failed, with {listed(row.params)}: {why}", "warning")
            return
        score = "no score" if row.score is None else f"{self.spec.objective} {row.score:.4f}"
        cut = f"  (stopped at step {row.steps:,})" if row.status == "stopped" else ""
        note(self.search.folder, f"{head}  {score}  {listed(row.params)}{cut}")
        if new := {key: text for key, text in row.not_finite.items() if key not in self._warned}:
            self._warned |= new.keys()
            note(self.search.folder, f"In {row.trial.name}: {not_finite_text(new)}", "warning")

    def _log_score(self, point: Point) -> None:
        self._logged += 1
        if point.score:
            self._best = [min([*self._best, point.score[0]], key=self.spec.cost)]
            scores = {"search/score": point.score[0], "search/best": self._best[0]}
            self._journal.write(point.number, 0, scores)
            self._journal.flush()

    def conclude(self) -> None:
        """Write the leaderboard, the plots, and the leader's config and scores."""
        self.update(now=True)
        search, ranked = self.search, self.ranking.ranked()
        folder, keys = search.folder, list(self.spec.space)
        header = ["run", self.spec.objective, *keys, "rank", "status", "steps", "seed", "reason"]
        rows = [_cells(row, rank, keys) for rank, p in enumerate(ranked, 1) for row in p.rows]
        self.attempt.check_current()
        table = json.dumps({"columns": header, "data": rows})
        folder.write("reports/leaderboard.table.json", table.encode())
        folder.write("reports/leaderboard.csv", tables.as_csv(header, rows).encode())
        if not (ranked and ranked[0].score):
            return
        points = self.ranking.points()
        folder.write("reports/progress.png", plots.progress(self.spec, points))
        folder.write("reports/settings.png", plots.settings(self.spec, ranked))
        self._write_config(ranked[0].rows[0])
        self._warn(ranked)
        if search.winner() is not None:
            means = {key: mean for key, (mean, _) in ranked[0].means().items()}
            means |= {key: float(text) for key, text in ranked[0].not_finite().items()}
            # MLflow keeps the former winner's point, so an extended search's gets a new step.
            step, score = max(curve(folder, self.spec.objective).items(), default=(0, None))
            if score != means.get(self.spec.objective):
                step = max(step + 1, len(points))
            self._journal.write(step, 0, means)
            self._journal.flush()

    def _warn(self, ranked: list[Point]) -> None:
        folder, identities = self.search.folder, [run.identity for run in self.search.runs()]
        if len({(each.fingerprint, str(each.protocol)) for each in identities}) > 1:
            text = "The trials differ in their data or in how they are scored, which may decide"
            note(folder, f"{text} the ranking.", "warning")
        scores = [point.score for point in ranked if point.score]
        if len(scores) > 1 and len(set(scores)) == 1:
            note(folder, "All points have the same score: validation cannot choose.", "warning")

    def _write_config(self, row: Row) -> None:
        name, workers = row.trial.name, self.spec.workers
        options = f" --workers {workers}" if workers > 1 else ""
        lines = [f"The settings of {name}. Train with: raytrain submit --config FILE{options}"]
        if changes := self.search.changes(name):
            lines.append("PBT changed them as it ran, so these are only its last. It took over:")
            lines += [f"  after step {c['step']}, from {c['from']}" for c in changes]
            lines.append(f"To replay its whole schedule: raytrain rerun {name}")
        if run := self.search.open(name):
            comments = "".join(f"# {line}\n" for line in lines).encode()
            self.search.folder.write(BEST, comments + run.folder.read("config.yaml"))
