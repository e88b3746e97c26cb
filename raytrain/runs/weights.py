"""A model's weights in a safetensors file, with a tensor that has several names stored once."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from raytrain.task import Weights

TIED = "tied"
"""In a file's metadata: JSON that gives, for each further name, the one that is stored."""


def write(weights: Weights, file: Path) -> None:
    """Names are tied if they have the very same tensor object."""
    from safetensors.torch import save_file

    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, tensor in weights.items()}
    tied = {name: stored for name, stored in names.items() if name != stored}
    metadata = {TIED: json.dumps(tied, sort_keys=True)} if tied else None
    save_file({name: weights[name] for name in first.values()}, file, metadata)


def ties(file: Path) -> dict[str, str]:
    with safe_open(file, "numpy") as opened:
        return dict(json.loads((opened.metadata() or {}).get(TIED, "{}")))


def read(file: Path) -> Weights:
    from safetensors.torch import load_file

    weights = load_file(file)
    try:
        return weights | {name: weights[stored] for name, stored in ties(file).items()}
    except (KeyError, TypeError, ValueError):
        raise SafetensorError(f"its metadata `{TIED}` names no stored tensors") from None


def size(weights: Weights) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in weights.values()}.values())
