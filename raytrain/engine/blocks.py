"""A model's blocks: the repeated parts that are sharded, and recomputed, one at a time."""

from collections.abc import Iterator

from torch import nn

from raytrain.errors import UsageError
from raytrain.task import AnyTask


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.ndim > 1)


def _is_block(module: nn.Module, whole: int) -> bool:
    """Of a list's members: not another list of blocks, nor most of the model."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or not 0 < 2 * _size(module) <= whole:
        return False
    nested = (any(map(_size, each.children())) for each in module.children())
    return not (isinstance(module, nn.Sequential) and any(nested))


def _search(module: nn.Module, named: set[str], whole: int) -> Iterator[nn.Module]:
    named = named | set(getattr(module, "_no_split_modules", None) or ())  # Hugging Face's
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listed and (type(child).__name__ in named or _is_block(child, whole)):
            yield child
        else:
            yield from _search(child, named, whole)


def blocks_of(task: AnyTask, model: nn.Module) -> dict[str, nn.Module]:
    """Return the task's own choice, or else the members of the outermost lists, by name."""
    chosen = task.blocks(model)
    found = set(_search(model, set(), _size(model)) if chosen is None else chosen)
    blocks = {name: each for name, each in model.named_modules() if each in found}
    nested = any(name.startswith(f"{outer}.") for outer in blocks for name in blocks)
    if len(blocks) < len(found) or nested or "" in blocks:
        raise UsageError("`blocks` must return parts of the model, and none within another.")
    return blocks
