"""Which parameters are sharded, and which of their rows a rank has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from raytrain.runs.shards import rows_of


def is_shardable(owner: nn.Module, parameter: Tensor | None) -> bool:
    """Matrices are. Vectors and norms are small, and stay in full precision on every rank.

    So do recurrent layers, whose weights cuDNN moves to a buffer of its own.
    """
    if type(parameter) is not nn.Parameter or parameter.ndim < 2 or not parameter.numel():
        return False
    kept = isinstance(owner, nn.RNNBase) or "Norm" in type(owner).__name__
    return parameter.is_floating_point() and parameter.is_contiguous() and not kept


def shardable(model: nn.Module) -> set[Tensor]:
    owned = [(module, each) for module in model.modules() for each in module.parameters(False)]
    kept = {each for module, each in owned if not is_shardable(module, each)}
    return {each for _, each in owned if each not in kept}


@dataclass
class Layout:
    ranks: Sequence[Sequence[int]]
    """A row for each replica of the model, with the rank of each of its shards."""
    rank: int
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    """Once the model is wrapped: the whole shape of each sharded weight, by its names."""

    def __post_init__(self) -> None:
        self.count = len(self.ranks[0])
        self.replica, self.index = divmod(
            [rank for row in self.ranks for rank in row].index(self.rank), self.count
        )

    @classmethod
    def within_nodes(cls, nodes: Sequence[str], rank: int) -> "Layout":
        """`nodes` has each rank's. Where their sizes differ, a larger one has several replicas."""
        ranks = sorted(range(len(nodes)), key=lambda each: nodes.index(nodes[each]))
        count = math.gcd(*map(nodes.count, set(nodes)))
        return cls([ranks[start : start + count] for start in range(0, len(ranks), count)], rank)

    def rows(self, total: int) -> slice:
        return rows_of(total, self.index, self.count)
