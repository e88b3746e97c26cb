"""Hugging Face models: naming and loading one, and rebuilding its parts from a run's assets.

No code that comes with a model is run, and a pickle is read for its tensors alone.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache as once
from pathlib import Path
from typing import Any

from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.storage import cache
from raytrain.task import Assets

CONFIG = "config.json"
GENERATION = "generation_config.json"
NO_CODE = {"trust_remote_code": False}
"""Options of every `from_pretrained`."""
ONLY_TENSORS = {**NO_CODE, "weights_only": True}
"""Options of a model's `from_pretrained`."""


def transformers() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "A model from Hugging Face needs the transformers extra: "
            "pip install '.[transformers]' in raytrain's folder."
        ) from None
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def locate(key: str, name: str, built_in: Collection[str] = ()) -> str:
    """Return a folder's full path, or else the name, unless it is a slip for a `built_in` one.

    `key` is the setting that gave it.
    """
    if name in built_in:
        return name
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return str(path.resolve())
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(path):
        raise UsageError(f"{key}={quote(name)} is not a folder.")
    if "/" not in name and (hint := suggest(name, built_in)):
        raise UsageError(f"Unknown {key}={quote(name)}.{hint}")
    return name


def pin(key: str, name: str, revision: str | None, root: Path, remedy: str = "") -> str | None:
    """Return the commit that a located model's revision stands for. A folder has none.

    A branch or tag is looked up once and kept in the cache, so later runs need no network.
    """
    if os.path.isdir(name):
        return None
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision

    def build(folder: Path) -> None:
        transformers()
        from huggingface_hub import hf_hub_download

        with blamed_on(named(key, name, revision), remedy):
            file = hf_hub_download(name, CONFIG, revision=revision)
        (folder / "commit").write_text(Path(file).parent.name)  # in snapshots/COMMIT/

    return (cache.entry(root, "hub-revision", (name, revision), build) / "commit").read_text()


def named(key: str, name: str, revision: str | None) -> str:
    return f"{key}={name}" + (f" at revision {revision}" if revision else "")


@once
def mask_without_waiting() -> None:
    """transformers reads each attention mask back from the GPU, to drop one without padding."""
    transformers()
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def mask(*arguments: Any, **options: Any) -> Any:
        if (padding := options.get("attention_mask")) is not None and padding.is_cuda:
            options |= {"allow_is_bidirectional_skip": False, "allow_is_causal_skip": False}
        return sdpa_mask(*arguments, **options)

    AttentionMaskInterface.register("sdpa", mask)


def cache_key(name: str, revision: str | None = None) -> object:
    """Return what identifies a located model, and changes when its folder does."""
    files = sorted(filter(Path.is_file, Path(name).iterdir())) if os.path.isdir(name) else []
    return name, revision or cache.stamps(files)


@contextmanager
def blamed_on(what: str, remedy: str = "") -> Iterator[None]:
    """Report any failure as a mistake of the user's, like "Cannot load `model.name=x`: why"."""
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:  # noqa: BLE001 (the hub and each file format raise their own)
        reason = str(error).strip().partition("\n")[0][:400] or type(error).__name__
        raise UsageError(f"Cannot load {what}: {reason}\n{remedy}".strip()) from None


def fetch_tokenizer(key: str, name: str, revision: str | None = None) -> Any:
    tokenizer = transformers().AutoTokenizer.from_pretrained(name, revision=revision, **NO_CODE)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{key}={name} has no tokenizer files.")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Leave out how it was found, so that a node that is offline writes the same bytes."""
    tokenizer.save_pretrained(folder)
    stated = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    kept = {key: stated[key] for key in sorted(stated.keys() - {"is_local", "local_files_only"})}
    file.write_text(json.dumps(kept, indent=2))


def files_in(folder: Path) -> Assets:
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()}


def config_of(files: Assets) -> Any:
    return transformers().AutoConfig.for_model(**json.loads(files[CONFIG]))


def generation_config_of(files: Assets) -> Any:
    return transformers().GenerationConfig.from_dict(json.loads(files[GENERATION]))


def model_of(auto_class: str, config: Any, **options: Any) -> Any:
    """Build a model with random weights, by one of transformers' classes such as AutoModel."""
    mask_without_waiting()
    return getattr(transformers(), auto_class).from_config(config, **options, **NO_CODE)


def empty_model(auto_class: str, files: Assets) -> Any:
    return model_of(auto_class, config_of(files), dtype="float32")


def models_in(network: Any) -> dict[str, Any]:
    """Return the outermost models of transformers in a torch module, by name."""
    found: dict[str, Any] = {}
    for name, each in network.named_modules() if "transformers" in sys.modules else ():
        inner = any(not outer or name.startswith(f"{outer}.") for outer in found)
        if not inner and isinstance(each, transformers().PreTrainedModel):
            found[name] = each
    return found


def tokenizer_of(files: Assets) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return transformers().AutoTokenizer.from_pretrained(folder, **NO_CODE)
