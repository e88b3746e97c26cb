"""GRU4Rec: a recurrent network over the history (Hidasi et al., 2016; Tan et al., 2016)."""

from typing import ClassVar

from torch import Tensor, nn

from raytrain.engine.precision import recurrent
from raytrain.nn import Dropout

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.sequential import Recurrent


class Gru4Rec(Recurrent):
    defaults: ClassVar = {**Recurrent.defaults, "model.dropout": 0.3}
    uses = (*Recurrent.uses, "sparse")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.dropout = Dropout(settings.dropout, fast=True)
        self.output = nn.Linear(settings.hidden, settings.width)
        for weight in self.gru.parameters():
            nn.init.xavier_uniform_(weight)

    def states(self, embedded: Tensor) -> Tensor:
        states: Tensor = self.output(recurrent(self.gru, self.dropout(embedded))[0])
        return states
