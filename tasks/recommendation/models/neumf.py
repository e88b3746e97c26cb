"""NeuMF: a matrix factorisation beside an MLP (He et al., 2017)."""

from functools import partial
from itertools import pairwise
from typing import ClassVar

from torch import Tensor, nn

from raytrain.engine.devices import block_size
from raytrain.nn import Dropout
from raytrain.nn.linear import Linear

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.dots import dots
from .base.fold_in import MeanToUser
from .base.recommender import Batch, Objective, Query, Recommender, cosines, lookup, table

PAIRS = 2048
"""That go through the MLP at once in `score_all` on a CPU, whose cache holds them."""


class NeuMF(Recommender):
    """The first `width` numbers of a row are the factors, and the others go to the MLP."""

    defaults: ClassVar = {
        "optim.lr": 2e-3,
        "optim.weight_decay": 0.5,
        "model.negatives": 4,
        "model.dropout": 0.1,
        "train.patience": 5,
    }
    uses = ("width", "mlp", "dropout", "negatives", "sampling", "sparse")
    takes_labels = True

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, init = settings.width, partial(nn.init.normal_, std=0.01)
        self.users = table(catalogue.users, 2 * width, init)
        self.items = table(catalogue.items, 2 * width, init)
        self.first_user = Linear(width, settings.mlp[0])
        self.first_item = Linear(width, settings.mlp[0], bias=False)
        self.layers = nn.ModuleList(Linear(*sizes) for sizes in pairwise(settings.mlp))
        self.dropout = Dropout(settings.dropout, flattened=True, fast=True)
        self.output = Linear(width + settings.mlp[-1], 1)

    @classmethod
    def objective(cls, settings: RecommenderModel) -> Objective:
        return "pointwise"

    def encode(self, query: Query) -> Tensor:
        return lookup(self.users, query.user)

    def loss(self, batch: Batch) -> Tensor:
        """An example has one target, so the table of users can stand for the codes."""
        return self.losses(self.users, batch.targets._replace(code=batch.query.user)).sum()

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        """The first layer is a sum over the two sides, so a user's is computed once."""
        width = self.settings.width
        by_factor, by_unit = self.output.weight[0].split([width, self.settings.mlp[-1]])
        # Seen as rows of half the width, a table gives either half without a copy of the other.
        users, theirs = codes.reshape(-1, width), self.items.view(-1, width)
        factored = dots(codes[:, :width] * by_factor, theirs, rows, 2 * items)
        own = self.first_user(self.dropout(lookup(users, 2 * rows + 1)))
        hidden = self.first_item(self.dropout(lookup(theirs, 2 * items + 1)))
        hidden = (hidden + own[:, None]).relu_().flatten(0, 1)
        for layer in self.layers:
            hidden = layer(self.dropout(hidden)).relu_()
        scores: Tensor = factored + (hidden @ by_unit).view_as(items) + self.output.bias
        return scores

    def similarities(self, items: Tensor) -> Tensor:
        return cosines(self.items, items)

    def fold_in(self) -> MeanToUser:
        return MeanToUser(self.catalogue, self.users, self.items)

    def score_all(self, codes: Tensor) -> Tensor:
        """relu(h + u) is max(h, −u) + u, so a user's part can pass through the layers on its own.

        That leaves each pair one maximum and one product for each layer, and no sums or biases.
        """
        width = self.settings.width
        by_factor, by_unit = self.output.weight[0].split([width, self.settings.mlp[-1]])
        parts = [self.first_user(codes[:, width:])]
        for layer in self.layers:
            parts.append(layer(parts[-1]))
        scores: Tensor = (codes[:, :width] * by_factor) @ self.items[:, :width].T
        scores += (parts[-1] @ by_unit + self.output.bias)[:, None]
        matrices = [*(each.get_parameter("weight").T.contiguous() for each in self.layers), by_unit]
        widest = max(self.settings.mlp)
        pairs = block_size(codes.device, PAIRS * widest) // widest
        items, step = self.first_item(self.items[:, width:]), max(1, pairs // len(self.items))
        floors = [part.neg()[:, None].split(step) for part in parts]
        for block, *own in zip(scores.split(step), *floors, strict=True):
            for start in range(0, len(items), pairs):
                hidden = items[start : start + pairs]
                for floor, matrix in zip(own, matrices, strict=True):
                    hidden = hidden.maximum(floor) @ matrix
                block[:, start : start + pairs] += hidden
        return scores
