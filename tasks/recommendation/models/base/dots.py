"""Dot products of chosen rows of two tables, with a backward pass that copies no rows.

On a CPU, NumPy does the small jobs: a call of torch's costs more than their arithmetic.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .ragged import stable_order

SMALL = 1 << 20
"""Numbers in the chosen rows, up to which one thread is faster than several."""
BLOCK = 1 << 16
"""Numbers that are gathered at once, and stay in the processor's cache."""


def _rows(table: Tensor, numbers: Tensor) -> Tensor:
    # On a CPU, bags of one row are several times as fast as `index_select`.
    return functional.embedding_bag(numbers.reshape(-1, 1), table, mode="sum")


def _suits_numpy(table: Tensor) -> bool:
    return table.is_cpu and table.element_size() >= 4


def products(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`dots`, without a gradient."""
    left, right, each = left.detach(), right.detach(), columns.shape[1] * right.shape[1]
    if not (_suits_numpy(left) and _suits_numpy(right) and len(rows) * each <= SMALL):
        gathered = _rows(right, columns).view(*columns.shape, -1)
        return gathered.mul_(_rows(left, rows)[:, None]).sum(2)
    ours, theirs, own, chosen = (tensor.numpy() for tensor in (left, right, rows, columns))
    result, step = np.empty(chosen.shape, theirs.dtype), max(1, BLOCK // each)
    for part in (slice(start, start + step) for start in range(0, len(own), step)):
        pair = ours.take(own[part], 0), theirs.take(chosen[part], 0)
        np.einsum("nk,nmk->nm", *pair, out=result[part])
    return torch.from_numpy(result)


def _sum_into(count: int, to: Any, table: Tensor, rows: Any, weights: Any) -> Tensor:
    """Return `count` rows, where `weights[n] × table[rows[n]]` was added to row `to[n]`."""
    if isinstance(to, Tensor):
        order, sizes = to.argsort(stable=True), torch.bincount(to, minlength=count)
        rows, weights, starts = rows[order], weights[order], sizes.cumsum(0) - sizes
    else:
        counts = np.bincount(to, minlength=count)
        if (to[1:] < to[:-1]).any():
            rows, weights = rows.take(turns := stable_order(to)), weights.take(turns)
        rows, weights, starts = map(torch.from_numpy, (rows, weights, counts.cumsum() - counts))
    weights = weights.to(table.dtype)
    return torch.embedding_bag(table.detach(), rows, starts, per_sample_weights=weights)[0]


def gradients(
    left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of both tables, given those of their `dots`."""
    flat: tuple[Any, Any, Any]
    if _suits_numpy(slopes):
        flat = (
            rows.numpy().repeat(columns.shape[1]),
            columns.numpy().ravel(),
            slopes.numpy().ravel(),
        )
    else:
        flat = rows[:, None].expand_as(columns).flatten(), columns.flatten(), slopes.flatten()
    own, chosen, weights = flat
    to_left = _sum_into(len(left), own, right, chosen, weights)
    return to_left, _sum_into(len(right), chosen, left, own, weights)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        context.save_for_backward(left, right, rows, columns)
        return products(left, right, rows, columns)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        left, right, rows, columns = context.saved_tensors
        return *gradients(left, right, rows, columns, gradient), None, None


def dots(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `left[rows[n]] · right[columns[n, m]]`."""
    if not left.is_cpu or torch.compiler.is_compiling():  # sorting by row would wait for a GPU
        chosen = right.index_select(0, columns.flatten()).view(*columns.shape, right.shape[1])
        return (chosen * left.index_select(0, rows)[:, None]).sum(2)
    result: Tensor = _Dots.apply(left, right, rows, columns)  # type: ignore[no-untyped-call]
    return result
