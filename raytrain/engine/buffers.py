"""A model's buffers: telling cheaply whether one was written, and putting values back."""

from collections.abc import Iterable, Mapping, Sequence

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


def _settings(module: nn.Module) -> dict[str, object]:
    plain = (bool, int, type(None))
    return {name: value for name, value in vars(module).items() if isinstance(value, plain)}


def _as_bytes(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1).view(torch.uint8) for each in tensors])


class WriteDetector:
    """Looks for writes into buffers that have been constant. It never waits for a GPU.

    Version counters show most writes, but none through `.data`. So values are compared too: those
    of small buffers in every step, and those of larger ones in a run's first.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        self.late: set[Buffer] = set()
        """Written after a step's last forward pass, and so reported in the next."""
        self._flat: Tensor | None = None

    def begin(self, first: bool) -> None:
        self._first, spare = first, 4 * LARGE if first else 0
        for each in self.buffers:
            size = each.now.numel()
            if size <= SMALL or (size <= min(LARGE, spare) and each.now.is_contiguous()):
                spare -= size
                if each.before is None or each.touched():
                    each.before, self._flat = each.now.detach().clone(), None
            elif each.before is not None:
                each.before = self._flat = None
            each.mark()
        self._settings = {module: _settings(module) for module in {b.module for b in self.buffers}}

    def suspects(self) -> list[Buffer]:
        """After a forward pass. On a GPU, in the first step, any that could be averaged may be."""

        def suspect(each: Buffer) -> bool:
            if (old := each.before) is None:
                return False
            if old.is_cpu:
                return not each.now.equal(old)
            return self._first and old.is_floating_point() and each.now.is_contiguous()

        return [
            each for each in self.buffers if each.touched() or each in self.late or suspect(each)
        ]

    def on_gpu(self) -> list[Buffer]:
        known = (each for each in self.buffers if each.before is not None and each.before.is_cuda)
        return [each for each in known if each.fits() and each.shape.numel()]

    def unseen(self) -> Tensor | bool:
        """Whether any of those differs from its copy, in a few kernels for them all."""
        if not (known := self.on_gpu()):
            return False
        now = _as_bytes(each.now for each in known)
        if self._flat is None or self._flat.shape != now.shape:
            self._flat = _as_bytes(each.before for each in known if each.before is not None)
        return now.ne(self._flat).any()

    def attributes_changed(self, buffer: Buffer) -> list[object]:
        """Return the former values of its module's flags and counts that this step has changed."""
        now = vars(buffer.module)
        return [
            old
            for name, old in self._settings.get(buffer.module, {}).items()
            if type(new := now.get(name)) is not type(old) or new != old
        ]


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Like `load_state_dict`, but a buffer may have grown in training."""
    device = next(model.parameters(), _NONE).device
    for each in buffers_of(model):
        if each.persistent and each.name in weights and weights[each.name].shape != each.shape:
            each.replace(weights[each.name], device)
    model.load_state_dict(weights)


class BufferSnapshot:
    """Undoes what an evaluation writes into buffers that change in training.

    An EMA may never ask whether it is training. Other buffers are left alone: they may be caches.
    """

    def __init__(self, model: nn.Module, changing: Iterable[str]) -> None:
        names = set(changing)
        found = (each for each in buffers_of(model) if each.name in names) if names else ()
        self._kept = [(each, each.now.detach().clone()) for each in found]

    def restore(self) -> None:
        for each, value in self._kept:
            if each.fits():
                each.put(value)
            else:
                each.replace(value, value.device)


def is_norm(buffer: Buffer) -> bool:
    return bool(getattr(buffer.module, "track_running_stats", False))
