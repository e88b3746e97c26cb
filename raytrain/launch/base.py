"""The ways to run workers share one interface. The simplest is one worker in this process."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from raytrain.config import TrainConfig
from raytrain.engine.devices import Gpus, find_gpus
from raytrain.engine.group import RankInfo
from raytrain.engine.job import Job
from raytrain.engine.worker import run_worker
from raytrain.errors import UsageError
from raytrain.launch import resources
from raytrain.runs.attempt import Heartbeat
from raytrain.task import AnyTask


@dataclass(frozen=True)
class LaunchResult:
    """What a launcher knows when its workers have gone."""

    heartbeats: list[Heartbeat] = field(default_factory=list)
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


def fit_to_gpus(workers: int, device: str) -> int:
    """Return how many of these workers this machine takes: with GPUs, one for each at most."""
    return (
        workers if device == "cpu" or workers == 1 else min(workers, find_gpus().usable or workers)
    )


def device_of(local_rank: int, kind: str) -> torch.device:
    if kind != "cuda":
        return torch.device("cpu")
    return torch.device("cuda", local_rank % max(1, find_gpus().usable))


def place_here(
    train: TrainConfig, workers: int, here: int, gpus: Gpus, asked: int
) -> resources.Placement:
    """Like `resources.place`, and it says why there are fewer GPUs or workers than expected."""
    if gpus.problem and not gpus.usable and train.device == "cuda":
        raise UsageError(f"train.device=cuda, and {gpus.problem}.")
    # torchrun has started its ranks already, and on one machine they can share its GPUs.
    shared = resources.under_torchrun() and here == workers and 0 < gpus.usable < here
    placement = resources.place(train, workers, here, here if shared else gpus.usable)
    warnings = []
    if gpus.problem and gpus.usable < asked:
        fate = "It is left out" if gpus.usable else "This runs on the CPU"
        warnings.append(f"{gpus.problem}. {fate}.")
    if shared:
        warnings.append(
            f"{here} ranks share {resources.count(gpus.usable, 'GPU')}, over gloo: the training is "
            f"the same, but --nproc-per-node {gpus.usable} would be faster."
        )
    return replace(placement, warnings=(*warnings, *placement.warnings), bf16=gpus.bf16)


class Launcher(ABC):
    separate = False
    """Whether the workers are processes that can be ended and replaced."""
    on_cluster = False
    """Whether they are on other machines, which may come and go."""

    def __init__(self, workers: int, here: int) -> None:
        self.workers = workers
        self.here = here
        self.asked = workers
        """More than `workers` if this machine has too few GPUs. It decides the micro-batches."""
        self.elastic: tuple[int, ...] = ()
        """The least and the most workers, if their number may change."""
        self.extras: dict[str, Any] = {}
        """What else a host is told."""
        self.warnings: list[str] = []
        """What has come up, for the supervisor to take and tell."""

    def resize(self, workers: int) -> None:
        """Change the number of workers, before any has started."""
        self.workers = self.here = self.asked = workers

    def check(self, task: AnyTask) -> None:
        """Refuse what would fail where the workers run."""
        train = task.config.train
        if train.compile and not resources.compiler(device := self.place(train).device):
            raise UsageError(resources.no_compiler("this machine", device))

    def place(self, train: TrainConfig) -> resources.Placement:
        gpus = Gpus() if train.device == "cpu" else self.find_gpus()
        return place_here(train, self.workers, self.here, gpus, self.asked)

    def devices(self, placement: resources.Placement) -> list[torch.device]:
        """Return the devices of the workers on this machine."""
        if placement.device != "cuda":
            return [torch.device("cpu")]
        return [torch.device("cuda", index) for index in range(min(self.here, self.gpus()))]

    def reserve(self, job: Job) -> int | None:
        """Return how many workers can start now, or None while there is no room for them."""
        return job.workers

    def spare(self) -> int:
        """While a job trains: return how many more workers it could have."""
        return 0

    @abstractmethod
    def start(self, job: Job) -> None: ...

    @abstractmethod
    def poll(self) -> LaunchResult | None:
        """Return None while the job runs."""

    @abstractmethod
    def close(self) -> None:
        """End whatever can be ended."""

    def wait(self, seconds: float) -> None:
        """Pass the time until the next poll."""
        time.sleep(seconds)

    def find_gpus(self) -> Gpus:
        return find_gpus()

    def gpus(self) -> int:
        return self.find_gpus().usable

    def cores(self) -> int:
        return resources.cores()

    def threads_each(self, workers: int) -> int:
        """Return the most threads that so many workers can have side by side."""
        return max(1, self.cores() // workers)


class InProcess(Launcher):
    """Runs rank 0 in a thread, which leaves the main one free for signals and the watchdog."""

    def __init__(self, workers: int = 1, here: int = 1) -> None:
        super().__init__(workers, here)
        self._thread: threading.Thread | None = None
        self._heartbeats: list[Heartbeat] = []

    def rank_info(self, job: Job) -> RankInfo:
        return RankInfo(0, torch.device("cuda:0" if job.device == "cuda" else "cpu"))

    def start(self, job: Job) -> None:
        rank_info = self.rank_info(job)
        self._thread = threading.Thread(
            target=lambda: self._heartbeats.append(run_worker(job, rank_info)),
            name="worker",
            daemon=True,
        )
        self._thread.start()

    def poll(self) -> LaunchResult | None:
        return None if self._thread and self._thread.is_alive() else LaunchResult(self._heartbeats)

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        self.wait(0.2)
