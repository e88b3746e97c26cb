"""Writing checkpoints in the background, pruning them, and reading them back."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from raytrain.engine.checkpoint.frozen import Frozen, likely_frozen
from raytrain.engine.devices import CPU
from raytrain.engine.loading import to_host
from raytrain.engine.state import TrainState
from raytrain.engine.update import DivergedError
from raytrain.errors import RaytrainError, listing
from raytrain.runs import weights as weights_file
from raytrain.runs.attempt import Attempt
from raytrain.runs.checkpoints import (
    MANIFEST,
    STATE,
    WEIGHTS,
    Checkpoint,
    adopted,
    checkpoints,
    first_intact,
    manifest_bytes,
    prune_frozen,
    write_manifest,
)
from raytrain.runs.journal import METRICS, Tail
from raytrain.runs.run import RunDir, RunProgress
from raytrain.storage import disk, paths
from raytrain.storage.local import Folder
from raytrain.task import Weights

Mapped: TypeAlias = "dict[str, np.memmap[Any, Any]]"
"""Arrays that live on disk, by the name of the file that each gets in a checkpoint."""
ON_GPU = "on_gpu"
"""In a manifest: the state's tensors that were on a GPU, if any."""


def _pack(tree: Any, tensors: Weights, mapped: Mapped, path: str = "") -> Any:
    """Put a tree's tensors into `tensors`, and return the rest in a form that JSON keeps."""
    if isinstance(tree, Tensor):
        tensors[name := f"{len(tensors)}{path}"] = tree
        return {"tensor": name}
    if isinstance(tree, np.memmap):
        mapped[name := f"state-{len(mapped)}.npy"] = tree
        return {"mapped": name}
    if isinstance(tree, Mapping):
        pairs = tree.items()
        return {"dict": [[k, _pack(item, tensors, mapped, f"{path}.{k}")] for k, item in pairs]}
    if isinstance(tree, list | tuple):
        kind = "list" if isinstance(tree, list) else "tuple"
        return {kind: [_pack(item, tensors, mapped, path) for item in tree]}
    if isinstance(tree, float):
        return {"float": repr(float(tree))}  # JSON has no infinity
    if tree is None or isinstance(tree, int | str):
        return tree
    raise RaytrainError(f"Cannot checkpoint {path[1:]}, which is a {type(tree).__name__}.")


def _unpack(packed: Any, tensors: Weights, folder: Folder) -> Any:
    if not isinstance(packed, dict):
        return packed
    [(kind, inner)] = packed.items()
    if kind == "tensor":
        return tensors[inner]
    if kind == "mapped":
        return np.load(folder.local(inner), mmap_mode="r")
    if kind == "float":
        return float(inner)
    if kind == "dict":
        return {key: _unpack(item, tensors, folder) for key, item in inner}
    items = [_unpack(item, tensors, folder) for item in inner]
    return items if kind == "list" else tuple(items)


def read(
    checkpoint: Checkpoint, device: torch.device = CPU
) -> tuple[Weights, dict[str, Any], TrainState]:
    """Return a checkpoint's weights, other state and progress. No pickle is involved.

    Tensors of the state that were on a GPU go to `device`.
    """
    manifest, folder = checkpoint.manifest(), checkpoint.folder
    on_gpu = set(manifest.get(ON_GPU, ()))
    tensors = {  # copies, or they would keep a pruned file mapped
        name: tensor.to(device if name in on_gpu else CPU, copy=True)
        for name, tensor in load_file(folder.local(STATE)).items()
    }
    state = _unpack(manifest["state"], tensors, folder)
    return checkpoint.load(), state, TrainState.from_json(manifest["progress"])


def _has_stepped(run: RunDir) -> bool:
    return any(record["step"] for record in Tail(run.folder, METRICS).read())


