"""Building any model with only one rank's rows of its matrices in memory.

The model's own code runs as it always does, and draws the same numbers. When it turns to another
matrix, the memory pages of the other ranks' rows go back to the system. What those rows then hold
means nothing, so only operations that keep rows apart may read them. Unlike a build on the meta
device, this needs no second way to initialise, and gives the weights of a whole build.
"""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain.engine.strategy.layout import Layout, is_shardable, shardable

OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "bernoulli_", "random_", "copy_"}
COPYING = {"clone", "_to_copy", "copy_"}
UNSEEN_READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist)


class WholeModelNeeded(BaseException):
    """The model's code reads rows that this rank has let go of. Its argument says how."""


@dataclass
class _Matrix:
    shape: torch.Size
    partial: bool = False
    """Whether only this rank's rows are right."""


def _tensors(tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [e for e in leaves if type(e) in (Tensor, nn.Parameter) and e.layout == torch.strided]


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes() > 0


def _give_back(address: int, end: int) -> None:
    """Free the whole pages between two addresses."""
    first, last = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
    if first < last:
        span = ctypes.c_void_p(first), ctypes.c_size_t(last - first)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


class _OwnRows(TorchDispatchMode):
    def __init__(self, layout: Layout) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layout, self._thread = layout, threading.get_ident()
        self._matrices = WeakKeyDictionary[torch.UntypedStorage, _Matrix]()
        self._in_use: list[torch.UntypedStorage] = []

    def register(self, owner: nn.Module, name: str, parameter: Tensor) -> None:
        ours = threading.get_ident() == self._thread and is_shardable(owner, parameter)
        if ours and parameter.is_cpu and _fills_its_storage(parameter):
            self._matrices.setdefault(parameter.untyped_storage(), _Matrix(parameter.shape))
            self.turn_to([parameter])

    def _of(self, tensor: Tensor) -> _Matrix | None:
        return self._matrices.get(tensor.untyped_storage())

    def is_partial(self, tensor: Tensor) -> bool:
        return bool((matrix := self._of(tensor)) and matrix.partial)

    def _is_whole(self, tensor: Tensor) -> bool:
        matrix = self._of(tensor)
        return _fills_its_storage(tensor) and (matrix is None or matrix.shape == tensor.shape)

    def turn_to(self, tensors: list[Tensor]) -> None:
        now = [each.untyped_storage() for each in tensors if self._of(each)]
        for storage in (each for each in self._in_use if not any(each is kept for kept in now)):
            (matrix := self._matrices[storage]).partial = True
            if storage.device.type == "cpu":
                start, size = storage.data_ptr(), storage.nbytes()
                own, row = self.layout.rows(matrix.shape[0]), size // matrix.shape[0]
                _give_back(start, start + own.start * row)
                _give_back(start + own.stop * row, start + size)
        self._in_use = now

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = _tensors([args, kwargs])
        shapes_only = func.is_view or name.endswith("_like") or name.startswith("new_")
        if shapes_only or not any(map(self._of, given)):
            return func(*args, **kwargs)
        first, read = given[0], given[name in OVERWRITING :]
        partial = list(filter(self.is_partial, read))
        if partial and not (name in COPYING or torch.Tag.pointwise in func.tags):
            raise WholeModelNeeded(name)
        loads = name == "copy_" and self._of(first) and self._is_whole(first)
        if loads := loads and first.shape == args[1].shape:  # the source may be mapped from a file
            own = self.layout.rows(len(first))
            func(first.detach()[own], args[1].detach()[own])
        result = first if loads else func(*args, **kwargs)
        for made in _tensors(result):
            others = [each for each in partial if each is not made]
            aligned = all(self._is_whole(each) and each.shape == made.shape for each in others)
            if others and not (aligned and self._is_whole(made)):
                raise WholeModelNeeded(name)
            copied = name in COPYING and bool(self._of(first)) and self._is_whole(first)
            if self._is_whole(made) and (
                others or copied or (name in OVERWRITING and self._of(made))
            ):
                self._matrices[made.untyped_storage()] = _Matrix(made.shape, bool(partial or loads))
        self.turn_to([*given, *_tensors(result)])
        return result


class _NoUnseenReads(TorchFunctionMode):
    def __init__(self, rows: _OwnRows) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in UNSEEN_READS and self.rows.is_partial(args[0]):
            raise WholeModelNeeded(func.__name__)
        return func(*args, **(kwargs or {}))


def _kept_whole(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    sharded = shardable(model)
    for path, module in model.named_modules():
        own = vars(module) | module._parameters | module._buffers
        for name, value in own.items():
            if isinstance(value, Tensor) and _tensors(value) and value not in sharded:
                yield f"{path}.{name}".removeprefix("."), value


def build_partially(make: Callable[[], nn.Module], layout: Layout) -> nn.Module:
    """Return a model whose shardable weights are right in this rank's rows, and nowhere else."""
    rows = _OwnRows(layout)
    with ExitStack() as stack:
        stack.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(rows.register)
        )
        stack.enter_context(_NoUnseenReads(rows))
        stack.enter_context(rows)
        model = make()
    for name, tensor in _kept_whole(model):
        if rows.is_partial(tensor):
            raise WholeModelNeeded(f"a copy in {name}")
    sharded = shardable(model)
    if any(rows.is_partial(each) and not rows._is_whole(each) for each in sharded):
        raise WholeModelNeeded("a parameter that is a view")
    rows.turn_to([])
    return model
