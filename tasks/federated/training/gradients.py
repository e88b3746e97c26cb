"""Gradients for a stack of clients, each at its own weights, which are the rows of a matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from raytrain.engine.group import Group
from raytrain.engine.loading import autocast
from raytrain.engine.randomness import Randomness
from raytrain.task import Dataset, Indices, Seeds

from ..data.dataset import Batch
from ..models.dense import Dense

Losses: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From scores, whose second axis is the classes, and labels to each example's loss."""
Seeded: TypeAlias = tuple[Batch, int, Tensor | None]
"""A client's batch, with the arguments of `Randomness.begin_pass`."""


class Flat:
    """Some of a model's tensors, seen as one vector."""

    def __init__(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        self.tensors = list(tensors)
        self.sizes = [each.numel() for each in tensors]
        self.size = sum(self.sizes)
        self._like = like

    def views(self, flat: Tensor) -> list[Tensor]:
        """Cut the last axis into the tensors' shapes."""
        parts = zip(flat.split(self.sizes, -1), self.tensors, strict=True)
        return [part.view(*flat.shape[:-1], *each.shape) for part, each in parts]

    @torch.no_grad()
    def read(self, into: Tensor | None = None) -> Tensor:
        flat = self._like.new_empty(self.size) if into is None else into
        if self.tensors:
            torch._foreach_copy_(self.views(flat), self.tensors)
        return flat

    @torch.no_grad()
    def write(self, flat: Tensor) -> None:
        if self.tensors:
            torch._foreach_copy_(self.tensors, self.views(flat))


class Gradients(ABC):
    """The model is a scratch pad here: whoever asks for gradients writes it anew afterwards."""

    def __init__(self, model: nn.Module, losses: Losses, group: Group, precision: str) -> None:
        self.model = model
        self.losses = losses
        self.group = group
        self.precision = precision
        trained = [each for each in model.parameters() if each.requires_grad]
        running = [
            buffer
            for module in model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        self.weights = Flat(trained, trained[0])
        self.statistics = Flat([each for each in running if each.is_floating_point()], trained[0])
        self.counters = [each for each in running if not each.is_floating_point()]

    @abstractmethod
    def load(self, data: Dataset, indices: Indices, seeds: Seeds) -> Any:
        """Load a batch for each client. Both arrays are (clients, examples)."""

    @abstractmethod
    def __call__(self, weights: Tensor, statistics: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """Return each client's gradient, and the summed loss and right answers of all.

        A client's row of `statistics` moves as BatchNorm moves it.
        """

    def mean(
        self, weights: Tensor, statistics: Tensor, batches: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """Do the same over several batches, with all clients at the one vector `weights`."""
        rows = weights.repeat(len(statistics), 1)
        total, tally = self(rows, statistics, batches[0])
        for batch in batches[1:]:
            gradient, more = self(rows, statistics, batch)
            total += gradient
            tally += more
        return total.div_(len(batches)), tally

    def _loss_and_tally(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = self.losses(scores.to(self.weights.tensors[0].dtype), labels)
        right = scores.detach().max(1).indices == labels
        tally = torch.stack([each.sum(dtype=torch.float64) for each in (losses.detach(), right)])
        return losses.sum(), tally


class InTurn(Gradients):
    """Any model: one client after another."""

    def __init__(
        self,
        model: nn.Module,
        losses: Losses,
        group: Group,
        precision: str,
        by_example: bool = False,
    ) -> None:
        """`by_example` says whether dropout follows the examples' seeds."""
        super().__init__(model, losses, group, precision)
        self.randomness = Randomness(model, group, by_example)

    def load(self, data: Dataset, indices: Indices, seeds: Seeds) -> list[Seeded]:
        return [
            (data.batch(own, drawn), int(drawn[0]) >> 1, self.randomness.keys(data, own, drawn))
            for own, drawn in zip(indices, seeds, strict=True)
        ]

    def __call__(
        self, weights: Tensor, statistics: Tensor, batch: list[Seeded]
    ) -> tuple[Tensor, Tensor]:
        device, gradients, tallies = self.group.device, torch.empty_like(weights), []
        for row, (own, dropout_seed, keys) in enumerate(batch):
            inputs, labels = self.group.to_device(own, self.precision)
            self.weights.write(weights[row])
            self.statistics.write(statistics[row])
            with self.randomness, autocast(device, self.precision):
                self.randomness.begin_pass(dropout_seed, keys)
                scores = self.model(inputs)
            total, tally = self._loss_and_tally(scores, labels)
            parts = torch.autograd.grad(total / len(labels), self.weights.tensors)
            torch._foreach_copy_(self.weights.views(gradients[row]), parts)
            self.statistics.read(statistics[row])
            tallies.append(tally)
        return gradients, torch.stack(tallies).sum(0)


class Together(Gradients):
    """Linear layers without dropout: all clients in each matrix product."""

    model: Dense

    def load(self, data: Dataset, indices: Indices, seeds: Seeds) -> Any:
        return data.batch(indices.ravel(), seeds.ravel())

    def __call__(self, weights: Tensor, statistics: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, labels = self.group.to_device(batch, self.precision)
        leaves = [view.detach().requires_grad_() for view in self.weights.views(weights)]
        with autocast(self.group.device, self.precision):
            scores = self.model.stacked(leaves, inputs)
        total, tally = self._loss_and_tally(scores, labels.view(len(weights), -1))
        parts = torch.autograd.grad(total / scores.shape[2], leaves)
        return torch.cat([part.flatten(1) for part in parts], 1), tally


def gradients_of(
    model: nn.Module, losses: Losses, group: Group, precision: str, by_example: bool = False
) -> Gradients:
    if isinstance(model, Dense) and not model.dropout.p:
        return Together(model, losses, group, precision)
    return InTurn(model, losses, group, precision, by_example)
