"""Initializing a model's weights: seeded, or taken from `train.init_from`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from raytrain.engine.checkpoint.files import read_weights
from raytrain.engine.plan import derive_seed
from raytrain.engine.strategy.layout import Layout, shardable
from raytrain.engine.strategy.partial_build import WholeModelNeeded, build_partially
from raytrain.errors import UsageError, listing
from raytrain.runs.checkpoints import MANIFEST, WEIGHTS, Checkpoint
from raytrain.runs.run import RunDir
from raytrain.runs.shards import Stored
from raytrain.settings import registry
from raytrain.storage import s3
from raytrain.storage.s3_folder import folder_at
from raytrain.task import AnyTask, Assets, Weights

OUTLINE = Layout([range(1024)], 0)


def new_model(task: AnyTask, assets: Assets) -> nn.Module:
    torch.default_generator.manual_seed(seed := derive_seed(task.config.seed, "weights"))
    with suppress(RuntimeError):  # after a CUDA fault, a model is still built for the CPU
        torch.cuda.manual_seed_all(seed)
    model: nn.Module = task.build_model(assets)
    return model.double() if task.config.train.precision == "fp64" else model


def model_outline(
    task: AnyTask, assets: Assets, then: Callable[[nn.Module, Layout | None], object] | None = None
) -> nn.Module:
    """Return a model for its names and shapes. If it is to be sharded, it takes little memory."""

    def make(layout: Layout | None) -> nn.Module:
        model = new_model(task, assets)
        if then:
            then(model, layout)
        return model

    if task.config.train.strategy != "ddp":
        with suppress(WholeModelNeeded):
            return build_partially(lambda: make(OUTLINE), OUTLINE)
    return make(None)


def _is_file(path: Path) -> bool:
    if isinstance(path, s3.S3Path):
        return bool(s3.filesystem(path).get_file_info(path.key).is_file)
    return os.path.isfile(path)


def locate_weights(reference: str, find_run: Callable[[str], RunDir]) -> Path:
    """Return the safetensors file that a run, a checkpoint folder or a file name stands for."""
    path = s3.location(reference, "train.init_from")
    if _is_file(path / WEIGHTS):
        path /= WEIGHTS
    elif not _is_file(path):
        try:
            run = find_run(reference)
        except UsageError as error:
            raise UsageError(f"train.init_from: there is no such file. {error}") from None
        if (best := run.best()) is None:
            raise UsageError(f"train.init_from: {run.name} has no checkpoint.")
        path = best.folder.path / WEIGHTS
    if (checkpoint := _checkpoint_of(path)) and (damage := checkpoint.damage(WEIGHTS)):
        raise UsageError(f"train.init_from: {damage}")
    return path


def _run_of(weights: Path) -> RunDir | None:
    in_run = len(weights.parts) > 4 and _is_file(weights.parents[2] / "run.json")
    return RunDir(weights.parents[2]) if in_run else None


def _checkpoint_of(weights: Path) -> Checkpoint | None:
    if weights.name != WEIGHTS or not folder_at(weights.parent).exists(MANIFEST):
        return None
    above = weights.parents[2] if _run_of(weights) else weights.parents[1]
    return Checkpoint(folder_at(above) / "/".join(weights.parts[len(above.parts) : -1]))


def _assets_of(weights: Path, task: str, ours: Assets) -> Assets:
    """Find the assets that go with weights: their run's, or those beside them, as in MLflow."""
    if run := _run_of(weights):
        return run.assets() if run.identity.task == registry.short_name(task) else {}
    beside = {name: folder_at(weights.parent).read(name) for name in ours}
    return beside if all(beside.values()) else {}


def _own_rows(checkpoint: Checkpoint, model: nn.Module, layout: Layout) -> Weights:
    """Return tensors of the whole shape. Rows that are never written take no memory."""
    sharded, own = shardable(model), model.state_dict(keep_vars=True)

    def filled(name: str, stored: Stored) -> torch.Tensor:
        if isinstance(stored, torch.Tensor):
            return stored
        total = stored.shape[0]
        rows = layout.rows(total) if own.get(name) in sharded else slice(0, total)
        tensor = (part := stored[rows]).new_empty(stored.shape)
        tensor[rows] = part
        return tensor

    return {name: filled(name, each) for name, each in checkpoint.stored_weights().items()}


def load_first_weights(
    task: AnyTask, model: nn.Module, assets: Assets, layout: Layout | None = None
) -> str:
    """Load every tensor of `train.init_from` that fits by name and shape, and say which did not.

    With a `layout`, only this rank's rows of the matrices need be right.
    """
    path = s3.parse(task.config.train.init_from)
    theirs = _assets_of(path, task.config.task, assets)
    layout = layout if theirs in ({}, assets) else None  # or else rows may have to move
    try:
        if checkpoint := _checkpoint_of(path):
            weights = _own_rows(checkpoint, model, layout) if layout else checkpoint.load()
        else:  # a user's own file may be a link, as in a hub's cache
            in_s3 = isinstance(path, s3.S3Path)
            weights = read_weights(folder_at(path.parent).local(path.name) if in_s3 else path)
    except (ValueError, SafetensorError, OSError) as error:
        raise UsageError(f"train.init_from: {path} is not a safetensors file: {error}.") from None
    if theirs and not layout:
        weights = task.adapt(weights, theirs, model, assets)
    own = model.state_dict()
    fitting = {
        key: value for key, value in weights.items() if key in own and own[key].shape == value.shape
    }
    if not fitting:
        raise UsageError(f"train.init_from: no tensor in {path} fits this model.")
    model.load_state_dict(fitting, strict=False)
    fresh = [key for key in own if key not in fitting]
    report = f"Starting from {len(fitting)} of {len(own)} tensors of {path}."
    if assets and not theirs:
        report += f" No {', '.join(assets)} came with them, so they are taken to match this run's."
    return f"{report} These start anew:{listing(fresh, 5)}" if fresh else report
