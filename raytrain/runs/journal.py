"""The journal: writing and following a run's metrics.jsonl and events.jsonl."""

import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from raytrain.runs.attempt import Attempt
from raytrain.storage.local import Folder

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
SYSTEM = "system.jsonl"
Record: TypeAlias = dict[str, Any]
Level: TypeAlias = Literal["info", "warning", "error"]
PREFIX = {"info": "", "warning": "Warning: ", "error": "Error: "}
NOT_FINITE = "not_finite"
"""Holds a record's metrics that JSON has no number for, as "nan", "inf" or "-inf"."""
FINAL = ("val_averaged/", "test/")
"""Scores of the weights that a run ends with."""
SCORES = ("val/", *FINAL)
ROUNDING = 1e-4


def metrics_of(record: Record) -> dict[str, float]:
    """Return the finite metrics."""
    return {key: value for key, value in record.items() if "/" in key}


def all_metrics_of(record: Record) -> dict[str, float]:
    return metrics_of(record) | {key: float(x) for key, x in record.get(NOT_FINITE, {}).items()}


def by_finiteness(metrics: Mapping[str, float]) -> tuple[dict[str, float], dict[str, str]]:
    """Return the finite metrics, and the others as text."""
    finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
    return finite, {key: str(float(value)) for key, value in metrics.items() if key not in finite}


def not_finite_text(not_finite: Mapping[str, str]) -> str:
    return ", ".join(f"{k} is {text}" for k, text in not_finite.items()) + ", which is not finite."


def record_text(record: Record, synthetic: bool, monitor: str = "") -> str | None:
    """Return the line for an event or a point of the journal."""
    if "text" in record:
        return f"{PREFIX[record['level']]}{record['text']}"
    metrics = all_metrics_of(record)
    if "train/lr" in metrics:  # a step. A search's record of its winner has a loss too
        parts = [f"loss {metrics['train/loss']:.4f}", f"lr {metrics['train/lr']:.2e}"]
        rate = [key for key in metrics if key.startswith("perf/") and key.endswith("_per_s")][-1]
        parts.append(f"{metrics[rate]:,.0f} {rate.removeprefix('perf/').removesuffix('_per_s')}/s")
    else:  # breakdowns, such as val/accuracy/colour, and the rest are for the summary and MLflow
        keys = [key for key in metrics if key.startswith(SCORES) and key.count("/") == 1]
        always = ("loss", monitor.removeprefix("val/"))
        shown = [key for n, key in enumerate(keys) if n < 3 or key.partition("/")[2] in always]
        parts = [f"{key} {metrics[key]:.4f}" for key in shown]
        if not parts:
            return None
        parts += ["(synthetic data)"] if synthetic else []
    return "  ".join([f"step {record['step']:,}", *parts])


class Tail:
    """Reads the lines added since the last read. A half-written line waits until it ends."""

    def __init__(self, folder: Folder, name: str, offset: int = 0, last: bytes = b"") -> None:
        self.folder = folder
        self.name = name
        self.offset = offset
        self.last = last
        """The bytes just before the offset. They end with a time, and so show a rewrite."""
        self.rewritten = False
        """Whether a read has found the file rewritten, and so began at its start again."""

    def read(self, limit: int = -1) -> list[Record]:
        """Return new records, from about `limit` bytes if given. Unreadable lines are left out."""
        known = len(self.last)
        data = self.folder.read(self.name, self.offset - known, limit + known * (limit >= 0))
        if not data.startswith(self.last):
            self.offset, self.last, self.rewritten = 0, b"", True
            return self.read(limit)
        if len(data := data[known:]) == limit and b"\n" not in data:
            return self.read(limit * 2)
        lines = data[: data.rfind(b"\n") + 1]
        self.offset += len(lines)
        self.last = lines[-64:] or self.last
        return list(filter(None, map(parse, lines.splitlines())))


def parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and "time" in record else None


def points(folder: Folder) -> dict[tuple[int, str], float]:
    """Return every value, finite or not, by step and metric."""
    records = Tail(folder, METRICS).read()
    return {(each["step"], k): x for each in records for k, x in all_metrics_of(each).items()}


def curve(folder: Folder, metric: str) -> dict[int, float]:
    """Return a metric's values by step, in order."""
    records = Tail(folder, METRICS).read()
    return dict(sorted((each["step"], each[metric]) for each in records if metric in each))


def lines_through(folder: Folder, step: int) -> bytes:
    """Return the journal up to a step, without the scores that a run ends with."""
    lines = []
    for record in Tail(folder, METRICS).read():
        kept = {k: x for k, x in all_metrics_of(record).items() if not k.startswith(FINAL)}
        if kept and record["step"] <= step:
            lines.append(_metrics_line(record["step"], record["epoch"], kept, record["time"]))
    return b"".join(lines)


