"""The learning rate, as a function of the config and the step."""

import math

from raytrain.engine.plan import Plan


def lr_scale(plan: Plan, step: int, plateaus: int = 0) -> float:
    """Return the share of its peak rate that every parameter group has at `step` (from 1)."""
    optim = plan.config.optim
    warmup = plan.in_steps(optim.warmup)
    if optim.schedule == "cosine_restarts":
        return _restarts(plan, step - 1, warmup)
    if step <= warmup:
        return step / warmup
    if optim.schedule == "constant":
        return 1.0
    if optim.schedule == "inverse_sqrt":
        return max(optim.floor, math.sqrt(max(warmup, 1) / step))
    if optim.schedule == "plateau":
        return max(optim.floor, optim.decay**plateaus)
    if optim.schedule == "milestones":
        return optim.decay ** sum(step > plan.in_steps(each) for each in optim.milestones)
    if step <= (start := max(warmup, plan.in_steps(optim.decay_from))):
        return 1.0
    gone = min(1.0, (step - 1 - start) / max(1, plan.horizon - start))
    left = 1 - gone if optim.schedule == "linear" else _half_cosine(gone)
    return optim.floor + (1 - optim.floor) * left


def _half_cosine(gone: float) -> float:
    return (1 + math.cos(math.pi * gone)) / 2


def _restarts(plan: Plan, time: float, warmup: int) -> float:
    """SGDR (Loshchilov and Hutter, 2017), with a warm-up from the floor in every cycle."""
    optim = plan.config.optim
    length: float = plan.in_steps(optim.cycle)
    cycle = 0
    if optim.cycle_growth == 1:
        cycle, time = int(time // length), time % length
    while time >= length:
        cycle, time, length = cycle + 1, time - length, length * optim.cycle_growth
    height = max(0.0, optim.decay**cycle - optim.floor)
    if time < warmup:
        return optim.floor + height * time / warmup
    return optim.floor + height * _half_cosine((time - warmup) / (length - warmup))
