"""Matrix factorization: models with an embedding for each user and each item."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from .catalogue import Catalogue
from .config import RecommenderModel
from .fold_in import MeanToUser
from .recommender import Batch, Query, Recommender, lookup, table


class Factors(Recommender):
    uses: ClassVar[tuple[str, ...]] = ("width", "l2", "negatives", "sampling")
    defaults: ClassVar = {
        "train.batch_size": 8192,
        "model.negatives": 4,
        "train.patience": 6,
    }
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

    def tables(self) -> tuple[Tensor, ...]:
        """Return the vectors of the users, and those of the items."""
        return self.users, self.items

    def encode(self, query: Query) -> Tensor:
        return lookup(self.tables()[0], query.user)

    def vectors(self) -> Tensor:
        return self.tables()[1]

    def fold_in(self) -> MeanToUser:
        return MeanToUser(self.catalogue, *self.tables())

    def loss(self, batch: Batch) -> Tensor:
        """An example has one target, so the table of users can stand for the codes."""
        user, targets = batch.query.user, batch.targets
        total = self.losses(self.tables()[0], targets._replace(code=user)).sum()
        if not self.settings.l2:
            return total
        norms = _half_squares(self.users, user) + _half_squares(self.items, targets.items.flatten())
        return total + self.settings.l2 * norms


def uses(rows: Tensor, used: Tensor) -> Tensor:
    """Return how often each row is used, as a column. −1 is none."""
    # `bincount` would wait for a GPU, to learn the size of its result:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_subclasses/fake_impls.py#L1856
    counts = used.new_zeros(len(rows) + 1).scatter_add_(0, used + 1, torch.ones_like(used))
    return counts[1:, None].to(rows.dtype)


def _half_squares(rows: Tensor, used: Tensor) -> Tensor:
    """Sum half the squared norm of a row for each use, which adds up over examples."""
    # One factor is constant, so this has the right gradient, and twice the right value.
    twice = torch.dot((rows.detach() * uses(rows, used)).flatten(), rows.flatten())
    return twice - twice.detach() / 2
