"""Logistic regression and the MLP, and the input normalization that all but text share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from raytrain.nn import Dropout

from ..data.schema import Schema


class Normalize(nn.Module):
    """Standardizes the last axis, of channels or numbers, by the training split's statistics."""

    mean: Tensor
    scale: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(schema.mean), persistent=False)
        self.register_buffer("scale", 1 / torch.tensor(schema.spread), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.mean.dtype, copy=True).sub_(self.mean).mul_(self.scale)


class Dense(nn.Module):
    """Linear layers with ReLU between them."""

    def __init__(self, schema: Schema, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        widths = [math.prod(schema.shape), *hidden]
        self.standardise = Normalize(schema)
        self.dropout = Dropout(dropout)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.head = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.standardise(inputs).flatten(1)
        for layer in self.hidden:
            features = layer(self.dropout(features)).relu()
        scores: Tensor = self.head(self.dropout(features))
        return scores

    def stacked(self, parameters: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """Run a model for each client, without dropout, on its equal part of the batch.

        `parameters` are this model's, in order, with a first axis of clients. The scores are
        (clients, classes, examples).
        """
        # Examples are columns, so that each weight's gradient comes out in the weight's layout.
        clients, _, width = parameters[0].shape
        features: Tensor = self.standardise(inputs).view(clients, -1, width).mT
        for number, (weight, bias) in enumerate(
            zip(parameters[::2], parameters[1::2], strict=True)
        ):
            features = torch.baddbmm(
                bias[..., None], weight, features.relu() if number else features
            )
        return features
