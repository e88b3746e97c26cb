"""The queue's daemon: it keeps a Ray head while runs wait, and submits a job for each entry.

Ray holds a job back until its share of a pool is free. A pool is the cores, or the GPUs that a
submitter could see. Each is a custom resource, since submitters differ in what they see.
"""

import os
import secrets
import shlex
import signal
import sys
import threading
import time
from collections import Counter
from json import dumps

from raytrain.errors import RaytrainError
from raytrain.launch.cluster import nodes
from raytrain.launch.cluster.jobs import OVER, Jobs
from raytrain.launch.queue import entrypoint
from raytrain.launch.queue.control import RECORD, STARTING, idle_seconds, waiting
from raytrain.launch.ray.env import QUEUE_SETTINGS, UNWATCHED, direct_to_loopback
from raytrain.runs import queued
from raytrain.runs.queued import Ending, Entry
from raytrain.storage.paths import STORAGE

POLL_S = 0.5
POOLS = 64
TRIES = 3
"""To start Ray, and to have it start an entry's command."""
SILENT_S = 60.0
"""After this, a Ray that does not answer is replaced. `ray start` outlasts an orderly end."""


class _Head:
    """One Ray, from its start until it is idle, is told to end, or dies."""

    def __init__(self) -> None:
        self._pools: dict[str, str] = {}
        self._submitted: dict[str, str] = {}
        """The Ray job of each entry, by its id."""
        self._failures = Counter[str]()
        queued.host_folder().write(STARTING, b"", durable=False)
        for left in nodes.own_nodes(queued.this_host()):  # by a daemon that was killed
            left.stop()
        pools = dumps({f"pool-{number}": 1 for number in range(POOLS)})
        options = ["--num-cpus=0", "--num-gpus=0", "--no-monitor", f"--resources={pools}"]
        self.node = nodes.start_for_queue(queued.this_host(), options, UNWATCHED | QUEUE_SETTINGS)
        self._jobs: Jobs | None = None

    def _submit(self, jobs: Jobs, entry: Entry) -> None:
        # Pools that share a resource only wait longer.
        pool = self._pools.setdefault(entry.pool, f"pool-{len(self._pools) % POOLS}")
        # Ray counts in ten-thousandths, and rounding up would leave the last run out.
        share = max(1, int(1e4 * entry.share)) / 1e4
        words = [sys.executable, "-P", "-m", entrypoint.__name__, entry.run, entry.id]
        job = self._submitted[entry.id] = f"{entry.id}-{secrets.token_hex(2)}"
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
            self._failures[entry.id] += job in statuses
            if self._failures[entry.id] < TRIES:
                self._submit(jobs, entry)
                continue
            why = jobs.message(job)
            with queued.lock():
                entry.end(Ending("failed", f"Ray could not start it. {why}"))
        needed = {self._submitted.get(entry.id) for entry in entries}
        for job in (job for job, status in statuses.items() if status in OVER):
            if job not in needed:
                jobs.forget(job)
        return bool(entries) or "RUNNING" in statuses.values()

    def serve(self, ending: threading.Event) -> None:
        busy_at = heard = time.monotonic()
        told = ""
        while self.node.alive and time.monotonic() - heard < SILENT_S and not ending.is_set():
            try:
                busy, heard = self.feed(), time.monotonic()
                (queued.host_folder() / STARTING).remove()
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
