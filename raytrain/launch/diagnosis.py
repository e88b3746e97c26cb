"""Why an attempt ended, from the pulses of its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raytrain.engine.failures import MEMORY_REMEDY, NETWORK_REMEDY
from raytrain.engine.job import STARTUP_S
from raytrain.launch.crew import Ending
from raytrain.runs.attempt import Pulse, Status


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str | None = None
    exit_status: int = 0
    retry: bool = False
    """Whether new workers might do better."""
    hardware: bool = False
    """Whether a GPU failed."""


def _ranks(ranks: Sequence[int]) -> str:
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def judge(pulses: Mapping[int, Pulse], ending: Ending | None, workers: int) -> Verdict | None:
    """Return the verdict, or None while it is too early for one."""
    if ending:
        pulses = {**pulses, **{pulse.rank: pulse for pulse in ending.pulses}}
    for pulse in sorted(pulses.values(), key=lambda pulse: pulse.rank):
        if pulse.outcome == "finished" or pulse.outcome == "stopped":
            return Verdict(pulse.outcome)
        if pulse.outcome == "failed":
            return Verdict("failed", pulse.reason, pulse.exit_status)
        if pulse.outcome == "hardware":
            told = f"On {pulse.node}: {pulse.reason}"
            return Verdict("failed", told, 1, retry=True, hardware=True)
    if ending is None:
        return None
    step = max((pulse.step for pulse in pulses.values()), default=0)
    if ending.error:
        return Verdict("failed", f"{ending.error} (near step {step:,}).", 1, retry=True)
    lost = {rank: pulse for rank, pulse in pulses.items() if pulse.outcome == "lost"}
    unmet = all(pulse.phase == "starting" for pulse in pulses.values())
    if lost and unmet and ending.complete and not ending.deaths:
        rank, pulse = min(lost.items())
        last = (pulse.reason or "").rpartition("\n")[2]
        told = f"Rank {rank} could not reach the others: {last}\n{NETWORK_REMEDY}"
        return Verdict("failed", told, 1)
    dead = sorted(ending.deaths.keys() - lost.keys() or set(range(workers)) - lost.keys())
    if any("OutOfMemoryError" in text for text in ending.deaths.values()):
        return Verdict("failed", f"{_ranks(dead)} ran out of memory. {MEMORY_REMEDY}", 1)
    if not dead:  # no rank is at fault, and what failed on all of them would fail again
        return Verdict("failed", lost[0].reason, 1)
    return Verdict("failed", f"{_ranks(dead)} died near step {step:,}.", 1, retry=True)


class Watchdog:
    """Names the ranks that hold a run up. It needs nothing from them, nor from gloo or NCCL."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.workers = workers
        self.timeout = timeout
        self._clock = 0.0
        self._moves, self._moved_at = -1, 0.0
        self._beats: dict[int, tuple[int, float]] = {}

    def check(self, pulses: Mapping[int, Pulse], elapsed: float) -> Verdict | None:
        # A long gap means that this process was itself suspended, perhaps with the workers.
        self._clock += min(elapsed, 1.0)
        for rank, pulse in pulses.items():
            if self._beats.get(rank, (-1, 0.0))[0] != pulse.beats:
                self._beats[rank] = pulse.beats, self._clock
        if (moves := sum(pulse.moves for pulse in pulses.values())) != self._moves:
            self._moves, self._moved_at = moves, self._clock
        starting = len(pulses) < self.workers or all(p.phase == "starting" for p in pulses.values())
        limit = max(self.timeout, STARTUP_S) if starting else self.timeout
        if not self.timeout or self._clock - self._moved_at < limit:
            return None
        everyone = range(self.workers)
        frozen = [r for r in everyone if self._clock - self._beats.get(r, (0, 0.0))[1] > limit / 2]
        busy = [rank for rank in everyone if rank not in pulses or not pulses[rank].waiting]
        ranks = frozen or busy or list(everyone)
        where = "starting"
        if first := pulses.get(ranks[0]):
            where = f"{first.phase} after step {first.step:,} (process {first.pid} on {first.node})"
        return Verdict(
            "failed",
            f"{_ranks(ranks)} hung while {where}: timed out after {limit:g} s without progress. "
            "If the work is only slow, raise train.timeout.",
            1,
        )
