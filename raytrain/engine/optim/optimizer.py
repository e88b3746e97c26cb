"""Optimizers: the default one, its parameter groups, and a task's own with their state by name."""

import inspect
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from raytrain.config import OptimConfig
from raytrain.engine.optim.torch_schedulers import Schedulers, members_of
from raytrain.errors import UsageError, listing
from raytrain.nn.rows import put_rows, take_rows
from raytrain.task import AnyTask, Scheduled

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
    """Return the names of the default optimizer's parameters, in its order."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[each] for group in parameter_groups(model, optim) for each in group["params"]]


def keyed_by_name(state: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return a step's state by name. `names` has the order in which format 1 stored it."""
    if BY_POSITION not in state or BY_NAME in state:
        return state
    by_name = {names[int(index)]: value for index, value in state[BY_POSITION].items()}
    return state | {BY_NAME: by_name}


def _layout(tensor: Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _zero_count(parameter: Tensor) -> Tensor:
    return parameter.new_zeros((), dtype=torch.float32)


class _Fused(torch.optim.Optimizer):
    """torch's fused steps, with the state that its own classes keep.

    Those import its compiler, which takes a second, and guard each call against it, which is a
    tenth of a small model's step. So this overrides every method that has the guard:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L1023
    """

    elementwise = True
    """So it may be given some rows of a matrix."""

    def __init__(self, groups: list[dict[str, Any]], optim: OptimConfig) -> None:
        super().__init__(groups, {"lr": optim.lr})
        self.optim = optim
        self.parameters = [each for group in groups for each in group["params"]]
        self.found_inf: Tensor | None = None
        """A flag on the device. While it is 1, the kernels change nothing."""

    def state_bytes(self) -> int:
        copies = bool(self.optim.momentum) if self.optim.name == "sgd" else len(MOMENTS)
        return copies * sum(each.nbytes for each in self.parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.parameters:
            each.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                own = [each for each in group["params"] if each.grad is not None]
                dense = [each for each in own if not each.grad.is_sparse]
                self._descend(dense, [each.grad for each in dense], group)
                for each in own:
                    if each.grad.is_sparse:
                        self._descend_rows(each, each.grad.coalesce(), group)

    def _descend(self, own: list[Tensor], gradients: list[Any], group: dict[str, Any]) -> None:
        shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
        descend = self._sgd if self.optim.name == "sgd" else self._adam
        descend(own, gradients, fused=True, maximize=False, found_inf=self.found_inf, **shared)

    def _descend_rows(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """The other rows keep their values and moments, as under torch's SparseAdam."""
        rows, state = gradient.indices()[0], self.state[table]
        names = [BUFFER] * bool(self.optim.momentum) if self.optim.name == "sgd" else MOMENTS
        if not state:
            state |= {name: torch.zeros_like(table) for name in names}
            state |= {} if self.optim.name == "sgd" else {"step": _zero_count(table)}
        part = take_rows(table, rows)
        self.state[part] = state | {name: take_rows(state[name], rows) for name in names}
        self._descend([part], [gradient.values().contiguous()], group)
        moved = self.state.pop(part)
        for whole, own in ((table, part), *((state[name], moved[name]) for name in names)):
            put_rows(whole, rows, own)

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
                state["step"] = _zero_count(each)
                state |= {name: torch.zeros_like(each) for name in MOMENTS}
        first, second, steps = ([state[name] for state in states] for name in (*MOMENTS, "step"))
        shared |= dict(zip(("beta1", "beta2"), self.optim.betas, strict=True))
        shared |= {"decoupled_weight_decay": self.optim.name != "adam", "amsgrad": False}
        adam(own, gradients, first, second, [], steps, eps=self.optim.eps or 1e-8, **shared)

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


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return what Muon is for: all matrices but embeddings and the output layer's, the last."""
    tables, matrices = set[Tensor](), list[Tensor]()
    for path, module in model.named_modules():
        for name, each in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "embed" in path + name:
                tables.add(each)
            elif each.ndim == 2:
                matrices.append(each)
    return {each for each in matrices[:-1] if each.requires_grad} - tables


def _muon(model: nn.Module, optim: OptimConfig) -> list[torch.optim.Optimizer]:
    """Its updates are scaled to AdamW's size (Liu et al., 2025), so one rate serves both."""
    if not hasattr(torch.optim, "Muon"):
        raise UsageError(f"optim.name=muon needs torch 2.9, and this is {torch.__version__}.")
    if not (hidden := hidden_matrices(model)):
        raise UsageError("optim.name=muon finds no hidden matrix in this model. Use adamw.")
    ours, rest = (
        [
            group | {"params": own}
            for group in parameter_groups(model, optim)
            if (own := [each for each in group["params"] if (each in hidden) == wanted])
        ]
        for wanted in (True, False)
    )
    muon = torch.optim.Muon(ours, momentum=optim.momentum, adjust_lr_fn="match_rms_adamw")
    return [muon, _Fused(rest, optim)] if rest else [muon]


def build_optimizer(model: nn.Module, optim: OptimConfig) -> Any:
    """Return the optimizer of `optim.name`, or a list. Any torch optimizer takes these groups."""
    groups = parameter_groups(model, optim)
    match optim.name:
        case "adamw" | "adam" | "sgd":
            return _Fused(groups, optim)
        case "adafactor":
            return torch.optim.Adafactor(groups, eps=(optim.eps, 1e-3))
        case "muon":
            return _muon(model, optim)
    assert_never(optim.name)


class Optimizers:
    """Any torch optimizers, stepped and checkpointed as one. A group's first rate is its `peak`."""

    def __init__(
        self,
        model: nn.Module,
        members: Sequence[torch.optim.Optimizer],
        schedulers: Schedulers | None = None,
    ) -> None:
        self.model, self.members, self.schedulers = model, members, schedulers or Schedulers([])
        self.own_rates = False
        """Whether the task has chosen the rates, so that `optim.lr` says nothing of them."""
        self.can_skip_on_device = all(isinstance(each, _Fused) for each in members)
        for group in self.param_groups:
            group.setdefault("peak", float(group["lr"]))
        self._first = deepcopy([_options(group) for group in self.param_groups])

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.members for group in each.param_groups]

    def parameters(self) -> list[Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def zero_grad(self) -> None:
        for each in self.members:
            each.zero_grad()

    def skip_unless(self, finite: Tensor) -> None:
        """Let a flag on the device decide whether `step` changes anything."""
        for each in self.members:
            vars(each)["found_inf"] = finite.logical_not().float()

    def step(self, rate: float) -> None:
        kept = [(group, group["lr"]) for group in self.schedulers.param_groups]
        scheduled = self.schedulers.rates()
        for group in self.param_groups:
            group["lr"] = scheduled.get(id(group), group["peak"]) * rate
        for each in self.members:
            each.step()
        for group, own in kept:
            group["lr"] = own

    def curves(self, rate: float) -> dict[str, float]:
        """Return the rate of the first group of each of a task's own: `lr`, `lr_2` and so on."""
        if not self.own_rates:
            return {}
        scheduled, firsts = self.schedulers.rates(), [e.param_groups[0] for e in self.members]
        return {
            f"lr_{number}".removesuffix("_1"): float(scheduled.get(id(group), group["peak"]) * rate)
            for number, group in enumerate(firsts, 1)
        }

    def state_bytes(self) -> int:
        """Of the default optimizer. That of another is not known before its first step."""
        return sum(each.state_bytes() for each in self.members if isinstance(each, _Fused))

    def _names(self, groups: Sequence[dict[str, Any]]) -> list[list[str]]:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [[names[each] for each in group["params"]] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        """Of a group's options, it has those that have changed since the optimizer was made.

        The others follow the settings, which population-based training changes at a resume.
        """
        by_name, shared = dict[str, Any](), []
        for optimizer in self.members:
            state = dict(optimizer.state_dict()["state"])
            names = chain.from_iterable(self._names(optimizer.param_groups))
            by_name |= {name: state.pop(at) for at, name in enumerate(names) if at in state}
            shared.append(state)
        groups = self.param_groups
        changed = [
            {"params": names}
            | {k: v for k, v in _options(now).items() if _differs(v, first.get(k))}
            for names, now, first in zip(self._names(groups), groups, self._first, strict=True)
        ]
        own = {"schedulers": self.schedulers.state_dict()} if self.schedulers.members else {}
        return {BY_NAME: by_name, "param_groups": changed, "optimizer_shared": shared, **own}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """A parameter that has no state begins anew, and one that is now frozen loses its own."""
        names = self._names(self.param_groups)
        by_name = keyed_by_name(stored, [*chain.from_iterable(names)])[BY_NAME]
        everywhere = self.model.named_parameters(remove_duplicate=False)
        states = {parameter: by_name[name] for name, parameter in everywhere if name in by_name}
        shared = iter(stored.get("optimizer_shared", ()))
        for optimizer in self.members:
            _load_state(optimizer, states, next(shared, {}))
        changed = {name: each for each in stored.get("param_groups", ()) for name in each["params"]}
        for group, own in zip(self.param_groups, names, strict=True):
            group.update(_options(next((changed[name] for name in own if name in changed), {})))
        if self.schedulers.members and "schedulers" in stored:
            self.schedulers.load_state_dict(stored["schedulers"])


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """Return what a parameter group has beside its parameters and the schedule's rates."""
    return {key: value for key, value in group.items() if key not in ("params", "lr", "peak")}


def _differs(now: Any, first: Any) -> bool:
    parts = now if isinstance(now, list | tuple) else [now]
    return any(isinstance(each, Tensor) for each in parts) or bool(now != first)


def _load_state(optimizer: torch.optim.Optimizer, states: dict[Any, Any], shared: Any) -> None:
    own = [each for group in optimizer.param_groups for each in group["params"]]
    state = {at: states[each] for at, each in enumerate(own) if each in states}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state | shared})
    # torch casts all state to its parameter's dtype, which changes NAdam's float32 product:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L774
    for at, stored in state.items():
        loaded = optimizer.state[own[at]]
        for key, value in stored.items():
            if isinstance(value, Tensor) and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def optimizers_for(task: AnyTask, model: nn.Module) -> Optimizers:
    """Return the task's optimizers, or else the one that its settings describe."""
    own = task.optimizers(model)
    found = list(members_of(own or build_optimizer(model, task.config.optim)))
    members = [each for each in found if isinstance(each, torch.optim.Optimizer)]
    scheduled = [each for each in found if isinstance(each, Scheduled)]
    schedulers = Schedulers(scheduled, task.run_length.steps_per_epoch if scheduled else 1)
    schedulers.check(members, task.config.train)
    for each in members:
        closure = inspect.signature(each.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UsageError(f"{type(each).__name__} needs a closure, and a step gives it none.")
    optimizers = Optimizers(model, members, schedulers)
    optimizers.own_rates = bool(own)
    counts = Counter(optimizers.parameters())
    problems = [
        f"{name} is in {count or 'none'} of them"
        for name, each in model.named_parameters()
        if (count := counts.pop(each, 0)) != 1 and each.requires_grad
    ]
    if problems := problems + ["they have a tensor that is not the model's"] * bool(counts):
        raise UsageError(
            "Give each trainable parameter to one of the task's `optimizers`, or freeze it with "
            f"requires_grad_(False):{listing(problems, 5)}"
        )
    return optimizers
