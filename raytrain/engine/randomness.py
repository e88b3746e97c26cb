"""Seeding a training pass, and noticing what in it still depends on the micro-batches."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain.config import TrainConfig
from raytrain.engine.group import Group
from raytrain.nn.seeded import Draws, keys_of
from raytrain.task import Dataset, Indices, Seeds

WATCHED = 32
"""The first so many passes are watched, and then one in so many: it shows in a small step."""


class Randomness:
    """Make the passes within `with`. Each lasts until the next, so through its backward pass."""

    def __init__(self, model: nn.Module, group: Group, by_example: bool) -> None:
        self.group, self._draws = group, Draws(model, group.device)
        self._by_example = by_example and bool(self._draws.layers)
        self._norms = {n: each for n, each in model.named_modules() if isinstance(each, _BatchNorm)}
        self._passes = 0
        self._watched: tuple[int, Tensor | None] | None = None
        self._told: tuple[bool, bool] = False, False
        self.drew = False
        """Whether a pass of this rank has drawn from torch's generator."""
        self.batch_norm: str | None = None
        """A layer that has been set to normalize by its micro-batch's statistics."""

    def keys(self, data: Dataset, indices: Indices, seeds: Seeds) -> Tensor | None:
        """While loading: return what `begin_pass` needs of a batch's examples."""
        return keys_of(data.row_seeds(indices, seeds)) if self._by_example else None

    def begin_pass(self, seed: int, keys: Tensor | None) -> None:
        """Give torch's generators `seed`, and the layers of `raytrain.nn` the examples' keys."""
        self._end_pass()
        self.group.seed(seed)
        self._draws.begin(keys)
        if self._passes < WATCHED or self._passes % WATCHED == 0:
            self._watched = seed, self._gpu_state()
        self._passes += 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._draws.end()
        if kind:
            self._watched = None
        self._end_pass()

    def _gpu_state(self) -> Tensor | None:
        """It is a seed and an offset, which the host keeps: reading them waits for nothing."""
        device = self.group.device
        return torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def _end_pass(self) -> None:
        if self._watched is None:
            return
        (seed, before), self._watched = self._watched, None
        untouched = torch.Generator().manual_seed(seed)
        tickets = torch.empty(len(self._draws.calls), dtype=torch.int64, device="cpu")
        tickets.random_(generator=untouched)
        self.drew |= not untouched.get_state().equal(torch.get_rng_state())
        if before is not None and (after := self._gpu_state()) is not None:
            self.drew |= not before.equal(after)
        using = (n for n, each in self._norms.items() if each.training or each.running_mean is None)
        self.batch_norm = self.batch_norm or next(using, None)

    def causes(self) -> list[str]:
        """Say what the model was seen to do that depends on the micro-batches."""
        causes = ["draws from torch's generator"] * self.drew
        return causes + [f"has BatchNorm ({self.batch_norm})"] * (self.batch_norm is not None)

    def note(self, train: TrainConfig) -> str | None:
        """After a step: say what has newly turned out to depend on the micro-batches."""
        if (found := (self.drew, self.batch_norm is not None)) == self._told:
            return None
        self._told = found
        causes = self.causes()
        remedy = "raytrain.nn's Dropout and RandnLike do not depend on them."
        if train.dropout_seed != "example":
            remedy = "With train.dropout_seed=example, raytrain's dropout does not depend on them."
        return (
            f"The model {' and '.join(causes)}, so its training depends on the micro-batches, by "
            f"default one for each worker. train.micro_batches={train.micro_batches or 1} pins "
            f"this training for any --workers.{f' {remedy}' * self.drew}"
        )
