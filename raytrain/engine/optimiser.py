"""Parameter groups and their optimiser."""

from typing import Any

import torch
from torch import nn

from raytrain.config import OptimConfig
from raytrain.errors import UsageError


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


def build_optimiser(model: nn.Module, optim: OptimConfig) -> torch.optim.Optimizer:
    groups = parameter_groups(model, optim)
    if optim.name == "sgd":
        return torch.optim.SGD(groups, optim.lr, momentum=optim.momentum, fused=True)
    kind = torch.optim.AdamW if optim.name == "adamw" else torch.optim.Adam
    return kind(groups, optim.lr, optim.betas, fused=True)
