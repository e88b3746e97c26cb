"""STAMP: attention over the history, with priority for its last item (Liu et al., 2018)."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from raytrain.nn import Dropout

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.recommender import table
from .base.sequential import Sequential, additive_attention


class Stamp(Sequential):
    defaults: ClassVar = {**Sequential.defaults, "optim.lr": 3e-3, "model.dropout": 0.5}
    uses = (*Sequential.uses, "sparse")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width = settings.width
        self.items = table(catalogue.items, width, partial(nn.init.normal_, std=0.002))
        self.dropout = Dropout(settings.dropout, fast=True)
        self.query = nn.Linear(2 * width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.weigh = nn.Linear(width, 1, bias=False)
        self.general, self.current = nn.Linear(width, width), nn.Linear(width, width)
        for layer in (self.query, self.key, self.weigh, self.general, self.current):
            nn.init.normal_(layer.weight, std=0.05)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def states(self, embedded: Tensor) -> Tensor:
        own = self.dropout(embedded)
        mean = own.cumsum(1) / torch.arange(1, own.shape[1] + 1, device=own.device)[:, None]
        queries = self.query(torch.cat([own, mean], 2))
        memory = mean + additive_attention(queries, self.key(own), own, self.weigh.weight[0])
        return torch.tanh(self.general(memory)) * torch.tanh(self.current(own))
