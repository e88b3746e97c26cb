"""The Transformer (Vaswani et al., 2017), with the norm before each sublayer."""

import torch
from torch import Tensor, nn

from raytrain.nn import Dropout
from raytrain.nn.linear import Linear

from ..config import TranslatorModel
from ..data.dataset import Batch
from ..data.vocabulary import Vocabulary
from .base import Decoder, TiedTranslator
from .layers import Attention, KVCache


def _sinusoids(length: int, width: int) -> Tensor:
    rates = 10000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1).float()


class EncoderLayer(nn.Module):
    def __init__(self, model: TranslatorModel) -> None:
        super().__init__()
        width = model.width
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, model.heads, width // model.heads)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width),
            Linear(width, model.feedforward),
            nn.ReLU(),
            Linear(model.feedforward, width),
        )
        self.dropout = Dropout(model.dropout, fast=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.dropout(self.attention(normed, self.attention.keys_values(normed), mask))
        fed: Tensor = x + self.dropout(self.feedforward(x))
        return fed


class DecoderLayer(EncoderLayer):
    def __init__(self, model: TranslatorModel) -> None:
        super().__init__(model)
        self.cross_norm = nn.LayerNorm(model.width)
        self.cross = Attention(model.width, model.heads, model.width // model.heads)

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Tensor, memory: Tensor, caches: tuple[KVCache, KVCache] | None = None
    ) -> Tensor:
        """A search has two caches: of the target so far, and of the source."""
        if caches is None:
            return self.decode(x, self.cross.keys_values(memory), mask, None)
        own, source = caches
        if source.keys_values is None:
            source.keys_values = self.cross.keys_values(memory).contiguous()
        return self.decode(x, source.keys_values, mask, own)

    def decode(self, x: Tensor, source: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attention.self_attend(self.attention_norm(x), cache))
        x = x + self.dropout(self.cross(self.cross_norm(x), source, mask))
        fed: Tensor = x + self.dropout(self.feedforward(x))
        return fed


class Stack(nn.Module):
    def __init__(self, layer: type[EncoderLayer], model: TranslatorModel) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(model) for _ in range(model.layers))
        self.norm = nn.LayerNorm(model.width)


class Transformer(TiedTranslator):
    positions: Tensor

    def __init__(self, model: TranslatorModel, vocabulary: Vocabulary, max_length: int) -> None:
        super().__init__(vocabulary, model.width, 0.5 * model.width**-0.5)
        self.source = Stack(EncoderLayer, model)
        self.target = Stack(DecoderLayer, model)
        self.dropout = Dropout(model.dropout, fast=True)
        self.register_buffer("positions", _sinusoids(max_length + 1, model.width), persistent=False)
        for each in self.modules():
            if isinstance(each, nn.Linear):
                nn.init.zeros_(each.bias)

    def embed(self, tokens: Tensor, first: int = 0) -> Tensor:
        positions = self.positions[first : first + tokens.shape[1]]
        scale = self.embedding.embedding_dim**0.5
        x: Tensor = self.dropout(torch.add(positions, self.embedding(tokens), alpha=scale))
        return x

    def decoder_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.target.layers if isinstance(layer, DecoderLayer)]

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        x = self.embed(source)
        for layer in self.source.layers:
            x = layer(x, mask)
        memory: Tensor = self.source.norm(x)
        return memory

    def features(self, memory: Tensor, batch: Batch) -> Tensor:
        x = self.embed(batch.target)
        for layer in self.decoder_layers():
            x = layer(x, batch.mask, memory)
        features: Tensor = self.target.norm(batch.labelled(x))
        return features

    def decoder(self, memory: Tensor, mask: Tensor) -> Decoder:
        return _Decoder(self, memory, mask)


class _Decoder(Decoder):
    def __init__(self, model: Transformer, memory: Tensor, mask: Tensor) -> None:
        self.model, self.mask, self.position = model, mask, 0
        self.layers, self.memory = model.decoder_layers(), memory
        self.caches = [(KVCache(), KVCache()) for _ in self.layers]

    def step(self, tokens: Tensor) -> Tensor:
        x = self.model.embed(tokens[:, None], self.position)
        self.position += 1
        for layer, caches in zip(self.layers, self.caches, strict=True):
            x = layer(x, self.mask, self.memory, caches)
        return self.model.output(self.model.target.norm(x[:, 0]))

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        for own, source in self.caches:
            own.select(rows)
            if sentences is not None and source.keys_values is not None:
                source.keys_values = source.keys_values.index_select(1, sentences)
        if sentences is not None:
            self.mask = self.mask[sentences]
