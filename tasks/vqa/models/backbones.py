"""The pretrained encoders as modules, built from a run's assets. They act as the small ones do."""

import inspect
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data import hub
from raytrain.task import Assets

from ..data.tokens import files_of
from ..data.vocabulary import FIRST_TOKEN, PAD
from . import swin
from .resizing import DeterministicInterpolate

FILE = "encoders.json"
"""By part, what was found out about each encoder."""
WEIGHTS = "weights.safetensors"
"""In the cache entry of an encoder, or of a standardizer."""
Facts = dict[str, Any]


def facts_of(assets: Assets) -> Facts:
    return dict(json.loads(assets.get(FILE, b"{}")))


def tower(whole: Any, part: str) -> Any:
    """Return the half of a model like CLIP or T5 that encodes this part, or else all of it."""
    half = getattr(whole, {"video": "vision_model", "text": "text_model"}[part], None)
    if half is not None:
        return half
    return whole.get_encoder() if part == "text" and whole.config.is_encoder_decoder else whole


def _empty(part: str, assets: Assets) -> Any:
    return tower(hub.empty_model("AutoModel", files_of(part, assets)), part)


def is_unused(name: str) -> bool:
    """Whether a tensor has no part in the last hidden states. Checkpoints often lack these."""
    return name.startswith("pooler.") or name.endswith("mask_token")


class Backbone(nn.Module):
    """A frozen one has no gradient and no dropout, so its output can be kept."""

    def __init__(self, inner: Any, facts: Facts, frozen: bool) -> None:
        super().__init__()
        self.inner = inner
        self.frozen = self.full_precision = frozen
        self.width: int = facts.get("width", 0)
        for name, parameter in inner.named_parameters():
            parameter.requires_grad &= not (frozen or is_unused(name))

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.frozen)
        for module in self.modules():
            # BatchNorm keeps its statistics: a micro-batch's would make their number matter.
            if getattr(module, "track_running_stats", False):
                module.eval()
        return self

    @contextmanager
    def _precision(self, device: torch.device) -> Iterator[None]:
        """Features are cached without mixed precision, and must be the same when they are not."""
        mixed = torch.is_autocast_enabled(device.type) and not self.frozen
        with torch.autocast(device.type, torch.get_autocast_dtype(device.type), mixed):
            yield


class VideoBackbone(Backbone):
    framewise: bool
    """Whether each frame is encoded without regard to the others."""

    def __init__(self, inner: Any, facts: Facts, frozen: bool) -> None:
        super().__init__(inner, facts, frozen)
        self.cells: int = facts.get("cells", 0)
        self.grid: int = facts["grid"]
        self.mean, self.std = facts["mean"], facts["std"]
        scaling = torch.tensor([self.mean, self.std], dtype=torch.float64)
        self.scaling = nn.Buffer(scaling, persistent=False)
        self.flipped: bool = facts["flipped"]

    def steps(self, frames: int) -> int:
        return frames if self.framewise else math.ceil(frames / 2)

    def forward(self, clips: Tensor) -> Tensor:
        """(n, frames, height, width, 3) bytes → (n, steps, cells, width)."""
        mean, std = self.scaling.to(next(self.inner.parameters()).dtype)
        pixels = (clips.to(mean.dtype) / 255 - mean) / std
        strict = clips.is_cuda and self.training and torch.are_deterministic_algorithms_enabled()
        with self._precision(clips.device), DeterministicInterpolate() if strict else nullcontext():
            return self._encode(pixels.flip(-1) if self.flipped else pixels)

    def _encode(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def _pool(self, cells: Tensor) -> Tensor:
        """(…, rows, columns, width) → (…, at most grid², width).

        As a product, because CUDA's adaptive pooling has no deterministic gradient:
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/__init__.py#L1440
        """
        for axis in (-3, -2):
            if (side := cells.shape[axis]) > self.grid:
                identity = torch.eye(side, dtype=cells.dtype, device=cells.device)
                shares = functional.adaptive_avg_pool1d(identity, self.grid)
                cells = (cells.movedim(axis, -1) @ shares).movedim(-1, axis)
        return cells.flatten(-3, -2)


class FrameBackbone(VideoBackbone):
    """An image model. A frame's cells are its class token, if it has one, and its patches."""

    framewise = True

    def _encode(self, pixels: Tensor) -> Tensor:
        fixed_size = "interpolate_pos_encoding" in inspect.signature(self.inner.forward).parameters
        options = {"interpolate_pos_encoding": True} if fixed_size else {}
        frames = pixels.flatten(0, 1).permute(0, 3, 1, 2).contiguous()
        states = self.inner(pixel_values=frames, **options).last_hidden_state
        if states.ndim == 4:
            cells = self._pool(states.permute(0, 2, 3, 1))
        else:
            side = math.isqrt(states.shape[1])
            extra, patches = states.split([states.shape[1] - side**2, side**2], 1)
            cells = torch.cat([extra[:, :1], self._pool(patches.unflatten(1, (side, side)))], 1)
        by_frame: Tensor = cells.unflatten(0, pixels.shape[:2])
        return by_frame


class SwinBackbone(VideoBackbone):
    framewise = False

    def _encode(self, pixels: Tensor) -> Tensor:
        patches = self.inner.patch_embed(pixels.permute(0, 4, 1, 2, 3))
        return self._pool(self.inner.norm(self.inner.features(self.inner.pos_drop(patches))))


class TextBackbone(Backbone):
    def __init__(self, inner: Any, facts: Facts, frozen: bool) -> None:
        super().__init__(inner, facts, frozen)
        self.pad: int = facts["pad"]
        self.segmented: bool = facts["segmented"]

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        """(n, words) ids → (n, words, width)."""
        real = tokens != PAD
        ids = torch.where(real, tokens - FIRST_TOKEN, self.pad)
        options = {"token_type_ids": segments * real} if self.segmented else {}
        with self._precision(tokens.device):
            output = self.inner(input_ids=ids, attention_mask=real.long(), **options)
        states: Tensor = output.last_hidden_state
        return states


class Standardizer(nn.Module):
    """Takes off what all training pictures have in common, which is most of a frozen encoder's
    output in a narrow field. Until it is given their statistics, it changes nothing.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, cells: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(cells, width))
        self.register_buffer("deviation", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


def video_backbone(assets: Assets, frozen: bool) -> VideoBackbone:
    facts = facts_of(assets)["video"]
    if facts["swin"]:
        return SwinBackbone(swin.build(facts["swin"]), facts, frozen)
    return FrameBackbone(_empty("video", assets), facts, frozen)


def text_backbone(assets: Assets, frozen: bool) -> TextBackbone:
    return TextBackbone(_empty("text", assets), facts_of(assets)["text"], frozen)
