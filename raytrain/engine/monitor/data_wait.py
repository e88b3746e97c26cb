"""Noticing that a run waits for its data, and how many loader processes it would need."""

import math

from raytrain.engine.monitor.logger import RunLogger
from raytrain.runs.journal import EVENTS, Tail

SHARE = 1 / 3
LEAST_S, LEAST_STEPS = 2.0, 5
"""Before it has waited this long, in so many steps, a run's share says little."""
TOLD = "waited_with_loaders"


def loaders_needed(loaders: int, share: float) -> int:
    """Return how many would load as fast as a rank computes, which now waits for this share."""
    needed = math.ceil(max(1, loaders) / max(1 - share, 0.01))
    return max(loaders + 1, min(needed, max(8, 2 * loaders), 256))


class DataWait:
    """Warns once in a run, and again only after a resume with other `train.loaders`."""

    def __init__(self, logger: RunLogger, loaders: int) -> None:
        self.logger, self.loaders = logger, loaders
        self._first: tuple[int, float, float] | None = None
        self.silent = not logger.enabled

    def observe(self, step: int, waited_s: float, train_s: float) -> None:
        """Take the totals after each step. The first, which starts the loaders, is left out."""
        if self.silent:
            return
        first = self._first = self._first or (step, waited_s, train_s)
        waited, spent = waited_s - first[1], train_s - first[2]
        if waited < LEAST_S or waited <= SHARE * spent or step - first[0] < LEAST_STEPS:
            return
        self.silent, share = True, min(1.0, waited / spent)
        events = Tail(self.logger.attempt.run, EVENTS).read()
        if all(each.get(TOLD) != self.loaders for each in events):
            self.logger.note(
                f"Training has waited for data for {share:.0%} of its time so far. Try "
                f"train.loaders={loaders_needed(self.loaders, share)}, which a resume may set. "
                "`raytrain profile` shows where each rank's time goes.",
                "warning",
                **{TOLD: self.loaders},
            )
