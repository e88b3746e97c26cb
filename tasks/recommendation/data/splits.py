"""Assigning each interaction to training, validation or the test."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data.values import Floats, dates
from raytrain.engine.plan import derive_seed, stream
from raytrain.errors import UsageError
from raytrain.task import Indices, Seeds

from ..config import InteractionData
from ..models.base.catalogue import CONTEXT, TEST, TRAIN, VAL
from ..models.base.ragged import stable_order
from .interactions import Interactions

Parts = NDArray[np.int8]
COARSE = 0.05
"""Share of the users whose times may all tie without a warning."""


def ratio_sizes(sizes: Indices, val: float, test: float) -> tuple[Indices, Indices]:
    """Return the validation and test rows of groups of these sizes, by RecBole's rounding."""
    # Without the margin, 0.29 × 100 would round down to 28.
    held = [np.floor(share * sizes + 1e-9).astype(np.int64) for share in (test, val)]
    for count, share in zip(held, (test, val), strict=True):
        count += (share > 0) & (count == 0) & (sizes - held[0] - held[1] > 1)
    return held[1], held[0]


def _last_sizes(sizes: Indices, val: float, test: float) -> tuple[Indices, Indices]:
    tested = ((test > 0) & (sizes > 1)).astype(np.int64)
    return ((val > 0) & (sizes - tested > 1)).astype(np.int64), tested


