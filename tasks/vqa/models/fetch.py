"""Fetching a pretrained encoder into the cache, so that workers need no network.

An entry holds the weights, the facts that do not depend on other settings, and the encoder's own
small files.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from raytrain.data import hub
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import cache, disk
from raytrain.task import OnProgress

from ..config import SWINS, LrceModel
from . import swin
from .backbones import Facts, is_unused, tower

VERSION = 1
WEIGHTS, FACTS, FILES = "weights.safetensors", "facts.json", "files"
IMAGENET: Facts = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "flipped": False}
EXAMPLES = {
    "video": f"facebook/dinov2-small, or one of {', '.join(SWINS)}",
    "text": "google-bert/bert-base-uncased",
}


def located(model: LrceModel) -> dict[str, str]:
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


def revisions(model: LrceModel, root: Path) -> dict[str, str | None]:
    """Return the settings that pin `located` encoders to commits of the hub."""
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


def fetch(part: str, model: LrceModel, root: Path, progress: OnProgress) -> Path:
    """Return the entry of a `located` encoder."""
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
        _check_whole(whole, network, set(report["missing_keys"]), f"{key}={name}")
        if part == "video":
            facts = _normalisation(name, revision)
        else:
            facts = _keep_tokenizer(hub.fetch_tokenizer(key, name, revision), files)
        whole.config.save_pretrained(files)
    return network, facts


def _check_whole(whole: Any, network: Any, missing: set[str], what: str) -> None:
    """transformers fills a missing tensor at random, which would pass for a pretrained one."""
    lost = {id(each) for name, each in whole.named_parameters() if name in missing}
    needed = []
    for name, parameter in network.named_parameters():
        if id(parameter) in lost:
            parameter.data.zero_()
            needed += [] if is_unused(name) else [name]
    if needed:
        raise UsageError(f"{what} has no weights for:{listing(needed, 3)}")


def _normalisation(name: str, revision: str | None) -> Facts:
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
