"""The small video and text encoders, trained from scratch.

LRCE needs only this of an encoder: `forward` as below, and the sizes that it declares.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import LrceModel
from .words import PAD, UNKNOWN

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class VideoEncoder(nn.Module):
    """Like Video Swin, it takes patches of 2 frames by 4×4 pixels; convolutions do the rest."""

    def __init__(self, width: int, frame_size: int, clip_frames: int) -> None:
        super().__init__()
        self.width = width
        self.steps = math.ceil(clip_frames / 2)
        self.cells = math.ceil(frame_size // 4 / 4) ** 2
        self.layers = nn.Sequential(
            nn.Conv2d(6, width // 4, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 4, width // 2, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
        )
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
        self.scale: Tensor
        self.shift: Tensor
        self.register_buffer("scale", 1 / (255 * torch.tensor(STD)), persistent=False)
        self.register_buffer("shift", -torch.tensor(MEAN) / torch.tensor(STD), persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """(n, frames, height, width, 3) bytes → (n, steps, cells, width)."""
        if clips.shape[1] % 2:
            clips = torch.cat([clips, clips[:, -1:]], 1)
        first, second = (clips[:, start::2].flatten(0, 1).to(self.scale.dtype) for start in (0, 1))
        # A frame and its change hold what the two frames do, and motion is learned much sooner.
        pairs = torch.cat([first * self.scale + self.shift, (second - first) * self.scale], -1)
        features: Tensor = self.layers(pairs.permute(0, 3, 1, 2))
        return features.permute(0, 2, 3, 1).reshape(len(clips), self.steps, self.cells, self.width)


class TextEncoder(nn.Module):
    def __init__(self, model: LrceModel, words: int, max_words: int) -> None:
        super().__init__()
        self.width = model.width
        self.words = nn.Embedding(UNKNOWN + 1 + words, model.width)
        self.positions = nn.Embedding(max_words, model.width)
        self.segments = nn.Embedding(2, model.width)
        with torch.no_grad():
            self.words.weight.mul_(0.1)
            self.words.weight[UNKNOWN] = 0  # no training word is unknown, so it should say nothing
            self.positions.weight.mul_(0.02)
            self.segments.weight.mul_(0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                model.width,
                model.heads,
                model.feedforward,
                model.dropout,
                functional.gelu,
                batch_first=True,
            )
            for _ in range(model.text_layers)
        )
        self.norm = nn.LayerNorm(model.width)

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        """(n, words) ids → (n, words, width)."""
        positions = self.positions.weight[: tokens.shape[1]]
        states: Tensor = self.norm(self.words(tokens) + self.segments(segments) + positions)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=tokens == PAD)
        return states
