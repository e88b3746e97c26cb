"""A Hugging Face sequence-to-sequence model, behind the same loss and search as the others."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.vocabulary import Vocabulary
from .base import Decoder, Translator


class Pretrained(Translator):
    def __init__(self, inner: Any, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.inner = inner
        renamed = "cache" in inspect.signature(inner.forward).parameters  # after transformers 5.17
        self.cache_name = "cache" if renamed else "past_key_values"

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        memory: Tensor = self.inner.get_encoder()(input_ids=source, attention_mask=mask.long())[0]
        return memory

    def run(self, memory: Tensor, mask: Tensor, tokens: Tensor, **cache: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        encoded: Any = memory
        return self.inner(
            encoder_outputs=BaseModelOutput(encoded),
            attention_mask=mask.long(),
            decoder_input_ids=tokens,
            **cache,
        )

    def logits(self, memory: Tensor, batch: Batch) -> Tensor:
        return batch.labelled(self.run(memory, batch.mask, batch.target, use_cache=False).logits)

    def decoder(self, memory: Tensor, mask: Tensor) -> Decoder:
        return _Search(self, memory, mask)


class _Search(Decoder):
    def __init__(self, model: Pretrained, memory: Tensor, mask: Tensor) -> None:
        self.model, self.memory, self.mask = model, memory, mask
        self.cache: Any = None

    def step(self, tokens: Tensor) -> Tensor:
        name = self.model.cache_name
        past = {name: self.cache, "use_cache": True}
        out = self.model.run(self.memory, self.mask, tokens[:, None], **past)
        self.cache = getattr(out, name)
        logits: Tensor = out.logits[:, -1]
        return logits

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        self.cache.reorder_cache(rows)
        if sentences is not None or len(rows) != len(self.memory):
            self.memory, self.mask = (
                torch.index_select(x, 0, rows) for x in (self.memory, self.mask)
            )
