"""A run's pretrained encoders: fetched, tried out, and described in its assets.

An encoder's cache entry holds its weights, the facts that do not depend on other settings, and its
own small files. So workers need no network.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from raytrain.data import hub
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import cache, disk
from raytrain.task import Assets, OnProgress

from ..config import SWINS, LrceModel, VqaConfig
from ..data.vocabulary import FIRST_TOKEN
from . import swin
from .backbones import (
    FILE,
    WEIGHTS,
    Backbone,
    Facts,
    is_unused,
    text_backbone,
    tower,
    video_backbone,
)
from .features import FrozenEncoder

VERSION = 1
FACTS, FILES = "facts.json", "files"
IMAGENET: Facts = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "flipped": False}
EXAMPLES = {
    "video": f"facebook/dinov2-small, or one of {', '.join(SWINS)}",
    "text": "google-bert/bert-base-uncased",
}


def _located(model: LrceModel) -> dict[str, str]:
    """Return the settings that name encoders and weights, with full paths."""
    found = {}
    for key, built_in in (("video_encoder", SWINS), ("text_encoder", ())):
        if name := getattr(model, key):
            found[key] = hub.locate(f"model.{key}", name, built_in)
    if model.video_weights and model.video_weights != swin.RANDOM:
        if not os.path.isfile(path := os.path.expanduser(model.video_weights)):
            raise UsageError(f"model.video_weights={quote(model.video_weights)} is not a file.")
        found["video_weights"] = str(Path(path).resolve())
    return found


def _revisions(model: LrceModel, root: Path) -> dict[str, str | None]:
    """Return the settings that pin `_located` encoders to commits of the hub."""
    found: dict[str, str | None] = {}
    for part in EXAMPLES:
        key, name = f"{part}_revision", getattr(model, f"{part}_encoder")
        found[key] = None
        if name and not (part == "video" and name in SWINS):
            setting = f"model.{part}_encoder"
            found[key] = hub.pin(setting, name, getattr(model, key), root, _remedy(part))
    return found


def _remedy(part: str) -> str:
    return f"It takes a model such as {EXAMPLES[part]}."


def _fetch(part: str, model: LrceModel, root: Path, progress: OnProgress) -> Path:
    """Return the entry of a `_located` encoder."""
    name, source = getattr(model, f"{part}_encoder"), model.video_weights
    if part == "video" and name in SWINS:
        file = source not in (None, swin.RANDOM)
        key: object = (name, cache.stamps([Path(source)]) if source and file else source)
        load = partial(_swin, name, source)
    else:
        revision = getattr(model, f"{part}_revision")
        key, load = hub.cache_key(name, revision), partial(_from_hub, part, name, revision)

    def build(folder: Path) -> None:
        progress(f"Fetching {name}", 0, 0)
        (folder / FILES).mkdir()
        with torch.random.fork_rng([]):  # what is left random must be the same on every node
            torch.default_generator.manual_seed(0)
            network, facts = load(folder / FILES)
        weights = network.state_dict().items()
        disk.require_room(root, sum(each.nbytes for _, each in weights), f"Caching {name}")
        save_file({name: each.contiguous().clone() for name, each in weights}, folder / WEIGHTS)
        facts |= {"weights": cache.file_digest(folder / WEIGHTS)}
        (folder / FACTS).write_text(json.dumps(facts))

    return cache.entry(root, f"vqa-{part}-encoder", (VERSION, key), build)


def _swin(name: str, source: str | None, files: Path) -> tuple[nn.Module, Facts]:
    network = swin.build(name)
    if source != swin.RANDOM:
        what = f"model.video_weights={source}" if source else f"torchvision's weights of {name}"
        remedy = "model.video_weights takes a .pth or .safetensors file, or random."
        with hub.blamed_on(what, remedy):
            swin.fill(network, swin.read(Path(source)) if source else swin.download(name), what)
    return network, {"swin": name, **IMAGENET}


def _from_hub(part: str, name: str, revision: str | None, files: Path) -> tuple[nn.Module, Facts]:
    library, key, remedy = hub.transformers(), f"model.{part}_encoder", _remedy(part)
    with hub.blamed_on(hub.named(key, name, revision), remedy):
        whole, report = library.AutoModel.from_pretrained(
            name, revision=revision, dtype="float32", output_loading_info=True, **hub.ONLY_TENSORS
        )
        network = tower(whole, part)
        if network.main_input_name != {"video": "pixel_values", "text": "input_ids"}[part]:
            raise UsageError(f"{key}={name} is a {whole.config.model_type} model. {remedy}")
        _check_missing_weights(whole, network, set(report["missing_keys"]), f"{key}={name}")
        if part == "video":
            facts = _normalization(name, revision)
        else:
            facts = _keep_tokenizer(hub.fetch_tokenizer(key, name, revision), files)
        whole.config.save_pretrained(files)
    return network, facts


def _check_missing_weights(whole: Any, network: Any, missing: set[str], what: str) -> None:
    """transformers fills a missing tensor at random, which would pass for a pretrained one."""
    lost = {id(each) for name, each in whole.named_parameters() if name in missing}
    needed = []
    for name, parameter in network.named_parameters():
        if id(parameter) in lost:
            parameter.data.zero_()
            needed += [] if is_unused(name) else [name]
    if needed:
        raise UsageError(f"{what} has no weights for:{listing(needed, 3)}")


def _normalization(name: str, revision: str | None) -> Facts:
    """Read how the model's processor scales pixels, as a mean and deviation of values to 1."""
    try:
        processors = hub.transformers().ImageProcessingMixin
        stated, _ = processors.get_image_processor_dict(name, revision=revision)
    except OSError:
        return {"swin": None, "guessed": True, **IMAGENET}
    scale = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    normalised = stated.get("do_normalize", "image_mean" in stated)
    facts: Facts = {"swin": None, "flipped": bool(stated.get("do_flip_channel_order"))}
    for key, plain in (("mean", 0.0), ("std", 1.0)):
        value = stated.get(f"image_{key}") if normalised else plain
        if value is None:
            value, facts["guessed"] = IMAGENET[key], True
        facts[key] = [each / scale for each in (value if isinstance(value, list) else [value] * 3)]
    return facts


