"""The cores and GPUs that workers may use, and fitting the workers to them.

torch is imported late, since a private Ray is sized before that.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from raytrain.errors import UsageError
from raytrain.system import memory

if TYPE_CHECKING:
    import torch

    from raytrain.config import TrainConfig
    from raytrain.engine.devices import Gpus
    from raytrain.launch.request import LaunchRequest
    from raytrain.runs.run import RunDir
    from raytrain.task import AnyTask

WORKER_BYTES = 300 << 20
"""A worker with torch loaded needs about this much before it has a model."""


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    device: str
    warnings: tuple[str, ...] = ()
    bf16: bool | None = None
    """Whether every worker's GPU has bf16 and TF32. None on CPUs, and where it is not known."""


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def cores() -> int:
    """Count the physical cores that this process may use, within a container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def gpu_names(number: int) -> list[str]:
    """Return what CUDA_VISIBLE_DEVICES calls the first GPUs that this process sees."""
    if (named := os.environ.get("HIP_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES"))) is None:
        return list(map(str, range(number)))
    return [name.strip() for name in named.split(",")][:number]


def showing(gpus: list[str] | None) -> dict[str, str]:
    """Return the variables with which a subprocess sees only these GPUs. None stands for all."""
    variables = {"CUDA_VISIBLE_DEVICES", *{"HIP_VISIBLE_DEVICES"} & os.environ.keys()}
    return {} if gpus is None else dict.fromkeys(variables, ",".join(gpus))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def on_fewer_gpus(asked: int, gpus: int) -> str:
    return f"--workers asks for {asked}, and this machine has {count(gpus, 'GPU')}"


def compiler(device: str) -> str | None:
    """Return the compiler that `torch.compile` would call: C for Triton, and C++ on a CPU."""
    variable, usual = ("CC", ["gcc", "clang"]) if device == "cuda" else ("CXX", ["g++"])
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    return next(filter(None, map(shutil.which, names)), None)


def no_compiler(machine: str, device: str) -> str:
    kind, program = ("C", "gcc") if device == "cuda" else ("C++", "g++")
    return f"train.compile needs a {kind} compiler, and {machine} has none. Install {program}."


def place(train: TrainConfig, workers: int, local: int, gpus: int) -> Placement:
    """Place `workers`, of which `local` run on this machine with its `gpus`."""
    device = "cuda" if train.device == "cuda" or (train.device == "auto" and gpus) else "cpu"
    if device == "cuda" and local > gpus:
        fewer = f"--workers {gpus} or " if gpus else ""
        raise UsageError(
            f"Each worker needs a GPU: that is {count(local, 'GPU')}, and this machine has {gpus}. "
            f"Use {fewer}train.device=cpu."
        )
    if local * WORKER_BYTES > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"{count(local, 'worker')} need at least {local * WORKER_BYTES / 2**30:,.0f} GB of "
            f"memory, and this machine has {total / 2**30:.0f} GB. Use fewer --workers."
        )
    warnings = []
    available = cores()
    if device == "cpu" and local > available:
        warnings.append(
            f"{local} workers share {count(available, 'core')} (oversubscribed): "
            f"--workers {available} would be faster."
        )
    threads = train.threads or max(1, available // local)
    return Placement(workers, threads, device, tuple(warnings))


def idle_workers(train: TrainConfig, workers: int) -> list[str]:
    """Warn if a batch has fewer micro-batches than there are workers."""
    largest = train.batch_tokens or train.batch_size
    if (busy := min(train.micro_batches or workers, largest)) >= workers:
        return []
    remedy = (
        f"Set train.micro_batches={workers} to use them all. That changes the training of a model "
        "that has BatchNorm or draws from torch's generator."
        if workers <= largest
        else f"A batch has only {count(largest, 'example')}."
    )
    return [f"Only {busy} of {workers} workers get a micro-batch. {remedy}"]


class Resources:
    """How many workers there are, and what they may use: this machine, or a subclass's cluster."""

    on_cluster = False

    def __init__(
        self, workers: int = 1, local: int | None = None, gpus: Gpus | None = None
    ) -> None:
        """`local` of the workers run on this machine. `gpus` is for a process that sees none."""
        self.workers = workers
        self.local_workers = workers if local is None else local
        self.asked = workers
        """More than `workers` if this machine has too few GPUs. It decides the micro-batches."""
        self.elastic: tuple[int, ...] = ()
        """The least and the most workers, if their number may change."""
        self.warnings: list[str] = []
        """What has come up, for the supervisor to take and report."""
        self.trials: tuple[int, int] | None = None
        """Of a search: the fewest and the most that are to run side by side."""
        self.sharing = False
        """Whether to use GPUs that another command holds, and not to wait for them."""
        self.waited_s = 0.0
        self._gpus = gpus

    def resize(self, workers: int, device: str) -> None:
        """Ask for so many workers, before any has started. With GPUs, each needs its own."""
        gpus = self.gpus() if device != "cpu" and workers > 1 else 0
        self.asked = workers
        self.workers = self.local_workers = min(workers, gpus or workers)

    def check(self, task: AnyTask) -> None:
        """Refuse what would fail where the workers run."""
        from raytrain.settings import registry, taskfile

        taskfile.require(registry.code_of(task), task.config.task)
        train = task.config.train
        if train.compile and not compiler(device := self.place(train).device):
            raise UsageError(no_compiler("this machine", device))

    def place(self, train: TrainConfig) -> Placement:
        """Like the function, and it says why there are fewer GPUs or workers than expected."""
        workers, local = self.workers, self.local_workers
        if train.device == "cpu":
            return place(train, workers, local, 0)
        gpus = self.find_gpus()
        if gpus.problem and not gpus.usable and train.device == "cuda":
            raise UsageError(f"train.device=cuda, and {gpus.problem}.")
        # torchrun has started its ranks already, and on one machine they can share its GPUs.
        shared = under_torchrun() and local == workers and 0 < gpus.usable < local
        placement = place(train, workers, local, local if shared else gpus.usable)
        warnings = []
        if gpus.problem and gpus.usable < self.asked:
            fate = "It is left out" if gpus.usable else "This runs on the CPU"
            warnings.append(f"{gpus.problem}. {fate}.")
        if shared:
            warnings.append(
                f"{local} ranks share {count(gpus.usable, 'GPU')}, over gloo: "
                f"--nproc-per-node {gpus.usable} would be faster."
            )
        return replace(placement, warnings=(*warnings, *placement.warnings), bf16=gpus.bf16)

    def hold(self, task: AnyTask, say: Callable[[str], object]) -> None:
        """Wait until the workers' GPUs and cores are this command's, which they stay until
        `release`. Only `MachineResources` must: anywhere else, Ray or a caller has seen to it."""

    def begin(self, run: RunDir) -> None:
        """Learn which run they are held for."""

    def release(self) -> None:
        """It may be called twice."""

    def visible_gpus(self) -> list[str] | None:
        """Return the names of the GPUs that a subprocess may see, or None for all."""
        return None

    def devices(self, kind: str) -> list[torch.device]:
        """Return the device of each worker on this machine, by local rank."""
        import torch

        if kind != "cuda":
            return [torch.device("cpu")] * self.local_workers
        return [
            torch.device("cuda", rank % max(1, self.gpus())) for rank in range(self.local_workers)
        ]

    def reserve(self, request: LaunchRequest) -> int | None:
        return request.workers

    def claim(self, request: LaunchRequest) -> LaunchRequest:
        """Return the request as it is about to start, on what was reserved."""
        return request

    def spare(self, request: LaunchRequest) -> int:
        """While a request runs: return how many more workers it could have."""
        return 0

    def oom_kills(self) -> dict[str, int]:
        """Return `memory.oom_kills` of the machines that the workers run on."""
        return memory.oom_kills()

    def find_gpus(self) -> Gpus:
        from raytrain.engine.devices import find_gpus

        return self._gpus or find_gpus()

    def gpus(self) -> int:
        return self.find_gpus().usable

    def all_gpus(self) -> int:
        """Count those that this command has not claimed too."""
        return self.gpus()

    def cores(self) -> int:
        return cores()

    def threads_each(self, workers: int) -> int:
        """Return the most threads that so many workers can have side by side."""
        return max(1, self.cores() // workers)
