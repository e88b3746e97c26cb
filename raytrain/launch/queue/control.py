"""Starting and stopping the queue's daemon, and asking after it, from any command."""

import math
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from raytrain.errors import UsageError
from raytrain.runs import queued
from raytrain.runs.queued import Entry, Process
from raytrain.storage.local import to_json
from raytrain.storage.paths import home
from raytrain.system.subprocess import python_path

DAEMON = "raytrain.launch.queue.daemon"
IDLE = "RAYTRAIN_QUEUE_IDLE_S"
IDLE_S = 30.0
RECORD, LOG = "daemon.json", "daemon.log"
STARTING = "starting"
"""A file that is there until Ray takes jobs."""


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
    folder.write(STARTING, b"", durable=False)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    environment |= {"RAYTRAIN_HOME": str(home()), "PYTHONPATH": python_path(environment)}
    with log_file().open("wb") as log:
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", DAEMON],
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
