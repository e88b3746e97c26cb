"""`Task.gather`: the whole batch's rows, with gradients, over ranks and micro-batches.

A pass gets the rows as a leaf. The losses' gradients for that leaf are summed over all
micro-batches, and each then backpropagates its own rows of the sum. Where a rank has several
micro-batches, two earlier passes find the rows and that sum, so only one micro-batch's activations
are ever in memory. That follows GradCache (Gao, Zhang, Han and Callan, 2021).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from raytrain.engine.group import Group
from raytrain.engine.plan import micro_batch_edges
from raytrain.errors import UsageError

ALIKE = (
    "Every micro-batch must call self.gather equally often, with tensors that differ only in "
    "their first dimension. Pad them to a fixed length, or pool them."
)


class RowsNeeded(BaseException):
    """Ends a pass that asks for rows which other passes of this rank have yet to make."""


class Gatherer:
    """All ranks call every method together."""

    def __init__(self, group: Group, micro_batches: int) -> None:
        self.group, self.micro_batches = group, micro_batches
        self._compared = 0
        self.begin(0)

    def begin(self, examples: int) -> None:
        """Start a step, and let go of the last one's tensors."""
        self._examples, self._count = examples, min(self.micro_batches, examples)
        self._phase: Literal["alone", "collecting", "known"] = "alone"
        self._wholes: list[Tensor] = []
        self._gradients: dict[int, Tensor] = {}
        self.begin_pass(0)

    def begin_pass(self, index: int) -> None:
        self._index, self._calls = index, 0
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        """By call, of those with a gradient: this pass's rows, and the leaf that it got."""

    @property
    def own(self) -> list[Tensor]:
        return [rows for rows, _ in self._made.values()]

    @property
    def _idle(self) -> bool:
        """Whether this is a dummy pass."""
        return self._index >= len(self.group.shard(range(self._count)))

    def position(self) -> tuple[int, list[int]]:
        """Return the number of this pass's micro-batch, and where the batch is cut."""
        number = 0 if self._idle else self.group.shard(range(self._count))[self._index]
        return number, micro_batch_edges(self._examples, self.micro_batches)

    def _span(self, rows: Tensor) -> tuple[slice, int]:
        """Return the place of this pass's rows, and how many the whole batch has."""
        number, edges = self.position()
        start, end = edges[number : number + 2]
        each, rest = divmod(len(rows) if rows.ndim else 0, end - start)
        if rest or not each:
            raise UsageError(
                f"self.gather takes a tensor with a row for each example, and got the shape "
                f"{list(rows.shape)} for {end - start} examples."
            )
        return slice(start * each, end * each), self._examples * each

    def __call__(self, rows: Tensor) -> Tensor:
        if self._count <= 1:
            return rows
        if self._phase == "alone" and self._count > self.group.data_size:
            if self._index:
                raise UsageError(ALIKE)
            raise RowsNeeded
        call, self._calls = self._calls, self._calls + 1
        if self._phase != "known":
            self._place(call, rows)
        if self._phase == "collecting":
            return rows
        if self._phase == "alone":
            self._exchange(call)
        if call >= len(self._wholes):
            raise UsageError(ALIKE)
        leaf = self._wholes[call].detach().requires_grad_(rows.requires_grad)
        if rows.requires_grad:
            self._made[call] = rows, leaf
        return leaf.clone()

    def _place(self, call: int, rows: Tensor) -> None:
        span, total = self._span(rows)
        if not self._index:
            self._wholes.append(rows.new_zeros(total, *rows.shape[1:]))
        if call >= len(self._wholes) or self._wholes[call][span].shape != rows.shape:
            raise UsageError(ALIKE)
        if not self._idle:
            self._wholes[call][span] = rows.detach()

    def _exchange(self, call: int) -> None:
        """Each rank has zeros for the others' rows, so a sum is exact, however ragged they are."""
        whole = self._wholes[call]
        if call >= self._compared:  # once: unequal sizes would abort the process in a collective
            self._compared += 1
            if len(set(self.group.broadcast(self.group.gather(whole.shape)))) > 1:
                raise UsageError(ALIKE)
        self._sum(whole.view(torch.uint8) if whole.dtype == torch.bool else whole)

    def _sum(self, tensor: Tensor) -> None:
        with self.group.waiting():
            self.group.start_sum(tensor)()

    def rehearse(self, losses: Callable[[], Iterator[Tensor]]) -> None:
        """After `RowsNeeded`. `losses` makes all this rank's passes, and yields each one's loss."""
        self._phase = "collecting"
        with torch.no_grad():
            calls = {self._calls for _ in losses()}
        if len(calls) > 1:
            raise UsageError(ALIKE)
        for call in range(len(self._wholes)):
            self._exchange(call)
        self._phase = "known"
        for loss in losses():
            leaves = [leaf for _, leaf in self._made.values()]
            if not self._index and any(_depends(rows, leaves) for rows in self.own):
                raise UsageError(
                    "What self.gather is given depends on an earlier self.gather. That works only "
                    "with one micro-batch for each worker: lower train.micro_batches."
                )
            for call, gradient in zip(self._made, _gradients([loss], [None], leaves), strict=True):
                self._gradients[call] = gradient + self._gradients.get(call, 0)
        for gradient in self._gradients.values():
            self._sum(gradient)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate a pass's loss, and all losses' gradients for the rows that it has made."""
        outputs, gradients = [loss], list[Tensor | None]([None])
        for call, (rows, leaf) in reversed(self._made.items()):
            if self._phase == "alone":
                [self._gradients[call]] = _gradients(outputs, gradients, [leaf])
                self._sum(self._gradients[call])
            own = self._gradients[call][self._span(rows)[0]].to(rows.dtype)
            outputs.append(rows)
            gradients.append(torch.zeros_like(own) if self._idle else own)
        torch.autograd.backward(outputs, gradients)
        self._made = {}


def _gradients(
    outputs: Sequence[Tensor], given: Sequence[Tensor | None], leaves: Sequence[Tensor]
) -> list[Tensor]:
    """Return the gradients of the leaves alone, in at least float32. The graph is kept."""
    if not leaves:
        return []
    found = torch.autograd.grad(outputs, leaves, given, retain_graph=True, materialize_grads=True)
    wide = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in found)
    return [each.clone(memory_format=torch.contiguous_format) for each in wide]


def _depends(rows: Tensor, leaves: Sequence[Tensor]) -> bool:
    found = torch.autograd.grad(rows.sum(), leaves, retain_graph=True, allow_unused=True)
    return any(each is not None for each in found)
