"""`train.activation_checkpointing`: a block's activations are made again in the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain.engine.buffers import LARGE, buffers_of
from raytrain.engine.compile import replaced


@contextmanager
def _on_copies(block: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count each micro-batch twice."""
    kept = [(each, each.now) for each in buffers_of(block) if 0 < each.now.numel() <= LARGE]
    for each, own in kept:
        each.module._buffers[each.key] = own.clone()
    try:
        yield
    finally:
        for each, own in kept:
            each.module._buffers[each.key] = own


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _on_copies(block)

    return checkpoint(partial(forward, **named), *given, use_reentrant=False, context_fn=contexts)


@contextmanager
def recomputing(model: nn.Module, blocks: Iterable[nn.Module]) -> Iterator[None]:
    """It takes each block's `forward` as it is now, which may be compiled."""
    methods = {(each, "forward"): partial(_recomputed, each, each.forward) for each in blocks}
    configs = (getattr(each, "config", None) for each in (model.modules() if methods else ()))
    with ExitStack() as stack, replaced(methods):
        for config in configs:  # a second pass would add to a Hugging Face model's KV cache again
            if getattr(config, "use_cache", False) is True:
                setattr(config, "use_cache", False)  # noqa: B010 (it has no type here)
                stack.callback(setattr, config, "use_cache", True)
        yield
