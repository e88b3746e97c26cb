"""What a driver tells its workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from raytrain.runs.attempt import Attempt
from raytrain.storage import s3
from raytrain.storage.s3_folder import folder_at

STARTUP_S = 600.0
"""Workers get at least this long to start, however short `train.timeout` is."""
PREPARING = timedelta(days=7)
"""How long ranks wait for another to prepare the data."""


@dataclass(frozen=True)
class Job:
    """The argument of `run_worker`. All else is in the run folder."""

    run: str
    number: int
    data: str
    """The prepared data. Empty on a cluster, where each node prepares its own."""
    workers: int
    threads: int
    device: str
    test: bool = True
    pause_points: Sequence[int] = ()
    """Counts of scheduled validations, after which the workers wait to be released or stopped."""
    timed_steps: int = 0
    """Of a profile, whose workers end after those and a trace."""

    @property
    def attempt(self) -> Attempt:
        return Attempt(folder_at(s3.parse(self.run)), self.number)
