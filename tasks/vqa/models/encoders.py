"""The small video and text encoders, trained from scratch.

LRCE needs only this of an encoder: `forward` as below, and the sizes that it declares.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn import Dropout

from ..config import LrceModel
from ..data.vocabulary import PAD, UNKNOWN

PATCH = 4
PIXEL_STD = 58.0
"""About ImageNet's, in bytes. The mean that is taken off is each frame's own."""


class VideoEncoder(nn.Module):
    """Like Video Swin, it embeds patches of 2 frames by 4×4 pixels. Convolutions do the rest."""

    def __init__(self, width: int, frame_size: int, clip_frames: int) -> None:
        super().__init__()
        self.width = width
        self.steps = math.ceil(clip_frames / 2)
        self.cells = math.ceil(frame_size / (4 * PATCH)) ** 2
        self.patches = nn.Linear(2 * PATCH * PATCH * 3, width // 4, bias=False)
        self.layers = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width // 4, width // 2, 3, stride=2, padding=1),
            nn.GroupNorm(1, width // 2),
            nn.ReLU(),
            nn.Conv2d(width // 2, width, 1, bias=False),
            nn.MaxPool2d(2, ceil_mode=True),
        )
        for layer in (self.patches, *self.layers):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, clips: Tensor) -> Tensor:
        """(n, frames, height, width, 3) bytes → (n, steps, cells, width)."""
        if clips.shape[1] % 2:
            clips = torch.cat([clips, clips[:, -1:]], 1)
        side = clips.shape[2] // PATCH
        # Four bytes at a time, which makes this the cheap part.
        rows = clips.reshape(-1, 2, side, PATCH, side, PATCH * 3).view(torch.int32)
        patches = rows.permute(0, 2, 4, 1, 3, 5).contiguous().view(torch.uint8).flatten(3)
        # The weights see a frame and its change, from which motion is learned much sooner than
        # from two frames. That and the pixels' scale are folded into them, to spare a pass.
        of_frame, of_change = self.patches.weight.chunk(2, 1)
        weight = torch.cat([of_frame - 2 * of_change, 2 * of_change], 1) / PIXEL_STD
        embedded = functional.linear(patches.to(weight.dtype), weight)
        embedded = embedded - embedded.mean((1, 2), keepdim=True)
        cells: Tensor = self.layers(embedded.permute(0, 3, 1, 2))
        # Each cell also carries the whole frame, or one small thing would drown in attention.
        cells = cells + cells.amax((2, 3), keepdim=True)
        return cells.permute(0, 2, 3, 1).reshape(len(clips), self.steps, self.cells, self.width)


def _text_layer(model: LrceModel, attention_dropout: bool) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        model.width,
        model.heads,
        model.feedforward,
        model.dropout * attention_dropout,
        functional.gelu,
        batch_first=True,
        bias=False,  # a key's bias has no effect, so Adam would fill it with rounding noise
    )
    # An example has a row for each of its choices.
    layer.dropout, layer.dropout1, layer.dropout2 = (
        Dropout(model.dropout, flattened=True) for _ in range(3)
    )
    return layer


class TextEncoder(nn.Module):
    def __init__(
        self, model: LrceModel, words: int, max_words: int, attention_dropout: bool = True
    ) -> None:
        """Dropout inside torch's attention can draw only from torch's generator."""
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
            _text_layer(model, attention_dropout) for _ in range(model.text_layers)
        )
        self.norm = nn.LayerNorm(model.width)

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        """(n, words) ids → (n, words, width)."""
        positions = self.positions.weight[: tokens.shape[1]]
        states: Tensor = self.norm(self.words(tokens) + self.segments(segments) + positions)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=tokens == PAD)
        return states
