"""Logging to the run folder: metrics, notes for the user, and the task's reports."""

import json
import math
from collections.abc import Mapping

import pyarrow as pa

from raytrain.runs import terms
from raytrain.runs.attempt import Attempt
from raytrain.runs.journal import Journal, Level, note


class RunLogger:
    """Any rank may call it. Only rank 0's is enabled, and writes."""

    def __init__(self, attempt: Attempt, steps_per_epoch: int, *, enabled: bool) -> None:
        self.attempt, self.steps_per_epoch, self.enabled = attempt, steps_per_epoch, enabled
        self.journal: Journal | None = None

    def open(self, step: int) -> None:
        """Begin to log metrics, after the step that the run resumes from."""
        self.journal = Journal(self.attempt, step) if self.enabled else None

    def log(self, step: int, metrics: Mapping[str, float], *, again: bool = False) -> None:
        """With `again`, these replace what an earlier step has."""
        if self.journal:
            write = self.journal.restate if again else self.journal.write
            write(step, step / self.steps_per_epoch, metrics)

    def flush(self) -> None:
        if self.journal:
            self.journal.flush()

    def note(self, text: str | None, level: Level = "info", **facts: object) -> None:
        if text and self.enabled:
            self.attempt.check_current()
            note(self.attempt.run, text, level, **facts)

    def warn(self, text: str | None) -> None:
        self.note(text, "warning")

    def keep(self, found: terms.UnitTerms | None) -> None:
        if found:
            self.attempt.check_current()
            self.attempt.run.write(terms.FILE, found.to_bytes())

    def report(self, name: str, report: bytes | pa.Table) -> None:
        """Write a file as it is, or a table as NAME.table.json in the layout that MLflow shows."""
        if not isinstance(report, bytes):
            rows = [
                [None if isinstance(x, float) and not math.isfinite(x) else x for x in row]
                for row in zip(*report.to_pydict().values(), strict=True)
            ]
            table = {"columns": report.column_names, "data": rows}
            name, report = f"{name}.table.json", json.dumps(table).encode()
        self.attempt.check_current()
        self.attempt.run.write(f"reports/{name}", report)
