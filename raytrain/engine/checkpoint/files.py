"""The tensor files of checkpoints and exports: safetensors and JSON, and never a pickle."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from raytrain.errors import RaytrainError
from raytrain.runs import weights as weights_file
from raytrain.runs.checkpoints import WEIGHTS, Checkpoint
from raytrain.runs.shards import Stored, whole
from raytrain.storage import disk
from raytrain.storage.local import Folder
from raytrain.task import Weights

Mapped: TypeAlias = "dict[str, np.memmap[Any, Any]]"
"""Arrays that live on disk, by the name of the file that each gets in a checkpoint."""
ON_GPU = "on_gpu"
"""In a manifest: the state's tensors that were on a GPU, if any."""


@dataclass(frozen=True)
class Elsewhere:
    """Stands for a tensor of the state that the shards hold."""

    name: str
    on_gpu: bool


def pack(tree: Any, tensors: Weights, mapped: Mapped, path: str = "") -> Any:
    """Put a tree's tensors into `tensors`, and return the rest in a form that JSON keeps."""
    if isinstance(tree, Tensor) and tree.is_sparse:  # SGD's momentum for a sparse gradient
        parts = tree._indices(), tree._values(), tuple(tree.shape)
        return {"sparse": [pack(part, tensors, mapped, path) for part in parts]}
    if isinstance(tree, Tensor):
        tensors[name := f"{len(tensors)}{path}"] = tree
        return {"tensor": name}
    if isinstance(tree, Elsewhere):
        return {"gpu_shards" if tree.on_gpu else "tensor": tree.name}
    if isinstance(tree, np.memmap):
        mapped[name := f"state-{len(mapped)}.npy"] = tree
        return {"mapped": name}
    if isinstance(tree, Mapping):
        pairs = tree.items()
        return {"dict": [[k, pack(item, tensors, mapped, f"{path}.{k}")] for k, item in pairs]}
    if isinstance(tree, list | tuple):
        kind = "list" if isinstance(tree, list) else "tuple"
        return {kind: [pack(item, tensors, mapped, path) for item in tree]}
    if isinstance(tree, np.generic):
        tree = tree.item()
    if isinstance(tree, float):
        return {"float": repr(float(tree))}  # JSON has no infinity
    if tree is None or isinstance(tree, int | str):
        return tree
    raise RaytrainError(f"Cannot checkpoint {path[1:]}, which is a {type(tree).__name__}.")


def _unpack(packed: Any, read: Callable[..., Tensor], folder: Folder, *keys: object) -> Any:
    if not isinstance(packed, dict):
        return packed
    [(kind, inner)] = packed.items()
    if kind in ("tensor", "gpu_shards"):
        return read(inner, keys, kind == "gpu_shards")
    if kind == "mapped":
        return np.load(folder.local(inner), mmap_mode="r")
    if kind == "float":
        return float(inner)
    if kind == "dict":
        return {key: _unpack(item, read, folder, *keys, key) for key, item in inner}
    items = [_unpack(item, read, folder) for item in inner]
    if kind == "sparse":
        return torch.sparse_coo_tensor(*items, check_invariants=True)
    return items if kind == "list" else tuple(items)


def read_state(
    checkpoint: Checkpoint,
    device: torch.device,
    part: Callable[[Stored, Sequence[object]], Tensor] = lambda stored, keys: whole(stored),
) -> Any:
    """Return all that was saved beside the weights. Tensors that were on a GPU go to `device`.

    `part` picks what is wanted of a tensor, which lies under these keys.
    """
    manifest, stored = checkpoint.manifest(), checkpoint.stored_state()
    on_gpu = set(manifest.get(ON_GPU, ()))

    def read(name: str, keys: Sequence[object], sharded_on_gpu: bool) -> Tensor:
        """A copy, or it would keep a pruned file mapped."""
        place = device if sharded_on_gpu or name in on_gpu else "cpu"
        return part(stored[name], keys).to(place, copy=True)

    return _unpack(manifest["state"], read, checkpoint.folder)


def read_weights(file: Path) -> Weights:
    """Read one file, without any frozen weights beside it. Raises ValueError if it is damaged."""
    try:
        return weights_file.read(file)
    except SafetensorError as error:
        raise ValueError(error) from None


def write_weights(weights: Weights, directory: Path, what: str) -> None:
    """`what` names them in the error if there is no room."""
    disk.require_room(directory.parent, weights_file.size(weights), what)
    weights_file.write(weights, directory / WEIGHTS)
