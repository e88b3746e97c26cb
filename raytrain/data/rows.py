"""Remapping the embedding rows of another run's weights to this run's words, classes or ids."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from raytrain.task import Weights

if TYPE_CHECKING:
    from torch import nn

Names: TypeAlias = Sequence[Hashable]
"""What each row of a tensor stands for."""


def move_rows(
    weights: Weights, model: nn.Module, names: Mapping[str, tuple[Names, Names]]
) -> Weights:
    """For `Task.adapt`. `names` has, for some tensors, the other run's names and then this one's.

    A row with a new name keeps the model's values. A tensor of another width is left as it is.
    """
    own, moved = model.state_dict(), {}
    for key in names.keys() & weights.keys() & own.keys():
        theirs, ours = names[key]
        if weights[key].shape == (len(theirs), *own[key].shape[1:]):
            rows = {name: row for row, name in enumerate(theirs)}
            kept = [row for row, name in enumerate(ours) if name in rows]
            moved[key] = own[key].cpu().clone()
            moved[key][kept] = weights[key][[rows[ours[row]] for row in kept]].to(own[key].dtype)
    return weights | moved
