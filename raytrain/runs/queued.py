"""The runs that wait in a home's queue, and so have no run folder yet.

Each has an entry in RAYTRAIN_HOME/queue/runs, from `--detach` until its run begins. Ray forgets
its jobs when it ends, so the entries are the record. One whose run never began stays, with the
reason, until it is cleaned.
"""

import os
import socket
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from filelock import FileLock

from raytrain.errors import RaytrainError, UsageError
from raytrain.runs.attempt import start_time_of, this_machine
from raytrain.storage.local import Folder, to_json, write_files
from raytrain.storage.paths import home

PRIVATE = "private"
"""An entry's folder for the command and its environment, which may hold keys."""
OUTPUT = "output.log"


def this_host() -> str:
    """Name this user on this machine. A home may be shared, and each of them has its own queue."""
    return f"{socket.gethostname()}-{os.getuid()}"


def host_folder() -> Folder:
    return Folder(home() / "queue/hosts" / this_host())


def lock() -> FileLock:
    """Held, briefly, by whoever changes an entry or a claim, or starts or ends the queue."""
    (folder := home() / "queue").mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".lock")


@dataclass(frozen=True)
class Process:
    pid: int
    birth: str | None
    machine: str

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, start_time_of(pid), this_machine())

    @property
    def alive(self) -> bool:
        """False for a process on another machine."""
        here = self.machine == this_machine()
        return here and self.birth is not None and start_time_of(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> None:
        while self.alive:
            time.sleep(0.1)


@dataclass(frozen=True)
class Ending:
    status: Literal["stopped", "failed"]
    reason: str


@dataclass(frozen=True)
class Entry:
    run: str
    task: str
    storage: str
    resumes: bool
    """Whether the run exists already."""
    workers: int
    wants: str
    """What it waits for, in words."""
    pool: str
    """Names the cores or the GPUs that it may use."""
    share: float
    """How much of that pool it needs."""
    experiment: str
    tags: Mapping[str, str]
    settings: Mapping[str, Any]
    created: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    host: str = field(default_factory=this_host)

    @property
    def folder(self) -> Folder:
        return _entries() / self.run

    def add(self, private: Mapping[str, bytes]) -> None:
        """Call with the lock. It takes the place of an entry that has ended."""
        check_free(self.run)
        self.folder.remove()
        with self.folder.staged() as directory:
            (directory / PRIVATE).mkdir(mode=0o700)
            write_files(directory / PRIVATE, private)
            write_files(directory, {"entry.json": to_json(asdict(self)), OUTPUT: b""})

    @property
    def present(self) -> bool:
        """False once its run has begun. Another entry may have its name by then."""
        return (found := named(self.run)) is not None and found.id == self.id

    @property
    def waiting(self) -> bool:
        return not self.ending() and self.present

    def ending(self) -> Ending | None:
        stored = self.folder.read_json("ending.json")
        return Ending(**stored) if stored else None

    def end(self, ending: Ending) -> None:
        """Call with the lock. Only the first ending counts."""
        if self.waiting:
            self.folder.write("ending.json", to_json(asdict(ending)))
            (self.folder / PRIVATE).remove()

    def remove(self) -> None:
        """Call with the lock."""
        if self.present:
            self.folder.remove()

    def owner(self) -> Process | None:
        """Return the command that has been started for it, if that lives."""
        stored = self.folder.read_json("owner.json")
        return owner if stored and (owner := Process(**stored)).alive else None

    def record_owner(self, owner: Process) -> None:
        self.folder.write("owner.json", to_json(asdict(owner)))


def _entries() -> Folder:
    return Folder(home() / "queue/runs")


def named(name: str) -> Entry | None:
    stored = _entries().read_json(f"{name}/entry.json")
    try:
        return Entry(**stored) if stored else None
    except TypeError as error:
        raise RaytrainError(f"{_entries().path / name} is damaged: {error}.") from None


def names() -> list[str]:
    return _entries().names()


def entries() -> tuple[list[Entry], list[str]]:
    """Return the entries, oldest first, and why any other does not open."""
    found, problems = [], []
    for name in names():
        try:
            found.append(named(name))
        except (RaytrainError, OSError) as error:
            problems.append(str(error))
    return sorted(filter(None, found), key=lambda entry: entry.created), problems


def check_free(name: str) -> None:
    """Refuse the name of a run that waits, unless this process is that run's command."""
    if (entry := named(name)) and entry.waiting and entry.owner() != Process.of(os.getpid()):
        other = "" if entry.resumes else "Choose another --name, or "
        raise UsageError(
            f"A run named {name} is in the queue. {other}`raytrain stop {name}` takes it out."
        )
