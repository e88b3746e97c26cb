"""Several workers for one trial: a TorchTrainer, started from within the trial's actor."""

import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain.engine.devices import Gpus
from raytrain.engine.job import Job
from raytrain.launch.base import Launcher, LaunchResult
from raytrain.launch.ray.host import fit
from raytrain.launch.ray.launcher import ending_from, order_for
from raytrain.runs.logs import LOG


class Nested(Launcher):
    separate = True

    def __init__(self, workers: int, gpus: int, scratch: Path) -> None:
        super().__init__(workers, workers)
        self._gpus, self._scratch = gpus, scratch
        self._pool = ThreadPoolExecutor(1)
        self._going: tuple[Job, Future[dict[str, Any]]] | None = None

    def find_gpus(self) -> Gpus:
        return Gpus(self._gpus)  # the actor itself is given none

    def start(self, job: Job) -> None:
        if job.attempt.run.on_disk:
            Path(job.run, LOG).parent.mkdir(exist_ok=True)
        self._going = job, self._pool.submit(fit, order_for(job), self._scratch)

    def poll(self) -> LaunchResult | None:
        assert self._going
        return ending_from(self._going[1].result()) if self._going[1].done() else None

    def close(self) -> None:
        """Wait until the workers are free for the next trial. Any that hang are killed."""
        if not self._going:
            return
        (job, future), self._going = self._going, None
        killed = set()
        # Once one rank has ended well, all are past their last collective and only tidy up.
        outcomes = {heartbeat.outcome for heartbeat in job.attempt.heartbeats().values()}
        while wait([future], 30.0 if outcomes & {"finished", "stopped"} else 1.0).not_done:
            for heartbeat in job.attempt.heartbeats().values():
                if heartbeat.outcome is None and heartbeat.pid not in killed:
                    killed.add(heartbeat.pid)
                    with suppress(ProcessLookupError):
                        if os.getsid(heartbeat.pid) == os.getsid(0):
                            os.kill(heartbeat.pid, signal.SIGKILL)
