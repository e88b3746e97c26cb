"""What a launcher is asked to run, and what it reports back. Neither needs torch or Ray."""

import os
import pkgutil
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain.errors import RaytrainError
from raytrain.runs.attempt import Attempt, Heartbeat

# https://github.com/ray-project/ray/blob/ray-2.61.0/src/ray/raylet/node_manager.cc
RAY_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|running low on memory")
"""In what Ray says of a process that its memory monitor has killed."""


class RayError(RaytrainError):
    """A call on the Ray host has failed, or the host has ended."""


@dataclass(frozen=True)
class Call:
    """A function, as `module:name`, with arguments that can be pickled."""

    function: str
    arguments: tuple[Any, ...] = ()

    def __call__(self, *more: Any) -> Any:
        return pkgutil.resolve_name(self.function)(*self.arguments, *more)


@dataclass(frozen=True)
class LaunchRequest:
    call: Call
    """Every rank makes it, with its `RankInfo` as the last argument."""
    workers: int
    threads: int
    device: str
    attempt: Attempt | None = None
    """If the ranks work on a run. Their output goes there, and so does a request to stop."""
    repeatable: bool = False
    """Whether another request may follow if a rank runs out of memory."""
    on_host: bool = False
    """On Ray: the host makes the call once, with this request, and that starts the workers."""
    spread: bool = False
    """On Ray: use as many nodes as possible, and not as few."""
    on_cluster: bool = False
    cpus: float = 0.001
    """What a worker asks Ray for. On one machine the threads already fit, so next to none."""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """Ray's label selector of the nodes that may be used."""
    imports: Sequence[str] = ()
    """On Ray: modules that every worker will import, so that the fork server can do it for them."""
    fork_server: str = ""
    """On a cluster: the name of the command's fork server on each node. Empty if it has none."""
    scratch: Path = field(default_factory=Path)
    """The Ray host's own folder, which it fills in."""
    home: str = field(default_factory=lambda: os.path.expanduser("~"))
    """The user's, as is `cwd`. Ray's processes have their own."""
    cwd: Path = field(default_factory=Path.cwd)

    def bundle(self) -> dict[str, float]:
        """Return the Ray resources of one worker."""
        wanted = {"CPU": self.cpus, "GPU": int(self.device == "cuda")}
        return {name: amount for name, amount in wanted.items() if amount}


@dataclass(frozen=True)
class LaunchResult:
    """What a launcher knows when its workers have gone."""

    heartbeats: list[Heartbeat] = field(default_factory=list)
    """The ranks' last, which on a full disk may not have reached the run folder."""
    deaths: dict[int, str] = field(default_factory=dict)
    """Ranks that died without a report, with what the launcher saw."""
    error: str | None = None
    """A failure of the launcher itself."""
    value: Any = None
    """What rank 0 returned, if that is no heartbeat."""
    complete: bool = False
    """Whether the launcher sees every rank, so that `deaths` would name any that died."""
    no_room: bool = False
    """Whether another job took the resources before the workers could start."""

    @property
    def failed(self) -> bool:
        return any(each.outcome not in ("finished", "stopped") for each in self.heartbeats)

    @property
    def recoverable(self) -> bool:
        """Whether a rank only lacked memory, or lost another that may have."""
        return any(each.short_in or each.outcome == "lost" for each in self.heartbeats)


def run_rank(rank: int, call: Callable[[], Any]) -> LaunchResult:
    """Make one rank's call. An error becomes a failed heartbeat, or it would pass for a death."""
    try:
        value = call()
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        from raytrain.engine.devices import note_fault

        note_fault(error)
        reason, status = f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}", 1
        if isinstance(error, RaytrainError):
            reason, status = str(error), error.exit_status
        value = Heartbeat(rank, os.getpid(), outcome="failed", reason=reason, exit_status=status)
    return LaunchResult([value]) if isinstance(value, Heartbeat) else LaunchResult(value=value)
