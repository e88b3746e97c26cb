"""Storing a task's pictures and tables in the run folder."""

import json
import math
from collections.abc import Mapping

import pyarrow as pa

from raytrain.runs.attempt import Attempt


def write_reports(attempt: Attempt, reports: Mapping[str, bytes | pa.Table]) -> None:
    """Write files as they are, and tables as NAME.table.json in the layout that MLflow shows."""
    attempt.check_current()
    for name, report in reports.items():
        if isinstance(report, bytes):
            attempt.run.write(f"reports/{name}", report)
            continue
        rows = [
            [None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row]
            for row in zip(*report.to_pydict().values(), strict=True)
        ]
        table = {"columns": report.column_names, "data": rows}
        attempt.run.write(f"reports/{name}.table.json", json.dumps(table).encode())
