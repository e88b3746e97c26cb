"""A model's buffers: telling cheaply whether one was written, and putting values back."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

SMALL = 1 << 16
"""Elements of the largest buffer whose values are looked at although it seems constant."""
LARGE = 1 << 24
"""Elements of the largest buffer that is copied only in case it changes."""


class Buffer:
    """One of a module's buffers, by name. The module may write into it, or bind another tensor."""

    def __init__(self, name: str, module: nn.Module, key: str) -> None:
        self.name, self.module, self.key = name, module, key
        self.persistent = key not in module._non_persistent_buffers_set
        self.before: Tensor | None = None
        """A copy of its value, where one is kept."""
        self.mark()

    @property
    def now(self) -> Tensor:
        tensor = self.module._buffers.get(self.key)
        return _NONE if tensor is None else tensor

    def mark(self) -> None:
        self._tensor = tensor = self.now
        self._marks, self.shape = (tensor._version, tensor.data_ptr()), tensor.shape

    def touched(self) -> bool:
        """Whether it was written since `mark`. A write through `.data` leaves no trace."""
        now = self.now
        return now is not self._tensor or (now._version, now.data_ptr()) != self._marks

    def fits(self) -> bool:
        return self.now.shape == self.shape and self.now.dtype == self._tensor.dtype

    def put(self, value: Tensor) -> None:
        """What the module has bound meanwhile may be part of a batch, and so is never written."""
        with torch.no_grad():
            if self._tensor.data_ptr() != self._marks[1] or self._tensor.requires_grad:
                self._tensor = torch.empty_like(self._tensor)
            self.module._buffers[self.key] = self._tensor.copy_(value)
        self.mark()

    def replace(self, value: Tensor, device: torch.device) -> None:
        """Like `put`, for a value of any shape."""
        self.module._buffers[self.key] = value.detach().to(device, copy=True)
        self.mark()


_NONE = torch.empty(0, 0, 0)
"""Stands for a buffer that is registered as None."""


def buffers_of(model: nn.Module) -> list[Buffer]:
    return [
        Buffer(f"{path}.{key}".removeprefix("."), module, key)
        for path, module in model.named_modules()
        for key, tensor in module._buffers.items()
        if tensor is None or (tensor.layout == torch.strided and not tensor.is_inference())
    ]


def affordable(buffers: Iterable[Buffer]) -> list[Buffer]:
    """Return those that can be copied just in case, smallest first."""
    chosen, total = [], 0
    for each in sorted(buffers, key=lambda each: each.now.numel()):
        total += (size := each.now.numel())
        if 0 < size <= LARGE and total <= 4 * LARGE and each.now.is_contiguous():
            chosen.append(each)
    return chosen


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Like `load_state_dict`, but a buffer may have grown in training."""
    device = next(model.parameters(), _NONE).device
    for each in buffers_of(model):
        if each.persistent and each.name in weights and weights[each.name].shape != each.shape:
            each.replace(weights[each.name], device)
    model.load_state_dict(weights)


class Unchanged:
    """Undoes what an evaluation's batches write into the model's state, as an EMA does that never
    asks whether it is training. Other buffers are left alone, because they may be caches."""

    def __init__(self, model: nn.Module, changing: Iterable[str] = ()) -> None:
        found, changing = buffers_of(model), set(changing)
        maybe = affordable(each for each in found if each.persistent and each.name not in changing)
        kept = [*maybe, *(each for each in found if each.name in changing and each.now.numel())]
        self._kept = [(each, each.now.detach().clone()) for each in kept]
        small = (each for each in maybe if each.now.numel() <= SMALL and not is_norm(each))
        self._suspect = changing | {each.name for each in small}

    def restore(self) -> None:
        for each, value in self._kept:
            if not each.fits():
                each.replace(value, value.device)
            elif each.touched():
                each.put(value)
            elif each.name in self._suspect and not (value.is_cpu and each.now.equal(value)):
                each.put(value)  # on a GPU, looking would wait for it


def is_norm(buffer: Buffer) -> bool:
    return bool(getattr(buffer.module, "track_running_stats", False))
