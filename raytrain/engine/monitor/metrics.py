"""Training metrics: the loss, the learning rate, throughput, data wait and peak memory."""

import resource
import sys
import time
from collections.abc import Iterator
from typing import TypeVar

import torch

from raytrain.config import OptimConfig
from raytrain.engine.state import TrainState
from raytrain.engine.update import Outcome

T = TypeVar("T")


def peak_memory_mb(device: torch.device) -> float:
    """Return this rank's peak: allocated on its GPU, or else resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


class TrainMetrics:
    """Keeps the time of training and of evaluation apart, and speeds since the last point."""

    def __init__(self, state: TrainState, unit: str | None = None) -> None:
        self.state = state
        self.unit = unit
        self.data_s = 0.0
        """All the time spent waiting for batches."""
        self._lap = time.perf_counter()
        self.restart()

    def restart(self) -> None:
        self.waited_s = 0.0
        self._since = (self.state.train_s, self.state.examples, self.state.items)

    def timed_next(self, batches: Iterator[T]) -> T:
        before = time.perf_counter()
        batch = next(batches)
        self.waited_s += (waited := time.perf_counter() - before)
        self.data_s += waited
        return batch

    def lap(self, *, evaluating: bool = False) -> None:
        """Book the time since the last lap."""
        start, self._lap = self._lap, time.perf_counter()
        if evaluating:
            self.state.evaluate_s += self._lap - start
        else:
            self.state.train_s += self._lap - start

    def skip(self) -> None:
        """Book the time since the last lap as neither."""
        self._lap = time.perf_counter()

    def point(
        self, outcome: Outcome, optim: OptimConfig, rate: float, waited_s: float, memory_mb: float
    ) -> dict[str, float]:
        """The loss and the speeds cover the steps since the last point; the rest is this step's."""
        state = self.state
        seconds = state.train_s - self._since[0]
        done = {"examples": state.examples - self._since[1]}
        if self.unit:
            done[self.unit] = state.items - self._since[2]
        return {
            "train/loss": state.loss_total / (state.loss_items or 1),
            **{f"train/{name}": total / (n or 1) for name, (total, n) in state.means.items()},
            "train/lr": optim.lr * rate,
            **{f"train/lr_{part}": peak * rate for part, peak in optim.group_lr.items()},
            **{f"train/{name}": value for name, value in outcome.levels.items()},
            **{f"perf/{name}_per_s": round(count / seconds, 2) for name, count in done.items()},
            "perf/data_wait_share": round(min(1.0, waited_s / seconds), 4),
            "perf/peak_memory_mb": round(memory_mb, 1),
        }
