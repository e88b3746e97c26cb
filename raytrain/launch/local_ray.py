"""Several workers on this machine: a private Ray, kept in a helper process."""

import json
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raytrain.engine.job import Job
from raytrain.launch.crew import Crew, Ending
from raytrain.launch.loopback import SETTINGS, ray_environment, scratch_folder
from raytrain.processes import Helper
from raytrain.runs.attempt import Pulse
from raytrain.runs.home import home
from raytrain.runs.logs import LOG as LOG
from raytrain.runs.logs import Log


def order_for(job: Job) -> dict[str, Any]:
    """Ray's processes have a home and a folder of their own, so a job takes the user's along."""
    return {"job": asdict(job), "home": str(Path.home()), "cwd": str(Path.cwd())}


def ending_from(stored: dict[str, Any]) -> Ending:
    deaths = {int(rank): text for rank, text in stored["deaths"].items()}
    pulses = [Pulse(**each) for each in stored["pulses"]]
    return Ending(pulses, deaths, stored["error"], stored.get("value"), True, "no_room" in stored)


class LocalRay(Crew):
    separate = True
    host = "raytrain.launch.ray_host"

    def __init__(self, workers: int) -> None:
        super().__init__(workers, workers)
        self._log: Log | None = None
        self._helper: Helper | None = None
        self._closed_port: socket.socket | None = None

    def start(self, job: Job) -> None:
        if not (self._helper and self._helper.alive):
            self.close()
            self._helper = self._boot(job)
        self._helper.send(json.dumps(order_for(job) | self.extras))

    def _boot(self, job: Job) -> Helper:
        scratch = scratch_folder()
        self._closed_port = socket.socket()
        self._closed_port.bind(("127.0.0.1", 0))  # held, and never listened on
        environment = ray_environment(Path(scratch), self._closed_port.getsockname()[1])
        environment |= SETTINGS | {
            "OMP_NUM_THREADS": str(job.threads),
            "RAYTRAIN_HOME": str(home()),
        }
        self._log = Log(LOG, job.attempt.run)
        return Helper(self.host, [scratch], environment, self._log.path, Path(scratch), scratch)

    def poll(self) -> Ending | None:
        assert self._helper
        alive = self._helper.alive
        if (reply := self._helper.reply()) is None:
            if alive:
                return None
            self.close()
            return Ending(error="Ray ended unexpectedly")
        stored = json.loads(reply)
        if stored["error"]:  # the trouble is Ray's own, so the next attempt gets a new one
            self.close()
        return ending_from(stored)

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        if self._closed_port:
            self._closed_port.close()
        if self._log:
            self._log.close()
        self._helper = self._closed_port = self._log = None
