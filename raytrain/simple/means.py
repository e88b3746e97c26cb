"""The means that `TorchTask.step` returns, as sums with counts."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from raytrain.engine.losses import described
from raytrain.errors import UsageError, quote
from raytrain.task import Loss

EXPECTED = 'Return a mean loss, or a dict of means that has "loss".'
RESERVED = ("lr", "grad_norm", "penalty", "skipped")
MODES: dict[Literal["min", "max"], str] = {
    "min": "loss|err|error|perplexity|ppl|nll|mae|mse|rmse|wer|cer",
    "max": "acc|accuracy|f1|auc|auroc|precision|recall|iou|miou|dice|bleu|psnr|ssim|r2",
}


def mode_by_name(name: str) -> Literal["min", "max"] | None:
    words = re.split(r"[_/ .-]", name.lower())
    found = (mode for mode, usual in MODES.items() if any(re.fullmatch(usual, w) for w in words))
    return next(found, None)


def _number(name: str, value: Any) -> Tensor:
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UsageError(f"`step` returned {described(value)} as {name}. {EXPECTED}")
    return value.reshape(())


def _sum(name: str, value: Any, count: Any) -> Loss:
    if isinstance(value, tuple) and len(value) == 2:
        value, count = value
    mean = _number(name, value)
    if not (isinstance(count, int) and count):
        count = _number("count", count).detach()
    total = (mean if name == "loss" else mean.detach()).double() * count
    if name != "loss" and mean.dtype == torch.float32:  # an accuracy's sum is a whole number
        whole = total.round()
        total = whole.where((total - whole).abs() <= total.abs() * 2**-23, total)
    if isinstance(count, Tensor):  # the mean of no tokens is not a number
        total = total.where(count.to(total.device, non_blocking=True) > 0, 0)
    return Loss(total, count)


def sums_of(result: Any, examples: int) -> dict[str, Loss]:
    """Each mean is over the examples, over the entry `count`, or else a pair (mean, count)."""
    if isinstance(result, Tensor):
        result = {"loss": result}
    if not isinstance(result, Mapping) or "loss" not in result:
        raise UsageError(f'`step` returned {described(result)}, with no "loss". {EXPECTED}')
    for name in result:
        if name in RESERVED or not re.fullmatch(r"\w[\w -]{0,99}([./]\w[\w -]{0,99})?", str(name)):
            raise UsageError(
                f"`step` returned an entry {quote(name)}. A curve's name has letters, digits, _ "
                f"and -, and these are taken: {', '.join(RESERVED)}."
            )
    count = result.get("count", examples)
    return {name: _sum(name, value, count) for name, value in result.items() if name != "count"}
