"""Dividing a rank's time among the phases of its steps, without waiting for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias, get_args

import torch

Phase: TypeAlias = Literal[
    "data", "forward", "backward", "communication", "optimizer", "saving", "validation", "other"
]
PHASES: tuple[Phase, ...] = get_args(Phase)
Seconds: TypeAlias = dict[Phase, float]
UNDIVIDED: tuple[Phase, ...] = ("data", "saving", "validation")
"""Their own passes and collectives count as part of them."""


class Mark(NamedTuple):
    """The start of a phase."""

    phase: Phase
    host_ns: int
    event: torch.cuda.Event | None


class Span(NamedTuple):
    """In nanoseconds since the epoch, on the host."""

    name: str
    start: int
    end: int


class Timeline:
    """Each moment belongs to one phase, so a step's phases add up to its time.

    A GPU runs behind its process, so there a phase starts when the compute stream reaches an event.
    Kernels thus count for the phase that queued them, and a wait for data or for NCCL counts only
    for as long as that stream has nothing else to do.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._to_epoch = time.time_ns() - time.perf_counter_ns()
        self._block: Phase = "other"
        self._steps: dict[int, list[Mark]] = {}
        self.begin_step()

    def _mark(self, phase: Phase) -> None:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else None
        if event is not None:
            event.record()
        self._marks.append(Mark(phase, time.perf_counter_ns(), event))

    def begin_step(self) -> None:
        self._marks: list[Mark] = []
        self._mark("other")

    def end_step(self, step: int) -> None:
        """Until the next `begin_step`, time counts for no step."""
        self._mark("other")
        self._steps[step] = self._marks
        self._marks = self._marks[-1:]

    def switch(self, phase: Phase | None = None) -> None:
        """Be in this phase until the current block ends. None returns to the block's own."""
        phase = phase or self._block
        if self._block not in UNDIVIDED and phase != self._marks[-1].phase:
            self._mark(phase)

    @contextmanager
    def block(self, phase: Phase) -> Iterator[None]:
        """An error leaves no last mark, since it may have come from a broken GPU."""
        outer, before = self._block, self._marks[-1].phase
        self.switch(phase)
        self._block = outer if outer in UNDIVIDED else phase
        try:
            yield
        finally:
            self._block = outer
        self.switch(before)

    def seconds(self, step: int) -> Seconds:
        """This waits for the step to end on the device."""
        marks, spent = self._steps[step], dict.fromkeys(PHASES, 0.0)
        if marks[-1].event is not None:
            marks[-1].event.synchronize()
        for start, end in pairwise(marks):
            if start.event is not None and end.event is not None:
                spent[start.phase] += start.event.elapsed_time(end.event) / 1e3
            else:
                spent[start.phase] += (end.host_ns - start.host_ns) / 1e9
        return spent

    def spans(self, step: int) -> list[Span]:
        """Return the step, and then its phases."""
        marks, shift = self._steps[step], self._to_epoch
        phases = [Span(a.phase, a.host_ns + shift, b.host_ns + shift) for a, b in pairwise(marks)]
        return [Span(f"step {step}", phases[0].start, phases[-1].end), *phases]
