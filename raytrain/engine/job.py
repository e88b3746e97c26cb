"""What a driver tells its workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.runs.attempt import Attempt
from raytrain.runs.folder import Folder

STARTUP_S = 600.0
"""Workers get at least this long to start, however short `train.timeout` is."""


@dataclass(frozen=True)
class Job:
    """Plain values, so that it travels as JSON. All else is in the run folder."""

    run: str
    number: int
    data: str
    workers: int
    threads: int
    device: str
    test: bool = True
    holds: Sequence[int] = ()
    """Counts of scheduled validations, after which the workers wait to be released or stopped."""

    @property
    def attempt(self) -> Attempt:
        return Attempt(Folder(Path(self.run)), self.number)
