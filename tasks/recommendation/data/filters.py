"""Removing incomplete and repeated rows, ratings out of range, and rare users and items."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain.data.values import ABSENT
from raytrain.errors import UsageError, quote

from ..config import InteractionData, changed
from .interactions import DataSummary, Interactions

Flags = NDArray[np.bool_]
Step = Callable[[Interactions], Flags]
"""Tells which rows stay."""
MANY_ROWS, LARGE_SHARE = 100, 0.01
"""An id with this many rows, or this share of all, is worth a warning if it looks like a gap."""


def _among(rows: Interactions, role: str, ids: pa.Array) -> Flags:
    listed = pc.is_in(getattr(rows, f"{role}_ids"), ids).to_numpy(zero_copy_only=False)
    return np.asarray(listed[getattr(rows, role)]) if listed.any() else np.zeros(len(rows), bool)


def complete(rows: Interactions) -> Flags:
    """A dash for both ids marks a row of units, or a rule."""
    blank, dashes = (
        [_among(rows, role, pa.array(marks)) for role in ("user", "item")]
        for marks in ([""], ["-", "--", "---"])
    )
    return ~(blank[0] | blank[1] | (dashes[0] & dashes[1]))


def placeholders(rows: Interactions, counted: Flags) -> list[str]:
    """Warn of ids like `NA` that hold many of the `counted` rows. They stay: one may be real."""
    warnings, many = [], max(2, min(MANY_ROWS, LARGE_SHARE * len(rows)))
    for role, example in (("user", ", such as the sessions'"), ("item", "")):
        ids = getattr(rows, f"{role}_ids")
        for code in pc.indices_nonzero(pc.is_in(pc.utf8_lower(ids), pa.array(ABSENT))).to_pylist():
            if (count := np.count_nonzero(counted & (getattr(rows, role) == code))) >= many:
                warnings.append(
                    f"{count:,} rows have the {role} {quote(ids[code].as_py())}, which looks like "
                    f"a missing value and counts as one {role}. Empty those cells to skip the "
                    f"rows, or name another column with data.{role}{example}."
                )
    return warnings


def _deduplicated(rows: Interactions, keep: str) -> Flags:
    """Sorting by two keys is slow, so only rows that may have a duplicate are sorted by time."""
    pairs, stays = rows.pairs(), np.ones(len(rows), bool)
    ordered, low_bits = np.sort(pairs), (1 << min(24, len(rows).bit_length())) - 1
    repeated = np.zeros(low_bits + 1, bool)
    repeated[ordered[1:][ordered[1:] == ordered[:-1]] & low_bits] = True
    duplicates = np.flatnonzero(repeated[np.bitwise_and(pairs, low_bits, out=ordered)])
    duplicates = duplicates[np.lexsort([each[duplicates] for each in (*rows.clocks(), pairs)])]
    repeats = np.diff(pairs[duplicates]) == 0
    stays[(duplicates[1:] if keep == "first" else duplicates[:-1])[repeats]] = False
    return stays


def _in_range(rows: Interactions, low: float | None, high: float | None) -> Flags:
    if rows.rating is None:
        raise UsageError(
            "data.min_rating and data.max_rating need ratings, and the data has none. "
            "Name their column with data.rating."
        )
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return (rows.rating >= low) & (rows.rating <= high)


def _k_core(rows: Interactions, data: InteractionData) -> Flags:
    """Each removal can push others below their least count, so repeat until none is."""
    alive = np.arange(len(rows))
    limits = (data.min_per_user, data.max_per_user), (data.min_per_item, data.max_per_item)
    while True:
        stays = np.ones(len(alive), bool)
        for codes, (least, most) in zip((rows.user[alive], rows.item[alive]), limits, strict=True):
            counts = np.bincount(codes)
            stays &= ((counts >= least) & (counts <= (most or len(rows))))[codes]
        if stays.all():
            return np.bincount(alive, minlength=len(rows)) > 0
        alive = alive[stays]


def _settings(data: InteractionData, *names: str) -> str:
    """Spell out those of the settings that remove anything."""
    return ", ".join(f"data.{name}={getattr(data, name):g}" for name in changed(data, names))


def chosen_steps(data: InteractionData, listed: Mapping[str, pa.Array]) -> dict[str, Step]:
    """Return the filters that the settings ask for, in order, by what they remove."""
    steps: dict[str, Step] = {}
    if data.dedupe != "none":
        label = f"repeats of a user and item (data.dedupe={data.dedupe})"
        steps[label] = partial(_deduplicated, keep=data.dedupe)
    if told := _settings(data, "min_rating", "max_rating"):
        step = partial(_in_range, low=data.min_rating, high=data.max_rating)
        steps[f"ratings out of range ({told})"] = step
    for role, ids in listed.items():
        steps[f"{role}s not listed (data.listed_only)"] = partial(_among, role=role, ids=ids)
    if told := _settings(data, "min_per_user", "max_per_user", "min_per_item", "max_per_item"):
        steps[f"rows outside the k-core ({told})"] = partial(_k_core, data=data)
    return steps


def _counts(rows: Interactions) -> NDArray[np.int64]:
    """Count the rows, the users and the items. An empty cell is no id."""
    counts = [len(rows)]
    for codes, ids in ((rows.user, rows.user_ids), (rows.item, rows.item_ids)):
        named = pc.not_equal(ids, "").to_numpy(zero_copy_only=False)
        used = np.zeros(len(ids), bool)
        used[codes] = True
        counts.append(int(np.count_nonzero(used & named)))
    return np.array(counts)


def _spelled(census: NDArray[np.int64]) -> str:
    pairs = zip(census.tolist(), ("row", "user", "item"), strict=True)
    return "{}, {} and {}".format(*(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in pairs))


def apply(rows: Interactions, steps: Mapping[str, Step], summary: DataSummary) -> Interactions:
    """Return the complete rows that the steps leave, and tell what each of them removed."""
    size = _counts(rows)
    summary.notes.append(f"Read {_spelled(size)}.")
    bad = ["bad ratings or times (data.on_bad=skip)"] if summary.skipped else []
    summary.protocol["filtered"] = "; ".join([*bad, *steps]) or "nothing"
    if incomplete := len(rows) - int(np.count_nonzero(complete(rows))):
        summary.skipped += incomplete
        steps = {"rows without a user or an item": complete, **steps}
    for label, step in steps.items():
        stays = step(rows)
        if not stays.any():
            raise UsageError(
                f"No interaction is left: the last {len(rows):,} were removed as {label}."
            )
        before = size
        if not stays.all():
            size = _counts(rows := rows.take(stays))
        lost = "nothing" if stays.all() else _spelled(before - size)
        summary.notes.append(f"Filter of {label}: removed {lost}.")
    return rows
