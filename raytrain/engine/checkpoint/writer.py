"""Writing checkpoints in a background thread, and pruning old ones."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from raytrain.engine.checkpoint.files import ON_GPU, Mapped, pack
from raytrain.engine.checkpoint.frozen import Frozen, likely_frozen
from raytrain.engine.checkpoint.shards import Pending
from raytrain.engine.loading import to_host
from raytrain.engine.state import TrainState
from raytrain.engine.update import DivergedError
from raytrain.errors import RaytrainError
from raytrain.runs import weights as weights_file
from raytrain.runs.attempt import Attempt
from raytrain.runs.checkpoints import (
    MANIFEST,
    STATE,
    WEIGHTS,
    Checkpoint,
    checkpoints,
    manifest_bytes,
    prune_linked,
    write_manifest,
)
from raytrain.runs.journal import METRICS
from raytrain.runs.run import RunDir, RunProgress
from raytrain.storage import disk, paths
from raytrain.task import Weights


def await_write(pending: Future[None] | None, step: int | None) -> None:
    try:
        if pending:
            pending.result()
    except (OSError, SafetensorError) as error:
        raise RaytrainError(
            f"Cannot write the checkpoint of step {step}: {error}. Earlier checkpoints are "
            "intact. If the disk is full, make room (`raytrain clean` helps) and resume."
        ) from error


class Writer:
    """Training waits for a copy in memory, and for any earlier write.

    State that is mapped from disk is not copied, so then training waits for the write itself.
    """

    def __init__(self, run: RunDir, attempt: Attempt, keep: int, origin: Checkpoint | None) -> None:
        """`origin` is the checkpoint that the model was loaded from."""
        self.run, self.attempt, self.keep = run, attempt, keep
        self.step = origin.step if origin else None
        self.saved_at = time.monotonic()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="checkpointer")
        self._pending: Future[None] | None = None
        folder = run.folder / "checkpoints"
        for temporary in folder.temporaries():  # of saves that a crash cut short
            temporary.remove()
        self._frozen = Frozen(folder, origin)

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
        more = self.keep + 2 - len(checkpoints(folder))  # an old one goes after the new is written
        told = disk.shortage(where, first + more * one, f"Room for {more} more checkpoints")
        return told and f"{told} Lower checkpoint.keep or make room, or the run may end early."

    def save(
        self,
        weights: Weights,
        parts: dict[str, Any],
        state: TrainState,
        finite: Tensor | bool = True,
        shards: Pending | None = None,
    ) -> None:
        """`finite` says whether the weights may be saved. It shares their wait for the device.

        With a model's own tensors, as `keep_vars` gives them, tied and frozen ones are stored once.
        """
        self.wait()
        state = deepcopy(state)
        mapped: Mapped = {}
        if state.step == self.step:
            self._pending = self._pool.submit(self._amend, state)
        else:
            tensors: Weights = {}
            about = {"state": pack(parts, tensors, mapped)}
            if on_gpu := [name for name, tensor in tensors.items() if tensor.is_cuda]:
                about[ON_GPU] = on_gpu
            distinct = {id(tensor): tensor for tensor in weights.values()}
            wanted = [torch.as_tensor(finite), *distinct.values(), *tensors.values()]
            copies = iter(to_host(wanted)())
            if not next(copies):
                raise DivergedError("model", state.step)
            copied = {key: next(copies) for key in distinct}
            files = {
                WEIGHTS: {name: copied[id(tensor)] for name, tensor in weights.items()},
                STATE: {name: next(copies) for name in tensors},
            }
            likely = likely_frozen(weights)
            arguments = files, likely, mapped, about, state, shards
            self._pending = self._pool.submit(self._write, *arguments)
        self.step = state.step
        if mapped:
            self.wait()
        self.saved_at = time.monotonic()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        await_write(pending, self.step)

    def _write(
        self,
        files: dict[str, Weights],
        likely: list[str],
        mapped: Mapped,
        about: dict[str, Any],
        state: TrainState,
        shards: Pending | None,
    ) -> None:
        if shards:
            shards.await_all()
            about |= shards.manifest
        checkpoint = Checkpoint.at(self.run.folder, state.step)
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
            write_manifest(directory, {"progress": asdict(state), **about, **frozen})
            self.attempt.check_current()
            checkpoint.folder.remove()  # a damaged one, which this attempt went back behind
        self._prune(state)

    def _amend(self, state: TrainState) -> None:
        """The tensors of this step are there already; only a validation or the time is new."""
        checkpoint = Checkpoint.at(self.run.folder, state.step)
        contents = checkpoint.manifest() | {"progress": asdict(state)}
        self.run.folder.sync(METRICS)
        self.attempt.check_current()
        checkpoint.folder.write(MANIFEST, manifest_bytes(contents))
        self._prune(state)

    def _prune(self, state: TrainState) -> None:
        """Keep the last and `keep` more: the best, then the newest, to fall back on."""
        found = {each.step: each for each in checkpoints(self.run.folder)}
        ranking = [step for step in state.ranking() if step in found]
        self.record(state, ranking[:1])
        older = [step for step in found if step < state.step]
        wanted = dict.fromkeys([state.step, *ranking[: self.keep], *older])
        for step in found.keys() - set(list(wanted)[: self.keep + 1]):
            found[step].folder.remove()
        prune_linked(self.run.folder / "checkpoints")

    def record(self, state: TrainState, best: list[int], *, concluded: bool = False) -> None:
        """Publish how far the run is. Several `best` steps are those of the stored mean."""
        self.attempt.check_current()
        self.run.record_progress(
            RunProgress(
                step=state.step,
                best_step=best[0] if best else None,
                examples=state.examples,
                train_s=state.train_s,
                evaluate_s=state.evaluate_s,
                items=state.items,
                averaged=best if len(best) > 1 else [],
                concluded=concluded,
            )
        )
