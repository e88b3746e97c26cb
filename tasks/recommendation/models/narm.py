"""NARM: a recurrent network, with attention over its own earlier states (Li et al., 2017)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from raytrain.engine.precision import recurrent
from raytrain.nn import Dropout

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.sequential import Recurrent, additive_attention


class Narm(Recurrent):
    """`model.dropout` falls on the joined states, and half of it on the embeddings."""

    defaults: ClassVar = {**Recurrent.defaults, "model.dropout": 0.5}
    uses = (*Recurrent.uses, "sparse")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, hidden = settings.width, settings.hidden
        self.before = Dropout(settings.dropout / 2, fast=True)
        self.after = Dropout(settings.dropout, fast=True)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key = nn.Linear(hidden, hidden, bias=False)
        self.weigh = nn.Linear(hidden, 1, bias=False)
        self.output = nn.Linear(2 * hidden, width, bias=False)
        for layer in (self.query, self.key, self.weigh, self.output):
            nn.init.xavier_normal_(layer.weight)

    def states(self, embedded: Tensor) -> Tensor:
        own = recurrent(self.gru, self.before(embedded))[0].contiguous()
        local = additive_attention(self.query(own), self.key(own), own, self.weigh.weight[0])
        states: Tensor = self.output(self.after(torch.cat([local, own], 2)))
        return states
