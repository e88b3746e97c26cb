"""Why an attempt has ended or hangs, from the heartbeats of its ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from raytrain.engine.job import STARTUP_S
from raytrain.engine.monitor.failures import NETWORK_REMEDY, STAGE_OF_PHASE
from raytrain.launch.request import RAY_OUT_OF_MEMORY, LaunchResult
from raytrain.runs.attempt import COMMAND_KILLED, Attempt, Heartbeat, Stage, Status


@dataclass(frozen=True)
class RunResult:
    status: Status
    reason: str | None = None
    exit_status: int = 0
    retry: bool = False
    """Whether new workers might do better."""
    hardware: bool = False
    """Whether a GPU failed."""
    short_in: Stage | None = None
    """What ran out of memory, if anything did."""
    killed: bool = False
    """Whether a process was killed for that. Then it was the machine's memory, and not a GPU's."""


def _ranks(ranks: Sequence[int]) -> str:
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _killed(by: str, victims: Sequence[Heartbeat]) -> RunResult:
    """Ray's monitor would kill again, and the kernel may have been short for another program."""
    first = victims[0]
    told = (
        f"{_ranks([each.rank for each in victims])} ran out of memory while {first.phase} near "
        f"step {first.step:,}: killed by {by}."
    )
    stage = STAGE_OF_PHASE[first.phase]
    return RunResult("failed", told, 1, retry=by != "Ray", short_in=stage, killed=True)


def _kernels_victims(dead: Iterable[Heartbeat], now: Mapping[str, int]) -> list[Heartbeat]:
    return [each for each in dead if any(now.get(k, 0) > n for k, n in each.oom_kills.items())]


def owner_killed(attempt: Attempt, oom_kills: Callable[[], Mapping[str, int]]) -> RunResult | None:
    """Return the result of an attempt whose owner was killed for memory, as far as can be told."""
    dead = [each for _, each in sorted(attempt.heartbeats().items()) if not each.outcome]
    if not dead or attempt.state().reason != COMMAND_KILLED:
        return None
    if attempt.killed_for_memory():
        return _killed("Ray", dead)
    victims = _kernels_victims(dead, oom_kills())
    return _killed("the kernel", victims) if victims else None


def classify_exit(
    heartbeats: Mapping[int, Heartbeat],
    ended: LaunchResult | None,
    workers: int,
    oom_kills: Callable[[], Mapping[str, int]] = dict,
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
            return RunResult("failed", each.reason, each.exit_status, short_in=each.short_in)
        if each.outcome == "hardware":
            told = f"On {each.node}: {each.reason}"
            return RunResult("failed", told, 1, retry=True, hardware=True)
    if ended is None:
        return None
    step = max((each.step for each in heartbeats.values()), default=0)
    if ended.error and RAY_OUT_OF_MEMORY.search(ended.error):  # it kills Ray Train's actors too
        victims = [heartbeats.get(rank, Heartbeat(rank, 0)) for rank in range(workers)]
        return replace(_killed("Ray", victims), retry=True)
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
    if by_ray := sorted(r for r, text in ended.deaths.items() if RAY_OUT_OF_MEMORY.search(text)):
        return _killed("Ray", [heartbeats.get(rank, Heartbeat(rank, 0)) for rank in by_ray])
    if not dead:  # no rank is at fault, and what failed on all of them would fail again
        return RunResult("failed", lost[0].reason, 1)
    if victims := _kernels_victims((heartbeats[r] for r in dead if r in heartbeats), oom_kills()):
        return _killed("the kernel", victims)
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
