"""A pretrained Hugging Face model in the cache, and copying its tensors into an empty model."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from raytrain.data import hub
from raytrain.errors import UsageError
from raytrain.storage import cache, disk
from raytrain.task import OnProgress

VERSION = 1
ASSETS = "assets"
TENSORS = "tensors.safetensors"
"""By the names in the model's `state_dict`, which may differ from those in the hub's files."""
TIED = "tied"
"""In its metadata: JSON that gives, for each further name of a tensor, the one that is stored."""
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
"""What peft puts into the name of a pretrained tensor."""


def fetch(
    auto_class: str,
    name: str,
    revision: str | None,
    check: Callable[[Any], None],
    root: Path,
    progress: OnProgress,
) -> Path:
    """Return a cache entry with the tensors, and the configs and tokenizer in `assets/`.

    `check` sees the config, and may refuse the model before its weights are downloaded.
    """

    def build(folder: Path) -> None:
        library, options = hub.transformers(), {"revision": revision}
        progress(f"Fetching {name}", 0, 0)
        with hub.blamed_on(hub.named("model.name", name, revision)):
            config = library.AutoConfig.from_pretrained(name, **options, **hub.NO_CODE)
            if getattr(config, "quantization_config", None):
                raise UsageError(f"model.name={name} is quantized. Name its original model.")
            check(config)
            tokenizer = hub.fetch_tokenizer("model.name", name, revision)
            model, found = getattr(library, auto_class).from_pretrained(
                name, output_loading_info=True, **options, **hub.ONLY_TENSORS
            )
        disk.require_room(root, model.get_memory_footprint(), f"Caching {name}")
        _write(model, set(found["missing_keys"]), folder / TENSORS)
        model.config.save_pretrained(folder / ASSETS)
        if model.can_generate():  # not `save_pretrained`, which refuses many published ones
            model.generation_config.to_json_file(folder / ASSETS / hub.GENERATION)
        hub.save_tokenizer(tokenizer, folder / ASSETS)

    key = VERSION, auto_class, hub.cache_key(name, revision)
    return cache.entry(root, "pretrained", key, build)


def _write(model: nn.Module, missing: set[str], file: Path) -> None:
    """The `missing` tensors, such as a new head, are left to each run's own seed."""
    from safetensors.torch import save_file

    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if k not in missing}
    first: dict[int, str] = {}
    stored = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
    tied = {name: other for name, other in stored.items() if name != other}
    tensors = {name: state[name].detach().contiguous() for name in first.values()}
    save_file(tensors, file, {TIED: json.dumps(tied)})


def tensors(entry: Path, model: Any) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Yield, one at a time, a name of a transformers model, its tensor and the pretrained one.

    An adapter's own tensors are left out.
    """
    adapters = {
        f"{path}.{name}"
        for path, layer in model.named_modules()
        for name in getattr(layer, "adapter_layer_names", ())
        if name != "modules_to_save"
    }
    with safe_open(entry / TENSORS, "pt") as file:
        names = {name: name for name in file.keys()} | json.loads(file.metadata()[TIED])  # noqa: SIM118
        for name, own in model.state_dict().items():
            if name.removesuffix(".weight").rpartition(".")[0] not in adapters:
                plain = _WRAPPED.sub("", name)
                yield plain, own, file.get_tensor(names[plain]) if plain in names else None


@torch.no_grad()
def load(entry: Path, model: Any) -> list[str]:
    """Copy the pretrained tensors into a transformers model. Returns those that start anew."""
    words = getattr(hub.config_of(hub.files_in(entry / ASSETS)).get_text_config(), "vocab_size", 0)
    headless, fresh = model.base_model is model, []
    for name, own, stored in tensors(entry, model):
        if stored is None:
            fresh.append(name)
        elif own.shape == stored.shape:
            own.copy_(stored)
        elif stored.shape == (words, *own.shape[1:]):  # resize_token_embeddings
            own[:words].copy_(stored[: len(own)])
            if len(own) > words:
                own[words:].copy_(stored.float().mean(0))
                fresh.append(f"{len(own) - words:,} new rows of {name}")
        elif headless or name.startswith(f"{model.base_model_prefix}."):
            raise UsageError(
                f"{name} is {list(own.shape)} in the task's network, and {list(stored.shape)} in "
                "the pretrained model. Only its head and its vocabulary can change size."
            )
        else:
            fresh.append(name)
    return list(dict.fromkeys(fresh))
