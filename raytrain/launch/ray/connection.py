"""A Ray of the command's own, in a helper process. This needs no torch, so it can start first."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.launch.ray.env import SETTINGS, ray_environment, scratch_folder
from raytrain.runs.logs import LOG, Log
from raytrain.storage.paths import home
from raytrain.system.subprocess import ManagedProcess

TRAINING = "raytrain.launch.ray.host"
UNWATCHED = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
"""No dashboard reads this Ray's reports, and making them takes CPU time from the workers."""
_ready: dict[str, "PrivateRay"] = {}


class PrivateRay:
    def __init__(self, host: str, threads: int) -> None:
        scratch = scratch_folder()
        self._closed_port = socket.socket()
        self._closed_port.bind(("127.0.0.1", 0))  # held, and never listened on
        environment = ray_environment(Path(scratch), self._closed_port.getsockname()[1])
        environment |= SETTINGS | {"OMP_NUM_THREADS": str(threads), "RAYTRAIN_HOME": str(home())}
        environment |= UNWATCHED
        if host == TRAINING:  # the command sees a run end by itself; this only finds the dead
            environment["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "1"
        # No cloud or scheduler knows this Ray, and the watcher takes seconds to start.
        environment.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        self.log = Log(LOG)
        self.process = ManagedProcess(
            host, [scratch], environment, self.log.path, Path(scratch), scratch
        )

    @classmethod
    def open(cls, host: str, threads: int) -> "PrivateRay":
        return _ready.pop(host, None) or cls(host, threads)

    def close(self) -> None:
        self.process.close()
        self._closed_port.close()
        self.log.close()


@contextmanager
def starting(threads: int) -> Iterator[None]:
    """Start a Ray for training, while the command imports torch and prepares the data."""
    _ready[TRAINING] = PrivateRay(TRAINING, threads)
    try:
        yield
    finally:
        cancel()


def cancel() -> None:
    """End a Ray that was started ahead and has not been used."""
    if unused := _ready.pop(TRAINING, None):
        unused.close()
