"""The models' interface: a code (an embedding) for each query, and items' scores for a code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn.linear import linear
from raytrain.task import Loss

from .catalogue import Catalogue
from .dots import dots
from .ragged import Lists

if TYPE_CHECKING:
    from raytrain.engine.group import Group

    from .config import RecommenderModel

Objective = Literal["bpr", "pointwise", "softmax"]


class Query(NamedTuple):
    """Whom to recommend to."""

    user: Tensor
    history: Tensor
    """The items of all queries, one query after another. Empty if the model reads only users."""
    lengths: Tensor
    longest: int | None = None
    """The largest of `lengths`, which the host would otherwise have to wait for."""


class Targets(NamedTuple):
    """What the codes should score high."""

    code: Tensor
    """(targets,): the row of the codes that each target belongs to."""
    items: Tensor
    """(targets, 1 + negatives): the item, then its negatives, which are −1 if there are none."""
    labels: Tensor | None = None


class PooledTargets(NamedTuple):
    """The `Targets` of a sampled softmax."""

    code: Tensor
    items: Tensor
    pool: Tensor
    """The items that all targets of a step are scored against."""
    correction: Tensor
    """For each of those, the logarithm of how often such a pool has it on average."""


class Batch(NamedTuple):
    query: Query
    targets: Targets | PooledTargets


def table(rows: int, width: int, init: Callable[[Tensor], Tensor]) -> nn.Parameter:
    return nn.Parameter(init(torch.empty(rows, width)))


def lookup(rows: Tensor, numbers: Tensor) -> Tensor:
    """`rows[numbers]`, by the call whose backward pass is fastest on a CPU."""
    return rows.index_select(0, numbers.flatten()).view(*numbers.shape, *rows.shape[1:])


def cosines(rows: Tensor, numbers: Tensor) -> Tensor:
    """Return the cosines of the numbered rows with all rows."""
    return linear(functional.normalize(rows[numbers]), rows).div_(rows.norm(dim=1).clamp(min=1e-12))


class Recommender(nn.Module):
    """By default, an item's score is the dot product of its vector with the query's code.

    A parameter or buffer whose name starts with `user` or `item` has one row for each. That lets
    `train.init_from` match the rows by id, and a model that `uses` "sparse" train on a few of them.
    """

    reads: ClassVar[Literal["user", "set", "sequence"]] = "user"
    """The query's id, all of its items, or its latest items in order."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """By dotted key."""
    uses: ClassVar[tuple[str, ...]] = ()
    """The settings under `model.` that have an effect."""
    takes_labels: ClassVar[bool] = False
    """Whether it can predict ratings or labels, for `eval.mode=labelled`."""
    step: int = 0
    """The update that is being made."""

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__()
        self.settings = settings
        self.catalogue = catalogue

    @classmethod
    def objective(cls, settings: RecommenderModel) -> Objective | None:
        """The loss without labels. `pointwise` takes each negative as a label of 0."""
        return "bpr"

    @classmethod
    def check(cls, catalogue: Catalogue) -> None:
        """Raise UsageError for data that the model cannot take."""

    @classmethod
    def check_memory(cls, catalogue: Catalogue, device: torch.device) -> None:
        """Raise UsageError if a worker on this device has no room for the model."""

    def sparse_parameters(self) -> list[Tensor]:
        own = self.named_parameters(recurse=False) if self.settings.sparse else ()
        return [each for name, each in own if name.startswith(("user", "item"))]

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    def encode(self, query: Query) -> Tensor:
        """Return one row for each query."""
        raise NotImplementedError

    def encoding_floats(self, length: int) -> int:
        """Roughly how many numbers `encode` holds at once for a history of this length."""
        return self.settings.width + self.settings.hidden + length

    def vectors(self) -> Tensor:
        """Return one row for each item."""
        raise NotImplementedError

    def score_all(self, codes: Tensor) -> Tensor:
        """Return (codes, items), in a tensor that the caller may change."""
        return linear(codes, self.vectors())

    def fold_in(self) -> Callable[[Lists], Tensor] | None:
        """For a model that reads users: return what gives a new user's set of items its code."""
        return None

    def similarities(self, items: Tensor) -> Tensor | None:
        """Return how like each of these every item is, or None if the model cannot tell."""
        return cosines(self.vectors(), items)

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        """Return the score of `items[n, m]` for `codes[rows[n]]`."""
        return dots(codes, self.vectors(), rows, items)

    def estimates(self, scores: Tensor) -> Tensor:
        """Turn scores into probabilities of label 1, or into ratings."""
        return scores.sigmoid() if self.catalogue.binary else scores + self.catalogue.mean_label

    def losses(self, codes: Tensor, targets: Targets | PooledTargets) -> Tensor:
        """Return the loss of each target."""
        objective = self.objective(self.settings)
        if isinstance(targets, PooledTargets):
            return self._sampled_softmax(codes, targets)
        if objective == "softmax":
            return -self.score_all(codes).log_softmax(1)[targets.code, targets.items[:, 0]]
        scores = self.score(codes, targets.code, targets.items.clamp(min=0))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        own, others, drawn = scores[:, :1], scores[:, 1:], targets.items[:, 1:] >= 0
        if targets.labels is not None and self.catalogue.binary:
            return functional.softplus(own[:, 0]) - targets.labels * own[:, 0]
        if targets.labels is not None:
            return (self.estimates(own[:, 0]) - targets.labels).square()
        if objective == "bpr":
            return (functional.softplus(others - own) * drawn).mean(1)
        total = functional.softplus(-own[:, 0]) + (functional.softplus(others) * drawn).sum(1)
        return total / scores.shape[1]

    def _sampled_softmax(self, codes: Tensor, targets: PooledTargets) -> Tensor:
        """The corrected pool estimates the sum over all other items without bias.

        This is the importance sampling of Bengio and Senécal (2008), with the target kept exact.
        """
        vectors, codes, item = self.vectors(), lookup(codes, targets.code), targets.items[:, :1]
        own = (codes * lookup(vectors, item[:, 0])).sum(1, keepdim=True)
        others = linear(codes, lookup(vectors, targets.pool)) - targets.correction
        scores = torch.cat([own, others.masked_fill(item == targets.pool, -torch.inf)], 1)
        return -scores.log_softmax(1)[:, 0]

    def loss(self, batch: Batch) -> Tensor:
        """Return the training loss, summed over the targets."""
        return self.losses(self.encode(batch.query), batch.targets).sum()


class ClosedForm(Recommender):
    """A model that is fitted without gradients. It keeps its weights in buffers."""

    iterative: ClassVar[bool] = False
    """Whether further steps improve it."""
    defaults: ClassVar[Mapping[str, Any]] = {"train.epochs": 1, "train.patience": 0}

    @classmethod
    def objective(cls, settings: RecommenderModel) -> None:
        return None

    def fit(self) -> Loss:
        """Set the weights from the catalogue's training rows, and return the loss that remains."""
        raise NotImplementedError

    def fit_step(self, group: Group) -> Loss:
        """For a model whose ranks share the work. By default each makes the whole `fit`."""
        return self.fit()
