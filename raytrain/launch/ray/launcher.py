"""Several workers on this machine: a private Ray, kept in a helper process."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raytrain.engine.job import Job
from raytrain.launch.base import Launcher, LaunchResult
from raytrain.launch.ray.connection import TRAINING, PrivateRay
from raytrain.runs.attempt import Heartbeat


def order_for(job: Job) -> dict[str, Any]:
    """Ray's processes have a home and a folder of their own, so a job takes the user's along."""
    return {"job": asdict(job), "home": str(Path.home()), "cwd": str(Path.cwd())}


def ending_from(stored: dict[str, Any]) -> LaunchResult:
    deaths = {int(rank): text for rank, text in stored["deaths"].items()}
    heartbeats = [Heartbeat(**each) for each in stored["pulses"]]
    return LaunchResult(
        heartbeats, deaths, stored["error"], stored.get("value"), True, "no_room" in stored
    )


class LocalRay(Launcher):
    separate = True
    host = TRAINING

    def __init__(self, workers: int) -> None:
        super().__init__(workers, workers)
        self._ray: PrivateRay | None = None

    def start(self, job: Job) -> None:
        if not (self._ray and self._ray.process.alive):
            self.close()
            self._ray = PrivateRay.open(self.host, job.threads)
            self._ray.log.send_to(job.attempt.run)
        self._ray.process.send(json.dumps(order_for(job) | self.extras))

    def poll(self) -> LaunchResult | None:
        assert self._ray
        alive = self._ray.process.alive
        if (reply := self._ray.process.reply()) is None:
            if alive:
                return None
            self.close()
            return LaunchResult(error="Ray ended unexpectedly")
        stored = json.loads(reply)
        if stored["error"]:  # the trouble is Ray's own, so the next attempt gets a new one
            self.close()
        return ending_from(stored)

    def close(self) -> None:
        if self._ray:
            self._ray.close()
        self._ray = None
