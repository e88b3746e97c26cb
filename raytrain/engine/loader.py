"""Data loaders: this rank's work for each step, from any step on, and where it is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, Generic

import torch

from raytrain.config import TrainConfig
from raytrain.engine.group import Group
from raytrain.engine.loader_processes import LoaderProcesses
from raytrain.engine.loading import prefetch
from raytrain.engine.plan import Plan
from raytrain.engine.streaming import Streamed, StreamedPlan
from raytrain.engine.update import Update, W
from raytrain.task import Dataset

MOST_LOADERS = 8


def loader_count(data: Dataset, train: TrainConfig, device: torch.device) -> int:
    """By default a GPU's worker gives its cores to loaders, and a CPU's a quarter of them."""
    if train.loaders is not None or not data.uses_global_generators:
        return train.loaders or 0
    return min(MOST_LOADERS, torch.get_num_threads() // (1 if device.type == "cuda" else 4))


def own_batches(starts: Sequence[int], data: Dataset, group: Group) -> Sequence[int]:
    """Return this rank's part of an evaluation. Streamed ones adjoin, as in their row groups."""
    own = group.shard(starts)
    if not isinstance(data, Streamed):
        return own
    each, longer = divmod(len(starts), group.data_size)
    return starts[group.data_rank * each + min(group.data_rank, longer) :][: len(own)]


def load_ahead(
    load: Callable[[int], W],
    keys: Sequence[int],
    data: Dataset,
    train: TrainConfig,
    device: torch.device,
) -> Generator[W]:
    """Yield `load(key)` in order: from processes, a thread or this thread. Close it when done."""
    if count := loader_count(data, train, device):
        with closing(LoaderProcesses(load, keys, count)) as processes:
            yield from prefetch(processes.take, range(len(keys)), device)
    elif data.uses_global_generators:
        yield from (_on_one_thread(load, key) for key in keys)
    else:
        yield from prefetch(load, keys, device)


def _on_one_thread(load: Callable[[int], W], key: int) -> W:
    """As in a loader process. With more threads, a sum over an image would round otherwise."""
    if (threads := torch.get_num_threads()) == 1:
        return load(key)
    torch.set_num_threads(1)
    try:
        return load(key)
    finally:
        torch.set_num_threads(threads)


class Loader(ABC, Generic[W]):
    steps: int | None = None
    """Its length. Without one, it must last for all the steps that the settings ask for."""

    @abstractmethod
    def batches(self, from_step: int) -> Generator[W]:
        """Yield what `Update.apply` takes, for this step and the later ones. Close it when done."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, however far it prefetches."""
        return {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `batches`. All ranks."""


class PlanLoader(Loader[W]):
    """The batches of a `Plan`. It has no state, since the step's number is its position."""

    def __init__(self, update: Update[W], data: Dataset, plan: Plan, group: Group) -> None:
        self.steps: int = plan.steps
        self._update, self._data, self._plan, self._group = update, data, plan, group

    def _load(self, step: int) -> W:
        work = self._update.load(self._data, self._plan, step)
        if isinstance(self._plan, StreamedPlan):
            self._plan.read_ahead(step, self._group)
        return work

    def batches(self, from_step: int) -> Generator[W]:
        steps, train = range(from_step, self.steps + 1), self._plan.config.train
        return load_ahead(self._load, steps, self._data, train, self._group.device)
