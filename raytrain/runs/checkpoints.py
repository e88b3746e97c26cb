"""The checkpoint folders of a run, and their checksummed manifests."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as once
from functools import partial
from pathlib import Path
from typing import Any, Self

from raytrain.runs import weights
from raytrain.runs.shards import Sharded, Stored, whole
from raytrain.storage import cache, disk, paths
from raytrain.storage.local import Folder, OutsideError, to_json
from raytrain.task import Weights

MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
STATE = "state.safetensors"
MEAN = "checkpoints/mean"
FROZEN = "frozen"
"""In a manifest: the folder beside this one that has the weights which have never changed."""
SHARDS = "shards"
"""In a manifest: the folders beside this one that have each rank's rows, and the whole shapes."""


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def manifest_bytes(contents: dict[str, Any]) -> bytes:
    return to_json({**contents, "sha256": _checksum(contents)})


def write_manifest(directory: Path, contents: dict[str, Any]) -> None:
    """Record the sizes and checksums of a folder's other files, which must be complete."""
    files = {
        path.name: {"bytes": path.stat().st_size, "sha256": cache.sha256(path)}
        for path in sorted(directory.iterdir())
    }
    (directory / MANIFEST).write_bytes(manifest_bytes({"files": files, **contents}))


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder

    @classmethod
    def at(cls, run: Folder, step: int) -> Self:
        return cls(run / f"checkpoints/step-{step:08d}")

    @property
    def step(self) -> int:
        return int(self.folder.path.name.removeprefix("step-"))

    def frozen(self) -> "Checkpoint | None":
        name = self.manifest().get(FROZEN)
        return Checkpoint(self.folder.beside(name)) if name else None

    def shards(self) -> "list[Checkpoint]":
        names = self.manifest().get(SHARDS, {}).get("folders", ())
        return [Checkpoint(self.folder.beside(name)) for name in names]

    def linked(self) -> "list[Checkpoint]":
        """Return all the folders beside this one that it needs."""
        shards = self.shards()
        return [*filter(None, (each.frozen() for each in (*shards, self))), *shards]

    def _sharded(self, file: str, read: Callable[["Checkpoint"], Weights]) -> dict[str, Stored]:
        shards, about = self.shards(), self.manifest().get(SHARDS, {})
        opened = once(lambda index: read(shards[index]))
        found = {
            name: Sharded(tuple(shape), len(shards), partial(lambda k, n: opened(n)[k], name))
            for name, shape in about.get(file, {}).items()
        }
        return {name: found[about["tied"].get(name, name)] for name in found}

    def _unsharded(self) -> Weights:
        frozen, own = self.frozen(), weights.read(self.folder.local(WEIGHTS))
        return weights.read(frozen.folder.local(WEIGHTS)) | own if frozen else own

    def stored_weights(self) -> dict[str, Stored]:
        """Like `load`, but a sharded weight is read only where it is indexed."""
        return {**self._unsharded(), **self._sharded(WEIGHTS, Checkpoint._unsharded)}

    def stored_state(self) -> dict[str, Stored]:
        def read(checkpoint: Checkpoint) -> Weights:
            return weights.read(checkpoint.folder.local(STATE))

        return {**read(self), **self._sharded(STATE, read)}

    def load(self) -> Weights:
        """Return all of the model's weights, the frozen and the sharded ones included."""
        stored = self.stored_weights()
        joined = {id(each): each for each in stored.values()}
        tensors = {key: whole(each) for key, each in joined.items()}
        return {name: tensors[id(each)] for name, each in stored.items()}

    def self_contained(self) -> bool:
        """Whether `model.safetensors` has every weight under each of its names."""
        return not (self.linked() or weights.ties(self.folder.local(WEIGHTS)))

    def assemble(self, folder: Path) -> Path:
        """Write such a file, for programs that know only safetensors."""
        full = self.load()
        disk.require_room(folder, sum(each.nbytes for each in full.values()), "The whole model")
        first = {id(each): name for name, each in full.items()}
        untied = {k: each if first[id(each)] == k else each.clone() for k, each in full.items()}
        weights.write(untied, folder / WEIGHTS)
        return folder / WEIGHTS

    @property
    def weights(self) -> Path:
        """A self-contained file of the weights: the checkpoint's own, or else one in the cache."""
        if self.self_contained():
            return self.folder.local(WEIGHTS)
        key = self.manifest()["files"][WEIGHTS], [e.folder.path.name for e in self.linked()]
        return cache.entry(paths.cache(), "weights", key, self.assemble) / WEIGHTS

    def manifest(self) -> dict[str, Any]:
        """Return the manifest, or raise ValueError if it is damaged."""
        contents = json.loads(self.folder.read(MANIFEST))
        if not isinstance(contents, dict) or contents.pop("sha256", None) != _checksum(contents):
            raise ValueError("wrong checksum")
        return contents

    def damage(self, only: str | None = None) -> str | None:
        """Say what is wrong with the checkpoint, or with one file of it. None if intact."""
        try:
            if damage := self._own_damage(only):
                return damage
            if (frozen := self.frozen()) and (damage := frozen._own_damage(WEIGHTS)):
                return damage
            return next(filter(None, (each.damage(only) for each in self.shards())), None)
        except OutsideError as error:
            return self._damaged(str(error).removesuffix("."))

    def _own_damage(self, only: str | None) -> str | None:
        try:
            files = self.manifest()["files"]
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and not error.errno:
                raise
            return self._damaged(f"{MANIFEST} is missing or corrupt")
        for name in [only] if only else files:
            try:
                path, expected = self.folder.local(name), files[name]
                if (size := path.stat().st_size) != expected["bytes"]:
                    return self._damaged(f"{name} has {size:,} of {expected['bytes']:,} bytes")
                if cache.sha256(path) != expected["sha256"]:
                    return self._damaged(f"{name} fails its checksum")
            except OSError as error:
                if not error.errno:  # S3 did not answer, which says nothing of the checkpoint
                    raise
                return self._damaged(f"{name}: {error.strerror}")
        return None

    def _damaged(self, how: str) -> str:
        return f"Checkpoint {self.folder.path.name} is damaged: {how}."


