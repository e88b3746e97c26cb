"""Models with one vector for each user and each item."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from .catalogue import Catalogue
from .config import RecommenderModel
from .recommender import Batch, Query, Recommender, lookup, table


class Factors(Recommender):
    uses: ClassVar[tuple[str, ...]] = ("width", "l2", "negatives", "sampling")
    takes_labels = True

    def __init__(
        self,
        settings: RecommenderModel,
        catalogue: Catalogue,
        init: Callable[[Tensor], Tensor] = nn.init.xavier_normal_,
    ) -> None:
        super().__init__(settings, catalogue)
        self.users = table(catalogue.users, settings.width, init)
        self.items = table(catalogue.items, settings.width, init)

    def encode(self, query: Query) -> Tensor:
        return lookup(self.users, query.user)

    def vectors(self) -> Tensor:
        return self.items

    def loss(self, batch: Batch) -> Tensor:
        return super().loss(batch) + self.penalty(batch)

    def penalty(self, batch: Batch) -> Tensor | float:
        """Half the squared norms of each example's own rows, so that it adds up over examples."""
        if not self.settings.l2:
            return 0.0
        items = batch.targets.items
        total = sum(
            (torch.bincount(used + 1, minlength=len(rows) + 1)[1:] * (rows * rows).sum(1)).sum()
            for rows, used in ((self.users, batch.query.user), (self.items, items.flatten()))
        )
        return total * self.settings.l2 / 2