def resume_point(run: RunDir) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest whole checkpoint, and the damage to newer ones.

    None means that the run has not taken a step: step 0 is saved before step 1 begins.
    """
    checkpoint, problems = first_intact(checkpoints(run.folder))
    if checkpoint is None and (problems or run.run_progress() or _has_stepped(run)):
        raise RaytrainError(
            f"{run.name} has no intact checkpoint to resume from.{listing(problems)}\n"
            f"To train it anew: raytrain submit --config {run.folder.path / 'config.yaml'}"
        )
    return checkpoint, problems


class Checkpointer:
    """Rank 0's writer. Training waits for a copy in memory, and for any earlier write.

    State that is mapped from disk is not copied, so then training waits for the write itself.
    """

    def __init__(self, run: RunDir, attempt: Attempt, keep: int, restored: int | None) -> None:
        self.run = run
        self.attempt = attempt
        self.keep = keep
        self.step = restored
        self.saved_at = time.monotonic()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="checkpointer")
        self._pending: Future[None] | None = None
        for temporary in (
            run.folder / "checkpoints"
        ).temporaries():  # of saves that a crash cut short
            temporary.remove()
        origin = None
        if restored is not None:
            origin = adopted(run.folder, restored) or Checkpoint.at(run.folder, restored)
        self._frozen = Frozen(run.folder / "checkpoints", origin)

    def check_room(self, weights: Weights, state_bytes: int) -> str | None:
        """Refuse a run whose checkpoint cannot be stored. Warns if all that it keeps cannot."""
        folder = self.run.folder
        likely = likely_frozen(weights)
        frozen = weights_file.size({name: weights[name] for name in likely})
        one = weights_file.size(weights) - frozen + state_bytes
        first = 0 if self._frozen.decided(likely) else frozen
        where = folder.path if folder.on_disk else paths.cache()
        disk.require_room(where, first + one, "A checkpoint of this model")
        if not folder.on_disk:
            return None
        more = self.keep + 2 - len(checkpoints(folder))  # a new one is whole before an old one goes
        told = disk.shortage(where, first + more * one, f"Room for {more} more checkpoints")
        return told and f"{told} Lower checkpoint.keep or make room, or the run may end early."

    def save(
        self,
        weights: Weights,
        state: dict[str, Any],
        progress: TrainState,
        finite: Tensor | bool = True,
    ) -> None:
        """`finite` says whether the weights may be saved. It shares their wait for the device.

        With a model's own tensors, as `keep_vars` gives them, tied and frozen ones are stored once.
        """
        self.wait()
        progress = deepcopy(progress)
        mapped: Mapped = {}
        if progress.step == self.step:
            self._pending = self._pool.submit(self._amend, progress)
        else:
            tensors: Weights = {}
            about = {"state": _pack(state, tensors, mapped)}
            if on_gpu := [name for name, tensor in tensors.items() if tensor.is_cuda]:
                about[ON_GPU] = on_gpu
            distinct = {id(tensor): tensor for tensor in weights.values()}
            wanted = [torch.as_tensor(finite), *distinct.values(), *tensors.values()]
            copies = iter(to_host(wanted)())
            if not next(copies):
                raise DivergedError("model", progress.step)
            copied = {key: next(copies) for key in distinct}
            files = {
                WEIGHTS: {name: copied[id(tensor)] for name, tensor in weights.items()},
                STATE: {name: next(copies) for name in tensors},
            }
            likely = likely_frozen(weights)
            self._pending = self._pool.submit(self._write, files, likely, mapped, about, progress)
        self.step = progress.step
        if mapped:
            self.wait()
        self.saved_at = time.monotonic()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except (OSError, SafetensorError) as error:
            raise RaytrainError(
                f"Cannot write the checkpoint of step {self.step}: {error}. Earlier checkpoints "
                "are intact. If the disk is full, make room (`raytrain clean` helps) and resume."
            ) from error

    def _write(
        self,
        files: dict[str, Weights],
        likely: list[str],
        mapped: Mapped,
        about: dict[str, Any],
        progress: TrainState,
    ) -> None:
        checkpoint = Checkpoint.at(self.run.folder, progress.step)
        self.run.folder.sync(METRICS)  # a checkpoint never outlives the record of its steps
        files[WEIGHTS], frozen = self._frozen.split(files[WEIGHTS], likely)
        needed = sum(
            [*map(weights_file.size, files.values()), *(a.nbytes for a in mapped.values())]
        )
        with checkpoint.folder.staged() as directory:
            if told := disk.shortage(directory.parent, needed, "it"):
                raise OSError(f"No space left on device: {told.removesuffix('.')}")
            weights_file.write(files[WEIGHTS], directory / WEIGHTS)
            save_file(files[STATE], directory / STATE)
            for name, array in mapped.items():
                np.save(directory / name, array)
            write_manifest(directory, {"progress": asdict(progress), **about, **frozen})
            self.attempt.check_current()
            checkpoint.folder.remove()  # a damaged one, which this attempt went back behind
        self._settle(progress)

    def _amend(self, progress: TrainState) -> None:
        """The tensors of this step are there already; only a validation or the time is new."""
        checkpoint = Checkpoint.at(self.run.folder, progress.step)
        contents = checkpoint.manifest() | {"progress": asdict(progress)}
        self.run.folder.sync(METRICS)
        self.attempt.check_current()
        checkpoint.folder.write(MANIFEST, manifest_bytes(contents))
        self._settle(progress)

    def _settle(self, progress: TrainState) -> None:
        """Keep the last and `keep` more: the best, then the newest, to fall back on."""
        found = {each.step: each for each in checkpoints(self.run.folder)}
        ranking = [step for step in progress.ranking() if step in found]
        self.record(progress, ranking[:1])
        older = [step for step in found if step < progress.step]
        wanted = dict.fromkeys([progress.step, *ranking[: self.keep], *older])
        for step in found.keys() - set(list(wanted)[: self.keep + 1]):
            found[step].folder.remove()
        prune_frozen(self.run.folder / "checkpoints")

    def record(self, progress: TrainState, best: list[int], *, concluded: bool = False) -> None:
        """Publish how far the run is. Several `best` steps are those of the stored mean."""
        self.attempt.check_current()
        self.run.record_progress(
            RunProgress(
                step=progress.step,
                best_step=best[0] if best else None,
                examples=progress.examples,
                train_s=progress.train_s,
                evaluate_s=progress.evaluate_s,
                items=progress.items,
                averaged=best if len(best) > 1 else [],
                concluded=concluded,
            )
        )
