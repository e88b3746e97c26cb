"""NeuMF: a matrix factorisation beside an MLP (He et al., 2017)."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

from torch import Tensor, nn

from raytrain.engine.dropout import Dropout

from ..catalogue import Catalogue
from ..config import RecommenderModel
from ..recommender import Objective, Query, Recommender, lookup, table

PAIRS = 2048
"""That go through the MLP at once in `score_all`: their activations stay in the CPU's cache."""


class NeuMF(Recommender):
    """The first `width` numbers of a row are the factors, and the others go to the MLP."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "optim.lr": 2e-3,
        "model.dropout": 0.1,
        "train.patience": 5,
    }
    uses = ("width", "mlp", "dropout", "negatives", "sampling")
    takes_labels = True

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, init = settings.width, partial(nn.init.normal_, std=0.01)
        self.users = table(catalogue.users, 2 * width, init)
        self.items = table(catalogue.items, 2 * width, init)
        self.first_user = nn.Linear(width, settings.mlp[0])
        self.first_item = nn.Linear(width, settings.mlp[0], bias=False)
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(settings.mlp))
        self.dropout = Dropout(settings.dropout)
        self.output = nn.Linear(width + settings.mlp[-1], 1)

    @classmethod
    def objective(cls, settings: RecommenderModel) -> Objective:
        return "pointwise"

    def _side(self, rows: Tensor, first: nn.Linear) -> tuple[Tensor, Tensor]:
        """The first layer is a sum over the two sides, so they can be computed apart."""
        factors, own = rows.chunk(2, -1)
        return factors, first(self.dropout(own))

    def _mlp(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(self.dropout(hidden.relu_()))
        return hidden.relu_() @ self.output.weight[0, self.settings.width :] + self.output.bias

    def _users(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        factors, hidden = self._side(codes, self.first_user)
        return factors * self.output.weight[0, : self.settings.width], hidden

    def encode(self, query: Query) -> Tensor:
        return lookup(self.users, query.user)

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        users = self._users(lookup(codes, rows[:, None]))
        factors, hidden = self._side(lookup(self.items, items), self.first_item)
        return (users[0] * factors).sum(2) + self._mlp((users[1] + hidden).flatten(0, 1)).view_as(
            items
        )

    def score_all(self, codes: Tensor) -> Tensor:
        users, (factors, hidden) = self._users(codes), self._side(self.items, self.first_item)
        scores, step = users[0] @ factors.T, max(1, PAIRS // len(hidden))
        for block, own in zip(scores.split(step), users[1].split(step), strict=True):
            for part, theirs in zip(block.split(PAIRS, 1), hidden.split(PAIRS), strict=True):
                part += self._mlp((own[:, None] + theirs).flatten(0, 1)).view_as(part)
        return scores
