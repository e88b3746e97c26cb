"""Parameter groups and their optimiser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from raytrain.config import OptimConfig
from raytrain.errors import UsageError

BUFFER, MOMENTS = "momentum_buffer", ("exp_avg", "exp_avg_sq")
BY_POSITION, BY_NAME = "optimiser", "optimiser_by_name"
"""A step's state has one of these. Format 1 has the first."""


def parameter_groups(model: nn.Module, optim: OptimConfig) -> list[dict[str, Any]]:
    """Group the trainable parameters by peak rate and by whether they decay.

    A key of `optim.group_lr` names a module or parameter; the longest match wins.
    """
    groups: dict[tuple[str, bool], list[nn.Parameter]] = {}
    unmatched = set(optim.group_lr)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parts = [part for part in optim.group_lr if f"{name}.".startswith(f"{part}.")]
            unmatched -= set(parts)
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            decays = parameter.ndim > 1 and not name.endswith("bias") and "Norm" not in owner
            groups.setdefault((max(parts, key=len, default=""), decays), []).append(parameter)
    if unmatched:
        known = sorted({name.partition(".")[0] for name, _ in model.named_parameters()})
        raise UsageError(
            f"optim.group_lr.{min(unmatched)} names no trainable part of the model. "
            f"Its parts are: {', '.join(known)}."
        )
    return [
        {
            "params": parameters,
            "peak": optim.group_lr.get(part, optim.lr),
            "weight_decay": optim.weight_decay if decays else 0.0,
        }
        for (part, decays), parameters in groups.items()
    ]


def trained_names(model: nn.Module, optim: OptimConfig) -> list[str]:
    """Return the names of the optimiser's parameters, in its order."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[each] for group in parameter_groups(model, optim) for each in group["params"]]


def named(state: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return a step's state by name. `names` has the order in which format 1 stored it."""
    if BY_NAME in state:
        return state
    by_name = {names[int(index)]: value for index, value in state[BY_POSITION].items()}
    return state | {BY_NAME: by_name}


def state_bytes(parameters: Sequence[Tensor], optim: OptimConfig) -> int:
    copies = bool(optim.momentum) if optim.name == "sgd" else len(MOMENTS)
    return copies * sum(each.nbytes for each in parameters)


def _layout(tensor: Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class _Fused(torch.optim.Optimizer):
    """torch's fused steps, with the state that its own classes keep.

    Those import its compiler, which takes a second, and guard each call against it, which is a
    tenth of a small model's step. So this overrides every method that has the guard.
    """

    def __init__(self, groups: list[dict[str, Any]], optim: OptimConfig) -> None:
        super().__init__(groups, {"lr": optim.lr})
        self.optim = optim
        self.parameters = [each for group in groups for each in group["params"]]
        self.found_inf: Tensor | None = None
        """A flag on the device. While it is 1, the kernels change nothing."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.parameters:
            each.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                own = [each for each in group["params"] if each.grad is not None]
                shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
                shared["found_inf"] = self.found_inf
                descend = self._sgd if self.optim.name == "sgd" else self._adam
                descend(own, [each.grad for each in own], fused=True, maximize=False, **shared)

    def _sgd(self, own: list[Tensor], gradients: list[Tensor], **shared: Any) -> None:
        buffers, momentum = [self.state[each].get(BUFFER) for each in own], self.optim.momentum
        # The kernel fills all of them or none, and none in a step that it skips.
        if momentum and (self.found_inf is not None or any(each is not None for each in buffers)):
            pairs = zip(own, buffers, strict=True)
            buffers = [torch.zeros_like(each) if had is None else had for each, had in pairs]
        sgd(own, gradients, buffers, momentum=momentum, dampening=0, nesterov=False, **shared)
        if momentum:
            self.state |= {each: {BUFFER: made} for each, made in zip(own, buffers, strict=True)}

    def _adam(self, own: list[Tensor], gradients: list[Tensor], **shared: Any) -> None:
        states = [self.state[each] for each in own]
        for each, state in zip(own, states, strict=True):
            if not state:
                state["step"] = each.new_zeros((), dtype=torch.float32)
                state |= {name: torch.zeros_like(each) for name in MOMENTS}
        first, second, steps = ([state[name] for state in states] for name in (*MOMENTS, "step"))
        shared |= dict(zip(("beta1", "beta2"), self.optim.betas, strict=True))
        shared |= {"decoupled_weight_decay": self.optim.name == "adamw", "amsgrad": False}
        adam(own, gradients, first, second, [], steps, eps=1e-8, **shared)

    def state_dict(self) -> dict[str, Any]:
        states = (self.state[each] for each in self.parameters)
        return {"state": {index: state for index, state in enumerate(states) if state}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state.clear()
        for index, stored in state_dict["state"].items():
            each = self.parameters[index]
            for name, value in stored.items():
                like = each.new_empty((), dtype=torch.float32) if name == "step" else each
                # A GPU may have no room for a second copy of the state.
                if not (value.is_cuda and _layout(value) == _layout(like)):
                    value = torch.empty_like(like).copy_(value)
                self.state[each][name] = value


def build_optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    return _Fused(parameter_groups(model, optim), optim)
