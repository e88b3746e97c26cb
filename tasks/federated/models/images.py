"""A small convolutional network, and the residual networks of He et al. (2016)."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from raytrain.nn import Dropout

from ..data.schema import Schema
from .dense import Normalize


class ImageClassifier(nn.Module):
    def __init__(self, schema: Schema, body: Sequence[nn.Module], width: int, dropout: float):
        super().__init__()
        self.standardise = Normalize(schema)
        self.body = nn.Sequential(*body, Dropout(dropout))
        self.head = nn.Linear(width, len(schema.classes))

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.head(self.body(self.standardise(images).permute(0, 3, 1, 2)))
        return scores


def cnn(schema: Schema, width: int, dropout: float) -> ImageClassifier:
    rows, columns, channels = schema.shape
    body: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32)):
        body += [nn.Conv2d(before, after, 5, padding=2), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    cells = -(-rows // 4) * -(-columns // 4)
    body += [nn.Flatten(), Dropout(dropout), nn.Linear(32 * cells, width), nn.ReLU()]
    return ImageClassifier(schema, body, width, dropout)


def with_group_norm(model: nn.Module) -> nn.Module:
    """Two groups, as Hsieh et al. (2020) have it for clients whose data differ."""
    for parent in [*model.modules()]:
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, nn.GroupNorm(2, child.num_features))
    return model


def _conv_bn(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class ZeroPadShortcut(nn.Module):
    """A shortcut without weights: every second pixel, between channels of zeros."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.margin = (after - before) // 2

    def forward(self, features: Tensor) -> Tensor:
        return F.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, self.margin, self.margin))


Shortcut = Callable[[int, int], nn.Module]


class BasicBlock(nn.Module):
    """A block that widens also halves the picture."""

    def __init__(self, before: int, after: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.first = _conv_bn(before, after, 3, 1 if before == after else 2)
        self.second = _conv_bn(after, after, 3)
        self.shortcut = nn.Identity() if before == after else shortcut(before, after)

    def forward(self, features: Tensor) -> Tensor:
        summed: Tensor = self.second(self.first(features).relu_()) + self.shortcut(features)
        return summed.relu_()


class GlobalAvgPool(nn.Module):
    """Adaptive pooling would do, but it has no deterministic gradient on CUDA.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/__init__.py#L1440
    """

    def forward(self, features: Tensor) -> Tensor:
        return features.mean((2, 3))


def _blocks(widths: Sequence[int], depth: int, shortcut: Shortcut) -> list[nn.Module]:
    outputs = [width for width in widths for _ in range(depth)]
    pairs = zip([widths[0], *outputs], outputs, strict=False)
    return [*(BasicBlock(before, after, shortcut) for before, after in pairs), GlobalAvgPool()]


def cifar_resnet(schema: Schema, depth: int, dropout: float) -> ImageClassifier:
    """`depth` blocks in each of three stages make 6 × depth + 2 layers."""
    stem = [_conv_bn(schema.shape[2], 16, 3), nn.ReLU()]
    model = ImageClassifier(
        schema, [*stem, *_blocks((16, 32, 64), depth, ZeroPadShortcut)], 64, dropout
    )
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
    return model


def resnet18(schema: Schema, dropout: float) -> ImageClassifier:
    stem = [_conv_bn(schema.shape[2], 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = _blocks((64, 128, 256, 512), 2, lambda before, after: _conv_bn(before, after, 1, 2))
    model = ImageClassifier(schema, [*stem, *blocks], 512, dropout)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model
