"""NARM: a recurrent network, with attention over its own earlier states (Li et al., 2017)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from raytrain.engine.dropout import Dropout

from ..catalogue import Catalogue
from ..config import RecommenderModel
from ..recommender import table
from ..sequential import Sequential, additive_attention


class Narm(Sequential):
    """`model.dropout` falls on the joined states, and half of it on the embeddings."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Sequential.defaults,
        "train.batch_tokens": 2048,
        "optim.lr": 5e-3,
        "model.layers": 1,
        "model.dropout": 0.5,
    }
    uses = (*Sequential.uses, "hidden", "layers")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, hidden = settings.width, settings.hidden
        self.items = table(catalogue.items, width, nn.init.xavier_normal_)
        self.before, self.after = Dropout(settings.dropout / 2), Dropout(settings.dropout)
        self.gru = nn.GRU(width, hidden, settings.layers, bias=False, batch_first=True)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key = nn.Linear(hidden, hidden, bias=False)
        self.weigh = nn.Linear(hidden, 1, bias=False)
        self.output = nn.Linear(2 * hidden, width, bias=False)
        for layer in (self.query, self.key, self.weigh, self.output):
            nn.init.xavier_normal_(layer.weight)

    def states(self, embedded: Tensor) -> Tensor:
        own = self.gru(self.before(embedded))[0].contiguous()
        local = additive_attention(self.query(own), self.key(own), own, self.weigh.weight[0])
        states: Tensor = self.output(self.after(torch.cat([local, own], 2)))
        return states
