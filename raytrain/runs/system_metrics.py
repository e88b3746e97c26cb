"""Writing system.jsonl from the samples in the ranks' heartbeats.

A record's step is the second of the run's life in which it was written. So a resumed run repeats
no step, not even one whose line a loss of power took after it was sent to MLflow.
"""

import json
import re
import time
from collections.abc import Mapping

from raytrain.runs.attempt import Attempt, Heartbeat
from raytrain.runs.journal import SYSTEM, parse

GPU = "gpu_"
"""Starts the names in a sample that describe the rank's GPU, and not its node."""
WAIT_S = 60.0
"""How long a sample waits for those of the other ranks, so that all share one record."""


def _named(heartbeats: Mapping[int, Heartbeat], ranks: set[int]) -> dict[str, float]:
    """Name these ranks' samples. A node's GPUs count from 0, in the order of their workers."""
    nodes: dict[str, list[int]] = {}
    for rank in sorted(heartbeats):
        nodes.setdefault(heartbeats[rank].node, []).append(rank)
    metrics: dict[str, float] = {}
    for node, members in nodes.items():
        label = re.sub(r"[^\w.-]+", "-", node).strip("-.")
        prefix = f"system/{label}/" if len(nodes) > 1 else "system/"
        for index, rank in enumerate(members):
            for name, value in heartbeats[rank].system.items() if rank in ranks else ():
                if name != "time":
                    metrics.setdefault(prefix + name.replace(GPU, f"{GPU}{index}_"), value)
    return metrics


class SystemRecorder:
    """For an attempt's owner."""

    def __init__(self, attempt: Attempt, created: float, workers: int) -> None:
        self.attempt, self.created, self.workers = attempt, created, workers
        self._seen: dict[int, float] = {}
        self._step: int | None = None
        self._waiting_since: float | None = None

    def _last_step(self) -> int:
        if self._step is None:
            lines = self.attempt.run.read(SYSTEM).splitlines() if self.attempt.number > 1 else []
            self._step = next(filter(None, map(parse, reversed(lines))), {"step": -1})["step"]
        return self._step

    def record(self, heartbeats: Mapping[int, Heartbeat], *, last: bool = False) -> None:
        """Call it at each poll, and with `last` when the workers have ended."""
        taken = {rank: each.system["time"] for rank, each in heartbeats.items() if each.system}
        fresh = {rank for rank, at in taken.items() if at != self._seen.get(rank)}
        if not fresh or len(heartbeats) < self.workers:  # the names depend on all ranks' nodes
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        due = last or len(fresh) == self.workers or time.monotonic() - self._waiting_since > WAIT_S
        if not due:
            return
        now = time.time()
        step = max(int(now - self.created), self._last_step() + 1)
        record = {"step": step, **_named(heartbeats, fresh), "time": round(now, 3)}
        self._seen, self._waiting_since, self._step = taken, None, step
        self.attempt.check_current()
        self.attempt.run.append(SYSTEM, json.dumps(record).encode() + b"\n")
