"""LightGCN: factors that are smoothed over the graph of interactions (He et al., 2020)."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.factors import Factors
from .base.recommender import Batch


class _Smooth(torch.autograd.Function):
    """The map is linear and symmetric, so its backward pass is the map itself."""

    @staticmethod
    def forward(context: Any, rows: Tensor, model: "LightGcn") -> Tensor:
        context.model = model
        return model.smooth(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.model.smooth(gradient.contiguous()), None


class LightGcn(Factors):
    defaults: ClassVar = {**Factors.defaults, "optim.lr": 0.03, "model.l2": 1e-3}
    uses = (*Factors.uses, "layers")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue, nn.init.xavier_uniform_)
        user, item = catalogue.graph()
        item = item + catalogue.users
        nodes = catalogue.users + catalogue.items
        by_item = np.sort(item * nodes + user) % nodes
        degrees = np.bincount(np.append(user, item), minlength=nodes)
        neighbours = np.append(item, by_item)
        weights = (degrees.repeat(degrees) * degrees[neighbours]) ** -0.5
        self.neighbours = nn.Buffer(torch.from_numpy(neighbours), persistent=False)
        self.starts = nn.Buffer(torch.from_numpy(degrees.cumsum() - degrees), persistent=False)
        self.weights = nn.Buffer(torch.from_numpy(weights).float(), persistent=False)
        self._smoothed: tuple[Tensor, ...] = ()

    def smooth(self, rows: Tensor) -> Tensor:
        total = rows.clone()
        for _ in range(self.settings.layers):
            # This is a sparse matrix product, and on a CPU the fastest that torch has.
            rows = functional.embedding_bag(
                self.neighbours, rows, self.starts, mode="sum", per_sample_weights=self.weights
            )
            total += rows
        return total.div_(self.settings.layers + 1)

    def tables(self) -> tuple[Tensor, ...]:
        """Smooth once for each training pass, and once for a whole evaluation."""
        if not self._smoothed:
            rows = torch.cat([self.users, self.items])
            rows = _Smooth.apply(rows, self)  # type: ignore[no-untyped-call]
            self._smoothed = rows.split([len(self.users), len(self.items)])
        return self._smoothed

    def train(self, mode: bool = True) -> Self:
        self._smoothed = ()
        return super().train(mode)

    def loss(self, batch: Batch) -> Tensor:
        total, self._smoothed = super().loss(batch), ()
        return total
