"""The ways to run workers share one interface. The simplest is one worker in this process."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain.config import TrainConfig
from raytrain.engine.job import Job
from raytrain.engine.worker import Seat, work
from raytrain.launch import resources
from raytrain.runs.attempt import Pulse
from raytrain.task import AnyTask


@dataclass(frozen=True)
class Ending:
    """What a launcher knows when its workers have gone."""

    pulses: list[Pulse] = field(default_factory=list)
    """Last pulses, which on a full disk may not have reached the run folder."""
    deaths: dict[int, str] = field(default_factory=dict)
    """Ranks that died without a word, with what the launcher saw."""
    error: str | None = None
    value: Any = None
    """What rank 0 returned, of a job other than training."""
    complete: bool = False
    """Whether the launcher sees every rank, so that `deaths` would name any that died."""
    no_room: bool = False
    """Whether another job took the room before the workers could start."""


class Crew(ABC):
    separate = False
    """Whether the workers are processes that can be ended and replaced."""
    on_cluster = False
    """Whether they are on other machines, which may come and go."""

    def __init__(self, workers: int, here: int) -> None:
        self.workers = workers
        self.here = here
        self.elastic: tuple[int, ...] = ()
        """The least and the most workers, if their number may change."""
        self.extras: dict[str, Any] = {}
        """What else a host is told."""
        self.warnings: list[str] = []
        """What has come up, for the supervisor to take and tell."""

    def resize(self, workers: int) -> None:
        """Change the number of workers, before any has started."""
        self.workers = self.here = workers

    def check(self, task: AnyTask) -> None:  # noqa: B027 (this machine needs no such check)
        """Refuse what would fail on another machine."""

    def place(self, train: TrainConfig) -> resources.Placement:
        return resources.place(train, self.workers, self.here, self.gpus())

    def muster(self, job: Job) -> int | None:
        """Return how many workers can start now, or None while there is no room for them."""
        return job.workers

    def spare(self) -> int:
        """While a job trains: return how many more workers it could have."""
        return 0

    @abstractmethod
    def start(self, job: Job) -> None: ...

    @abstractmethod
    def poll(self) -> Ending | None:
        """Return None while the job runs."""

    @abstractmethod
    def close(self) -> None:
        """End whatever can be ended."""

    def wait(self, seconds: float) -> None:
        """Pass the time until the next poll."""
        time.sleep(seconds)

    def gpus(self) -> int:
        return torch.cuda.device_count()

    def cores(self) -> int:
        return resources.cores()

    def threads_each(self, workers: int) -> int:
        """Return the most threads that so many workers can have side by side."""
        return max(1, self.cores() // workers)


class InProcess(Crew):
    """Runs rank 0 in a thread, which leaves the main one free for signals and the watchdog."""

    def __init__(self, workers: int = 1, here: int = 1) -> None:
        super().__init__(workers, here)
        self._thread: threading.Thread | None = None
        self._pulses: list[Pulse] = []

    def seat(self, job: Job) -> Seat:
        return Seat(0, torch.device("cuda:0" if job.device == "cuda" else "cpu"))

    def start(self, job: Job) -> None:
        seat = self.seat(job)
        self._thread = threading.Thread(
            target=lambda: self._pulses.append(work(job, seat)), name="worker", daemon=True
        )
        self._thread.start()

    def poll(self) -> Ending | None:
        return None if self._thread and self._thread.is_alive() else Ending(self._pulses)

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        self.wait(0.2)
