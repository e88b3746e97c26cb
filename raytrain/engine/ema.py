"""`train.ema`: an exponential moving average of the trainable weights.

A checkpoint's weights file holds the average, so all that uses a model gets it. The weights that
training goes on from are then part of the checkpoint's state.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.task import Weights


class WeightAverage:
    """As torch's `AveragedModel`, it starts from the first step's weights, and leaves buffers be.

    With a decay of 0 it holds nothing.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        named = model.named_parameters() if decay else ()
        self._live: Weights = {name: each for name, each in named if each.requires_grad}
        self._mean: Weights = {}
        """At least in float32, where half precision would round each small change away."""

    def _restart(self) -> None:
        self._mean = {name: _wide(each).clone() for name, each in self._live.items()}

    def update(self, step: int) -> None:
        if step == 1 or not self._mean:
            self._restart()
        else:
            weights = list(map(_wide, self._live.values()))
            torch._foreach_lerp_(list(self._mean.values()), weights, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the model has the average."""
        kept = {name: self._live[name].detach().clone() for name in self._mean}
        _copy(self._mean, self._live)
        try:
            yield
        finally:
            _copy(kept, self._live)

    def in_place_of(self, weights: Weights) -> Weights:
        """Return a model's state with the average in it. Tied names stay tied."""
        means = {
            id(self._live[name]): nn.Parameter(mean.to(self._live[name].dtype))
            for name, mean in self._mean.items()
        }
        return {name: means.get(id(each), each) for name, each in weights.items()}

    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self._live.values())

    def state_dict(self) -> dict[str, Any]:
        exact = {k: mean for k, mean in self._mean.items() if mean.dtype != self._live[k].dtype}
        return {"live": {name: self._live[name] for name in self._mean}, "exact": exact}

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        """The model has the checkpoint's weights file, and gets the weights that train on."""
        self._restart()
        _copy(stored.get("exact", {}), self._mean)
        _copy(stored.get("live", {}), dict(self.model.named_parameters()))


def _wide(weight: Tensor) -> Tensor:
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32))


def _copy(sources: Weights, targets: Weights) -> None:
    with torch.no_grad():
        for name in sources.keys() & targets.keys():
            targets[name].copy_(sources[name])
