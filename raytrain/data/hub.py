"""Hugging Face models: naming and loading one, and rebuilding its parts from a run's assets.

No code that comes with a model is run, and a pickle is read for its tensors alone.
"""

import json
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytrain.data import cache
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.task import Assets

CONFIG = "config.json"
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


def cache_key(name: str) -> object:
    """Return what identifies a located model, and changes when its folder does."""
    files = sorted(filter(Path.is_file, Path(name).iterdir())) if os.path.isdir(name) else []
    return name, cache.stamps(files)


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


def fetch_tokenizer(key: str, name: str) -> Any:
    tokenizer = transformers().AutoTokenizer.from_pretrained(name, **NO_CODE)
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


def tokenizer_of(files: Assets) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return transformers().AutoTokenizer.from_pretrained(folder, **NO_CODE)
