"""The two files that only grow: metrics.jsonl and events.jsonl."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from raytrain.runs.attempt import Attempt
from raytrain.runs.folder import Folder

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
Record: TypeAlias = dict[str, Any]
Level: TypeAlias = Literal["info", "warning", "error"]
PREFIX = {"info": "", "warning": "Warning: ", "error": "Error: "}


def metrics_of(record: Record) -> dict[str, float]:
    return {key: value for key, value in record.items() if "/" in key}


def record_text(record: Record, synthetic: bool, monitor: str = "") -> str | None:
    """Return the line for an event or a point of the journal."""
    if "text" in record:
        return f"{PREFIX[record['level']]}{record['text']}"
    metrics = metrics_of(record)
    if "train/lr" in metrics:  # a step. A search's record of its winner has a loss too
        parts = [f"loss {metrics['train/loss']:.4f}", f"lr {metrics['train/lr']:.2e}"]
        rate = [key for key in metrics if key.startswith("perf/") and key.endswith("_per_s")][-1]
        parts.append(f"{metrics[rate]:,.0f} {rate.removeprefix('perf/').removesuffix('_per_s')}/s")
    else:  # breakdowns, such as val/accuracy/colour, and the rest are for the summary and MLflow
        splits = ("val/", "val_averaged/", "test/")
        keys = [key for key in metrics if key.startswith(splits) and key.count("/") == 1]
        always = ("loss", monitor.removeprefix("val/"))
        shown = [key for n, key in enumerate(keys) if n < 3 or key.partition("/")[2] in always]
        parts = [f"{key} {metrics[key]:.4f}" for key in shown]
        if not parts:
            return None
        parts += ["(synthetic data)"] if synthetic else []
    return "  ".join([f"step {record['step']:,}", *parts])


class Tail:
    """Reads the lines added since the last read. A half-written line waits until it is whole."""

    def __init__(self, folder: Folder, name: str, offset: int = 0) -> None:
        self.folder = folder
        self.name = name
        self.offset = offset

    def read(self, limit: int = -1) -> list[Record]:
        """Return new records, from about `limit` bytes if given. Unreadable lines are left out."""
        data = self.folder.read(self.name, self.offset, limit)
        if len(data) == limit and b"\n" not in data:
            return self.read(limit * 2)
        whole = data[: data.rfind(b"\n") + 1]
        self.offset += len(whole)
        records = []
        for line in whole.splitlines():
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and "time" in record:
                records.append(record)
        return records


def curve(folder: Folder, metric: str) -> dict[int, float]:
    """Return a metric's values by step, in order."""
    records = Tail(folder, METRICS).read()
    return dict(sorted((each["step"], each[metric]) for each in records if metric in each))


class Journal:
    """Writes metrics. The first record of a step wins, because MLflow cannot delete a point."""

    def __init__(self, attempt: Attempt, from_step: int) -> None:
        self.attempt = attempt
        self.recorded = {
            (record["step"], key)
            for record in Tail(attempt.run, METRICS).read()
            if record["step"] >= from_step
            for key in record
        }

    def write(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        new = {
            key: value
            for key, value in metrics.items()
            if math.isfinite(value) and (step, key) not in self.recorded
        }
        if new:
            line = _line({"step": step, "epoch": round(epoch, 4), **new})
            self.attempt.run.append_soon(METRICS, line, self.attempt.check_current)

    def flush(self) -> None:
        """Wait until all that was written can be read."""
        if not self.attempt.run.on_disk:
            self.attempt.run.sync(METRICS)


def note(folder: Folder, text: str, level: Level = "info") -> None:
    """Tell whoever watches the run, now or later."""
    folder.append(EVENTS, _line({"level": level, "text": text}))


def _line(record: Record) -> bytes:
    return json.dumps({**record, "time": round(time.time(), 3)}).encode() + b"\n"


class Feed:
    """Events and metrics together, in order of time."""

    def __init__(self, folder: Folder) -> None:
        self.tails = [Tail(folder, METRICS), Tail(folder, EVENTS)]

    def read(self) -> list[Record]:
        records = [record for tail in self.tails for record in tail.read()]
        return sorted(records, key=lambda record: record["time"])
