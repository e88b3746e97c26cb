"""`LanguageModelTask`: the data, batches and text generation of a causal language model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from raytrain.config import Config, Count, Section, setting
from raytrain.data import corpus, hub
from raytrain.data.corpus import Corpus, TextData
from raytrain.data.files import Files, find_splits
from raytrain.data.splits import pick_split
from raytrain.data.text import UNDECODABLE, stream_lines, undecodable
from raytrain.data.typed import Record
from raytrain.data.usage import Usage, account
from raytrain.errors import UsageError
from raytrain.simple.examples import Examples
from raytrain.simple.huggingface import HuggingFaceConfig, HuggingFaceTask
from raytrain.simple.predictor import MethodPredictor
from raytrain.simple.table import IGNORED
from raytrain.storage import cache as entries
from raytrain.task import (
    Assets,
    BadInput,
    HuggingFaceParts,
    NewData,
    OnProgress,
    Prepared,
    ScoreTerms,
)


class Generating(Section):
    max_new_tokens: Count = setting(40, "predict: the most tokens to add.", resumable=True)
    temperature: float = setting(
        0.0, "predict: the temperature of sampling. 0 is greedy.", ge=0, resumable=True
    )
    top_p: float = setting(
        1.0, "predict: sample from this share of the probability.", gt=0, le=1, resumable=True
    )


class LanguageModelConfig(HuggingFaceConfig):
    data: TextData = TextData()
    predict: Generating = Generating()


class _PromptPredictor(MethodPredictor):
    def read(self, path: Path) -> Iterator[Record | BadInput]:
        """A plain file has a prompt on each line."""
        if len(self.takes) > 1 or corpus.holds_table(path):
            return super().read(path)
        name, lines = self.takes[0].name, stream_lines(path)
        return (BadInput(UNDECODABLE) if undecodable(line) else {name: line} for line in lines)


class LanguageModelTask(HuggingFaceTask):
    """A task that fine-tunes a causal language model from Hugging Face."""

    settings: ClassVar[type[Config]] = LanguageModelConfig
    auto_class = "AutoModelForCausalLM"
    loss_unit = "tokens"
    adjustable = ("data.columns", "data.document", "data.encoding", "data.on_bad")
    _used: Files

    def sample(self, random: np.random.Generator) -> Iterable[str]:
        """Yield texts to train on, for when there is no `data.path`."""
        raise UsageError("Set data.path to a text file, a table or a folder of them.")

    def dataset(self, split: str) -> Any:
        """Return windows of tokens from `data.path`, each as a dict with "input_ids"."""
        data = self.config.data
        if data.path is None:
            texts = list(self.sample(np.random.default_rng(data.seed))) if split == "train" else []
            return self._corpus(split, texts)
        if self._opening_new:
            found = find_splits(data.path, None, corpus.may_hold_text)
            self._used = {"scored": pick_split(found, split, data.path)}
            return self._corpus("scored", self._used["scored"])
        self._used = find_splits(data.path, data, corpus.may_hold_text)
        if data.test == "none":
            self._used.pop("test", None)
        return self._corpus(split, self._used.get(split, []))

    def collate(self, examples: list[Any]) -> Any:
        """Pad on the right. "labels" are an example's own, or its ids, and -100 for padding."""
        ids = [torch.as_tensor(each["input_ids"]) for each in examples]
        labels = [torch.as_tensor(each.get("labels", each["input_ids"])) for each in examples]
        return {
            "input_ids": pad_sequence(ids, True, self.tokenizer.pad_token_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
            "labels": pad_sequence(labels, True, IGNORED),
        }

    def answers(self, model: Any, prompt: list[str]) -> Any:  # type: ignore[override]
        """Continue each prompt, as `predict.*` says."""
        tokenizer, options = self.tokenizer, self._generation()
        inputs = tokenizer(prompt, padding=True, padding_side="left", return_tensors="pt")
        if not inputs["attention_mask"].any(1).all():
            raise UsageError("the prompt is empty.")
        given, limit = inputs["input_ids"].shape[1], _positions(model.config)
        # Where room is short, each prompt goes alone, so that its answer depends on no other.
        if limit - given < (options["max_new_tokens"] if prompt[1:] else 1):
            raise UsageError(f"the prompt has {given:,} tokens, and the model takes {limit:,}.")
        options["max_new_tokens"] = min(options["max_new_tokens"], limit - given)
        tensors = self.to_device({key: inputs[key] for key in ("input_ids", "attention_mask")})
        found = model.generate(**tensors, **options)
        # Alone, a continuation could lose the space that it starts with.
        whole, start = (
            tokenizer.batch_decode(each, skip_special_tokens=True)
            for each in (found, found[:, :given])
        )
        return {"completion": [a[len(b) :] for a, b in zip(whole, start, strict=True)]}

    def example(self) -> Mapping[str, Any]:
        return {"prompt": "The"}

    def check_config(self, config: Any) -> None:
        name, library = self.config.model.name, hub.transformers()
        sees_ahead = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
        if config.is_encoder_decoder or (sees_ahead and not getattr(config, "is_decoder", False)):
            raise UsageError(
                f"model.name={name} is a {config.model_type} model, and the task needs a causal "
                "language model, such as distilbert/distilgpt2."
            )
        if self.config.data.max_length > (limit := _positions(config)):
            raise UsageError(f"{name} needs data.max_length={limit} or less.")

    # The rest is the engine's side of the above.

    _predictor = _PromptPredictor

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._used = {}
        self._read: dict[str, Corpus] = {}

    def _generation(self) -> dict[str, Any]:
        wanted = self.config.predict
        sampling = {"temperature": wanted.temperature, "top_p": wanted.top_p, "top_k": 0}
        options = {"max_new_tokens": wanted.max_new_tokens, "do_sample": wanted.temperature > 0}
        return options | (sampling if wanted.temperature else {})

    def _encode(self, texts: list[str]) -> list[list[int]]:
        end = self.tokenizer.eos_token_id
        found: list[list[int]] = self.tokenizer(texts, return_attention_mask=False)["input_ids"]
        return [ids if end is None or ids[-1:] == [end] else [*ids, end] for ids in found]

    def _corpus(self, split: str, source: list[Path] | list[str]) -> Corpus | None:
        if source:
            own = self.tokenizer
            key = entries.asset_digests(self._files), own.get_added_vocab(), own.eos_token_id
            found = corpus.cached(source, self.config.data, self._encode, key, self._cache)
            self._read[split] = found
        return self._read.get(split)

    def _told(self, path: Path | None, data: TextData | None) -> tuple[Usage, int]:
        """Return what there is to say of the data, and how many texts were skipped."""
        found = {split: each.summary for split, each in self._read.items()}
        notes, warnings = account(path, self._used, data) if path and self._used else ([], [])
        notes += dict.fromkeys(note for each in found.values() for note in each.notes)
        warnings += [warning for each in found.values() for warning in each.warnings]
        sizes = (f"{k} has {v.tokens:,} tokens in {v.texts:,} texts" for k, v in found.items())
        notes += [f"{'Data' if path else 'The synthetic sample'}: {'; '.join(sizes)}."] * bool(
            found
        )
        return Usage(notes, warnings), sum(each.skipped for each in found.values())

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        prepared, data = super().prepare(cache, progress), self.config.data
        told, skipped = self._told(data.path, data)
        contents = [each.summary.fingerprint for each in self._read.values()]
        return replace(
            prepared,
            fingerprint=entries.digest(prepared.fingerprint, contents),
            skipped=skipped,
            synthetic=bool(self._read) and data.path is None,
            notes=[*told.notes, *prepared.notes],
            warnings=[*told.warnings, *prepared.warnings],
        )

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        new = super().prepare_new(path, split, assets, cache, progress)
        told, skipped = self._told(path, None)
        return replace(new, skipped=skipped, notes=told.notes, warnings=told.warnings)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**super().defaults_for(given), "data.test": 0.1, **cls.defaults}

    def score(self, data: Examples, predictions: pa.Table) -> Mapping[str, float]:
        scores = super().score(data, predictions)
        return {**scores, "perplexity": math.exp(min(scores["loss"], 700))}

    def score_terms(self, data: Examples, predictions: pa.Table) -> ScoreTerms | None:
        found = super().score_terms(data, predictions)
        assert found
        perplexity = found.terms["loss"]._replace(formula="exp")
        return found._replace(terms={**found.terms, "perplexity": perplexity})

    def huggingface_parts(self, model: nn.Module) -> HuggingFaceParts | None:
        for each in hub.models_in(model).values():
            plain = dict.fromkeys(("temperature", "top_p", "top_k"))
            vars(each.generation_config).update(plain | self._generation())
        return None


def _positions(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 10**9