def first_rows(user: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark each user's first row."""
    first = np.full(user.max(initial=0) + 1, len(user))
    np.minimum.at(first, user, np.arange(len(user)))
    return np.asarray(first[user] == np.arange(len(user)))


def _by_count(user: NDArray[np.int32], data: InteractionData, shares: tuple[float, float]) -> Parts:
    """Hold out the last rows of each user, or of all."""
    last = data.split == "leave_one_out"
    group = user if data.per_user or last else np.zeros_like(user)
    sizes = np.bincount(group)
    val, test = (_last_sizes if last else ratio_sizes)(sizes, *shares)
    counts = np.stack([sizes - val - test, val, test], 1)
    parts = np.empty(len(user), np.int8)
    cycle = np.tile(np.array([TRAIN, VAL, TEST], np.int8), len(sizes))
    parts[stable_order(group)] = cycle.repeat(counts.ravel())
    return parts


def in_days(moments: Floats) -> Floats:
    """Convert Unix times, dates like 20240131 or a spreadsheet's 45322, as their size shows."""
    latest = moments.max()
    if moments.min() >= 20_000 and latest < 80_000:
        return moments.copy()
    if moments.min() >= 1900_00_00 and latest < 2200_00_00:
        distinct, inverse = np.unique(moments, return_inverse=True)
        seconds = dates(pa.chunked_array([[f"{each:.0f}" for each in distinct]]))
        if not np.isnan(seconds).any():
            return seconds[inverse] / 86400
    per_second = next((unit for unit in (1, 1e3, 1e6) if latest / unit < 1e10), 1e9)
    return moments / per_second / 86400


def _by_window(rows: Interactions, data: InteractionData, sequences: bool) -> Interactions:
    """Keep one window. A sequence falls where its last event does, and other rows on their own."""
    if rows.time is None:
        raise UsageError("data.split=window needs times. Name their column with data.time.")
    day = in_days(np.asarray(rows.time, np.float64))
    day -= day.min()
    if sequences:
        latest = np.zeros(len(rows.user_ids))
        np.maximum.at(latest, rows.user, day)
        day = latest[rows.user]
    start = data.offset_days + (data.window - 1) * data.shift_days
    test = start + data.train_days
    val = test - (data.val != "none") * data.test_days
    end = test + (data.test != "none") * data.test_days
    rows = replace(rows, part=np.searchsorted([val, test], day, "right").astype(np.int8))
    rows = rows.take((day >= start) & (day < end))
    trained = rows.part == TRAIN
    if not trained.any():
        raise UsageError(
            f"data.window={data.window} trains on days {start:g} to {val:g}, which hold nothing: "
            f"the data runs from day 0 to day {day.max():.4g}. Change it, data.offset_days or "
            "data.train_days."
        )
    known = np.isin(rows.item, rows.item[trained])
    rows = rows.take(known if sequences else known & np.isin(rows.user, rows.user[trained]))
    return rows.take(np.bincount(rows.user)[rows.user] > 1) if sequences else rows


def _by_time(time: Floats) -> Indices:
    whole = np.abs(time).max(initial=0) < 2**52 and (time == time.round()).all()
    if whole:
        return stable_order((time - time.min()).astype(np.int64))
    return np.argsort(time, kind="stable")


def in_time_order(rows: Interactions) -> Interactions:
    for clock in ("order", "time"):
        if (times := getattr(rows, clock)) is not None:
            rows = rows.take(_by_time(np.asarray(times, np.float64)))
    return rows


def ties(rows: Interactions) -> list[str]:
    """Warn if the times are too coarse to order the rows of many users."""
    if not (clocks := rows.clocks()):
        return []
    tied, one = np.ones(len(rows), bool), np.zeros(len(rows.user_ids))
    for clock in clocks:
        one[rows.user] = clock
        tied &= clock == one[rows.user]
    sizes = np.bincount(rows.user)
    same = int(((np.bincount(rows.user, tied) == sizes) & (sizes > 1)).sum())
    if same <= COARSE * (users := int((sizes > 1).sum())):
        return []
    return [
        f"For {same:,} of {users:,} users all times tie, so the order of the rows decides which "
        "item is the latest. If a column has finer times or numbers the events, name it with "
        "data.order."
    ]


def _hashes(seed: int, count: int, block: int = 1 << 15) -> Seeds:
    """`stream`, in blocks whose temporary arrays stay in the CPU's cache."""
    hashes = np.empty(count, np.uint64)
    for start in range(0, count, block):
        hashes[start : start + block] = stream(seed, start, min(block, count - start))
    return hashes


def _shares(data: InteractionData) -> tuple[float, float]:
    val, test = (0.0 if isinstance(share, str) else share for share in (data.val, data.test))
    return val, test


def split(
    rows: Interactions, data: InteractionData, sequences: bool, given: set[str]
) -> Interactions:
    """Return the rows in order, with their parts. Splits that were not `given` come from training.

    In a sequence, the first row is only context: the rows after it are what is split.
    """
    if data.split == "random":
        # The order of `shuffled`. Grouping by user now leaves the later sorts nothing to do.
        group = rows.user if data.per_user else np.zeros_like(rows.user)
        order = stable_order(group, _hashes(derive_seed(data.seed, "split"), len(rows)))
        rows = replace(rows, time=None, order=None).take(order)
        del order
    else:
        rows = in_time_order(rows)
    if len(given) > 1:
        rows = rows.take(stable_order(np.maximum(rows.part, TRAIN)))
    if data.split == "window":
        rows = _by_window(rows, data, sequences)
    part = rows.part.copy()
    if sequences:
        part[first_rows(rows.user)] = CONTEXT
    if data.split != "window":
        val, test = _shares(data)
        shares = val * ("val" not in given), test * ("test" not in given)
        part[part == TRAIN] = _by_count(rows.user[part == TRAIN], data, shares)
    if data.val == "none":
        part[part == VAL] = TRAIN
    rows = replace(rows, part=part)
    return rows.take(part != TEST) if data.test == "none" else rows


def describe(data: InteractionData, given: set[str], timed: bool) -> str:
    val, test = _shares(data)
    if len(given) > 1:
        held = [n for n, share in (("val", val), ("test", test)) if share and n not in given]
        return "as given" + "".join(f", {name} held out ({data.split})" for name in held)
    if data.split == "window":
        return (
            f"window {data.window}: {data.train_days:g} days, then {data.test_days:g}, "
            f"from day {data.offset_days + (data.window - 1) * data.shift_days:g}"
        )
    if data.split == "leave_one_out":
        return f"leave-one-out, by {'time' if timed else 'the order of rows'}"
    shares = "/".join(f"{100 * share:g}" for share in (1 - val - test, val, test))
    seed = f", data.seed={data.seed}" * (data.split == "random")
    return f"{data.split} {shares} {'per user' if data.per_user else 'over all rows'}{seed}"
