"""Fitting the workers to this machine."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from raytrain.errors import UsageError

if TYPE_CHECKING:
    from raytrain.config import TrainConfig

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


def place(train: TrainConfig, workers: int, here: int, gpus: int) -> Placement:
    """Place `workers`, of which `here` run on this machine with its `gpus`."""
    device = "cuda" if train.device == "cuda" or (train.device == "auto" and gpus) else "cpu"
    if device == "cuda" and here > gpus:
        fewer = f"--workers {gpus} or " if gpus else ""
        raise UsageError(
            f"Each worker needs a GPU: that is {count(here, 'GPU')}, and this machine has {gpus}. "
            f"Use {fewer}train.device=cpu."
        )
    if here * WORKER_BYTES > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"{count(here, 'worker')} need at least {here * WORKER_BYTES / 2**30:,.0f} GB of "
            f"memory, and this machine has {memory / 2**30:.0f} GB. Use fewer --workers."
        )
    warnings = []
    available = cores()
    if device == "cpu" and here > available:
        warnings.append(
            f"{here} workers share {count(available, 'core')} (oversubscribed): the training is "
            f"the same, but --workers {available} would be faster."
        )
    threads = train.threads or max(1, available // here)
    return Placement(workers, threads, device, tuple(warnings))


def idle_workers(train: TrainConfig, workers: int) -> list[str]:
    """Warn if a batch has fewer slices than there are workers."""
    largest = train.batch_tokens or train.batch_size
    if (busy := min(train.micro_batches or workers, largest)) >= workers:
        return []
    remedy = (
        f"Set train.micro_batches={workers} to use them all; that changes dropout's draws."
        if workers <= largest
        else f"A batch has only {count(largest, 'example')}."
    )
    return [f"Only {busy} of {workers} workers get a micro-batch. {remedy}"]