def _keep_tokenizer(tokenizer: Any, files: Path) -> Facts:
    hub.save_tokenizer(tokenizer, files)
    return {
        "pad": tokenizer.pad_token_id or 0,
        "segmented": any(tokenizer("a", "b").get("token_type_ids", ())),
        "marks": tokenizer.num_special_tokens_to_add(pair=True),
        "tokens": cache.digest(sorted(tokenizer.get_vocab().items())),
    }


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

    def frozen(self, part: str, devices: Sequence[torch.device]) -> FrozenEncoder:
        config = (
            cache.file_digest(file)
            if (file := self.entries[part] / FILES / hub.CONFIG).exists()
            else None
        )
        return FrozenEncoder((self.facts[part], config), partial(self.load, part), devices)


def prepare_encoders(config: VqaConfig, root: Path, progress: OnProgress) -> Encoders:
    names = _located(config.model)
    model = config.model.model_copy(update=names)
    model = model.model_copy(update=(pins := _revisions(model, root)))
    found = Encoders(settings={f"model.{key}": name for key, name in {**names, **pins}.items()})
    for part in ("video", "text"):
        if name := names.get(f"{part}_encoder"):
            entry = found.entries[part] = _fetch(part, model, root, progress)
            facts = found.facts[part] = json.loads((entry / FACTS).read_text())
            if part == "video":
                _resolve_video(facts, config, name, found.warnings)
            elif config.data.max_words < (least := facts["marks"] + 2):
                raise UsageError(f"{name} needs data.max_words={least} or more.")
            facts |= _output_shape(found, part, name, config, root)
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


def _resolve_video(facts: Facts, config: VqaConfig, name: str, warnings: list[str]) -> None:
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


def _output_shape(found: Encoders, part: str, name: str, config: VqaConfig, root: Path) -> Facts:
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
