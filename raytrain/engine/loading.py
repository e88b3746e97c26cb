"""Prefetching batches, moving tensors to the device and back, and autocast."""

import inspect
from collections import UserDict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import fields, is_dataclass
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

K = TypeVar("K")
V = TypeVar("V")
PREFETCH = 2
QUICK_S = 0.0015
"""A thread cannot hide a load this short: passing the interpreter to and fro costs as much."""


def map_tensors(
    change: Callable[[Tensor], Any], tree: Any, other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """Apply `change` to the tensors in nested dicts, lists, tuples, dataclasses and pytrees.

    `other` gets all else, and whatever knows how to move itself, as a PackedSequence does.
    """
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, UserDict):  # a tokenizer's output, whose keys are attributes too
        changed = copy(tree)
        changed.data = map_tensors(change, tree.data, other)
        return changed
    if isinstance(tree, Mapping) and not _moves_itself(tree):
        return {key: map_tensors(change, value, other) for key, value in tree.items()}
    if _moves_itself(tree):
        return other(tree)
    if isinstance(tree, list | tuple):
        items = (map_tensors(change, value, other) for value in tree)
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if not (isinstance(tree, SimpleNamespace) or is_dataclass(type(tree))):
        if pytree.tree_is_leaf(tree):
            return other(tree)
        return pytree.tree_map(lambda value: map_tensors(change, value, other), tree)
    changed = copy(tree)
    for name in [each.name for each in fields(tree)] if is_dataclass(tree) else vars(tree):
        if _holds_tensors(value := getattr(tree, name, None)):
            object.__setattr__(changed, name, map_tensors(change, value, other))
    return changed


def _holds_tensors(tree: Any) -> bool:
    found: list[bool] = []
    map_tensors(lambda _: found.append(True), tree, lambda leaf: found.append(_moves_itself(leaf)))
    return any(found)


def _moves_itself(value: Any) -> bool:
    return inspect.isfunction(getattr(type(value), "to", None))


def _pinned(tensor: Tensor) -> Tensor:
    """`Tensor.pin_memory` keeps the strides, and so refuses an expanded tensor."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def prefetch(load: Callable[[K], V], keys: Iterable[K], device: torch.device) -> Generator[V]:
    """Yield `load(key)` in order. Close it when done.

    Loads go to a thread, unless the device is the CPU and most so far have been quick.
    """
    keys, credit = iter(keys), PREFETCH
    if device.type == "cpu":
        for key in keys:
            start = perf_counter()
            loaded = load(key)
            credit += 1 if perf_counter() - start < QUICK_S else -1
            yield loaded
            if credit < 0:
                break
    yield from _in_thread(load, keys, device)


def _in_thread(load: Callable[[K], V], keys: Iterable[K], device: torch.device) -> Generator[V]:
    def work(key: K) -> Any:
        if device.type != "cuda":
            return load(key)
        with torch.cuda.device(device):  # or this thread would open a context on GPU 0
            return map_tensors(_pinned, load(key))

    pending: deque[Future[V]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    try:
        for key in keys:
            pending.append(pool.submit(work, key))
            if len(pending) > PREFETCH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def to_device(batch: Any, device: torch.device, precision: str) -> Any:
    def move(tensor: Tensor) -> Tensor:
        widen = precision == "fp64" and tensor.is_floating_point()
        return tensor.to(device, torch.float64 if widen else None, non_blocking=True)

    def move_other(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # whose batch sizes must stay on the host
            packed: Any = leaf._replace(data=move(leaf.data))
            return packed.to(device)
        moved = leaf.to(device) if device.type != "cpu" and _moves_itself(leaf) else None
        return leaf if moved is None else moved  # `to` may work in place

    return map_tensors(move, batch, move_other)


def to_host(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Start to copy tensors to the host. Returns the call that waits, once, and gives the copies.

    Work that is queued on the GPU meanwhile neither changes the copies nor is waited for.
    """
    copies, arrived = [], None
    for tensor in map(Tensor.detach, tensors):
        queued = tensor.is_cuda and tensor.device.index == torch.cuda.current_device()
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=queued)
        copies.append(host.copy_(tensor, non_blocking=queued))
        if queued and arrived is None:
            arrived = torch.cuda.Event()
    if arrived is not None:
        arrived.record()

    def wait() -> list[Tensor]:
        if arrived is not None:
            arrived.synchronize()
        return copies

    return wait


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
