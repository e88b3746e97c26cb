"""Sending the journal's points.

MLflow cannot delete a point. Of several at one step it takes the latest as true, and a metric's
final value is that of its highest step. So a correction is a later point.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from raytrain.runs.journal import FINAL, METRICS, Record, Tail, all_metrics_of
from raytrain.runs.run import RunDir
from raytrain.tracking.client import Batches, legal_name
from raytrain.tracking.cursor import Cursor

BATCH_BYTES = 32_000  # about 1,000 points, MLflow's limit for one request
History = dict[int, tuple[int, float]]
"""By step: the time and value of the latest point."""


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _same(stored: float, value: float) -> bool:
    """A database has the largest number in place of infinity."""
    if math.isnan(value):
        return math.isnan(stored)
    return stored in (value, max(-sys.float_info.max, min(value, sys.float_info.max)))


class Curves:
    def __init__(self, run: RunDir, batches: Batches) -> None:
        self.run, self.batches = run, batches
        self._stored: dict[str, History] = {}

    def _history(self, key: str) -> History:
        points = self.batches.client.get_metric_history(self.batches.run_id, key)
        points = sorted(points, key=lambda each: each.timestamp)
        return {each.step: (each.timestamp, each.value) for each in points}

    def _points(self, record: Record, cursor: Cursor) -> list[Any]:
        """Reading what the store has is far quicker than having it drop a second copy."""
        from mlflow.entities import Metric

        points, metrics, step = [], all_metrics_of(record), record["step"]
        for name, value in metrics.items():
            key, at = legal_name(name, cursor.renamed, metrics), milliseconds(record["time"])
            if cursor.compare:
                if key not in self._stored:
                    self._stored[key] = self._history(key)
                if stored := self._stored[key].get(step):
                    if _same(stored[1], value):
                        continue
                    at = max(at, stored[0] + 1)  # whatever the clocks of two machines say
            points.append(Metric(key, value, at, step))
        return points

    def send(self, cursor: Cursor, ended: bool, sent: Callable[[], object]) -> None:
        """Send what follows the cursor, and move it. `sent` is called after each batch."""
        if cursor.offset and not cursor.last:  # format 1's cannot show a rewrite
            cursor.offset, cursor.compare = 0, True
        if not cursor.offset:
            self._stored.clear()
        tail = Tail(self.run.folder, METRICS, cursor.offset, cursor.last.encode("latin-1"))
        while (records := tail.read(BATCH_BYTES)) or tail.offset != cursor.offset:
            if tail.rewritten:
                tail.rewritten, cursor.compare, cursor.offset = False, True, 0
                self._stored.clear()
            self.batches.log("metrics", [p for each in records for p in self._points(each, cursor)])
            size, cursor.offset = tail.offset - cursor.offset, tail.offset
            cursor.last = tail.last.decode("latin-1")
            sent()
            if not ended and size < BATCH_BYTES // 2:
                return  # a store that is slower than a step would always find one more line

    def conclude(self, cursor: Cursor, steps: int) -> None:
        """Make a finished run's final values the journal's, where lost steps had come further.

        A mean that an earlier end scored, and this one did not, ends as NaN.
        """
        from mlflow.entities import Metric

        if len(self.run.attempts()) == 1:
            return
        last: dict[str, tuple[int, float]] = {}
        for record in sorted(Tail(self.run.folder, METRICS).read(), key=lambda each: each["step"]):
            for name, value in all_metrics_of(record).items():
                if record["step"] == steps or not name.startswith(FINAL[0]):
                    last[cursor.renamed.get(name, name)] = record["step"], value
        points = []
        for key, shown in self.batches.client.get_run(self.batches.run_id).data.metrics.items():
            step, value = last.get(key, (steps, math.nan))
            if (key in last or key.startswith(FINAL[0])) and not _same(shown, value):
                highest, (at, _) = max(self._history(key).items())
                points.append(
                    Metric(key, value, max(at + 1, milliseconds(time.time())), max(step, highest))
                )
        self.batches.log("metrics", points)
