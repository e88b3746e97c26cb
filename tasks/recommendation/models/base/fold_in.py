"""Codes for users that training has not seen, in models that have a vector for each user."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .catalogue import TRAIN, Catalogue
from .ragged import Lists

USERS = 100_000
"""The most that the map is fitted on, spread evenly over all."""
RIDGE = 0.01
"""As a share of the inputs' mean square."""


class MeanToUser:
    """Ridge regression from the mean vector of a user's items to the user's own."""

    def __init__(self, catalogue: Catalogue, users: Tensor, items: Tensor) -> None:
        self.items, first, end = items, catalogue.start(TRAIN), catalogue.end(TRAIN)
        trained = np.flatnonzero(end > first)
        trained = trained[:: -(-len(trained) // USERS)]
        means = self._means(catalogue.lists(first[trained], end[trained]).as_sets()).double()
        codes = users[torch.from_numpy(trained).to(users.device)].double()
        centre = means.mean(0)
        gram = (means - centre).T @ (means - centre)
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(gram, (means - centre).T @ codes).T
        self.weight, self.bias = weight.to(users), (codes.mean(0) - weight @ centre).to(users)

    def _means(self, sets: Lists) -> Tensor:
        item, starts = (torch.from_numpy(x).to(self.items.device) for x in (sets.item, sets.starts))
        return functional.embedding_bag(item, self.items, starts, mode="mean")

    def __call__(self, sets: Lists) -> Tensor:
        return functional.linear(self._means(sets), self.weight, self.bias)
