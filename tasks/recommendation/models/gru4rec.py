"""GRU4Rec: a recurrent network over the history (Hidasi et al., 2016; Tan et al., 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from raytrain.engine.dropout import Dropout

from ..catalogue import Catalogue
from ..config import RecommenderModel
from ..recommender import table
from ..sequential import Sequential


class Gru4Rec(Sequential):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Sequential.defaults,
        "train.batch_tokens": 2048,
        "optim.lr": 5e-3,
        "model.layers": 1,
        "model.dropout": 0.3,
    }
    uses = (*Sequential.uses, "hidden", "layers")

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        width, hidden = settings.width, settings.hidden
        self.items = table(catalogue.items, width, nn.init.xavier_normal_)
        self.dropout = Dropout(settings.dropout)
        self.gru = nn.GRU(width, hidden, settings.layers, bias=False, batch_first=True)
        self.output = nn.Linear(hidden, width)
        for weight in self.gru.parameters():
            nn.init.xavier_uniform_(weight)

    def states(self, embedded: Tensor) -> Tensor:
        states: Tensor = self.output(self.gru(self.dropout(embedded))[0])
        return states
