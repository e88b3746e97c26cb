"""MultiVAE: a variational autoencoder with a multinomial likelihood (Liang et al., 2018)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn import Dropout, RandnLike

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.recommender import Batch, Objective, Query, Recommender, lookup, table


class MultiVae(Recommender):
    """A query's code is the decoder's hidden layer."""

    reads = "set"
    defaults: ClassVar = {
        "train.batch_size": 256,
        "model.hidden": 600,
        "model.dropout": 0.5,
        "model.noise": 1.0,
        "model.anneal": 2000,
    }
    uses = ("width", "hidden", "dropout", "kl", "anneal", "noise")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, hidden = settings.width, settings.hidden
        self.dropout, self.noise = Dropout(settings.dropout, fast=True), RandnLike()
        self.items_in = table(catalogue.items, hidden, nn.init.xavier_normal_)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.kl_weight = nn.Buffer(torch.zeros(()), persistent=False)
        self._step = 0
        self.encoder = nn.Linear(hidden, 2 * width)
        self.decoder = nn.Linear(width, hidden)
        self.items_out = nn.Linear(hidden, catalogue.items)
        for layer in (self.encoder, self.decoder, self.items_out):
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, number: int) -> None:
        """The weight is a tensor, or `torch.compile` would trace the loss anew in each step."""
        self._step = number
        self.kl_weight.fill_(min(self.settings.kl, number / self.settings.anneal))

    @classmethod
    def objective(cls, settings: RecommenderModel) -> Objective:
        return "softmax"

    def _posterior(self, query: Query) -> tuple[Tensor, ...]:
        """Return the mean and the log-variance. Only the history's own rows are read."""
        lengths = query.lengths
        shares = lengths.to(self.bias.dtype).rsqrt()
        weights = shares.repeat_interleave(lengths, output_size=len(query.history))
        weights = self.dropout(weights, lengths)
        starts = lengths.cumsum(0) - lengths
        summed = functional.embedding_bag(
            query.history, self.items_in, starts, mode="sum", per_sample_weights=weights
        )
        halves: tuple[Tensor, ...] = self.encoder((summed + self.bias).tanh()).chunk(2, 1)
        return halves

    def encode(self, query: Query) -> Tensor:
        return torch.tanh(self.decoder(self._posterior(query)[0]))

    def score_all(self, codes: Tensor) -> Tensor:
        return functional.linear(codes, self.items_out.weight, self.items_out.bias)

    def vectors(self) -> Tensor:
        return self.items_out.weight

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        return super().score(codes, rows, items) + lookup(self.items_out.bias, items)

    def loss(self, batch: Batch) -> Tensor:
        settings, (mean, log_variance) = self.settings, self._posterior(batch.query)
        noise = settings.noise * self.noise(mean) * (log_variance / 2).exp()
        codes = torch.tanh(self.decoder(mean + noise))
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return self.losses(codes, batch.targets).sum() + self.kl_weight * divergence
