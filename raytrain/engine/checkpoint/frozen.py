"""Frozen weights, which a run stores once for all its checkpoints."""

import hashlib

import torch
from torch import Tensor, nn

from raytrain.engine.checkpoint.files import write_weights
from raytrain.runs import weights
from raytrain.runs.checkpoints import FROZEN, Checkpoint, write_manifest
from raytrain.storage import cache
from raytrain.storage.local import Folder
from raytrain.task import Weights

CONSIDERED = "frozen_names"
"""In a manifest: a digest of the names that were likely to stay frozen."""
LEAST_BYTES = 1 << 16
"""Less than this stays in each checkpoint, which is then one plain file of weights."""


def likely_frozen(state: Weights) -> list[str]:
    """Name the parameters without a gradient and the large buffers, of a `keep_vars` state."""
    names = [
        name
        for name, each in state.items()
        if not each.requires_grad and (isinstance(each, nn.Parameter) or each.nbytes >= LEAST_BYTES)
    ]
    return names if weights.size({name: state[name] for name in names}) >= LEAST_BYTES else []


def _digest(tensor: Tensor) -> str:
    data = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
    return cache.digest(data, str(tensor.dtype), tensor.shape)


class Frozen:
    """Values are compared at each save, since an EMA teacher has no gradient and still changes."""

    def __init__(self, folder: Folder, origin: Checkpoint | None, suffix: str = "") -> None:
        """`origin` is what the model was loaded from. Each shard has a `suffix` of its own."""
        self.folder, self.suffix = folder, suffix
        self.considered: str | None = origin.manifest().get(CONSIDERED) if origin else None
        self.stored = origin.frozen() if origin else None
        if self.stored and not (own := folder / self.stored.folder.path.name).exists():
            self.stored.folder.copy_to(own)  # from another trial
        self.digests: dict[str, str] = self.stored.manifest()["tensors"] if self.stored else {}

    def decided(self, likely: list[str]) -> bool:
        """False at first, and when changed code freezes other weights."""
        return self.considered == cache.digest(sorted(likely))

    def split(self, full: Weights, likely: list[str]) -> tuple[Weights, dict[str, str | None]]:
        """Return what a checkpoint must hold itself, and what its manifest says of the rest."""
        # A copy from another trial is pruned if no checkpoint has come to name it in time.
        lost = self.stored and not self.folder.exists(self.stored.folder.path.name)
        if likely and (lost or not self.decided(likely)):
            self._store({name: full[name] for name in likely})
            same = set(likely)
        else:
            same = {
                k for k, known in self.digests.items() if k in full and _digest(full[k]) == known
            }
        self.considered = cache.digest(sorted(likely))
        if not (same and self.stored):
            self.stored, self.digests = None, {}
        own = {name: each for name, each in full.items() if name not in same}
        folder = self.stored.folder.path.name if self.stored else None
        return own, {FROZEN: folder, CONSIDERED: self.considered}

    def _store(self, frozen: Weights) -> None:
        self.digests = {name: _digest(each) for name, each in frozen.items()}
        self.stored = Checkpoint(
            self.folder / f"{FROZEN}-{cache.digest(self.digests)}{self.suffix}"
        )
        if not self.stored.folder.exists() or self.stored.damage():
            with self.stored.folder.staged() as directory:
                write_weights(frozen, directory, "Storing the frozen weights")
                write_manifest(directory, {"tensors": self.digests})
                self.stored.folder.remove()
