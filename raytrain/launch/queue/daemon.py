"""The queue's daemon: it keeps a Ray head while runs wait, and submits a job for each entry.

Ray holds a job back until its share of a pool is free. A pool is the cores, or the GPUs that a
submitter could see. Each is a custom resource, since submitters differ in what they see.
"""

import math
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import asdict
from json import dumps
from pathlib import Path

from raytrain.errors import RaytrainError, UsageError
from raytrain.launch.cluster import nodes
from raytrain.launch.cluster.jobs import OVER, Jobs
from raytrain.launch.ray.env import QUEUE_SETTINGS, UNWATCHED, direct_to_loopback
from raytrain.runs import queued
from raytrain.runs.queued import Ending, Entry, Process
from raytrain.storage.local import to_json
from raytrain.storage.paths import STORAGE, home
from raytrain.system.subprocess import python_path

IDLE = "RAYTRAIN_QUEUE_IDLE_S"
IDLE_S = 30.0
POLL_S = 0.5
POOLS = 64
TRIES = 3
"""To start Ray, and to have it start an entry's command."""
RECORD, LOG = "daemon.json", "daemon.log"


def idle_seconds() -> float:
    try:
        seconds = float(os.environ.get(IDLE) or IDLE_S)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UsageError(f"{IDLE}={os.environ[IDLE]}: expected a number of seconds.")
    return seconds


def log_file() -> Path:
    return queued.host_folder().path / LOG


def running() -> Process | None:
    stored = queued.host_folder().read_json(RECORD)
    return daemon if stored and (daemon := Process(**stored)).alive else None


def waiting() -> list[Entry]:
    """Return the entries that this machine's queue has yet to begin."""
    own = (entry for entry in queued.entries()[0] if entry.host == queued.this_host())
    return [entry for entry in own if not entry.ending()]


def start() -> None:
    """Start the daemon, unless it runs. Call with the lock. It does not wait for Ray."""
    if running():
        return
    (folder := queued.host_folder()).ensure()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    environment |= {"RAYTRAIN_HOME": str(home()), "PYTHONPATH": python_path(environment)}
    with log_file().open("wb") as log:
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            cwd=folder.path,
            start_new_session=True,
        )
    folder.write(RECORD, to_json(asdict(Process.of(daemon.pid))))
    daemon.returncode = 0  # it is meant to outlive this process, of which Python would warn


def stop() -> bool:
    """End the daemon and its Ray. Runs that have begun go on, and the others wait again."""
    if daemon := running():
        daemon.signal(signal.SIGTERM)
        daemon.wait()
    for owner in filter(None, map(Entry.owner, waiting())):
        owner.signal(signal.SIGTERM)
        owner.wait()
    return daemon is not None


class _Head:
    """One Ray, from its start until it is idle, is told to end, or dies."""

    def __init__(self) -> None:
        self._pools: dict[str, str] = {}
        self._submitted: dict[str, str] = {}
        """The Ray job of each entry, by its id."""
        self._tries = Counter[str]()
        for left in nodes.own_nodes(queued.this_host()):  # by a daemon that was killed
            left.stop()
        pools = dumps({f"pool-{number}": 1 for number in range(POOLS)})
        options = ["--num-cpus=0", "--num-gpus=0", f"--resources={pools}"]
        self.node = nodes.start_for_queue(queued.this_host(), options, UNWATCHED | QUEUE_SETTINGS)
        self._jobs: Jobs | None = None

    def _submit(self, jobs: Jobs, entry: Entry) -> None:
        # Pools that share a resource only wait longer.
        pool = self._pools.setdefault(entry.pool, f"pool-{len(self._pools) % POOLS}")
        # Ray counts in ten-thousandths, and rounding up would leave the last run out.
        share = max(1, int(1e4 * entry.share)) / 1e4
        words = [
            sys.executable,
            "-P",
            "-m",
            "raytrain.launch.queue.entrypoint",
            entry.run,
            entry.id,
        ]
        job = self._submitted[entry.id] = f"{entry.id}-{secrets.token_hex(2)}"
        self._tries[entry.id] += 1
        jobs.start(job, f"exec {shlex.join(words)}", {pool: share})

    def feed(self) -> bool:
        """Give Ray the entries that it lacks. Returns whether any run waits or runs."""
        assert self.node.address
        jobs = self._jobs = self._jobs or Jobs(self.node.address)
        statuses, entries = jobs.statuses(), waiting()
        for entry in entries:
            job = self._submitted.get(entry.id, "")
            if statuses.get(job, OVER[0]) not in OVER or entry.owner() or not entry.waiting:
                continue
            if self._tries[entry.id] < TRIES:
                self._submit(jobs, entry)
                continue
            why = jobs.message(job) if job in statuses else f"See {log_file()}."
            with queued.lock():
                entry.end(Ending("failed", f"Ray could not start it. {why}"))
        needed = {self._submitted.get(entry.id) for entry in entries}
        for job in (job for job, status in statuses.items() if status in OVER):
            if job not in needed:
                jobs.forget(job)
        return bool(entries) or "RUNNING" in statuses.values()

    def serve(self, ending: threading.Event) -> None:
        busy_at, told = time.monotonic(), ""
        while self.node.alive and not ending.is_set():
            try:
                busy = self.feed()
            except (RaytrainError, OSError) as error:  # on a busy machine, Ray may answer late
                busy = bool(waiting())
                if told != (told := str(error)):
                    print(told, flush=True)
            if busy:
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > idle_seconds():
                return
            ending.wait(POLL_S)
        if not ending.is_set():
            print(f"Ray has ended. The end of its log:\n{self.node.log_tail()}", flush=True)


def _serve(ending: threading.Event) -> None:
    for left in reversed(range(TRIES)):
        try:
            head = _Head()
        except RaytrainError as error:
            print(error, flush=True)
            if not left or ending.is_set():
                sys.exit(1)
        else:
            break
    try:
        head.serve(ending)
    finally:
        head.node.stop()


def main() -> None:
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *signalled: ending.set())
    os.environ.pop(STORAGE, None)
    direct_to_loopback(os.environ)
    # A token for this Ray alone, which `nodes` makes.
    (token := queued.host_folder().path / "auth_token").unlink(missing_ok=True)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
    while True:
        _serve(ending)
        with queued.lock():  # so that a submitter either is seen here, or starts the next daemon
            if ending.is_set() or not waiting():
                token.unlink(missing_ok=True)
                (queued.host_folder() / RECORD).remove()
                return


if __name__ == "__main__":
    main()
