"""Video Swin (Liu et al., 2022) from torchvision, and its weights from wherever they come."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from raytrain.errors import UsageError, listing
from raytrain.task import Weights

RANDOM = "random"
PUBLISHED = {"swin3d_b": "KINETICS400_IMAGENET22K_V1"}
"""Where torchvision's default is not the nearest to LRCE's, which began on ImageNet-22k."""


def _torchvision() -> Any:
    try:
        import torchvision
    except (ImportError, RuntimeError) as error:  # the second: built for another torch
        raise UsageError(
            f"Video Swin needs a torchvision that suits torch {torch.__version__} ({error}): "
            "pip install '.[torchvision]' in raytrain's folder."
        ) from None
    return torchvision


def build(name: str) -> Any:
    """Return the network with random weights, and without its classifier."""
    library = _torchvision()
    network = library.models.get_model(name, weights=None)
    network.head = nn.Identity()
    for module in network.modules():
        if name == "swin3d_b" and isinstance(module, library.ops.StochasticDepth):
            module.p *= 2  # torchvision's rises to 0.1, and LRCE's to 0.2
    return network


def download(name: str) -> Weights:
    published = _torchvision().models.get_model_weights(name)[PUBLISHED.get(name, "KINETICS400_V1")]
    weights: Weights = published.get_state_dict(progress=False, check_hash=True, weights_only=True)
    return weights


def _torchvision_name(name: str) -> str:
    """Rename a tensor of the Video Swin authors' checkpoints. torchvision's names stay."""
    name = name.removeprefix("module.").removeprefix("backbone.")
    if stage := re.fullmatch(r"layers\.(\d+)\.(blocks|downsample)\.(.*)", name):
        name = f"features.{2 * int(stage[1]) + (stage[2] == 'downsample')}.{stage[3]}"
    return name.replace("mlp.fc1.", "mlp.0.").replace("mlp.fc2.", "mlp.3.")


def read(path: Path) -> Weights:
    """Read safetensors, or the tensors alone of a file from `torch.save`."""
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            stored: Any = load_file(path)
        elif unsafe := _objects_in(path):
            raise UsageError(
                f"model.video_weights: {path} holds more than tensors ({unsafe}), which could run "
                "code if opened. Save its state_dict alone."
            )
        else:
            stored = torch.load(path, "cpu", weights_only=True)
    for key in ("state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    pairs = stored.items() if isinstance(stored, Mapping) else ()
    return {_torchvision_name(key): value for key, value in pairs if isinstance(value, Tensor)}


def _objects_in(path: Path) -> str:
    """Only for the message: `weights_only` is what refuses them, in older formats too."""
    try:
        return ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)[:3])
    except (ValueError, RuntimeError):
        return ""


def fill(network: nn.Module, weights: Weights, what: str) -> None:
    """Load every parameter, or refuse. The buffers follow from the architecture."""
    shapes = {name: each.shape for name, each in network.named_parameters()}
    unfit = [
        f"{name} is {list(weights[name].shape) if name in weights else 'absent'}, not {list(shape)}"
        for name, shape in shapes.items()
        if name not in weights or weights[name].shape != shape
    ]
    if unfit:
        raise UsageError(f"{what} does not fit this Video Swin:{listing(unfit, 3)}")
    network.load_state_dict({name: weights[name] for name in shapes}, strict=False)
