"""Why an attempt has ended or hangs, from the heartbeats of its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raytrain.engine.job import STARTUP_S
from raytrain.engine.monitor.failures import MEMORY_REMEDY, NETWORK_REMEDY
from raytrain.launch.request import LaunchResult
from raytrain.runs.attempt import Heartbeat, Status


@dataclass(frozen=True)
class RunResult:
    status: Status
    reason: str | None = None
    exit_status: int = 0
    retry: bool = False
    """Whether new workers might do better."""
    hardware: bool = False
    """Whether a GPU failed."""


def _ranks(ranks: Sequence[int]) -> str:
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def classify_exit(
    heartbeats: Mapping[int, Heartbeat], ended: LaunchResult | None, workers: int
) -> RunResult | None:
    """Return the result, or None while it is too early for one."""
    if ended:
        heartbeats = {
            **heartbeats,
            **{each.rank: each for each in ended.heartbeats},
        }
    for each in sorted(heartbeats.values(), key=lambda each: each.rank):
        if each.outcome == "finished" or each.outcome == "stopped":
            return RunResult(each.outcome)
        if each.outcome == "failed":
            return RunResult("failed", each.reason, each.exit_status)
        if each.outcome == "hardware":
            told = f"On {each.node}: {each.reason}"
            return RunResult("failed", told, 1, retry=True, hardware=True)
    if ended is None:
        return None
    step = max((each.step for each in heartbeats.values()), default=0)
    if ended.error:
        return RunResult("failed", f"{ended.error} (near step {step:,}).", 1, retry=True)
    lost = {rank: each for rank, each in heartbeats.items() if each.outcome == "lost"}
    unmet = all(each.phase == "starting" for each in heartbeats.values())
    if lost and unmet and ended.complete and not ended.deaths:
        rank, each = min(lost.items())
        last = (each.reason or "").rpartition("\n")[2]
        told = f"Rank {rank} could not reach the others: {last}\n{NETWORK_REMEDY}"
        return RunResult("failed", told, 1)
    dead = sorted(ended.deaths.keys() - lost.keys() or set(range(workers)) - lost.keys())
    if any("OutOfMemoryError" in text for text in ended.deaths.values()):
        return RunResult("failed", f"{_ranks(dead)} ran out of memory. {MEMORY_REMEDY}", 1)
    if not dead:  # no rank is at fault, and what failed on all of them would fail again
        return RunResult("failed", lost[0].reason, 1)
    return RunResult("failed", f"{_ranks(dead)} died near step {step:,}.", 1, retry=True)


class Watchdog:
    """Names the ranks that hold a run up. It needs nothing from them, nor from gloo or NCCL."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.workers = workers
        self.timeout = timeout
        self._clock = 0.0
        self._moves, self._moved_at = -1, 0.0
        self._beats: dict[int, tuple[int, float]] = {}

    def check(self, heartbeats: Mapping[int, Heartbeat], elapsed: float) -> RunResult | None:
        # A long gap means that this process was itself suspended, perhaps with the workers.
        self._clock += min(elapsed, 1.0)
        for rank, each in heartbeats.items():
            if self._beats.get(rank, (-1, 0.0))[0] != each.beats:
                self._beats[rank] = each.beats, self._clock
        if (moves := sum(each.moves for each in heartbeats.values())) != self._moves:
            self._moves, self._moved_at = moves, self._clock
        starting = len(heartbeats) < self.workers or all(
            p.phase == "starting" for p in heartbeats.values()
        )
        limit = max(self.timeout, STARTUP_S) if starting else self.timeout
        if not self.timeout or self._clock - self._moved_at < limit:
            return None
        everyone = range(self.workers)
        frozen = [r for r in everyone if self._clock - self._beats.get(r, (0, 0.0))[1] > limit / 2]
        busy = [rank for rank in everyone if rank not in heartbeats or not heartbeats[rank].waiting]
        ranks = frozen or busy or list(everyone)
        where = "starting"
        if first := heartbeats.get(ranks[0]):
            where = f"{first.phase} after step {first.step:,} (process {first.pid} on {first.node})"
        return RunResult(
            "failed",
            f"{_ranks(ranks)} hung while {where}: timed out after {limit:g} s without progress. "
            "If the work is only slow, raise train.timeout.",
            1,
        )
