"""Parallelism strategies: how a model is built and wrapped, and its gradients summed."""

from raytrain.engine.group import Group
from raytrain.engine.strategy.base import Strategy
from raytrain.engine.strategy.ddp import DDP
from raytrain.task import AnyTask


def strategy_for(task: AnyTask, group: Group) -> Strategy:
    if not group.distributed:
        return Strategy(group)
    if task.config.train.strategy == "ddp":
        return DDP(group)
    from raytrain.engine.strategy.fsdp import FSDP  # importing torch's takes a second

    return FSDP(task, group)
