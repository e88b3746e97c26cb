"""Matrix factorisation by alternating least squares (Hu, Koren and Volinsky, 2008)."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from raytrain.engine.group import Group
from raytrain.nn.linear import linear
from raytrain.task import Indices, Loss

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.least_squares import Pattern, Whitened, improve, solve
from .base.ragged import Lists
from .base.recommender import ClosedForm, Query, lookup


class Als(ClosedForm):
    """A step solves for the users and then for the items. The ranks share out the rows."""

    iterative = True
    defaults: ClassVar = {"train.epochs": 15, "train.patience": 3, "model.l2": 30}
    uses = ("width", "l2", "confidence", "cg_steps")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.users = nn.Buffer(torch.zeros(catalogue.users, settings.width))
        self.items = nn.Buffer(0.01 * torch.randn(catalogue.items, settings.width))
        self._patterns: list[Pattern] = []

    def _own_pattern(
        self, row: Indices, column: Indices, own: Tensor, fixed: Tensor, group: Group
    ) -> Pattern:
        ours = row % group.size == group.rank
        count = len(range(group.rank, len(own), group.size))
        sets = Lists(count, row[ours] // group.size, column[ours]).as_sets()
        return Pattern(sets.item, sets.sizes, len(fixed), fixed)

    def fit_step(self, group: Group) -> Loss:
        """The loss is the whole objective, for each interaction."""
        settings, sides = self.settings, [(self.users, self.items), (self.items, self.users)]
        if not self._patterns:
            user, item = self.catalogue.graph()
            self._pairs = len(user)
            self._patterns = [
                self._own_pattern(user, item, *sides[0], group),
                self._own_pattern(item, user, *sides[1], group),
            ]
        for (own, other), pattern in zip(sides, self._patterns, strict=True):
            fixed = Whitened.of(other, settings.l2)
            rows = linear(own, fixed.into)[group.rank :: group.size].contiguous()
            rows, total = improve(
                rows, pattern, fixed.vectors, settings.confidence, settings.cg_steps
            )
            own.copy_(linear(group.interleave(rows, len(own)), fixed.back))
        with group.waiting():
            group.start_sum(total)()
        return Loss(total + settings.l2 * self.users.square().sum(dtype=total.dtype), self._pairs)

    def encode(self, query: Query) -> Tensor:
        return lookup(self.users, query.user)

    def vectors(self) -> Tensor:
        return self.items

    def fold_in(self) -> Callable[[Lists], Tensor]:
        fixed = Whitened.of(self.items, self.settings.l2)
        return partial(solve, fixed=fixed, confidence=self.settings.confidence)
