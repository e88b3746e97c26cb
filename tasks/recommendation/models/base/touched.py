"""Sparse updates: a pass runs on copies of the rows that its batch touches, numbered anew."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain.nn.rows import take_rows

from .ragged import stable_order
from .recommender import Batch, Recommender


def _renumbered(*parts: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the distinct numbers, sorted, and the parts as places among them. −1 stays."""
    shifted = np.concatenate([[0], *(each.numpy().ravel() + 1 for each in parts)])
    ordered = shifted[order := stable_order(shifted)]
    first = np.append(False, ordered[1:] != ordered[:-1])
    shifted[order] = first.cumsum() - 1
    places = torch.from_numpy(shifted[1:]).split([each.numel() for each in parts])
    shaped = [each.view_as(part) for each, part in zip(places, parts, strict=True)]
    return torch.from_numpy(ordered[first] - 1), shaped


class Compact(NamedTuple):
    batch: Batch
    rows: dict[str, Tensor]
    """What its numbers of a `user` and of an `item` stand for."""


def compact(batch: Batch) -> Compact:
    """On the host, so that a GPU need not be waited for."""
    query, targets = batch
    users, [user] = _renumbered(query.user)
    names = [name for name in ("items", "pool") if name in targets._fields]
    items, [history, *own] = _renumbered(query.history, *(getattr(targets, x) for x in names))
    query = query._replace(user=user, history=history)
    targets = targets._replace(**dict(zip(names, own, strict=True)))
    return Compact(Batch(query, targets), {"user": users, "item": items})


class _Rows(torch.autograd.Function):
    """Distinct, sorted rows of a table, whose gradient is sparse."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.shape = table.shape
        return take_rows(table, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts = context.saved_tensors[0][None], gradient.contiguous(), context.shape
        return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False), None


@contextmanager
def touched_rows(model: Recommender, batch: Batch | Compact) -> Iterator[Batch]:
    """Within it, the model's tables of users and items have only a compact batch's rows."""
    batch, touched = batch if isinstance(batch, Compact) else (batch, {})
    owners: tuple[Any, ...] = model._parameters, model._buffers
    swapped = [
        (owner, name, whole, rows)
        for role, rows in touched.items()
        for owner in owners
        for name, whole in owner.items()
        if name.startswith(role)
    ]
    try:
        for owner, name, whole, rows in swapped:
            owner[name] = _Rows.apply(whole, rows)  # type: ignore[no-untyped-call]
        yield batch
    finally:
        for owner, name, whole, _ in swapped:
            owner[name] = whole
