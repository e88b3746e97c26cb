"""What the ranks agree on in each step: all that depends on a clock."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from raytrain.engine.monitor.metrics import Meter, peak_memory_mb
from raytrain.engine.monitor.stragglers import Spent, Stragglers
from raytrain.engine.session import Session

NOTICE_EVERY_S = 5.0


class SyncFlags(NamedTuple):
    """What a rank tells the others. The largest of each value holds for all."""

    stop: float
    save: float
    ask_notice: float
    waited_s: float
    memory_mb: float
    data_s: float
    compute_s: float


class StepSync:
    """All ranks construct it and call it together."""

    def __init__(self, session: Session, meter: Meter) -> None:
        self.session, self.meter = session, meter
        self._asked_at = time.monotonic()
        nodes = session.group.gather(session.group.heartbeat.node)
        micro_batches = session.task.config.train.micro_batches or len(nodes)
        self._stragglers = Stragglers(nodes, micro_batches) if len(nodes) > 1 else None

    def message(self, logged: bool = True) -> SyncFlags:
        """Reading a GPU's memory takes as long as several launches, so only a point has it."""
        session, group = self.session, self.session.group
        return SyncFlags(
            stop=session.stop.is_set(),
            save=session.save_overdue(),
            ask_notice=group.is_rank_zero and time.monotonic() - self._asked_at > NOTICE_EVERY_S,
            waited_s=self.meter.waited_s,
            memory_mb=peak_memory_mb(group.device) if logged else 0.0,
            data_s=self.meter.data_s,
            compute_s=group.stopwatch.seconds,
        )

    def reach(self, rows: Sequence[Sequence[float]]) -> SyncFlags:
        """Return what holds for all ranks, from each one's message."""
        session = self.session
        if self._stragglers:
            spent = [Spent(each.data_s, each.compute_s) for each in map(SyncFlags._make, rows)]
            if warning := self._stragglers.observe(session.progress.step, spent, time.monotonic()):
                session.note(warning, "warning")
        agreed = SyncFlags(*map(max, zip(*rows, strict=True)))
        if agreed.ask_notice:
            self._asked_at = time.monotonic()
            return agreed._replace(stop=session.preempted() or agreed.stop)
        return agreed
