"""A model's first weights: seeded, or taken from `train.init_from`."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from raytrain.engine.plan import derive_seed
from raytrain.errors import UsageError, listing
from raytrain.runs import home
from raytrain.runs.checkpoints import MANIFEST, WEIGHTS, Checkpoint
from raytrain.runs.folder import Folder
from raytrain.runs.run import Run
from raytrain.search.ranking import standing_for
from raytrain.task import AnyTask, Assets


def new_model(task: AnyTask, assets: Assets) -> nn.Module:
    torch.manual_seed(derive_seed(task.config.seed, "weights"))
    model: nn.Module = task.build_model(assets)
    return model.double() if task.config.train.precision == "fp64" else model


def locate_weights(reference: str) -> Path:
    """Return the safetensors file that a run, a checkpoint folder or a file name stands for."""
    path = Path(os.path.expanduser(reference)).resolve()
    if os.path.isfile(path / WEIGHTS):
        path /= WEIGHTS
    elif not os.path.isfile(path):
        try:
            run = standing_for(home.find(reference))
        except UsageError as error:
            raise UsageError(f"train.init_from: there is no such file. {error}") from None
        if (best := run.best()) is None:
            raise UsageError(f"train.init_from: {run.name} has no checkpoint.")
        path = best.weights
    in_checkpoint = path.name == WEIGHTS and path.with_name(MANIFEST).exists()
    if in_checkpoint and (damage := Checkpoint(Folder(path.parent)).damage(WEIGHTS)):
        raise UsageError(f"train.init_from: {damage}")
    return path


def _assets_of(weights: Path, task: str, ours: Assets) -> Assets:
    """Find the assets that go with weights: their run's, or those beside them, as in MLflow."""
    source = weights.parent.parent.parent
    if (source / "run.json").exists():
        return run.assets() if (run := Run(source)).identity.task == task else {}
    beside = {name: Folder(weights.parent).read(name) for name in ours}
    return beside if all(beside.values()) else {}


def load_first_weights(task: AnyTask, model: nn.Module, assets: Assets) -> str:
    """Load every tensor of `train.init_from` that fits by name and shape, and say which did not."""
    path = Path(task.config.train.init_from)
    try:
        weights = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UsageError(f"train.init_from: {path} is not a safetensors file: {error}.") from None
    if theirs := _assets_of(path, task.config.task, assets):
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
