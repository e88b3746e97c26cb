"""Attaching a timeline to a trainer from outside, so that the loop has no marks of its own."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, TypeAlias

import torch

from raytrain.engine.profiling.timeline import Phase, Timeline
from raytrain.engine.step import GradientStep
from raytrain.engine.trainer import Trainer

Around: TypeAlias = Callable[[], AbstractContextManager[object]]


def _within(around: Around, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with around():
            return function(*arguments, **options)

    return call


@contextmanager
def _replaced(owner: object, name: str, other: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of an object, a class or a module."""
    own = vars(owner).get(name)
    setattr(owner, name, other)
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def _wrapped(owner: object, name: str, around: Around) -> AbstractContextManager[None]:
    return _replaced(owner, name, _within(around, getattr(owner, name)))


@contextmanager
def attached(trainer: Trainer, timeline: Timeline) -> Iterator[None]:
    """It knows only what any `Update` does, and so divides a task's own too.

    A forward pass starts when a batch is moved to the device or the model is called, and ends at
    autograd. What is left of the update is the optimizer's.
    """
    group, checkpointer, thread = trainer.group, trainer.checkpointer, threading.get_ident()
    waiting = group.waiting

    @contextmanager
    def starting(phase: Phase) -> Iterator[None]:
        timeline.switch(phase)
        yield

    @contextmanager
    def backward() -> Iterator[None]:
        if threading.get_ident() != thread:  # a loader's, or one within this backward pass
            yield
            return
        with timeline.block("backward"):
            yield
        timeline.switch()

    autograd = [_within(backward, each) for each in (torch.autograd.backward, torch.autograd.grad)]
    if "torch._dynamo" in sys.modules:  # a compiled model that calls them would compile the marks
        autograd = [torch.compiler.disable(each) for each in autograd]

    @contextmanager
    def update() -> Iterator[None]:
        """Only for so long, since a forked loader would inherit a wrapped autograd."""
        with (
            timeline.block("optimizer"),
            _replaced(torch.autograd, "backward", autograd[0]),
            _replaced(torch.autograd, "grad", autograd[1]),
        ):
            yield

    @contextmanager
    def communicating() -> Iterator[None]:
        with timeline.block("communication"), waiting():
            yield

    def called(*_: object) -> None:
        if not torch.compiler.is_compiling():
            timeline.switch("forward")

    blocks: list[tuple[object, str, Phase]] = [
        (trainer.metrics, "timed_next", "data"),
        (trainer.task, "loss", "forward"),  # which may use autograd and go on
        (trainer, "_after_step", "optimizer"),
        (checkpointer, "save", "saving"),
        (trainer.evaluator, "validate", "validation"),
    ]
    blocks += [(*each, "communication") for each in checkpointer.strategy.exchanges()]
    with ExitStack() as stack:
        for owner, name, phase in blocks:
            stack.enter_context(_wrapped(owner, name, partial(timeline.block, phase)))
        stack.enter_context(_wrapped(trainer, "_apply", update))
        stack.enter_context(_wrapped(group, "to_device", partial(starting, "forward")))
        if not isinstance(trainer.update, GradientStep):
            stack.enter_context(checkpointer.model.register_forward_pre_hook(called))
        if group.distributed:
            # DDP begins a wait at its last bucket. The earlier ones overlap the backward pass.
            stack.enter_context(_wrapped(group, "begin_wait", partial(starting, "communication")))
            stack.enter_context(_replaced(group, "waiting", communicating))
        yield
