"""Showing a search: a live leaderboard on a terminal, and its summary."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.cli.display.output import columns, duration, metrics_table, naming, scores_of
from raytrain.cli.display.progress import Display
from raytrain.launch.cluster import log_stream
from raytrain.runs.attempt import Heartbeat
from raytrain.runs.journal import record_text
from raytrain.runs.run import RunDir
from raytrain.search.ranking import Point, Ranking
from raytrain.search.record import Search
from raytrain.search.report.tables import Score, one_line
from raytrain.search.space import listed, shown

SHOWN = 10
PERIOD_S = 0.5


def _table(search: Search, ranked: Sequence[Point]) -> str:
    """The best points, and any others that are running."""
    spec = search.spec
    rows = [["#", "TRIAL", "STATUS", "STEPS", spec.objective, *spec.space]]
    for rank, point in enumerate(ranked, 1):
        if rank <= SHOWN or point.status == "running":
            first, steps = point.rows[0], max(row.steps for row in point.rows)
            name = first.trial.name.removeprefix(f"{search.run.name}-").partition("-")[0]
            score = Score(*point.score).text(4) if point.score else ""
            values = (one_line(shown(value)) for value in first.params.values())
            rows.append([str(rank), name, point.status, f"{steps:,}", score, *values])
    return columns(rows, "  ")


class Leaderboard(Display):
    _ranking: Ranking | None = None
    _read_at = 0.0

    def follow(self, run: RunDir) -> None:
        super().follow(run)
        self._ranking = Ranking(Search(run))

    def refresh(self, heartbeat: Heartbeat | None) -> None:
        for record in self._feed.read() if self._feed else []:
            if "text" in record and (text := record_text(record, False)):
                self._print(text, record["level"])
        if not (self._live and self._ranking) or time.monotonic() - self._read_at < PERIOD_S:
            return
        search, ranked = self._ranking.search, self._ranking.ranked()
        rows = [row for point in ranked for row in point.rows]
        self._bar.above = f"\n{_table(search, ranked)}" if ranked else ""
        label = "Searching" if any(row.status != "queued" for row in rows) else "Starting Ray"
        done, total = sum(row.settled for row in rows), search.spec.total
        self.progress("Testing the winner" if search.winner() else label, done, total)
        self._read_at = time.monotonic()


def search_text(search: Search, summary: Mapping[str, Any], reference: str) -> str:
    """Describe a search, and the commands that a user may want next."""
    ranked, best, name = Ranking(search).ranked(), summary["best"], naming(reference)
    tally = Counter(trial["status"] for trial in summary["trials"])
    counts = ", ".join(f"{number:,} {status}" for status, number in tally.most_common())
    seconds = duration(summary["seconds"]["total"])
    lines = [f"{summary['run']} {summary['status']} after {seconds}. Trials: {counts or 'none'}."]
    lines += [summary["reason"]] if summary["reason"] else []
    commands = {
        "running": [(f"raytrain stop {name}", "save and stop")],
        "finished": []
        if log_stream.inside()
        else [("raytrain ui", "the leaderboard, plots and every trial")],
    }.get(summary["status"], [(f"raytrain resume {name}", "resume the search")])
    if best:
        lines.append(_table(search, ranked))
        title = "Winner" if search.winner() else "Leading"
        lines.append(f"{title}: {', '.join(best['runs'])}, with {listed(best['params'])}")
        lines += ["Scores on synthetic data (the built-in sample):"] if summary["synthetic"] else []
        means = {key: mean for key, (mean, _) in ranked[0].means().items()}
        lines.append(metrics_table(scores_of({**summary, "metrics": means})))
        if len(best["runs"]) > 1:
            lines.append(f"  These are means over {len(best['runs'])} seeds.")
        commands.append((f"raytrain compare {name}", "a table of all trials"))
        if best["config"]:
            workers = f" --workers {summary['workers']}" if summary["workers"] > 1 else ""
            submit = f"raytrain submit --config {naming(best['config'])}{workers}"
            commands.append((submit, "train with the best settings"))
    return "\n".join([*lines, "Next:", columns(commands, "  ")])
