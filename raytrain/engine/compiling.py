"""`train.compile`: the model's methods go through `torch.compile` while an update is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from raytrain.task import AnyTask


class Compiled:
    """The model itself is never wrapped, so its checkpoints have the same keys either way.

    Evaluation stays eager: it has other shapes, and scores as `evaluate` and an export do.
    """

    def __init__(self, task: AnyTask, model: nn.Module) -> None:
        self.model = model
        self.methods: dict[str, Callable[..., Any]] = {}
        self.called = False
        if task.config.train.compile:
            options = _options(task.config.train.deterministic)
            self.methods = {
                name: self._noting(torch.compile(method, dynamic=True, options=options))
                for name in task.compiled_methods
                if (method := getattr(model, name, None))
            }

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            self.called = True
            return method(*arguments, **options)

        return call

    @contextmanager
    def active(self) -> Iterator[None]:
        own = vars(self.model)
        before = {name: own[name] for name in self.methods if name in own}
        own.update(self.methods)
        try:
            yield
        finally:
            for name in self.methods:
                del own[name]
            own.update(before)


def _options(deterministic: bool) -> dict[str, Any]:
    from torch._inductor import config
    from torch.fx.experimental import _config as shapes

    torch.compiler.reset()  # or a search's earlier trials would use up the limit on recompiling
    # Sizes that happen to be equal in the first batch would be taken for one size.
    shapes.use_duck_shape = False
    # Otherwise kernels are chosen by timing them. The option came after torch 2.8.
    return {"deterministic": True} if deterministic and hasattr(config, "deterministic") else {}
