"""Detecting a straggler: a rank that keeps the others waiting, by its data or its compute."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

WINDOW_S, WINDOW_STEPS = 5.0, 5
SHARE = 0.3
"""Of the slowest rank's time, what the others must spend waiting, in two windows in a row."""


class Stopwatch:
    """Sums the time of a rank's own work in its steps, without its waits for the others."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None
        self._timing = False
        self._events: list[torch.cuda.Event] = []

    def _mark(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    def pause(self) -> None:
        if len(self._events) == 1:
            self._mark()
        if self._since is not None:
            self.seconds += time.perf_counter() - self._since
        self._since = None

    def resume(self) -> None:
        if self._timing and self._since is None:
            self._since = time.perf_counter()

    @contextmanager
    def step(self, device: torch.device) -> Iterator[None]:
        """A GPU runs behind its process, so there the work up to the first wait is timed on it."""
        self._timing = device.type != "cuda"
        self.resume() if self._timing else self._mark()
        yield
        self.pause()
        events, self._events, self._timing = self._events, [], False
        if events and events[1].query():
            self.seconds += events[0].elapsed_time(events[1]) / 1000


class Spent(NamedTuple):
    """One rank's seconds so far."""

    data: float
    compute: float


def slowest(spent: Sequence[Spent]) -> tuple[int, str, Spent, Spent]:
    """Return that of several ranks, what sets it apart, its time and the others' median."""
    others = list(spent)
    own = others.pop(rank := max(range(len(spent)), key=lambda rank: sum(spent[rank])))
    usual = Spent(*map(statistics.median, zip(*others, strict=True)))
    cause = "data" if own.data - usual.data > own.compute - usual.compute else "compute"
    return rank, cause, own, usual


class Stragglers:
    """Rank 0's judgement of what all ranks report."""

    def __init__(self, nodes: Sequence[str], micro_batches: int) -> None:
        self.nodes, self.micro_batches = nodes, micro_batches
        self._start: tuple[int, float, Sequence[Spent]] | None = None
        self._suspect: tuple[int, str] | None = None
        self._named: set[tuple[int, str]] = set()

    def observe(self, step: int, spent: Sequence[Spent], now: float) -> str | None:
        """Return a warning, once for each rank and cause."""
        first, since, before = self._start = self._start or (step, now, spent)
        if len(spent) < 2 or step - first < WINDOW_STEPS or now - since < WINDOW_S:
            return None
        self._start = step, now, spent
        steps = step - first
        each = [
            Spent((new.data - old.data) / steps, (new.compute - old.compute) / steps)
            for old, new in zip(before, spent, strict=True)
        ]
        rank, cause, own, usual = slowest(each)
        slow = sum(own) - sum(usual) > SHARE * sum(own)
        earlier, self._suspect = self._suspect, (rank, cause) if slow else None
        if not slow or earlier != self._suspect or earlier in self._named:
            return None
        self._named.add((rank, cause))
        return self._warning(rank, cause, own, usual)

    def _warning(self, rank: int, cause: str, own: Spent, usual: Spent) -> str:
        share = 1 - sum(usual) / sum(own)
        what, mine, theirs = "computes", own.compute, usual.compute
        remedy = "Look for other work on that machine, or a slower processor."
        if cause == "data":
            what, mine, theirs = "waits for its batches", own.data, usual.data
            remedy = "Look at that machine's disk, and for other work on its cores."
        elif rank < self.micro_batches % len(self.nodes):
            remedy = f"It gets more of a batch's {self.micro_batches} micro-batches."
        return (
            f"Rank {rank} on {self.nodes[rank]} keeps the others waiting for {share:.0%} of a "
            f"step. The cause is {cause}: it {what} for {mine * 1000:,.0f} ms a step, and they "
            f"for {theirs * 1000:,.0f} ms. {remedy}"
        )
