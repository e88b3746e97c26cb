"""Synchronizing buffers that change in training, such as BatchNorm's, across ranks."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.engine.buffers import Buffer, WriteDetector, buffers_of, is_norm
from raytrain.engine.group import Group

KINDS = AVERAGED, COUNTER, ONCE, QUEUE, RESIZED, CACHE = (
    "averaged", "counter", "once", "queue", "resized", "cache"
)  # fmt: skip
"""Of what changes. Where ranks see different kinds, the later one holds."""
QUEUE_NAME = re.compile(r"queue|bank|fifo", re.IGNORECASE)


class _FlatBuffers:
    """Buffers as one tensor. Each micro-batch begins with their values at the step's start."""

    dtype = torch.float64

    def __init__(self, buffers: Sequence[Buffer], group: Group) -> None:
        self.buffers, self.group = buffers, group
        self.sizes = [each.shape.numel() for each in buffers]

    def _flat(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat([value.detach().flatten().to(self.dtype) for value in values])

    def _read(self) -> Tensor:
        parts = zip(self.buffers, self.start.split(self.sizes), strict=True)
        return self._flat([each.now if each.fits() else start for each, start in parts])

    def _write(self, flat: Tensor) -> None:
        for each, part in zip(self.buffers, flat.split(self.sizes), strict=True):
            if each.fits():
                rounded = part.is_floating_point() and not each.now.is_floating_point()
                each.put((part.round() if rounded else part).view(each.shape))

    def begin(self, values: Sequence[Tensor] = ()) -> None:
        self.start: Tensor = self._flat(values or [each.now for each in self.buffers])


class _Averaged(_FlatBuffers):
    """Each value becomes the weighted mean over the micro-batches that changed it."""

    def begin(self, values: Sequence[Tensor] = ()) -> None:
        super().begin(values)
        self.sums = self.start.new_zeros(2, len(self.start))

    def collect(self, share: float) -> None:
        if share:
            changed = (now := self._read()) != self.start
            self.sums.add_(torch.stack([now.where(changed, 0), changed.double()]), alpha=share)
        self._write(self.start)

    def finish(self) -> None:
        with self.group.waiting():
            self.group.start_sum(self.sums)()
        total, shares = self.sums
        self._write((total / shares).where(shares > 0, self.start))


class _Counters(_FlatBuffers):
    """Whole numbers, which all micro-batches should change alike. All ranks take rank 0's."""

    dtype = torch.int64

    def begin(self, values: Sequence[Tensor] = ()) -> None:
        super().begin(values)
        self.last: Tensor | None = None
        self.disagreed = torch.zeros_like(self.start)

    def collect(self, share: float) -> None:
        now = self._read()
        self.disagreed += 0 if self.last is None else now != self.last
        self.last = now
        self._write(self.start)

    def finish(self) -> list[Tensor]:
        """Return, for each buffer, whether micro-batches have differed."""
        own = torch.stack([self.start if self.last is None else self.last, self.disagreed])
        ends, disagreed = self.group.interleave(own[None], self.group.size).unbind(1)
        self._write(ends[0])
        differing = ((ends != ends[0]) | (disagreed != 0)).any(0)
        return [part.any().to(torch.float64) for part in differing.split(self.sizes)]


class BufferSync:
    """Finds the buffers that a pass changes, and treats each by its kind. All ranks.

    - Floating-point ones, as BatchNorm's, are averaged over the micro-batches.
    - A counter gets the value on which all micro-batches agree.
    - A queue, or anything else that differs, goes through a rank's micro-batches in order. Then all
      ranks take rank 0's, as under plain DDP. That resumes exactly, but follows the worker count.
    - What is filled as one of its module's flags is set cannot be undone, and stays.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group, self.all = group, buffers_of(model)
        self.kinds: dict[str, str] = {}
        """Of the buffers that have changed, other than BatchNorm's."""
        self.probed = False
        self._arrange()

    def _arrange(self) -> None:
        def of(*kinds: str | None) -> list[Buffer]:
            return [b for b in self.all if not is_norm(b) and self.kinds.get(b.name) in kinds]

        norms = [each for each in self.all if is_norm(each) and each.now.numel()]
        self.detector, self.queues, self.resized = WriteDetector(of(None)), of(QUEUE), of(RESIZED)
        self.tracked = of(AVERAGED, COUNTER, QUEUE)
        self.counters = _Counters(of(COUNTER), self.group)
        both = _Averaged([*norms, *of(AVERAGED)], self.group), self.counters
        self.parts = [each for each in both if each.buffers]
        self._found: dict[Buffer, tuple[str, _Averaged | _Counters | None]] = {}

    def begin(self) -> None:
        self._found, self._differs, self._passes = {}, dict[Buffer, Tensor | bool](), 0
        self.detector.begin(first=not self.probed)
        for part in self.parts:
            for each in part.buffers:
                each.mark()
            part.begin()
        self.probed = True

    def _kind(self, buffer: Buffer) -> str:
        named, attributes = QUEUE_NAME.search(buffer.name), self.detector.attributes_changed(buffer)
        if not buffer.fits():  # a table that grows has its length in an attribute
            return RESIZED if named or (buffer.persistent and not attributes) else CACHE
        if named or buffer.now.is_complex():
            return QUEUE
        if any(old is None or isinstance(old, bool) for old in attributes):
            return ONCE
        if buffer.now.is_floating_point():
            return AVERAGED
        beside_queue = any(map(QUEUE_NAME.search, buffer.module._buffers))
        return QUEUE if beside_queue else COUNTER  # a queue's pointer goes with it

    def _part(
        self, buffer: Buffer, kind: str, start: Tensor | None
    ) -> _Averaged | _Counters | None:
        if kind not in (AVERAGED, COUNTER) or start is None:
            return None
        part = (_Averaged if kind == AVERAGED else _Counters)([buffer], self.group)
        part.begin([start])
        if isinstance(part, _Counters) and self._passes:
            part.last = part.start  # as the earlier micro-batches left it
        return part

    def notice(self, last: bool) -> Tensor | bool:
        """After a forward pass: whether a buffer has changed in a new way. It never waits."""
        resized = [each for each in self.tracked if not each.fits()]
        for each in [*resized, *self.detector.suspects()]:
            if each not in self._found or not each.fits():
                kind, start = self._kind(each), None if each in self.detector.late else each.before
                self._found[each] = kind, self._part(each, kind, start)
        changed = self.detector.unseen() if last else False
        for each in self._found:
            old = each.before if each.fits() and each not in self.detector.late else None
            differs = True if old is None else each.now.ne(old).any()
            self._differs[each] = self._differs.get(each, False) | differs
            changed = changed | self._differs[each]
        return changed

    def collect(self, share: float) -> None:
        """After a micro-batch's backward pass: keep its change, and undo it."""
        self._passes += 1
        written = {each for each in self.detector.buffers if each.touched()}
        self.detector.late |= written - self._found.keys()
        for part in (*self.parts, *(part for _, part in self._found.values() if part)):
            part.collect(share)

    def finish(self) -> list[Tensor]:
        """Apply the step's changes. Returns flags, equal on all ranks, for `learn`."""
        flags = [flag for part in self.parts for flag in part.finish() or ()]
        for each in self.queues:
            if self.group.distributed:
                value = each.now.detach().clone() if each.fits() else each.now.new_zeros(each.shape)
                self.group.broadcast_tensors([value])
                if each.fits():
                    each.put(value)
        for each in self.resized:
            self._take_rank_0s(each)
        return flags

    def _take_rank_0s(self, buffer: Buffer) -> None:
        if self.group.distributed:
            buffer.replace(self.group.broadcast(buffer.now.detach().cpu()), self.group.device)
        buffer.mark()

    def learn(self, noticed: bool, flags: Sequence[float]) -> dict[str, str]:
        """Once the host has the step's figures: settle what is new, and return those kinds."""
        disagreed = [each for each, flag in zip(self.counters.buffers, flags, strict=True) if flag]
        if not (noticed or disagreed):
            return {}
        before = dict(self.kinds)
        found = {each: found for each, found in self._found.items() if self._differs[each]}
        for each in self.detector.on_gpu():
            if (
                each not in self._found
                and each.before is not None
                and each.now.ne(each.before).any()
            ):
                found[each] = self._kind(each), None
        # With each kind goes whether the micro-batches' changes were not kept separate.
        own = {each.name: (KINDS.index(kind), not part) for each, (kind, part) in found.items()}
        seen = self.group.broadcast(self.group.gather(own))
        for each in self.all:
            if reports := [rank[each.name] for rank in seen if each.name in rank]:
                number, unmerged = max(reports)
                if (kind := KINDS[number]) != ONCE:
                    self.kinds[each.name] = kind
                if not unmerged:
                    part = found[each][1] if each in found else self._part(each, kind, each.now)
                    assert part
                    disagreed += [each] * any(part.finish() or ())
                if kind != CACHE:
                    self._take_rank_0s(each)
                each.before = None
        modules = {each.module for each in disagreed}
        for each in self.all:
            if self.kinds.get(each.name) == COUNTER and each.module in modules:
                self.kinds[each.name] = QUEUE
        self._arrange()
        return {name: kind for name, kind in self.kinds.items() if before.get(name) != kind}

    def uneven(self) -> list[str]:
        """Name the buffers whose values follow the number of micro-batches."""
        return [name for name, kind in self.kinds.items() if kind in (AVERAGED, QUEUE, RESIZED)]

    def changing(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind != CACHE]

    def state_dict(self) -> dict[str, Any]:
        """The values are those that the model's own `state_dict` leaves out."""
        changing = (each for each in self.all if each.name in self.changing())
        values = {each.name: each.now for each in changing if not each.persistent}
        kinds = {each.name: self.kinds[each.name] for each in self.all if each.name in self.kinds}
        return {"probed": self.probed, "kinds": kinds, "values": values}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.probed, self.kinds = stored["probed"], dict(stored["kinds"])
        for each in self.all:
            if each.name in stored["values"]:
                each.replace(stored["values"][each.name], self.group.device)
            each.before = None
            each.mark()
        self._arrange()


def describe(kinds: dict[str, str]) -> tuple[str | None, str | None]:
    """Return a note and a warning about buffers that were found to change."""
    averaged, others = (
        ", ".join(name for name, kind in kinds.items() if kind in wanted)
        for wanted in ((AVERAGED,), (QUEUE, RESIZED))
    )
    note = (
        f"These buffers change in training, and are averaged over the micro-batches: {averaged}. "
        "One with `queue` or `bank` in its name would not be."
    )
    warning = (
        f"These buffers differ between micro-batches, and cannot be averaged: {others}. After each "
        "step, all workers take rank 0's. A resume is exact, but the worker count changes the run."
    )
    return note if averaged else None, warning if others else None
