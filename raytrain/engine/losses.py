"""What `Task.loss` returns: checking it, and summing its further entries over the ranks."""

from collections.abc import Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor

from raytrain.engine.group import Group
from raytrain.errors import UsageError
from raytrain.task import Loss

EXPECTED = (
    "Return Loss(total, items): the sum of the batch's losses, and how many are in it. From a mean "
    "over n examples, that is Loss(mean * n, n)."
)


def checked_loss(result: object) -> Loss:
    """Raise UsageError for the usual mistakes, without waiting for the device."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        kind = "one tensor, such as a mean" if isinstance(result, Tensor) else described(result)
        raise UsageError(f"Task.loss returned {kind}. {EXPECTED}")
    total, items = result
    if not isinstance(total, Tensor) or total.numel() != 1:
        raise UsageError(f"The total of Task.loss is {described(total)}. {EXPECTED}")
    if not (items.numel() == 1 if isinstance(items, Tensor) else isinstance(items, Real)):
        raise UsageError(f"The items of Task.loss are {described(items)}. {EXPECTED}")
    if torch.is_grad_enabled() and not total.requires_grad:
        raise UsageError(
            "The loss has no gradient. Compute it from the model's trainable parameters, without "
            ".item(), .detach(), argmax or torch.no_grad()."
        )
    return Loss(total, items)


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


class NamedSums:
    """The further sums of a step, with their counts. All ranks call every method together.

    They travel in the loss's own reduction, in columns that all ranks know. A name that is new to
    some rank raises a flag there, and is exchanged after the step.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._columns: dict[str, int] = {}
        self._new: dict[str, Tensor] = {}

    @property
    def width(self) -> int:
        return 1 + 2 * len(self._columns)

    def add(self, row: Tensor, sums: Mapping[str, Loss]) -> None:
        """Add a micro-batch's sums to this rank's row."""
        for name, (total, items) in sums.items():
            if name in self._columns:
                pair = row[self._columns[name] :]
            else:
                pair = self._new.setdefault(name, row.new_zeros(2))
                row[0] += 1
            pair[0] += total.detach()
            pair[1] += items

    def finish(self, summed: Sequence[float]) -> dict[str, tuple[float, float]]:
        """Return each name that has a count in this step. `summed` is the sum of the rows."""
        found = {name: (summed[at], summed[at + 1]) for name, at in self._columns.items()}
        if summed[0]:
            own, self._new = {name: pair.tolist() for name, pair in self._new.items()}, {}
            ranks = self.group.broadcast(self.group.gather(own))
            for name in dict.fromkeys(name for rank in ranks for name in rank):
                totals, counts = zip(*(rank.get(name, (0.0, 0.0)) for rank in ranks), strict=True)
                found[name], self._columns[name] = (sum(totals), sum(counts)), self.width
        return {name: pair for name, pair in sorted(found.items()) if pair[1]}
