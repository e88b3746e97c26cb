"""What the ranks agree on after each step: whether to stop or save, and all else from a clock."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from raytrain.config import Config
from raytrain.engine.group import Group
from raytrain.engine.monitor.logger import RunLogger
from raytrain.engine.monitor.metrics import TrainMetrics, peak_memory_mb
from raytrain.engine.monitor.stragglers import Spent, Stragglers
from raytrain.runs.attempt import PREEMPTION

PREEMPTION_CHECK_S = 5.0


class SyncFlags(NamedTuple):
    """What a rank tells the others. The largest of each value holds for all."""

    stop: float
    save: float
    check_preemption: float
    waited_s: float
    memory_mb: float
    data_s: float
    compute_s: float


class StepSync:
    """All ranks construct it and call it together."""

    def __init__(
        self,
        config: Config,
        group: Group,
        logger: RunLogger,
        stop: threading.Event,
        preempted: Callable[[], bool],
    ) -> None:
        self.group, self.logger, self.stop, self.preempted = group, logger, stop, preempted
        self._checked_at = time.monotonic()
        nodes = group.gather(group.heartbeat.node)
        micro_batches = config.train.micro_batches or len(nodes)
        self._stragglers = Stragglers(nodes, micro_batches) if len(nodes) > 1 else None

    def start(self, metrics: TrainMetrics, save: bool, logged: bool) -> None:
        """Before the update: send this rank's flags."""
        group, unchecked_s = self.group, time.monotonic() - self._checked_at
        own = SyncFlags(
            stop=self.stop.is_set(),
            save=save,
            check_preemption=group.is_rank_zero and unchecked_s > PREEMPTION_CHECK_S,
            waited_s=metrics.waited_s,
            # Reading a GPU's memory takes as long as several kernel launches.
            memory_mb=peak_memory_mb(group.device) if logged else 0.0,
            data_s=metrics.data_s,
            compute_s=group.stopwatch.seconds,
        )
        self._receive = group.deferred_all_gather(own)

    def finish(self, step: int) -> SyncFlags:
        """After the update: return what holds for all ranks."""
        rows = self._receive()
        if self._stragglers:
            spent = [Spent(each.data_s, each.compute_s) for each in map(SyncFlags._make, rows)]
            self.logger.warn(self._stragglers.observe(step, spent, time.monotonic()))
        agreed = SyncFlags(*map(max, zip(*rows, strict=True)))
        if not agreed.check_preemption:
            return agreed
        self._checked_at = time.monotonic()
        with self.group.waiting():
            preempted = self.preempted()
        if preempted and self.group.is_rank_zero:
            self.logger.attempt.request_stop(PREEMPTION)
        return agreed._replace(stop=preempted or agreed.stop)

    def pause(self, count: int) -> bool:
        """Wait until the search releases the attempt, which returns True, or stops it."""
        heartbeat, attempt = self.group.heartbeat, self.logger.attempt
        if self.group.is_rank_zero:
            self.logger.flush()
            heartbeat.held = count
            while not (attempt.released(count) or attempt.stop_reason()):
                heartbeat.moves += 1
                time.sleep(attempt.run.poll_interval_s / 10)
            heartbeat.held = 0
        return self.group.broadcast(attempt.released(count))
