"""Popularity: everybody gets the items that training has most often."""

import torch
from torch import Tensor, nn

from raytrain.task import Loss

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.recommender import ClosedForm, Query


class Pop(ClosedForm):
    """With labels, it predicts each item's mean label."""

    takes_labels = True

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.items = nn.Buffer(torch.zeros(catalogue.items, 1))

    def fit(self) -> Loss:
        """The loss is the entropy of the counts, or the squared error of the means."""
        catalogue, counts = self.catalogue, torch.from_numpy(self.catalogue.counts).double()
        if catalogue.label is None:
            self.items[:, 0] = counts
            total = -torch.xlogy(counts, counts / counts.sum()).sum()
        else:
            self.items[:, 0] = torch.from_numpy(catalogue.item_means)
            rows = catalogue.trained()[1]
            errors = catalogue.item_means[catalogue.item[rows]] - catalogue.label[rows]
            total = torch.from_numpy(errors).square().sum()
        return Loss(total, int(counts.sum()))

    def encode(self, query: Query) -> Tensor:
        return self.items.new_ones(len(query.user), 1)

    def vectors(self) -> Tensor:
        return self.items

    def similarities(self, items: Tensor) -> None:
        return None

    def estimates(self, scores: Tensor) -> Tensor:
        return scores
