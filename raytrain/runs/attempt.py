"""A run's attempts: its owner, status, stop request and each rank's heartbeat.

Each start of the workers is a numbered attempt with a folder of its own. Creating the next folder
is the only way to take a run over, and only one process can do it. The run's status is that of
its last attempt.
"""

import os
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import psutil

from raytrain.errors import RaytrainError
from raytrain.storage.local import Folder, to_json

Status: TypeAlias = Literal["queued", "running", "finished", "stopped", "failed"]
Phase: TypeAlias = Literal["starting", "training", "validating", "testing", "saving"]
Stage: TypeAlias = Literal[
    "model", "step", "example", "host", "optimizer", "evaluation", "scoring", "saving"
]
"""What ran out of memory. `example`: a step whose micro-batches have one each. `host`: a step on a
GPU, but in the machine's own memory."""
COMMAND_KILLED = "The command was killed."
BY_COMMAND = "raytrain stop"
PREEMPTION = "a preemption notice"
HEARTBEAT_S = 2.0
SILENCE_S = 60.0
"""An owner on another machine counts as dead after this long without a heartbeat."""


class SupersededError(RaytrainError):
    """A later attempt owns the run, so this one must write nothing more."""


def this_machine() -> str:
    """Name the space in which process ids mean something."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def start_time_of(pid: int) -> str | None:
    """Return a process's start time, which tells it from a later one with its id. None if dead."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if not psutil.LINUX:
            return f"{process.create_time():.2f}"
        # On Linux create_time() moves when the clock is set; ticks since boot do not.
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {ticks}"
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return None


def suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


@dataclass(frozen=True)
class AttemptStatus:
    """The contents of an attempt's status.json. Times are seconds since the epoch."""

    workers: int
    threads: int
    device: str
    started: float
    status: Status = "running"
    reason: str | None = None
    first_step_s: float | None = None
    heartbeat: float = field(default_factory=time.time)
    """The owner's last heartbeat, which for an ended attempt is its end."""
    machine: str = field(default_factory=this_machine)
    pid: int = field(default_factory=os.getpid)
    birth: str | None = field(default_factory=lambda: start_time_of(os.getpid()))
    elastic: Sequence[int] = ()
    """The least and the most workers, if their number may change."""

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def elsewhere(self) -> bool:
        return self.machine != this_machine()

    def owner_alive(self) -> bool:
        if not self.elsewhere:
            return self.birth is not None and start_time_of(self.pid) == self.birth
        return time.time() - self.heartbeat < SILENCE_S


@dataclass
class Heartbeat:
    """Where one rank is. Each rank rewrites its own twice a second, or less often in S3."""

    rank: int
    pid: int
    phase: Phase = "starting"
    step: int = 0
    steps: int = 0
    done: int = 0
    """Batches of the current evaluation that are done, out of `total`."""
    total: int = 0
    beats: int = 0
    """Grows while the process lives."""
    moves: int = 0
    """Grows while the rank makes progress."""
    waiting: bool = False
    """In a collective, so any delay or error is another rank's doing."""
    first_step_at: float | None = None
    outcome: Literal["finished", "stopped", "failed", "lost", "hardware"] | None = None
    """`lost`: this rank lost contact with another. `hardware`: its GPU failed."""
    reason: str | None = None
    exit_status: int = 1
    held: int = 0
    """The pause point at which rank 0 waits, or 0."""
    node: str = field(default_factory=socket.gethostname)
    short_in: Stage | None = None
    """If the rank has failed for lack of memory."""
    oom_kills: dict[str, int] = field(default_factory=dict)
    """Its node's count. If the rank is gone and the count has grown, that is why."""
    depends_on: str | None = None
    """What the model did in this attempt's first step that depends on the micro-batches."""
    system: dict[str, float] = field(default_factory=dict)
    """The latest sample of its node and GPU, with its `time`."""


@dataclass(frozen=True)
class Attempt:
    run: Folder
    number: int

    @property
    def folder(self) -> Folder:
        return self.run / f"attempts/{self.number:04d}"

    def state(self) -> AttemptStatus:
        """Return the state. An attempt whose owner died has failed, whatever its file says."""
        state = self._read()
        if state.ended or state.owner_alive():
            return state
        state = self._read()  # the owner may have ended it just before it left
        if state.ended:
            return state
        state = replace(state, status="failed", reason=COMMAND_KILLED)
        with suppress(OSError):  # a reader may lack the right or the room to write
            self.folder.write("status.json", to_json(asdict(state)))
        return state

    def _read(self) -> AttemptStatus:
        stored = self.folder.read_json("status.json")
        if stored is None:  # a loss of power during a heartbeat
            return AttemptStatus(
                1, 1, "cpu", 0.0, "failed", "Its status was lost.", heartbeat=0.0, pid=0
            )
        return AttemptStatus(**stored)

    def claim(self, state: AttemptStatus) -> bool:
        return self.folder.create({"status.json": to_json(asdict(state))})

    def update(self, state: AttemptStatus, **changes: Any) -> AttemptStatus:
        """Record a heartbeat, with any changes."""
        state = replace(state, heartbeat=time.time(), **changes)
        self.folder.write("status.json", to_json(asdict(state)), durable=state.ended)
        return state

    def next(self) -> "Attempt":
        return Attempt(self.run, self.number + 1)

    def check_current(self) -> None:
        """Call before writing anything outside the attempt's own folder."""
        if self.next().folder.exists():
            raise SupersededError("Another command has taken this run over.")

    def request_stop(self, reason: str) -> None:
        if not self.folder.exists("stop"):
            self.folder.write("stop", reason.encode(), durable=False)

    def stop_reason(self) -> str | None:
        return self.folder.read("stop").decode() or None

    def suspension(self) -> str | None:
        """Say why a running attempt cannot answer, if its processes have been suspended."""
        state = self.state()
        if state.elsewhere:
            if state.ended or time.time() - state.heartbeat <= 5 * HEARTBEAT_S:
                return None
            silent = f"is silent on {state.machine.split()[0]}: it may be suspended, or dead."
            return f"{silent} After {SILENCE_S:.0f} s of that it counts as ended."
        ranks = (e.pid for e in self.heartbeats().values() if e.node == socket.gethostname())
        if pids := " ".join(map(str, filter(suspended, dict.fromkeys([state.pid, *ranks])))):
            return f"is suspended, and can save only once it runs: `fg`, or `kill -CONT {pids}`."
        return None

    def release(self, point: int) -> None:
        """Let workers that wait at this one of the job's pause points continue."""
        self.folder.write(f"released-{point}", b"", durable=False)

    def released(self, point: int) -> bool:
        return self.folder.exists(f"released-{point}")

    def mark_killed_for_memory(self) -> None:
        """For whoever saw the owner die, and knows why."""
        self.folder.write("out-of-memory", b"", durable=False)

    def killed_for_memory(self) -> bool:
        return self.folder.exists("out-of-memory")

    def write_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.folder.write(f"rank-{heartbeat.rank}.json", to_json(asdict(heartbeat)), durable=False)

    def heartbeats(self) -> dict[int, Heartbeat]:
        names = (name for name in self.folder.names() if name.startswith("rank-"))
        with ThreadPoolExecutor(16) as pool:
            stored = list((map if self.run.on_disk else pool.map)(self.folder.read_json, names))
        return {heartbeat["rank"]: Heartbeat(**heartbeat) for heartbeat in stored if heartbeat}
