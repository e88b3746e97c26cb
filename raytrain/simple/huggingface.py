"""`HuggingFaceTask`: fine-tuning a Hugging Face model whose tokenizer and config the run keeps."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from raytrain.config import Config, ModelConfig, setting
from raytrain.data import hub, pretrained
from raytrain.errors import UsageError, quote, suggest
from raytrain.simple.examples import Examples, default_batch
from raytrain.simple.facts import FACTS
from raytrain.simple.table import IGNORED
from raytrain.simple.torch_task import INPUT, SOURCE, TorchTask
from raytrain.storage import cache as entries
from raytrain.task import Assets, NewData, OnProgress, Predictor, Prepared

MARK = "awaits_pretrained"
"""An attribute of what `empty_model` builds. A copy of it has it too."""
RATE = re.compile(r"(dropout(_prob|_rate)?|pdrop)$")


class PretrainedModel(ModelConfig):
    name: str = setting("", "Name or folder of a Hugging Face model.")
    revision: str | None = setting(
        None, "A branch, tag or commit. Absent: main. A run records the commit."
    )


class HuggingFaceConfig(Config):
    model: PretrainedModel = PretrainedModel()


class HuggingFaceTask(TorchTask):
    """A task that fine-tunes a model from Hugging Face."""

    settings: ClassVar[type[Config]] = HuggingFaceConfig
    auto_class: ClassVar[str] = "AutoModel"
    """The class of transformers that loads `model.name`, like "AutoModelForCausalLM"."""

    @cached_property
    def tokenizer(self) -> Any:
        """The model's own, in every method. Without a padding token, it pads with its end token."""
        tokenizer = hub.tokenizer_of(self._files)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def empty_model(self, dropout: float | None = None, **changes: Any) -> Any:
        """In `network`: build `model.name`, with changes to its config, such as `num_labels`.

        Its weights are random. A new run then loads the pretrained ones, and any other its own.
        `dropout` replaces all the config's rates, whatever their names.
        """
        config = hub.config_of(self._files)
        for part in (config, config.get_text_config()) if dropout is not None else ():
            rates = (k for k, v in vars(part).items() if RATE.search(k) and type(v) in (int, float))
            part.update(dict.fromkeys(rates, dropout))
        for key, value in {"dtype": "float32", **changes}.items():
            if key != "attn_implementation" and not hasattr(config, key):
                hint = suggest(key, config.to_dict())
                raise UsageError(f"empty_model: the model's config has no {quote(key)}.{hint}")
            setattr(config, key, value)
        if "id2label" in changes and "label2id" not in changes:
            config.label2id = {label: number for number, label in config.id2label.items()}
        options = {key: vars(config).pop(key) for key in {"attn_implementation"} & changes.keys()}
        model = hub.model_of(self.auto_class, config, dtype=config.dtype, **options)
        if hub.GENERATION in self._files:
            model.generation_config = hub.generation_config_of(self._files)
        # Afterwards, or an embedding would take the end token for padding, and never train it.
        for each in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            if each is not None and getattr(each, "pad_token_id", None) is None:
                each.pad_token_id = self.tokenizer.pad_token_id
        setattr(model, MARK, True)
        return model

    def network(self) -> nn.Module:
        """Build the model around `self.empty_model()`, as with peft's `get_peft_model`."""
        model: nn.Module = self.empty_model()
        return model

    def collate(self, examples: list[Any]) -> Any:
        """Pad what the tokenizer has returned, and labels with -100. "label" becomes "labels"."""
        if not (isinstance(first := examples[0], Mapping) and "input_ids" in first):
            return super().collate(examples)
        tokenizer, batch = self.tokenizer, {}
        fills = {"input_ids": tokenizer.pad_token_id, "labels": IGNORED, "attention_mask": 0}
        fills |= {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
        if fills["input_ids"] is None:
            raise UsageError("The tokenizer has no token to pad with. Set its pad_token.")
        for key in first:
            name = "labels" if key == "label" and "labels" not in first else key
            column = [each[key] for each in examples]
            if name in fills and np.ndim(column[0]):
                rows = list(map(torch.as_tensor, column))
                batch[name] = pad_sequence(rows, True, fills[name], tokenizer.padding_side)
            else:
                batch[name] = _stacked(key, column)
        return batch

    def check_config(self, config: Any) -> None:
        """Raise UsageError for a model that does not suit the task, before it is downloaded."""

    # The rest is the engine's side of the above.

    _files: Assets
    """The model's configs and tokenizer: from the hub for a new run, and else the run's own."""
    _cache: Path

    def _located(self, cache: Path) -> tuple[str, str | None]:
        wanted = self.config.model
        if not isinstance(wanted, PretrainedModel):
            raise UsageError("The settings' `model` must subclass raytrain.simple.PretrainedModel.")
        if not wanted.name:
            raise UsageError("Set model.name to the name or folder of a Hugging Face model.")
        if not hasattr(library := hub.transformers(), self.auto_class):
            autos = (name for name in dir(library) if name.startswith("AutoModel"))
            hint = suggest(self.auto_class, autos)
            raise UsageError(f"auto_class: transformers has no {quote(self.auto_class)}.{hint}")
        name = hub.locate("model.name", wanted.name)
        return name, hub.pin("model.name", name, wanted.revision, cache)

    def _fetched(self, cache: Path, progress: OnProgress) -> Path:
        located = self._located(cache)
        return pretrained.fetch(self.auto_class, *located, self.check_config, cache, progress)

    def _take(self, assets: Assets) -> None:
        self._files = {name: data for name, data in assets.items() if name not in (FACTS, INPUT)}

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        self._cache = cache
        if self.trained_assets:
            self._take(self.trained_assets)
            return super().prepare(cache, progress)
        self._take(hub.files_in(self._fetched(cache, progress) / pretrained.ASSETS))
        self.check_config(hub.config_of(self._files))  # another task may have fetched it
        (name, revision), prepared = self._located(cache), super().prepare(cache, progress)
        note = f"Model: {name}" + (f", at commit {revision[:12]}." if revision else ".")
        settings = {**prepared.settings, "model.name": name, "model.revision": revision}
        return replace(prepared, settings=settings, notes=[note, *prepared.notes])

    def more_assets(self) -> Assets:
        return dict(self._files)

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        self._cache = cache
        self._take(assets)
        return super().prepare_new(path, split, assets, cache, progress)

    def _folder(self, cache: Path, changes: Mapping[str, Path], new: str | None) -> Path:
        """It has the tokenizer too, since a worker opens its data before it builds its model."""
        source = (super()._folder(cache, changes, new) / SOURCE).read_bytes()

        def build(folder: Path) -> None:
            for name, data in {**self._files, SOURCE: source}.items():
                (folder / name).write_bytes(data)

        key = source, entries.asset_digests(self._files)
        folder = entries.entry(cache, "huggingface-task", key, build)
        self._opened = self._opened and (folder, *self._opened[1:])
        return folder

    def open(self, folder: Path, split: str) -> Examples:
        self._cache = folder.parent
        self._take({name: data for name, data in hub.files_in(folder).items() if name != SOURCE})
        return super().open(folder, split)

    def build_model(self, assets: Assets) -> nn.Module:
        self._take(assets)
        model = super().build_model(assets)
        if not _awaiting(model):
            raise UsageError(
                "`network` must contain all of self.empty_model(), which then gets the pretrained "
                "weights. For a model without its head, set auto_class = 'AutoModel'."
            )
        for each in _awaiting(model):
            _refuse_adapters_made_from_weights(each)
        return model

    def load_pretrained(self, model: nn.Module, folder: Path) -> str | None:
        entry = self._fetched(folder.parent, lambda *_: None)
        fresh = [name for each in _awaiting(model) for name in pretrained.load(entry, each)]
        shown = ", ".join(fresh[:6]) + f" and {len(fresh) - 6:,} more" * (len(fresh) > 6)
        return f"These are not pretrained, and start anew: {shown}." if fresh else None

    def predictor(self, model: nn.Module, assets: Assets) -> Predictor[Any]:
        predictor = super().predictor(model, assets)
        predictor.requires = ("transformers",)
        return predictor


def _stacked(name: str, column: list[Any]) -> Any:
    try:
        return default_batch([{name: each} for each in column])[name]
    except UsageError as error:
        raise UsageError(f"If the model does not take {quote(name)}, remove it. {error}") from None


def _awaiting(network: nn.Module) -> list[nn.Module]:
    return [each for each in network.modules() if MARK in vars(each)]


def _refuse_adapters_made_from_weights(model: nn.Module) -> None:
    """They would be made from the empty model's random ones."""
    for config in getattr(model, "peft_config", {}).values():
        start = getattr(config, "init_lora_weights", True)
        unusual = {
            f"peft's {config.peft_type.value}": config.peft_type not in ("LORA", "IA3"),
            f"init_lora_weights={start!r}": start not in (True, False, "gaussian", "orthogonal"),
            "use_dora": getattr(config, "use_dora", False),
            "trainable_token_indices": getattr(config, "trainable_token_indices", None),
            "layer_replication": getattr(config, "layer_replication", None),
        }
        for name in (name for name, used in unusual.items() if used):
            raise UsageError(
                f"{name} may start from the pretrained weights, which self.empty_model() does not "
                "have yet. Subclass TorchTask, and call from_pretrained in `network`."
            )
