"""What a strategy does, as a single process does it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from raytrain.engine.group import Group
from raytrain.engine.strategy.layout import Layout
from raytrain.task import Weights

T = TypeVar("T")
Build: TypeAlias = Callable[[Callable[[nn.Module], nn.Module], Layout | None], nn.Module]
"""Makes the model with its first weights. It gets the call that places a new model, and a layout if
only this rank's rows of the matrices matter."""


class Strategy:
    """A single process, and the base of the others. All ranks call every method together."""

    layout: Layout | None = None
    """Where the model is sharded. All ranks must then make equally many passes."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.notes: list[str] = []

    def build(self, make: Build) -> nn.Module:
        return make(lambda model: model.to(self.group.device), None)

    def wrap(self, module: nn.Module) -> Callable[..., Any]:
        """Return what to call in its place. This precedes a restore, and making optimizers."""
        return module

    def agree(self, model: nn.Module) -> None:
        """Give all replicas the same first weights, though each node loads from its own cache."""
        self.group.broadcast_tensors(model.state_dict().values())

    def passes(self) -> AbstractContextManager[object]:
        """Holds a step's passes. After it, each parameter has its summed gradient, or none."""
        return nullcontext()

    def no_sync(self, wrapped: Any) -> AbstractContextManager[object]:
        """Within it, a backward pass need only accumulate gradients."""
        return nullcontext()

    def exchanges(self) -> Sequence[tuple[type, str]]:
        """For a profile: torch's methods in which a pass waits for the other ranks."""
        return ()

    def trace(self) -> int:
        """Return a number that must be equal on all ranks, of this step's forward passes."""
        return 0

    def reduce_sparse(self, gradient: Tensor) -> Tensor:
        """Sum the gradient of one of the `sparse_parameters` over the ranks."""
        return gradient

    def penalty(
        self, compute: Callable[[], Tensor | None], parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor | None]] | None:
        """Return a term on the weights, and its gradient for each of these."""
        if (penalty := compute()) is None:
            return None
        return penalty.detach(), torch.autograd.grad(penalty, parameters, allow_unused=True)

    def grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return the norm of the whole model's gradient, without waiting for the device."""
        return nn.utils.get_total_norm(gradients, foreach=True)

    def check_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Raise UsageError for one that cannot work on this rank's parameters."""

    def whole_tensors(self) -> AbstractContextManager[object]:
        """Within it, operations on a parameter mean the whole of it."""
        return nullcontext()

    def evaluate(self, forward_passes: Callable[[], T]) -> T:
        """Call the model in any way and any number of times, without gradients."""
        return forward_passes()

    def state(self, model: nn.Module) -> Weights:
        """Return the weights to checkpoint: the model's own tensors, so that ties show."""
        return model.state_dict(keep_vars=True)
