"""Dot products of chosen rows of two tables, with a backward pass that copies no rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .lists import stable_order


def _rows(table: Tensor, numbers: Tensor) -> Tensor:
    # On a CPU, bags of one row are several times as fast as `index_select`.
    return functional.embedding_bag(numbers.reshape(-1, 1), table, mode="sum")


def _sum_into(count: int, to: Tensor, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return `count` rows, where `weights[n] × table[rows[n]]` was added to row `to[n]`."""
    order = torch.from_numpy(stable_order(to.numpy())) if to.is_cpu else to.argsort(stable=True)
    sizes = torch.bincount(to, minlength=count)
    rows, weights = rows.index_select(0, order), weights.index_select(0, order).to(table.dtype)
    starts = sizes.cumsum(0) - sizes
    return functional.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        context.save_for_backward(left, right, rows, columns)
        products = _rows(right.detach(), columns).view(*columns.shape, -1)
        return products.mul_(_rows(left.detach(), rows)[:, None]).sum(2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        left, right, rows, columns = (each.detach() for each in context.saved_tensors)
        rows = rows[:, None].expand_as(columns).flatten()
        columns, weights = columns.flatten(), gradient.flatten()
        to_left = _sum_into(len(left), rows, right, columns, weights)
        return to_left, _sum_into(len(right), columns, left, rows, weights), None, None


def dots(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `left[rows[n]] · right[columns[n, m]]`."""
    products: Tensor = _Dots.apply(left, right, rows, columns)  # type: ignore[no-untyped-call]
    return products
