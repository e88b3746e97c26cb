"""Loading batches ahead of their use, and moving them to the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")
V = TypeVar("V")
AHEAD = 2
QUICK_S = 0.0015
"""A thread cannot hide a load this short: passing the interpreter to and fro costs as much."""


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `change` to the tensors in nested dicts, lists and tuples."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = (map_tensors(change, value) for value in tree)
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def ahead(load: Callable[[K], V], keys: Iterable[K], device: torch.device) -> Generator[V]:
    """Yield `load(key)` in order. Close it when done.

    Loads go to a thread, unless the device is the CPU and most so far have been quick.
    """
    keys, credit = iter(keys), AHEAD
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
            return map_tensors(Tensor.pin_memory, load(key))

    pending: deque[Future[V]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    try:
        for key in keys:
            pending.append(pool.submit(work, key))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def to_device(batch: Any, device: torch.device, precision: str) -> Any:
    def move(tensor: Tensor) -> Tensor:
        widen = precision == "fp64" and tensor.is_floating_point()
        return tensor.to(device, torch.float64 if widen else None, non_blocking=True)

    return map_tensors(move, batch)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
