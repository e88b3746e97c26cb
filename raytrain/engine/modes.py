"""Train and eval mode. A part that its task left in eval mode stays so, as a teacher must."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def _set(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():  # parents come first, and `train` recurses
        if module.training != training:
            module.train(training)


def begin_training(model: nn.Module, keep: bool = True) -> str | None:
    """Return a note on any parts that stay in eval mode although they have weights to train.

    A model that is in eval mode as a whole, as `from_pretrained` returns it, has chosen nothing.
    Nor has peft's wrapper around such a model.
    """
    whole = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    left = {
        name: each
        for name, each in model.named_modules()
        if keep and model.training and whole.training > each.training
    }
    model.train()
    learning = [
        name
        for name, each in left.items()
        if each.training
        and name.rpartition(".")[0] not in left
        and any(weight.requires_grad for weight in each.parameters())
    ]
    idle = set(left.values())
    _set({each: each.training and each not in idle for each in model.modules()})
    note = (
        f"These parts stay in eval mode, as the task left them: {', '.join(learning)}. "
        "They have weights to train: for dropout and BatchNorm there, call their train()."
    )
    return note if learning else None


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in model.modules()}
    model.eval()
    try:
        yield
    finally:
        _set(modes)