def _agree(key: str, recorded: float, new: float) -> bool:
    """Scores must be equal. Other curves may differ by rounding, and speeds by any amount."""
    if key.startswith("perf/") or repr(recorded) == repr(float(new)):
        return True
    return not key.startswith(SCORES) and math.isclose(recorded, new, rel_tol=ROUNDING)


class Journal:
    """Writes metrics, one value for each step and name.

    After a crash, the steps since the checkpoint are repeated. Their records are kept for as long
    as the new values agree, so that MLflow, which cannot delete a point, has no second one. At the
    first difference, all that was not repeated describes weights that are gone, and is removed.
    """

    def __init__(self, attempt: Attempt, from_step: int) -> None:
        self.attempt, self.from_step = attempt, from_step
        self.recorded = {at: x for at, x in points(attempt.run).items() if at[0] >= from_step}
        """What earlier attempts wrote from that step on, and this one has not confirmed."""
        self._warned: set[str] = set()

    def write(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        old = {key: self.recorded[step, key] for key in metrics if (step, key) in self.recorded}
        if not all(_agree(key, value, metrics[key]) for key, value in old.items()):
            self._remove(lambda at, key: at > self.from_step or (at == step and key in old))
            old = {}
        for key in old:
            del self.recorded[step, key]
        if new := {key: value for key, value in metrics.items() if key not in old}:
            line = _metrics_line(step, round(epoch, 4), new)
            self.attempt.run.append_soon(METRICS, line, self.attempt.check_current)
        _, not_finite = by_finiteness(new)
        if first := {key: text for key, text in not_finite.items() if key not in self._warned}:
            self._warned |= first.keys()
            note(self.attempt.run, f"At step {step:,}: {not_finite_text(first)}", "warning")

    def restate(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        """Replace the validation of an earlier step."""
        self.flush()
        stored = points(self.attempt.run).items()
        old = {key: x for (at, key), x in stored if at == step and key.startswith("val/")}
        self.recorded |= {(step, key): value for key, value in old.items()}
        if old.keys() != metrics.keys() or not all(_agree(k, old[k], metrics[k]) for k in old):
            self._remove(lambda at, key: at == step and key in old)
        self.write(step, epoch, metrics)

    def conclude(self, step: int, kinds: tuple[str, ...]) -> None:
        """At a run's end, remove what earlier attempts wrote after it, or at it of these kinds."""
        self._remove(lambda at, key: at > step or (at == step and key.startswith(kinds)))

    def _remove(self, stale: Callable[[int, str], bool]) -> None:
        if not (gone := {point for point in self.recorded if stale(*point)}):
            return
        self.flush()
        lines = []
        for record in Tail(self.attempt.run, METRICS).read():
            step, metrics = record["step"], all_metrics_of(record)
            if kept := {key: value for key, value in metrics.items() if (step, key) not in gone}:
                lines.append(_metrics_line(step, record["epoch"], kept, record["time"]))
        self.attempt.check_current()
        self.attempt.run.rewrite(METRICS, b"".join(lines))
        self.recorded = {point: x for point, x in self.recorded.items() if point not in gone}

    def flush(self) -> None:
        """Wait until all that was written can be read."""
        if not self.attempt.run.on_disk:
            self.attempt.run.sync(METRICS)


def note(folder: Folder, text: str, level: Level = "info", **facts: object) -> None:
    """Tell whoever watches the run, now or later. The `facts` are for programs."""
    folder.append(EVENTS, _line({"level": level, "text": text, **facts}))


def memory_changes(folder: Folder) -> list[Record]:
    """Return each `setting` that the run changed `from` and `to` a value, and after what `step`."""
    events = Tail(folder, EVENTS).read()
    return [each["out_of_memory"] for each in events if "out_of_memory" in each]


def _metrics_line(
    step: int, epoch: float, metrics: Mapping[str, float], at: float | None = None
) -> bytes:
    finite, not_finite = by_finiteness(metrics)
    record = {"step": step, "epoch": epoch, **finite}
    return _line({**record, NOT_FINITE: not_finite} if not_finite else record, at)


def _line(record: Record, at: float | None = None) -> bytes:
    return json.dumps({**record, "time": at or round(time.time(), 3)}).encode() + b"\n"


class Feed:
    """Events and metrics together, in order of time."""

    def __init__(self, folder: Folder) -> None:
        self.tails = [Tail(folder, METRICS), Tail(folder, EVENTS)]
        self._latest = 0.0

    def read(self) -> list[Record]:
        metrics, events = (tail.read() for tail in self.tails)
        if self.tails[0].rewritten:
            metrics = [each for each in metrics if each["time"] > self._latest]
            self.tails[0].rewritten = False
        self._latest = max([self._latest, *(each["time"] for each in metrics)])
        return sorted([*metrics, *events], key=lambda record: record["time"])
