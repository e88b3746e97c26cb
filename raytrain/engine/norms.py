"""Running statistics (BatchNorm's) that do not depend on how slices are dealt to ranks."""

import torch
from torch import Tensor, nn

from raytrain.engine.group import Group


class RunningStatistics:
    """Each slice updates the statistics from the step's start; the results are then averaged."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group = group
        self.buffers = [
            buffer
            for module in model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        if self.buffers:
            self.start = self._read()
            self.change = torch.zeros_like(self.start)

    def _read(self) -> Tensor:
        return torch.cat([buffer.flatten().double() for buffer in self.buffers])

    def _write(self, flat: Tensor) -> None:
        parts = flat.split([buffer.numel() for buffer in self.buffers])
        for buffer, part in zip(self.buffers, parts, strict=True):
            buffer.copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))

    def begin(self) -> None:
        if self.buffers:
            self.start = self._read()
            self.change.zero_()

    def collect(self, share: float) -> None:
        """After a slice's backward pass: keep its share of the change, and undo it."""
        if self.buffers:
            self.change += share * (self._read() - self.start)
            self._write(self.start)

    def finish(self) -> None:
        """Apply the averaged change. All ranks."""
        if self.buffers:
            with self.group.waiting():
                self.group.start_sum(self.change)()
            self._write(self.start + self.change)
