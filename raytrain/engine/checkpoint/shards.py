"""Writing a rank's rows of a sharded model and its state, and picking them from any checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from raytrain.engine.checkpoint.files import Elsewhere
from raytrain.engine.checkpoint.frozen import Frozen, likely_frozen
from raytrain.engine.loading import to_host
from raytrain.engine.strategy.layout import Layout
from raytrain.runs import weights as weights_file
from raytrain.runs.attempt import Attempt
from raytrain.runs.checkpoints import SHARDS, STATE, WEIGHTS, Checkpoint, write_manifest
from raytrain.runs.run import RunDir
from raytrain.runs.shards import Stored, whole
from raytrain.storage import disk
from raytrain.task import Weights


def _whole_shape(layout: Layout | None, keys: Sequence[object]) -> Any:
    """State belongs to a sharded weight if it lies under that weight's name."""
    shapes: Mapping[Any, Any] = layout.shapes if layout else {}
    return next((shapes[key] for key in reversed(keys) if key in shapes), None)


def own_part(layout: Layout | None, stored: Stored, keys: Sequence[object]) -> Tensor:
    """Return what this rank holds of a stored tensor, however many ranks wrote it."""
    if layout and _whole_shape(layout, keys) == stored.shape:
        return stored[layout.rows(stored.shape[0])]
    return whole(stored)


def own_weights(layout: Layout | None, checkpoint: Checkpoint) -> Weights:
    stored = checkpoint.stored_weights()
    parts = {id(each): own_part(layout, each, [name]) for name, each in stored.items()}
    return {name: parts[id(each)] for name, each in stored.items()}


class Pending(NamedTuple):
    """Shards that are being written."""

    manifest: dict[str, Any]
    await_all: Callable[[], None]
    """Returns when those of all ranks are complete."""


class ShardWriter:
    """Every rank has one. Its thread writes a folder beside the checkpoint, whole or not at all.

    Rank 0 then writes the checkpoint, which names them all. Of several replicas, the first writes.
    """

    def __init__(
        self, run: RunDir, attempt: Attempt, layout: Layout, origin: Checkpoint | None
    ) -> None:
        self.folder, self.layout = run.folder / "checkpoints", layout
        self._token = f"{run.identity.id[:6]}.{attempt.number}"
        earlier = origin.shards() if origin and not layout.replica else []
        same = earlier[layout.index] if len(earlier) == layout.count else None
        self._frozen = Frozen(self.folder, same, f"-{layout.index}")
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="shard-writer")
        self.pending: Future[None] | None = None
        self.abandoned = Event()
        """Set after a failure, when some rank's shard may never come."""

    def _taken_out(self, tree: Any, keys: tuple[object, ...], into: dict[str, Any]) -> Any:
        if isinstance(tree, Mapping):
            return {k: self._taken_out(each, (*keys, k), into) for k, each in tree.items()}
        if isinstance(tree, Tensor) and (shape := _whole_shape(self.layout, keys)):
            own = self.layout.rows(shape[0])
            if tree.shape == (own.stop - own.start, *shape[1:]):
                into[name := ".".join(map(str, keys))] = tree, shape
                return Elsewhere(name, tree.is_cuda)
        return tree

    def save(self, label: str, weights: Weights, parts: Any) -> tuple[Weights, Any, Pending]:
        """Start to write what is sharded, and return the rest."""
        layout, taken = self.layout, dict[str, Any]()
        parts = self._taken_out(parts, (), taken)
        own = {name: weights[name] for name in weights if name in layout.shapes}
        first = {id(each): name for name, each in reversed(own.items())}
        names = [f"{SHARDS}-{label}-{self._token}-{n:05}" for n in range(layout.count)]
        if not layout.replica:
            wanted = [*(own[name] for name in first.values()), *(t for t, _ in taken.values())]
            copies = iter(to_host(wanted)())
            copied = {key: next(copies) for key in first}
            files = {name: copied[id(each)] for name, each in own.items()}
            state = {name: next(copies) for name in taken}
            arguments = names[layout.index], files, likely_frozen(own), state
            self.pending = self._pool.submit(self._write, *arguments)
        manifest = {
            "folders": names,
            WEIGHTS: {name: list(layout.shapes[name]) for name in own},
            STATE: {name: list(shape) for name, (_, shape) in taken.items()},
            "tied": {k: first[id(each)] for k, each in own.items() if k != first[id(each)]},
        }
        rest = {name: each for name, each in weights.items() if name not in own}
        return rest, parts, Pending({SHARDS: manifest}, lambda: self._await(names))

    def _write(self, name: str, weights: Weights, likely: list[str], state: Weights) -> None:
        weights, frozen = self._frozen.split(weights, likely)
        with (self.folder / name).staged() as directory:
            needed = weights_file.size(weights) + weights_file.size(state)
            if told := disk.shortage(directory.parent, needed, "it"):
                raise OSError(f"No space left on device: {told.removesuffix('.')}")
            weights_file.write(weights, directory / WEIGHTS)
            save_file(state, directory / STATE)
            write_manifest(directory, frozen)

    def _await(self, names: list[str]) -> None:
        last = False
        while not set(names) <= set(self.folder.names()):
            if last:
                raise OSError("another worker has not written its shard")
            last = self.abandoned.wait(self.folder.poll_interval_s / 5)
