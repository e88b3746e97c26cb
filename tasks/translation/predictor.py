"""Translating with a trained model: batches in evaluation, and a user's lines."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from raytrain.data.text import mended, undecodable
from raytrain.engine.loading import to_device
from raytrain.errors import UsageError
from raytrain.task import BadInput, Field, Predictor

from .config import Decoding, TranslationConfig
from .data.dataset import Batch, Sentences, make_batch
from .data.encode import encode
from .data.languages import matching
from .data.requests import read_sources
from .data.text import clean
from .models.base import Translator
from .models.beam_search import beam_search
from .models.layers import without_cudnn_attention

SPARE_PIECES = 10
SORTED_BATCHES = 4
"""So many batches of lines are sorted by length at once. More would leave workers idle."""


def translate(
    model: Translator, memory: Tensor, batch: Batch, decode: Decoding, max_length: int
) -> list[str]:
    """A blank source has a blank translation, and no translation has a line break."""
    vocabulary = model.vocabulary
    limits = ((batch.lengths * decode.max_ratio).long() + SPARE_PIECES).clamp(max=max_length)
    found = beam_search(
        model.decoder(memory, batch.mask),
        batch.target[:, : batch.lead],
        limits.where(batch.lengths > 0, 0),
        end=vocabulary.marks.end,
        banned=vocabulary.marks.banned,
        beam=decode.beam if batch.final else 1,
        penalty=decode.length_penalty,
    )
    return [" ".join(text.split()) for text in vocabulary.decode(found)]


def _direction(config: TranslationConfig) -> int:
    data, wanted = config.data, config.predict.to
    targets = [data.target or "", data.source or ""][: 1 + data.both_directions]
    if wanted is None:
        return 0
    if len(found := matching(wanted, targets)) != 1:
        raise UsageError(f"predict.to={wanted}: this model translates to {' and '.join(targets)}.")
    return targets.index(found[0])


class TranslationPredictor(Predictor[str]):
    takes = (Field("text"),)
    gives = (Field("translation"),)

    def __init__(self, model: Translator, config: TranslationConfig) -> None:
        self.model, self.config, self.way = model, config, _direction(config)
        own = config.predict.model_dump(include={"beam", "length_penalty"}, exclude_none=True)
        self.decode = config.decode.model_copy(update=own)
        self.requires = ("transformers",) * config.model.pretrained
        self.chunk = SORTED_BATCHES * (config.train.eval_batch_size or config.train.batch_size)

    def read(self, path: Path) -> Iterable[str | BadInput]:
        language = (self.config.data.source, self.config.data.target)[self.way]
        return read_sources(path, language or "source", self.config.predict.encoding)

    def parse(self, request: Mapping[str, Any]) -> str:
        return str(request["text"])

    def example(self) -> dict[str, Any]:
        return {"text": "A dog runs."}

    def answer(self, inputs: Sequence[str]) -> list[dict[str, Any]]:
        train, limit = self.config.train, self.config.data.max_length
        texts = [mended(clean(line)) for line in inputs]
        sources = encode(self.model.vocabulary, texts, self.way, limit)
        answers: list[dict[str, Any]] = [{"translation": ""} for _ in inputs]
        for answer, line, source in zip(answers, inputs, sources, strict=True):
            if undecodable(line):
                answer["warning"] = "not valid text. Name the encoding with predict.encoding."
            elif len(source) > limit:
                answer["warning"] = f"only its first {limit} pieces are translated. Split the line."
        order = sorted((n for n, each in enumerate(sources) if each), key=lambda n: len(sources[n]))
        size = train.eval_batch_size or train.batch_size
        for start in range(0, len(order), size):
            own = order[start : start + size]
            translations = self._batch([sources[number][:limit] for number in own])
            for number, translation in zip(own, translations, strict=True):
                answers[number]["translation"] = translation
        return answers

    def _batch(self, sources: list[list[int]]) -> list[str]:
        model, config = self.model, self.config
        ways, unknown = np.full(len(sources), self.way), Sentences.of([[]] * len(sources))
        batch = make_batch(Sentences.of(sources), unknown, ways, model.vocabulary.marks, final=True)
        batch = to_device(batch, next(model.parameters()).device, config.train.precision)
        with without_cudnn_attention(batch.source.device):
            memory = model.encode(batch.source, batch.mask)
            return translate(model, memory, batch, self.decode, config.data.max_length)

    def line(self, answer: Mapping[str, Any]) -> str:
        return str(answer.get("translation", ""))
