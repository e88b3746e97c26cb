"""SASRec: a causal Transformer over the history (Kang and McAuley, 2018), in RecBole's form."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from raytrain.nn import Dropout
from raytrain.nn.linear import Linear

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.recommender import table
from .base.sequential import Sequential

_init = partial(nn.init.normal_, std=0.02)
_norm = partial(nn.LayerNorm, eps=1e-12)


class _Layer(nn.Module):
    def __init__(self, settings: RecommenderModel) -> None:
        super().__init__()
        width, hidden = settings.width, settings.hidden
        self.heads, self.dropout = settings.heads, Dropout(settings.dropout, fast=True)
        self.inward, self.outward = Linear(width, 3 * width), Linear(width, width)
        self.feed = nn.Sequential(Linear(width, hidden), nn.GELU(), Linear(hidden, width))
        self.norms = nn.ModuleList([_norm(width), _norm(width)])

    def forward(self, states: Tensor, future: Tensor) -> Tensor:
        parts = self.inward(states).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)  # (queries, heads, positions, head width)
        weights = (query @ key.mT * key.shape[3] ** -0.5 + future).softmax(3)
        read = (self.dropout(weights) @ value).transpose(1, 2).flatten(2)
        states = self.norms[0](states + self.dropout(self.outward(read)))
        result: Tensor = self.norms[1](states + self.dropout(self.feed(states)))
        return result


class SasRec(Sequential):
    defaults: ClassVar = {
        **Sequential.defaults,
        "optim.lr": 3e-3,
        "optim.warmup": 100,  # without it, post-norm layers may learn nothing but popularity
        "model.hidden": 256,
        "model.dropout": 0.35,
    }
    uses = (*Sequential.uses, "hidden", "layers", "heads", "sparse")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.items = table(catalogue.items, settings.width, _init)
        self.positions = table(settings.history, settings.width, _init)
        self.norm, self.dropout = _norm(settings.width), Dropout(settings.dropout, fast=True)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                _init(module.weight)
                nn.init.zeros_(module.bias)

    def states(self, embedded: Tensor) -> Tensor:
        length = embedded.shape[1]
        future = embedded.new_full((length, length), -torch.inf).triu(1)
        states: Tensor = self.dropout(self.norm(embedded + self.positions[:length]))
        for layer in self.layers:
            states = layer(states, future)
        return states
