"""Models that read a history in order, and predict the next item at every position in one pass."""

from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn.cross_entropy import BLOCK as BLOCK_OF_LOGITS
from raytrain.nn.cross_entropy import tied_cross_entropy

from .catalogue import Catalogue
from .config import RecommenderModel
from .recommender import Batch, Objective, Query, Recommender, lookup, table

BLOCK = {"cpu": 10, "cuda": 50}
"""Positions that attend at once in `additive_attention`."""


class Sequential(Recommender):
    reads = "sequence"
    defaults: ClassVar = {
        "data.split": "leave_one_out",
        "data.dedupe": "none",
        "eval.exclude_seen": False,
        "train.batch_tokens": 1024,
        "train.patience": 5,
    }
    uses: ClassVar[tuple[str, ...]] = (
        *("width", "dropout", "loss", "history", "stride", "negatives", "sampling"),
    )
    items: Tensor

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self._described: Tensor | None = None
        if catalogue.attributes is not None:
            self.attributes = table(len(catalogue.attribute_names), settings.width, nn.init.zeros_)
            self.item_attributes = nn.Buffer(torch.tensor(catalogue.attributes), persistent=False)
            self.item_trained = nn.Buffer(torch.tensor(catalogue.drawable), persistent=False)

    @classmethod
    def objective(cls, settings: RecommenderModel) -> Objective:
        """A sampled softmax is evaluated as the full one."""
        return "bpr" if settings.loss == "bpr" else "softmax"

    def states(self, embedded: Tensor) -> Tensor:
        """From (queries, positions, width) to the same. A position must not read later ones.

        Padding comes after a history, so it needs no mask.
        """
        raise NotImplementedError

    def _all_states(self, query: Query) -> tuple[Tensor, Tensor]:
        """Return the states of the padded histories as rows, and the rows of the real positions."""
        history, lengths = query.history, query.lengths
        longest = int(lengths.max()) if query.longest is None else query.longest
        padding = longest - lengths
        before = (padding.cumsum(0) - padding).repeat_interleave(lengths, output_size=len(history))
        real = before + torch.arange(len(history), device=history.device)
        padded = history.new_zeros(len(lengths) * longest).scatter_(0, real, history)
        states = self.states(lookup(self.vectors(), padded.view(len(lengths), longest)))
        return states.flatten(0, 1), real

    def encode(self, query: Query) -> Tensor:
        states, real = self._all_states(query)
        return states[real[query.lengths.cumsum(0) - 1]]

    def encoding_floats(self, length: int) -> int:
        settings, block = self.settings, BLOCK[self.device.type]
        return length * (block * max(settings.width, settings.hidden) + settings.heads * length)

    def vectors(self) -> Tensor:
        """An item's own vector, if it was trained, plus the mean of its attributes' vectors."""
        if self.catalogue.attributes is None:
            return self.items
        if self._described is None:
            shared = functional.embedding_bag(self.item_attributes, self.attributes, padding_idx=0)
            vectors = shared + self.items * self.item_trained[:, None]
            if self.training or torch.is_grad_enabled():
                return vectors
            self._described = vectors  # once for a whole evaluation
        return self._described

    def train(self, mode: bool = True) -> Self:
        self._described = None
        return super().train(mode)

    def score_all(self, codes: Tensor) -> Tensor:
        scores = super().score_all(codes)
        if self.training and self.catalogue.attributes is not None:
            return scores.masked_fill(~self.item_trained, -torch.inf)
        return scores

    def _fuses_softmax(self, targets: int) -> bool:
        """Attributes, or a subclass, may change the scores. The compiler fuses by itself."""
        plain = self.catalogue.attributes is None and type(self).score_all is Sequential.score_all
        eager = self.settings.loss == "softmax" and not torch.compiler.is_compiling()
        return plain and eager and targets * self.catalogue.items > BLOCK_OF_LOGITS

    def loss(self, batch: Batch) -> Tensor:
        """In training, a target's code is that of a place in `query.history`."""
        states, real = self._all_states(batch.query)
        codes = lookup(states, real[batch.targets.code])
        if self._fuses_softmax(len(codes)):
            return tied_cross_entropy(codes, self.vectors(), batch.targets.items[:, 0], 0.0)
        own = torch.arange(len(codes), device=codes.device)
        return self.losses(codes, batch.targets._replace(code=own)).sum()


class Recurrent(Sequential):
    """Its states come from a GRU."""

    defaults: ClassVar = {
        **Sequential.defaults,
        "train.batch_tokens": 2048,
        "optim.lr": 5e-3,
        "model.layers": 1,
    }
    uses = (*Sequential.uses, "hidden", "layers")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, hidden = settings.width, settings.hidden
        self.items = table(catalogue.items, width, nn.init.xavier_normal_)
        self.gru = nn.GRU(width, hidden, settings.layers, bias=False, batch_first=True)


def additive_attention(queries: Tensor, keys: Tensor, values: Tensor, vector: Tensor) -> Tensor:
    """At each position t, sum `vector · sigmoid(queries[t] + keys[s])` × `values[s]` over s ≤ t."""
    if torch.compiler.is_compiling():  # a loop would be traced anew for each length
        return ((queries[:, :, None] + keys[:, None]).sigmoid() * vector).sum(3).tril() @ values
    sums, block = [], BLOCK[queries.device.type]
    for start in range(0, queries.shape[1], block):  # blocks leave out most pairs with s > t
        end = start + block
        weights = (queries[:, start:end, None] + keys[:, None, :end]).sigmoid_() @ vector
        sums.append(weights.tril(start) @ values[:, :end])
    return torch.cat(sums, 1)
