"""Turning a table's categories, vectors and missing values into numbers for the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain.errors import UsageError

from .readers.source import room

Cells = NDArray[Any]
"""(examples, columns) of floats, where NaN is missing, or of floats, categories and vectors."""


@dataclass(frozen=True)
class Feature:
    """One input column, as the training split has it."""

    name: str
    categories: list[str] | None = None
    """Each becomes a 0 or 1. The empty one stands for a missing value."""
    length: int = 0
    """Of a vector."""
    fill: float = 0.0
    """The mean, which replaces a missing number."""
    gaps: bool = False
    """Whether training had missing values. Such a number is followed by a 1 where it is missing."""

    @property
    def width(self) -> int:
        return self.length or (1 + self.gaps if self.categories is None else len(self.categories))


def are_plain(cells: Cells) -> bool:
    return cells.dtype != object and not np.isnan(cells).any()


def _fitted(name: str, column: NDArray[Any]) -> Feature:
    if isinstance(column[0], str):
        return Feature(name, sorted(seen := set(column)), gaps="" in seen)
    if isinstance(column[0], np.ndarray):
        return Feature(name, length=len(column[0]))
    gaps = np.isnan(numbers := column.astype(np.float64))
    mean = 0.0 if gaps.all() else float(numbers[~gaps].mean())
    return Feature(name, fill=mean, gaps=bool(gaps.any()))


def fit(names: Sequence[str], train: Cells) -> list[Feature]:
    return [_fitted(name, column) for name, column in zip(names, train.T, strict=True)]


def expand(cells: Cells, features: Sequence[Feature]) -> NDArray[np.float32]:
    """A category that training did not have is all zeros."""
    width = sum(each.width for each in features)
    if (size := 4 * len(cells) * width) > (limit := room(2)):
        raise UsageError(
            f"{len(cells):,} rows of {width:,} numbers need {size >> 20:,} MB, over the limit of "
            f"{limit >> 20:,} MB. The widest column is {max(features, key=lambda f: f.width).name}."
            " Leave it out with data.ignore."
        )
    numbers, start = np.zeros((len(cells), width), np.float32), 0
    for feature, column in zip(features, cells.T, strict=True):
        block = numbers[:, start : (start := start + feature.width)]
        if feature.categories is not None:
            places = {name: place for place, name in enumerate(feature.categories)}
            codes = np.array([places.get(each, -1) for each in column])
            block[codes >= 0, codes[codes >= 0]] = 1
        elif feature.length:
            block[:] = np.stack(list(column))
        else:
            gaps = np.isnan(own := column.astype(np.float32))
            block[:, 0], block[:, 1:] = np.where(gaps, feature.fill, own), gaps[:, None]
    return numbers


def unknown(cells: Cells, features: Sequence[Feature]) -> Iterator[tuple[str, list[str]]]:
    """Yield each column that has categories which training did not have, with those cells."""
    for feature, column in zip(features, cells.T, strict=True):
        known = set(feature.categories or ())
        if known and (others := [each for each in column if each not in known]):
            yield feature.name, others
