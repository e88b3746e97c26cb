"""Claims on this machine's GPUs and cores, so that no two commands take the same.

A GPU is claimed by binding a Unix socket in Linux's abstract namespace, under the GPU's UUID. That
holds against every home and user of the machine, and the kernel ends it with the process. A
record in the home says who holds or awaits what. From those, cores are counted and waiters take
turns.
"""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from raytrain.errors import RaytrainError
from raytrain.launch.resources import count
from raytrain.runs import queued
from raytrain.runs.attempt import suspended, this_machine
from raytrain.runs.queued import Process
from raytrain.storage.local import Folder, to_json

SHARE = "RAYTRAIN_SHARE_GPUS"
POLL_S = 0.25


@dataclass(frozen=True)
class Need:
    """So many of these GPUs, or of so many cores."""

    least: int
    most: int
    gpus: Sequence[str] = ()
    cores: int = 0
    multiple: int = 1

    def __str__(self) -> str:
        return count(self.least, "GPU" if self.gpus else "core")


@dataclass(frozen=True)
class Record:
    name: str
    in_queue: bool
    gpus: Sequence[str] = ()
    """Those that it holds, or may take."""
    cores: int = 0
    held: bool = False
    awaits: str = ""
    """In words, with who is in its way."""
    since: float = field(default_factory=time.time)
    process: Process = field(default_factory=lambda: Process.of(os.getpid()))

    def precedes(self, other: "Record") -> bool:
        """Of two that wait for the same, one at a terminal is first, and then the earlier."""
        same = (self.cores and other.cores) or set(self.gpus) & set(other.gpus)
        first = (self.in_queue, self.since) < (other.in_queue, other.since)
        return bool(same) and first and not self.held and not suspended(self.process.pid)


def _folder() -> Folder:
    return queued.host_folder() / "claims"


def records() -> dict[str, Record]:
    """Return those of this home's live commands on this machine, by their files."""
    found, folder = {}, _folder()
    for name in folder.names():
        with suppress(OSError, RaytrainError, TypeError, KeyError):  # half written at a power cut
            stored = folder.read_json(name)
            record = Record(**stored | {"process": Process(**stored["process"])})
            if record.process.alive:
                found[name] = record
            elif record.process.machine == this_machine():
                (folder / name).remove()
    return found


@contextmanager
def _turn() -> Iterator[None]:
    """A home that cannot be written has no records, and its GPUs are claimed all the same."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(queued.lock())
        yield


def _bind(gpu: str, stack: ExitStack) -> bool:
    if sys.platform == "linux":
        held = socket.socket(socket.AF_UNIX)
        try:
            held.bind(f"\0raytrain/gpu/{gpu}")
        except OSError:
            held.close()
            return False
        stack.enter_context(held)
    return True


def _names(holders: Sequence[Record]) -> list[str]:
    in_order = sorted(holders, key=lambda each: each.since)
    return [each.name or f"process {each.process.pid}" for each in in_order]


class Claim:
    def __init__(self, need: Need, queued_as: str | None) -> None:
        self.need, self._file, self._held = need, f"{uuid.uuid4().hex}.json", ExitStack()
        cores = 0 if need.gpus else need.most
        self._record = Record(queued_as or "", queued_as is not None, need.gpus, cores)
        self._held.callback(self._forget)

    def take(self, say: Callable[[str], object], *, share: bool) -> list[int]:
        """Wait for what is needed, and return the places of the GPUs that were taken.

        Only a queued command waits for cores. With `share`, GPUs that are held make up the number.
        """
        while True:
            with _turn():
                others = [each for file, each in records().items() if file != self._file]
                ahead = [each for each in others if each.precedes(self._record)]
                holders = [each for each in others if each.held]
                if self.need.gpus:
                    taken, obstacle = self._take_gpus(holders, [] if share else ahead, share)
                else:
                    taken, obstacle = self._take_cores(holders, ahead)
                awaits = f"Waiting for {self.need}: {obstacle}."
                if taken is not None:
                    gpus = [self.need.gpus[place] for place in taken]
                    self._write(held=True, gpus=gpus, awaits="")
                elif news := awaits != self._record.awaits:
                    self._write(awaits=awaits)
            if taken is not None:
                if obstacle:
                    say(f"This shares {self.need}: {obstacle}.")
                return taken
            if news:
                hint = f" {SHARE}=1 would share {'it' if self.need.least == 1 else 'them'}."
                say(awaits if self._record.in_queue else awaits + hint)
            time.sleep(POLL_S)

    def _take_cores(
        self, holders: list[Record], ahead: list[Record]
    ) -> tuple[list[int] | None, str]:
        holders = [each for each in holders if each.cores]
        used = sum(each.cores for each in holders)
        fits = used + self.need.most <= self.need.cores
        told = f"{min(used, self.need.cores)} of {self.need.cores} in use by "
        told += ", ".join(_names(holders))
        if not self._record.in_queue:
            return [], told if not fits and any(each.in_queue for each in holders) else ""
        if not fits:
            return None, told
        return (None, f"{_names(ahead)[0]} comes first") if ahead else ([], "")

    def _take_gpus(
        self, holders: list[Record], ahead: list[Record], share: bool
    ) -> tuple[list[int] | None, str]:
        need, reserved = self.need, {gpu for each in ahead for gpu in each.gpus}
        free, busy, taken = dict[int, ExitStack](), list[int](), None
        with ExitStack() as stack:
            for place, gpu in enumerate(need.gpus):
                if len(free) == need.most:
                    break
                if not _bind(gpu, bound := stack.enter_context(ExitStack())):
                    busy.append(place)
                elif gpu not in reserved:
                    free[place] = bound
            if len(free) >= need.least or share:
                enough = max(need.least, len(free) - len(free) % need.multiple)
                taken = sorted([*free, *busy][:enough])
                for place in set(taken) & set(free):
                    self._held.enter_context(free[place].pop_all())
        if len(free) >= need.least:
            return taken, ""
        if len(need.gpus) - len(busy) >= need.least:
            return taken, f"{_names(ahead)[0]} comes first"
        in_use = {need.gpus[place] for place in busy}
        known = [each for each in holders if in_use & set(each.gpus)]
        strangers = in_use - {gpu for each in known for gpu in each.gpus}
        names = _names(known) + ["a command of another RAYTRAIN_HOME"] * bool(strangers)
        return taken, f"{len(in_use)} of {len(need.gpus)} in use by {', '.join(names)}"

    def rename(self, name: str) -> None:
        self._write(name=name)

    def _write(self, **changes: object) -> None:
        self._record = replace(self._record, **changes)  # type: ignore[arg-type]
        with suppress(OSError):
            _folder().ensure()
            _folder().write(self._file, to_json(asdict(self._record)), durable=False)

    def _forget(self) -> None:
        with suppress(OSError):
            (_folder() / self._file).remove()

    def release(self) -> None:
        self._held.close()
