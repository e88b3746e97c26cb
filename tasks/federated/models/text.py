"""A bidirectional recurrent classifier of sentences and pairs, after Conneau et al. (2017)."""

import torch
from torch import Tensor, nn

from raytrain.engine.precision import recurrent
from raytrain.nn import Dropout

from ..config import ClassifierModel
from ..data.schema import Schema
from ..data.words import FIRST, PAD

CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN}
GAIN = 16.0
"""On learned word vectors. A word is in few batches, so at the one rate of plain SGD its vector
would hardly move. Stored small and read large, it learns GAIN² times as fast."""
INIT_STD = 0.5


class RnnClassifier(nn.Module):
    def __init__(self, schema: Schema, config: ClassifierModel) -> None:
        super().__init__()
        embedding, width = schema.frozen_width or config.embedding, config.head_width
        self.pooling = config.pooling
        self.words = nn.Embedding(FIRST + len(schema.words), embedding, PAD)
        self.words.requires_grad_(not schema.frozen_width)
        self.gain = 1.0 if schema.frozen_width else GAIN
        nn.init.normal_(self.words.weight, std=INIT_STD / GAIN)
        self.directions = nn.ModuleList(
            CELLS[config.cell](embedding, config.width, batch_first=True) for _ in range(2)
        )
        features = 2 * config.width * (4 if schema.shape[0] == 2 else 1)
        dropout = 0.0 if config.linear_head else config.dropout
        activation = nn.Identity if config.linear_head else nn.Tanh
        self.hidden = nn.Sequential(
            *(Dropout(dropout), nn.Linear(features, width), activation()),
            *(Dropout(dropout), nn.Linear(width, width), activation()),
            Dropout(dropout),
        )
        self.head = nn.Linear(width, len(schema.classes))

    def encode(self, words: Tensor) -> Tensor:
        """Return a vector for each row of words, whatever its padding.

        The second direction reads each sentence reversed, so padding comes last for both. Packed
        sequences would need the lengths on the host, and miss the CPU's fused kernels.
        """
        real = words != PAD
        lengths = real.sum(1, keepdim=True)
        places = torch.arange(words.shape[1], device=words.device)
        readings = words, words.gather(1, torch.where(real, lengths - 1 - places, places))
        pairs = zip(self.directions, readings, strict=True)
        read = [recurrent(cell, self.words(reading) * self.gain)[0] for cell, reading in pairs]
        states = torch.cat(read, 2)
        if self.pooling == "max":
            return states.masked_fill(~real[..., None], -torch.inf).max(1).values
        return (states * real[..., None]).sum(1) / lengths

    def forward(self, words: Tensor) -> Tensor:
        encoded = self.encode(words.flatten(0, 1)).unflatten(0, words.shape[:2])
        features = encoded[:, 0]
        if words.shape[1] == 2:
            first, second = encoded.unbind(1)
            features = torch.cat([first, second, (first - second).abs(), first * second], 1)
        scores: Tensor = self.head(self.hidden(features))
        return scores
