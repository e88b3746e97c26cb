"""`train.compile`: the model's methods go through `torch.compile` while an update is made."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import torch
from torch import nn

from raytrain.task import AnyTask

Method: TypeAlias = tuple[nn.Module, str]


class Compiled:
    """The model itself is never wrapped, so its checkpoints have the same keys either way.

    Evaluation stays eager: it has other shapes, and scores as `evaluate` and an export do.
    """

    def __init__(self, task: AnyTask, model: nn.Module, blocks: Sequence[nn.Module] = ()) -> None:
        """Any `blocks` are compiled in place of the task's methods, which would break at each."""
        self.methods: dict[Method, Callable[..., Any]] = {}
        self._unused = task.compiled_methods if task.config.train.compile else None
        if task.config.train.compile:
            options = _options(task.config.train.deterministic)
            own = [each for pattern in task.compiled_methods for each in _matching(model, pattern)]
            self.methods = {
                each: self._noting(torch.compile(getattr(*each), dynamic=True, options=options))
                for each in [(block, "forward") for block in blocks] or own
            }

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            self._unused = None
            return method(*arguments, **options)

        return call

    def warning(self) -> str | None:
        """After a step: say, once, if it called no compiled method."""
        unused, self._unused = self._unused, None
        if unused is None:
            return None
        return (
            f"train.compile has no effect: a step does not call the model's {' or '.join(unused)}. "
            "The task's `compiled_methods` names what is compiled."
        )

    def active(self) -> AbstractContextManager[None]:
        return replaced(self.methods)


@contextmanager
def replaced(methods: Mapping[Method, Callable[..., Any]]) -> Iterator[None]:
    before = [vars(module).get(name) for module, name in methods]
    for (module, name), other in methods.items():
        vars(module)[name] = other
    try:
        yield
    finally:
        for (module, name), own in zip(methods, before, strict=True):
            del vars(module)[name]
            if own:
                vars(module)[name] = own


def _matching(model: nn.Module, pattern: str) -> Iterator[Method]:
    """A pattern is a method of the model, or of submodules, as in `layers.*.forward`."""
    where, _, name = pattern.rpartition(".")
    wanted = re.escape(where).replace(r"\*", "[^.]+")
    for path, module in model.named_modules():
        if re.fullmatch(wanted, path) and hasattr(module, name):
            yield module, name


def _options(deterministic: bool) -> dict[str, Any]:
    from torch._dynamo import config as dynamo
    from torch._inductor import config
    from torch.fx.experimental import _config as shapes

    torch.compiler.reset()  # or a search's earlier trials would use up the limit on recompiling
    # Sizes that happen to be equal in the first batch would be taken for one size:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/fx/experimental/_config.py#L89
    shapes.use_duck_shape = False
    # A layer of raytrain.nn counts its calls, which would leave a checkpointed block uncompiled.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Otherwise kernels are chosen by timing them. The option came after torch 2.8.
    return {"deterministic": True} if deterministic and hasattr(config, "deterministic") else {}
