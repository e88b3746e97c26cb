"""Item-based nearest neighbours, by cosine similarity (Deshpande and Karypis, 2004)."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.engine.group import Group
from raytrain.task import Indices, Loss

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.ragged import Lists
from .base.recommender import ClosedForm, Query

PAIRS = 1 << 22
"""Of items that are counted at once, unless a single item has more."""


class ItemKnn(ClosedForm):
    """Each item of a history votes for its neighbours. A query's code is its row of scores."""

    reads = "set"
    uses = ("neighbours", "shrink")
    defaults: ClassVar = ClosedForm.defaults

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        shape = catalogue.items, min(settings.neighbours, catalogue.items)
        self.neighbours = nn.Buffer(torch.zeros(shape, dtype=torch.int32))
        self.weights = nn.Buffer(torch.zeros(shape))

    def _nearest(self, items: Indices, together: Any, norms: Any) -> tuple[Any, Any]:
        """From these items' counts of shared users. Of equally near items, the first stays."""
        row, other = np.arange(len(items)).repeat(np.diff(together.indptr)), together.indices
        cosines = together.data / (norms[items[row]] * norms[other] + self.settings.shrink)
        cosines[items[row] == other] = 0
        count, edges, least = self.weights.shape[1], together.indptr, np.zeros(len(items))
        for long in np.flatnonzero(np.diff(edges) > count).tolist():  # sorting all would be slow
            least[long] = np.partition(cosines[edges[long] : edges[long + 1]], -count)[-count]
        near = np.flatnonzero(cosines >= least[row])
        order = near[np.lexsort((other[near], -cosines[near], row[near]))]
        best = Lists(len(items), row[order], order).padded(count)
        return np.append(other, 0)[best], np.append(cosines, 0)[best]

    def fit_step(self, group: Group) -> Loss:
        """The ranks share out the items. The loss is 1 − the similarity of an item's nearest."""
        from scipy.sparse import csr_array

        catalogue, (user, item) = self.catalogue, self.catalogue.graph()
        seen = csr_array((np.ones(len(user)), (user, item)), (catalogue.users, catalogue.items))
        by_item, norms = seen.T.tocsr(), np.sqrt(np.bincount(item, minlength=catalogue.items))
        own = np.arange(group.rank, catalogue.items, group.size)
        pairs = (by_item @ np.diff(seen.indptr)).clip(max=catalogue.items)[own]
        found = []
        for block in np.split(own, 1 + np.flatnonzero(np.diff(pairs.cumsum() // PAIRS))):
            found.append(self._nearest(block, by_item[block] @ seen, norms))
            group.heartbeat.moves += 1
        for whole, parts in zip(
            (self.neighbours, self.weights), zip(*found, strict=True), strict=True
        ):
            rows = torch.from_numpy(np.concatenate(parts)).to(whole)
            whole.copy_(group.interleave(rows, len(whole)))
        return Loss((1 - self.weights[:, 0]).sum(), catalogue.items)

    def encode(self, query: Query) -> Tensor:
        history, lengths, items = query.history, query.lengths, self.catalogue.items
        starts = items * torch.arange(len(lengths), device=self.device)
        places = starts.repeat_interleave(lengths, output_size=len(history))[:, None]
        places = places + self.neighbours[history]
        scores = self.weights.new_zeros(len(lengths) * items)
        return scores.index_add_(0, places.flatten(), self.weights[history].flatten()).view(
            -1, items
        )

    def encoding_floats(self, length: int) -> int:
        return self.catalogue.items + 3 * length * self.weights.shape[1]

    def score_all(self, codes: Tensor) -> Tensor:
        return codes.clone()

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        return codes[rows[:, None], items]

    def similarities(self, items: Tensor) -> Tensor:
        return self.encode(Query(items, items, torch.ones_like(items)))
