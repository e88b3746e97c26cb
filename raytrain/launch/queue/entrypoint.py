"""A queued run's Ray job: `-m …entrypoint NAME ID`. It starts the command, and lasts as long.

The command is no descendant of Ray, which kills a job's processes when its own die:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/modules/job/job_supervisor.py
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.runs import queued
from raytrain.runs.queued import OUTPUT, PRIVATE, Ending, Entry, Process

SUBMITTER = "submitter.json"


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _processors() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@dataclass(frozen=True)
class Submitter:
    """What the command gets back from the process that queued it."""

    module: str
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    cwd: str = field(default_factory=lambda: str(Path.cwd()))
    umask: int = field(default_factory=_umask)
    processors: Sequence[int] = field(default_factory=_processors)


def _spawn(entry: Entry) -> None:
    submitter = Submitter(**json.loads((entry.folder / PRIVATE).read(SUBMITTER)))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks some
    if submitter.processors:
        with suppress(OSError):  # they may be another cgroup's
            os.sched_setaffinity(0, submitter.processors)
    with entry.folder.place(OUTPUT).open("ab") as output:
        command = subprocess.Popen(
            [submitter.python, "-P", "-u", "-m", submitter.module, entry.run],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=submitter.environment,
            cwd=submitter.cwd,
            umask=submitter.umask,
            start_new_session=True,
        )
    entry.record_owner(Process.of(command.pid))


def _start(entry: Entry) -> None:
    """Through a child that ends at once, and so leaves the command an orphan."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        _spawn(entry)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        entry.end(Ending("failed", f"Its command could not start: {error.strerror}{where}."))
    finally:
        os._exit(0)


def main(name: str, entry_id: str) -> None:
    with queued.lock():
        # Ray cannot stop a job that is pending, so one whose entry has ended still comes here.
        if not ((entry := queued.named(name)) and entry.id == entry_id and entry.waiting):
            return
        if not entry.owner():
            _start(entry)
        owner = entry.owner()
    if owner:
        owner.wait()
    with queued.lock():
        last = entry.folder.read(OUTPUT)[-1000:].decode(errors="replace").strip()
        told = f" The end of its output:\n{last}" if last else ""
        entry.end(Ending("failed", f"Its command was killed before the run began.{told}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
