"""What a task's code remembers: its attributes, those of its modules, and its globals, by name."""

import hashlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count, islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from raytrain.settings import taskfile
from raytrain.task import AnyTask

DEPTH = 5
MOST_ITEMS = 200
"""Of a container, so many are looked at, and of an array `MOST_NUMBERS`."""
MOST_NUMBERS = 1 << 14
GENERATORS: dict[type, Callable[[Any], object]] = {
    np.random.Generator: lambda each: each.bit_generator.state,
    np.random.RandomState: lambda each: (each.get_state()[1].tobytes(), each.get_state()[2:]),
    random.SystemRandom: lambda each: None,
    random.Random: lambda each: each.getstate(),
    torch.Generator: lambda each: each.get_state().tolist(),
}
TORCHS = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which every module has its parameters, buffers, children and hooks."""


class Value(NamedTuple):
    digest: object
    own: bool
    """Whether the task's own code holds it, and not a library's."""
    generator: bool = False
    number: float | None = None
    put: Callable[[Any], object] | None = None


Snapshot = dict[str, Value]


def sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced elements, on the CPU."""
    flat = tensor.detach().to_dense().flatten()
    return flat[:: (len(flat) // MOST_NUMBERS) | 1].to("cpu", copy=True)


def tensor_digest(tensor: Tensor) -> str:
    values = b"" if tensor.is_meta else repr(sample(tensor).tolist()).encode()
    return f"{list(tensor.shape)} {hashlib.sha256(values).hexdigest()}"


def own_modules(task: AnyTask) -> dict[str, ModuleType]:
    """Return the modules that the task's author has written, by the names that they know."""
    name, project = type(task).__module__, taskfile.project_of(type(task))
    tops = {*(project.tops if project else ()), name.partition(".")[0]} - {"raytrain"}
    found = {key: each for key, each in sys.modules.items() if key.partition(".")[0] in tops}
    return {project.file.stem if project and k == name else k: v for k, v in found.items()}


class _Walk:
    def __init__(self, modules: Iterable[ModuleType], skipped: Iterable[object]) -> None:
        self.modules = {each.__name__ for each in modules}
        self.seen = {id(each): each for each in skipped}
        self.found: Snapshot = {}

    def attributes(self, prefix: str, holder: Any, own: bool, depth: int = DEPTH) -> None:
        """Those of the task's own classes count as their instances' first values."""
        classes = [each for each in type(holder).__mro__[::-1] if each.__module__ in self.modules]
        spaces = (getattr(each, "__dict__", {}) for each in (*classes, holder))
        for key, value in {key: each for space in spaces for key, each in space.items()}.items():
            if not (key.startswith("__") or (isinstance(holder, nn.Module) and key in TORCHS)):
                self.value(f"{prefix}.{key}", value, own, depth, partial(setattr, holder, key))

    def module(self, name: str, model: nn.Module, depth: int = DEPTH) -> None:
        for path, each in model.named_modules(prefix=name):
            self.attributes(path, each, type(each).__module__ in self.modules, depth)

    def value(self, name: str, value: Any, own: bool, depth: int, put: Any = None) -> None:
        if isinstance(value, int | float) and not isinstance(value, bool):
            self.found[name] = Value(repr(value), own, number=value, put=put)
        elif isinstance(value, bool | str | bytes | np.generic | count | None):
            self.found[name] = Value(repr(value), own)
        elif depth and id(value) not in self.seen:
            self.seen[id(value)] = value
            self._object(name, value, own, depth - 1)

    def _object(self, name: str, value: Any, own: bool, depth: int) -> None:
        kind = type(value)
        if state := next((GENERATORS[each] for each in kind.__mro__ if each in GENERATORS), None):
            self.found[name] = Value(repr(state(value)), own, generator=True)
        elif isinstance(value, Tensor):
            self.found[name] = Value(tensor_digest(value), own)
        elif isinstance(value, np.ndarray):
            some = value.flat[:: (value.size // MOST_NUMBERS) | 1]
            self.found[name] = Value((value.shape, some.tobytes()), own)
        elif isinstance(value, nn.Module):  # such as a teacher that is no part of the model
            self.found[name] = Value([*map(tensor_digest, value.parameters())], own)
            self.module(name, value, depth)
        elif isinstance(value, dict):
            self.found[name] = Value(len(value), own)
            for key, item in list(islice(value.items(), MOST_ITEMS)):
                self.value(f"{name}[{key!r}]", item, own, depth, partial(value.__setitem__, key))
        elif isinstance(value, list | tuple | deque | set):
            self.found[name] = Value(len(value), own)
            for index, item in enumerate(list(islice(value, MOST_ITEMS))):
                self.value(f"{name}[{index}]", item, own, depth)
        elif isinstance(value, type | FunctionType):
            if value.__module__ in self.modules:
                self.attributes(name, value, True, depth)
        elif not (
            isinstance(value, ModuleType | torch.optim.Optimizer | LRScheduler)
            or kind.__module__.partition(".")[0] in ("raytrain", *sys.stdlib_module_names)
        ) or kind.__module__ in ("types", *self.modules):
            self.attributes(name, value, own, depth)


def snapshot(task: AnyTask, roots: Mapping[str, Any]) -> Snapshot:
    """Describe all that the roots, the task and its globals hold, but a model's own tensors."""
    modules, skipped = own_modules(task), [task, task.config, *roots.values()]
    for model in (each for each in roots.values() if isinstance(each, nn.Module)):
        skipped += [*model.modules(), *model.parameters(), *model.buffers()]
    walk = _Walk(modules.values(), skipped)
    for name, root in roots.items():
        if not isinstance(root, nn.Module):
            walk.attributes(name, root, True)
            continue
        walk.module(name, root)
        for path, each in root.named_parameters(prefix=name):
            walk.value(f"{path}.requires_grad", each.requires_grad, True, DEPTH)
    walk.attributes("self", task, type(task).__module__ in walk.modules)
    walk.found.pop("self.gatherer", None)  # the engine's
    for name, module in modules.items():
        walk.attributes(f"the global {name}", module, True)
    return walk.found


def changed(before: Snapshot, after: Snapshot) -> Snapshot:
    """Return what differs, as it is now. A container that has changed stands for its items."""
    found: Snapshot = {}
    for name, value in (before | after).items():
        same = name in before and name in after and before[name].digest == value.digest
        if not same and not any(name.startswith((f"{each}[", f"{each}.")) for each in found):
            found[name] = value
    return found


def named(values: Snapshot, most: int = 5) -> str:
    """List the task's own, if there are any."""
    names = [name for name, each in values.items() if each.own] or list(values)
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