def stored(run: Folder, steps: Sequence[int]) -> Checkpoint:
    """Return one step's checkpoint, or the weights-only one that holds the mean of several."""
    return Checkpoint.at(run, steps[0]) if len(steps) == 1 else Checkpoint(run / MEAN)


def adopted(run: Folder, step: int) -> Checkpoint | None:
    """Return another run's checkpoint, if this run is to resume from it after this step."""
    found = Checkpoint(run / f"adopted/step-{step:08d}")
    return found if found.folder.exists() else None


def copy_into(folder: Folder, checkpoint: Checkpoint) -> Checkpoint:
    """Copy a checkpoint and the folders that it needs, unless they are there."""
    for each in (*checkpoint.linked(), checkpoint):
        if not (copy := folder / each.folder.path.name).exists():
            each.folder.copy_to(copy)
    return Checkpoint(copy)


def adopt(run: Folder, donor: Checkpoint) -> None:
    """Keep another run's checkpoint beside the run's own of that step, which stays as validated."""
    folder = run / "adopted"
    if not adopted(run, donor.step):
        copy_into(folder, donor)
    for name in [name for name in folder.names() if name.startswith("step-")][:-1]:
        (folder / name).remove()
    prune_linked(folder)


def prune_linked(folder: Folder) -> None:
    """Remove the shards and frozen weights that no checkpoint in this folder has a use for."""
    names = set(folder.names())
    unused = {name for name in names if name.startswith((FROZEN, SHARDS))}
    for name in sorted(names - unused, reverse=True):
        if unused:
            try:
                unused -= {each.folder.path.name for each in Checkpoint(folder / name).linked()}
            except ValueError:  # a damaged one may be repaired
                return
    for name in unused:
        (folder / name).remove()


def checkpoints(run: Folder) -> list[Checkpoint]:
    """Return a run's checkpoints, newest first."""
    folder = run / "checkpoints"
    found = [
        Checkpoint(folder / name) for name in folder.names() if re.fullmatch(r"step-\d+", name)
    ]
    return sorted(found, key=lambda each: -each.step)


def first_intact(candidates: list[Checkpoint]) -> tuple[Checkpoint | None, list[str]]:
    """Return the first intact checkpoint, and what is wrong with those before it."""
    problems: list[str] = []
    for each in candidates:
        if (damage := each.damage()) is None:
            return each, problems
        problems.append(damage)
    return None, problems
