"""A run's pretrained encoders: fetched, tried out, and described in its assets."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from raytrain.data import hub
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.task import Assets, OnProgress

from ..config import VqaConfig
from ..data.features import Frozen
from ..data.words import FIRST_TOKEN
from . import swin
from .backbones import FILE, Backbone, Facts, text_backbone, video_backbone
from .fetch import FACTS, FILES, VERSION, WEIGHTS, fetch, located, revisions


@dataclass
class Encoders:
    """Everything is by part, `video` or `text`. An encoder trained from scratch is absent."""

    entries: dict[str, Path] = field(default_factory=dict)
    facts: dict[str, Facts] = field(default_factory=dict)
    cached: list[str] = field(default_factory=list)
    """The parts whose features are computed once."""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def origin(self) -> str:
        """Identify what batches take from the encoders: the tokens, and any features."""
        tokens = self.facts.get("text", {}).get("tokens")
        return cache.digest(tokens, [self.facts[part] for part in self.cached]) * bool(self.facts)

    def assets(self) -> Assets:
        files = {
            f"{part}.{name}": data
            for part, entry in self.entries.items()
            for name, data in hub.files_in(entry / FILES).items()
        }
        described = json.dumps({**self.facts, "origin": self.origin()}, indent=1, sort_keys=True)
        return files | {FILE: described.encode()} if self.facts else {}

    def load(self, part: str) -> Backbone:
        """Return an encoder with its weights, frozen."""
        backbone = (video_backbone if part == "video" else text_backbone)(self.assets(), True)
        backbone.inner.load_state_dict(load_file(self.entries[part] / WEIGHTS))
        return backbone.eval()

    def frozen(self, part: str, devices: Sequence[torch.device]) -> Frozen:
        config = (
            cache.file_digest(file)
            if (file := self.entries[part] / FILES / hub.CONFIG).exists()
            else None
        )
        return Frozen((self.facts[part], config), partial(self.load, part), devices)


def gather(config: VqaConfig, root: Path, progress: OnProgress) -> Encoders:
    names = located(config.model)
    model = config.model.model_copy(update=names)
    model = model.model_copy(update=(pins := revisions(model, root)))
    found = Encoders(settings={f"model.{key}": name for key, name in {**names, **pins}.items()})
    for part in ("video", "text"):
        if name := names.get(f"{part}_encoder"):
            entry = found.entries[part] = fetch(part, model, root, progress)
            facts = found.facts[part] = json.loads((entry / FACTS).read_text())
            if part == "video":
                _settle_video(facts, config, name, found.warnings)
            elif config.data.max_words < (least := facts["marks"] + 2):
                raise UsageError(f"{name} needs data.max_words={least} or more.")
            facts |= _shape(found, part, name, config, root)
            found.notes.append(
                f"The {part} encoder is {name}, {'frozen' if model.frozen(part) else 'fine-tuned'}."
            )
    frozen = [part for part in found.entries if model.frozen(part) and config.data.cache_features]
    if _replaced({part: found.entries[part] for part in frozen}, config.train.init_from):
        found.settings["data.cache_features"] = False
        found.notes.append("train.init_from may change a frozen encoder: no features are cached.")
    else:
        found.cached = frozen
    return found


def _settle_video(facts: Facts, config: VqaConfig, name: str, warnings: list[str]) -> None:
    model = config.model
    if facts.pop("guessed", False) and not (model.pixel_mean and model.pixel_std):
        warnings.append(
            f"{name} does not say how it normalises pixels, so ImageNet's figures are used. "
            "model.pixel_mean and model.pixel_std set others."
        )
    if model.video_weights == swin.RANDOM:
        warnings.append(f"{name} starts from random weights.")
    facts["mean"], facts["std"] = model.pixel_mean or facts["mean"], model.pixel_std or facts["std"]
    facts["grid"] = model.grid


def _shape(found: Encoders, part: str, name: str, config: VqaConfig, root: Path) -> Facts:
    """Run the encoder on the largest input that it will get, once, to see what comes out."""
    key = "frame_size" if part == "video" else "max_words"
    size: int = getattr(config.data, key)

    def build(folder: Path) -> None:
        if part == "video":
            noise = torch.Generator().manual_seed(0)
            inputs = [torch.randint(256, (1, 1, size, size, 3), generator=noise).byte()]
        else:  # not padding, which takes no position in some models
            token = FIRST_TOKEN + found.facts[part]["pad"] + 1
            inputs = [torch.full((1, size), token), torch.zeros(1, size, dtype=torch.long)]
        backbone = found.load(part)
        with hub.blamed_on(f"model.{part}_encoder={name} with data.{key}={size}"), torch.no_grad():
            output, again = backbone(*inputs), backbone(*inputs)
        if not torch.allclose(output, again, atol=1e-4):
            raise UsageError(
                f"model.{part}_encoder={name} gives other features each time, as models do that "
                "mask their input at random. Choose another."
            )
        cells = {"cells": output.shape[-2]} if part == "video" else {}
        (folder / FACTS).write_text(json.dumps({"width": output.shape[-1], **cells}))

    known = (VERSION, found.entries[part].name, size, found.facts[part].get("grid"))
    shape: Facts = json.loads((cache.entry(root, "vqa-shape", known, build) / FACTS).read_text())
    return shape


def _replaced(entries: Mapping[str, Path], init_from: str | None) -> bool:
    """Whether a run's first weights may differ from these encoders' own, as fine-tuned ones do."""
    if not (entries and init_from):
        return False
    if not os.path.isfile(init_from):
        return "://" in init_from  # which is not read here. A file is gone only in a resume
    try:
        with safe_open(init_from, "pt") as theirs:
            names = set(theirs.keys())
            for part, entry in entries.items():
                for name, own in load_file(entry / WEIGHTS).items():
                    if (key := f"{part}.inner.{name}") in names:
                        other = theirs.get_tensor(key)
                        if other.shape == own.shape and not other.to(own.dtype).equal(own):
                            return True
    except SafetensorError:
        pass  # the engine says what is wrong with the file
    return False
