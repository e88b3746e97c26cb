"""This machine as one of several commands has it: only the GPUs and cores that it has claimed."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from raytrain.launch.claims import SHARE, Claim, Need
from raytrain.launch.resources import Resources, cores, gpu_names, under_torchrun

if TYPE_CHECKING:
    import torch

    from raytrain.engine.devices import Gpus
    from raytrain.runs.run import RunDir
    from raytrain.task import AnyTask


@dataclass
class DetachedError(Exception):
    """Ends a command that was only asked what it needs, before it has written anything."""

    task: AnyTask
    workers: int
    need: Need
    share: float
    """Of the GPUs or cores that it may use: how much must be free for the queue to start it."""


@dataclass(frozen=True)
class QueueJob:
    name: str
    on_begin: Callable[[RunDir], object]


class MachineResources(Resources):
    only_asking: ClassVar[bool] = False
    """Under `--detach`: `hold` raises DetachedError."""
    job: ClassVar[QueueJob | None] = None
    """In a command that the queue has started."""

    def __init__(
        self,
        workers: int = 1,
        local: int | None = None,
        on_gpus: Callable[[list[str], list[str]], object] = lambda held, usable: None,
    ) -> None:
        """`on_gpus` learns the names of the GPUs that are claimed, and of all that could be."""
        super().__init__(workers, local)
        self._on_gpus, self._held = on_gpus, ExitStack()
        self._claim: Claim | None = None
        self._places: list[int] = []
        """Of the claimed GPUs, among those that this process sees."""

    def _need(self, task: AnyTask) -> Need:
        train, workers = task.config.train, self.local_workers
        placement, (fewest, most) = self.place(train), self.trials or (1, 1)
        if placement.device != "cuda":
            wanted = min(cores(), workers * most * train.threads if train.threads else cores())
            return Need(wanted, wanted, cores=cores())
        ids = self.find_gpus().ids
        gpus = ids[:workers] if under_torchrun() else ids  # whose ranks have their GPUs already
        multiple = 1 if self.elastic else min(workers, len(gpus))
        least = min(self.elastic[0], workers) if self.elastic else workers * fewest
        usable = len(gpus) - len(gpus) % multiple
        return Need(min(least, usable), min(workers * most, usable), gpus, multiple=multiple)

    def hold(self, task: AnyTask, say: Callable[[str], object]) -> None:
        if self._claim:
            return
        need, since = self._need(task), time.monotonic()
        if self.only_asking:
            share = (need.least if self.elastic else need.most) / (len(need.gpus) or need.cores)
            raise DetachedError(task, self.workers, need, share)
        self._claim = Claim(need, self.job.name if self.job else None)
        self._held.callback(self._claim.release)
        sharing = self.sharing or os.environ.get(SHARE, "") not in ("", "0")
        places = self._claim.take(say, share=sharing)
        self.waited_s = time.monotonic() - since
        if places:
            self._use(places, task.config.train.device, say)

    def _use(self, places: list[int], device: str, say: Callable[[str], object]) -> None:
        """A task's file may have started CUDA, which fixes what this process sees. So here the
        GPUs keep their numbers, and only subprocesses have the others hidden."""
        import torch

        usable = gpu_names(self.gpus())
        self._places, names = places, [usable[place] for place in places]
        if self.elastic and len(places) < self.workers:
            self.resize(len(places), device)
        if places != list(range(len(places))):
            say(f"Using GPU{'s' * (len(names) > 1)} {', '.join(names)}.")
        self._on_gpus(names, usable)
        self._held.callback(_free_memory)
        if places[0] and self.workers == 1 and not self.trials:  # for a task's plain "cuda"
            self._held.enter_context(torch.cuda.device(places[0]))

    def begin(self, run: RunDir) -> None:
        if self._claim:
            self._claim.rename(run.name)
        if self.job:
            self.job.on_begin(run)

    def release(self) -> None:
        self._held.close()
        self._claim, self._places = None, []

    def find_gpus(self) -> Gpus:
        found = super().find_gpus()
        return found._replace(usable=len(self._places)) if self._places else found

    def all_gpus(self) -> int:
        return super().find_gpus().usable

    def visible_gpus(self) -> list[str] | None:
        names = gpu_names(self.all_gpus()) if self._places else []
        return [names[place] for place in self._places] or None

    def devices(self, kind: str) -> list[torch.device]:
        import torch

        devices = super().devices(kind)
        if kind != "cuda" or not self._places:
            return devices
        return [torch.device("cuda", self._places[each.index]) for each in devices]


def _free_memory() -> None:
    """The process may live on, as a notebook does, and the next command needs the room."""
    import torch

    if torch.cuda.is_initialized():
        gc.collect()
        try:
            torch.cuda.empty_cache()
        except RuntimeError:  # after a CUDA fault, which the run has reported
            return
