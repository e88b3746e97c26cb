"""Bingning Wang's en-ch-NMT model: LSTMs, convolutions and attention, with padding masked."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import leaky_relu

from raytrain.engine.precision import recurrent
from raytrain.nn import Dropout

from ..config import TranslatorModel
from ..data.dataset import Batch
from ..data.vocabulary import Vocabulary
from .base import Decoder, TiedTranslator
from .layers import Attention, KVCache


class BiLstm(nn.Module):
    """A bidirectional LSTM whose backward half starts at each sentence's own end."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.onward = nn.LSTM(width, width, batch_first=True)
        self.back = nn.LSTM(width, width, batch_first=True)
        self.merge = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        steps = torch.arange(x.shape[1], device=x.device)
        mirror = torch.where(mask, mask.sum(1, keepdim=True) - 1 - steps, steps)
        mirror = mirror[..., None].expand_as(x)
        back = recurrent(self.back, x.gather(1, mirror))[0].gather(1, mirror)
        return leaky_relu(self.merge(torch.cat([recurrent(self.onward, x)[0], back], 2)))


class EncoderLayer(nn.Module):
    """Attention whose queries and keys also see a convolution of their neighbours."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(width, 2 * width, 3, padding=1)
        self.first, self.second = (nn.Linear(2 * width, width, bias=False) for _ in range(2))
        self.query, self.value = (nn.Linear(width, width, bias=False) for _ in range(2))
        for each in (self.first, self.second, self.query, self.value):
            nn.init.xavier_normal_(each.weight, gain=0.1)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout, fast=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        one, other = self.convolution((x * mask[..., None]).mT).mT.relu().chunk(2, 2)
        queries = self.query(leaky_relu(self.first(torch.cat([one, x], 2))))
        keys = leaky_relu(self.second(torch.cat([other, x], 2)))
        mixed = functional.scaled_dot_product_attention(
            queries, keys, leaky_relu(self.value(x)), mask[:, None], scale=1.0
        )
        normed: Tensor = self.norm(x + self.dropout(mixed))
        return normed


def _attention(model: TranslatorModel) -> Attention:
    return Attention(model.width, model.heads, model.width // 2, leaky_relu, scale=1.0)


class DecoderLayer(nn.Module):
    def __init__(self, model: TranslatorModel) -> None:
        super().__init__()
        self.attention = _attention(model)
        self.norm = nn.LayerNorm(model.width)
        self.dropout = Dropout(model.dropout, fast=True)

    def forward(self, y: Tensor, cache: KVCache | None) -> Tensor:
        normed: Tensor = self.norm(y + self.dropout(self.attention.self_attend(y, cache)))
        return normed


class Hybrid(TiedTranslator):
    def __init__(self, model: TranslatorModel, vocabulary: Vocabulary) -> None:
        width = model.width
        super().__init__(vocabulary, width, 2 * width**-0.5)
        self.reader = BiLstm(width)
        self.source = nn.ModuleList(EncoderLayer(width, model.dropout) for _ in range(model.layers))
        self.pool = nn.Linear(width, 1, bias=False)
        self.start = nn.Linear(width, 2 * width)
        self.writer = nn.LSTM(width, width, batch_first=True)
        self.cross = _attention(model)
        self.merge = nn.Linear(2 * width, width)
        self.target = nn.ModuleList(DecoderLayer(model) for _ in range(model.layers))
        self.last = nn.Linear(width, width)
        self.dropout = Dropout(model.dropout, fast=True)

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        x: Tensor = self.reader(self.dropout(self.embedding(source)), mask)
        for layer in self.source:
            x = layer(x, mask)
        return x

    def first_state(self, memory: Tensor, mask: Tensor) -> Tensor:
        """Return the LSTM's hidden and cell state, as [2, 1, sentences, width]."""
        weights = self.pool(memory).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return torch.stack(self.start((weights * memory).sum(1)).tanh().chunk(2, 1))[:, None]

    def decode(
        self, tokens: Tensor, state: Tensor, source: Tensor, mask: Tensor, caches: list[KVCache]
    ) -> tuple[Tensor, Tensor]:
        """Return the last layer and the LSTM's next state. Training has no caches."""
        x = self.dropout(self.embedding(tokens))
        written, after = recurrent(self.writer, x, state.to(x.dtype).unbind())
        y = leaky_relu(self.merge(torch.cat([written, self.cross(written, source, mask)], 2)))
        for number, layer in enumerate(self.target):
            y = layer(y, caches[number] if caches else None)
        return y, torch.stack(after)

    def features(self, memory: Tensor, batch: Batch) -> Tensor:
        state = self.first_state(memory, batch.mask)
        y, _ = self.decode(batch.target, state, self.cross.keys_values(memory), batch.mask, [])
        return leaky_relu(self.last(batch.labelled(y)))

    def decoder(self, memory: Tensor, mask: Tensor) -> Decoder:
        return _Decoder(self, memory, mask)


class _Decoder(Decoder):
    def __init__(self, model: Hybrid, memory: Tensor, mask: Tensor) -> None:
        self.model, self.mask = model, mask
        self.state = model.first_state(memory, mask)
        self.source = model.cross.keys_values(memory).contiguous()
        self.caches = [KVCache() for _ in model.target]

    def step(self, tokens: Tensor) -> Tensor:
        model = self.model
        y, self.state = model.decode(
            tokens[:, None], self.state, self.source, self.mask, self.caches
        )
        return model.output(leaky_relu(model.last(y[:, 0])))

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        self.state = self.state.index_select(2, rows)
        for cache in self.caches:
            cache.select(rows)
        if sentences is not None:
            self.source, self.mask = self.source.index_select(1, sentences), self.mask[sentences]
