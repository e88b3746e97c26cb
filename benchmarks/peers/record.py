"""What a comparison is given, and what it returns."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from common import Measured, curve


@dataclass(frozen=True)
class Bench:
    work: Path
    data: Path
    """Holds multi30k, gowalla and msvd-qa."""
    fashion_mnist: Path
    cores: int
    smoke: bool

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full


@dataclass(frozen=True)
class Side:
    figure: float
    megabytes: float
    quality: str = ""


@dataclass(frozen=True)
class Comparison:
    peer: Side | None
    raytrain: Side
    quality: str = ""
    """What the two sides' qualities are."""


def median_lap(times: Sequence[float]) -> float:
    """The first time is the end of a lap, so that lap is the warm-up."""
    return statistics.median(after - before for before, after in pairwise(times))


def median_side(sides: Sequence[Side]) -> Side:
    return sorted(sides, key=lambda side: side.figure)[len(sides) // 2]


def points(run: Measured, key: str) -> dict[int, float]:
    return dict(curve(Path(run.result["path"]), key))


def times_of(run: Measured, key: str) -> dict[int, float]:
    """Return when each point of a curve was written."""
    return dict(curve(Path(run.result["path"]), key, "time"))
