"""Attaching a timeline to a trainer from outside, so that the loop has no marks of its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch

from raytrain.engine.profiling.timeline import Phase, Timeline
from raytrain.engine.step import GradientStep
from raytrain.engine.trainer import Trainer


@contextmanager
def _wrapped(
    owner: Any, name: str, around: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Put each call of an object's, a class's or a module's function within `around()`."""
    function, own = getattr(owner, name), name in vars(owner)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with around():
            return function(*arguments, **options)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, function) if own else delattr(owner, name)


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

    @contextmanager
    def update() -> Iterator[None]:
        """Only for so long, since a forked loader would inherit a wrapped autograd."""
        with (
            timeline.block("optimizer"),
            _wrapped(torch.autograd, "backward", backward),
            _wrapped(torch.autograd, "grad", backward),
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
            vars(group)["waiting"] = communicating
            stack.callback(vars(group).pop, "waiting")
        yield
