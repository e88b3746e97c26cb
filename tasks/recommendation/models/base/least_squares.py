"""Weighted least squares for implicit feedback (Hu, Koren and Volinsky, 2008).

A row x minimises Σ c (p − x·y)² + l2 |x|² over the vectors y of the other side. Where the two met,
p is 1 and c is 1 + `confidence`. Elsewhere p is 0 and c is 1.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.errors import UsageError
from raytrain.nn.linear import linear
from raytrain.task import Indices

from .ragged import Lists


class Pattern:
    """Which columns each row has met, as a sparse matrix on a device."""

    def __init__(self, column: Indices, lengths: Indices, columns: int, like: Tensor) -> None:
        """`column` has those of one row after another."""
        self.column, sizes = (torch.from_numpy(x).to(like.device) for x in (column, lengths))
        self.edges = functional.pad(sizes.cumsum(0), (1, 0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            self.matrix = torch.sparse_csr_tensor(
                *(self.edges, self.column, like.new_zeros(len(self.column))),
                (len(sizes), columns),
                check_invariants=False,
            )

    def dots(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the dot product of each pair."""
        dots: Tensor = torch.sparse.sampled_addmm(self.matrix, rows, columns.T, beta=0).values()
        return dots

    def sums(self, weights: Tensor, columns: Tensor) -> Tensor:
        """Return, for each row, the weighted sum of its columns' vectors."""
        return functional.embedding_bag(
            self.column, columns, self.edges[:-1], mode="sum", per_sample_weights=weights
        )


class Whitened(NamedTuple):
    """The fixed side, in the basis in which YᵀY + l2·I is the identity.

    There a row's matrix is I + confidence · Σ yyᵀ over its own few pairs. Conjugate gradients then
    need no dense product, and fewer steps.
    """

    vectors: Tensor
    into: Tensor
    back: Tensor
    """`linear(rows, into)` takes the other side into that basis, and this takes it back."""

    @classmethod
    def of(cls, fixed: Tensor, l2: float) -> "Whitened":
        gram = (fixed.T @ fixed).double()
        gram.diagonal().add_(l2)
        lower, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise UsageError(f"With model.l2={l2:g}, the least squares have no solution. Raise it.")
        inverse, lower = lower.inverse().to(fixed.dtype), lower.to(fixed.dtype)
        return cls(
            linear(fixed, inverse.contiguous()), lower.T.contiguous(), inverse.T.contiguous()
        )


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def improve(
    rows: Tensor, pattern: Pattern, fixed: Tensor, confidence: float, steps: int
) -> tuple[Tensor, Tensor]:
    """Take steps of conjugate gradients (Takács et al., 2011) from these rows, all whitened.

    Returns the rows, and the sum of their objectives. No row depends on another.
    """
    errors = 1 - pattern.dots(rows, fixed)
    total = ((confidence * errors + 2) * errors - 1).sum(dtype=torch.float64)
    total += rows.square().sum(dtype=torch.float64)
    direction = residual = pattern.sums(errors.mul_(confidence).add_(1), fixed).sub_(rows)
    squares, tiny = _row_dots(residual, residual), torch.finfo(rows.dtype).tiny
    for step in range(1, steps + 1):
        weights = pattern.dots(direction, fixed).mul_(confidence)
        product = pattern.sums(weights, fixed).add_(direction)
        length = squares / _row_dots(direction, product).clamp_(min=tiny)
        rows = rows.addcmul(length, direction)
        total -= (length * squares).sum(dtype=torch.float64)
        if step < steps:
            residual = residual.addcmul(length, product, value=-1)
            before, squares = squares, _row_dots(residual, residual)
            direction = residual.addcmul(squares / before.clamp(min=tiny), direction)
    return rows, total


def solve(sets: Lists, fixed: Whitened, confidence: float) -> Tensor:
    """Return the best row for each set. As many steps as a row has numbers are exact."""
    vectors = fixed.vectors
    start, pattern = (
        vectors.new_zeros(sets.count, vectors.shape[1]),
        Pattern(sets.item, sets.sizes, len(vectors), vectors),
    )
    return linear(improve(start, pattern, vectors, confidence, vectors.shape[1])[0], fixed.back)
