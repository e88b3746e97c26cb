"""Sending a run's metrics from its journal to MLflow.

MLflow cannot delete a point. Of several at one step it takes the latest as true, and a metric's
final value is that of its highest step. So a correction is a later point. See
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/tracking/sqlalchemy_store.py
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from raytrain.runs.journal import FINAL, METRICS, SYSTEM, Record, Tail, all_metrics_of, points
from raytrain.runs.run import RunDir
from raytrain.tracking.client import RunLogger, legal_name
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


class MetricSender:
    def __init__(self, run: RunDir, logger: RunLogger) -> None:
        self.run, self.logger = run, logger
        self._stored: dict[str, History] = {}

    def _history(self, key: str) -> History:
        history = self.logger.client.get_metric_history(self.logger.run_id, key)
        history = sorted(history, key=lambda each: each.timestamp)
        return {each.step: (each.timestamp, each.value) for each in history}

    def _points(self, record: Record, cursor: Cursor) -> list[Any]:
        """Reading what the store has is far quicker than having it drop a second copy."""
        from mlflow.entities import Metric

        new, metrics, step = [], all_metrics_of(record), record["step"]
        for name, value in metrics.items():
            key, at = legal_name(name, cursor.renamed, metrics), milliseconds(record["time"])
            if cursor.compare:
                if key not in self._stored:
                    self._stored[key] = self._history(key)
                if stored := self._stored[key].get(step):
                    if _same(stored[1], value):
                        continue
                    at = max(at, stored[0] + 1)  # whatever the clocks of two machines say
            new.append(Metric(key, value, at, step))
        return new

    def send(self, cursor: Cursor, ended: bool, sent: Callable[[], object]) -> None:
        """Send what follows the cursor, and move it. `sent` is called after each batch."""
        if cursor.offset and not cursor.last:  # format 1's cannot show a rewrite
            cursor.offset, cursor.compare = 0, True
        if not cursor.offset:
            self._stored.clear()
        for reached in self._batches(METRICS, cursor.offset, cursor.last, cursor, ended):
            cursor.offset, cursor.last = reached
            sent()
        for reached in self._batches(
            SYSTEM, cursor.system_offset, cursor.system_last, cursor, ended
        ):
            cursor.system_offset, cursor.system_last = reached
            sent()

    def _batches(
        self, name: str, offset: int, last: str, cursor: Cursor, ended: bool
    ) -> Iterator[tuple[int, str]]:
        """Send a file from an offset. After each batch, yield the new offset and its last bytes."""
        tail = Tail(self.run.folder, name, offset, last.encode("latin-1"))
        while (records := tail.read(BATCH_BYTES)) or tail.offset != offset:
            if tail.rewritten:
                tail.rewritten, cursor.compare, offset = False, True, 0
                self._stored.clear()
            self.logger.log("metrics", [p for each in records for p in self._points(each, cursor)])
            size, offset = tail.offset - offset, tail.offset
            yield offset, tail.last.decode("latin-1")
            if not ended and size < BATCH_BYTES // 2:
                return  # a store that is slower than a step would always find one more line

    def conclude(self, cursor: Cursor, steps: int) -> None:
        """Make a finished run's final values the journal's, where lost steps had come further.

        A mean that an earlier end scored, and this one did not, ends as NaN.
        """
        from mlflow.entities import Metric

        if len(self.run.attempts()) == 1:
            return
        last = {
            cursor.renamed.get(name, name): (step, value)
            for (step, name), value in sorted(points(self.run.folder).items())
            if step == steps or not name.startswith(FINAL[0])
        }
        corrections = []
        for key, shown in self.logger.client.get_run(self.logger.run_id).data.metrics.items():
            step, value = last.get(key, (steps, math.nan))
            if (key in last or key.startswith(FINAL[0])) and not _same(shown, value):
                highest, (at, _) = max(self._history(key).items())
                at = max(at + 1, milliseconds(time.time()))
                corrections.append(Metric(key, value, at, max(step, highest)))
        self.logger.log("metrics", corrections)
