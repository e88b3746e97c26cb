"""The default training step: gradient accumulation, clipping and the optimizers' step."""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.engine.buffer_sync import BufferSync, describe
from raytrain.engine.buffers import BufferSnapshot
from raytrain.engine.gather import Gatherer, RowsNeeded
from raytrain.engine.group import Group
from raytrain.engine.loading import autocast, to_host
from raytrain.engine.losses import NamedSums, checked_loss
from raytrain.engine.optim.optimizer import Optimizers, optimizers_for
from raytrain.engine.plan import Plan
from raytrain.engine.randomness import Randomness
from raytrain.engine.strategy import strategy_for
from raytrain.engine.strategy.base import Strategy
from raytrain.engine.strategy.ddp import sparse_parameters
from raytrain.engine.strategy.lockstep import UNEVEN
from raytrain.engine.update import DivergedError, Outcome, Update
from raytrain.errors import UsageError
from raytrain.task import AnyTask, Dataset, Loss

OWN_COLUMNS = 4
"""Of a rank's row of sums: the loss, its items, whether a buffer has newly changed, its trace."""


class Pass(NamedTuple):
    """One forward and backward pass of this rank."""

    batch: Any
    dropout_seed: int
    share: float
    """Of the global batch's examples. 0 marks a dummy pass, of a rank that lacks a micro-batch."""
    keys: Tensor | None = None
    """The examples' seeds, for the layers of `raytrain.nn`."""


class Work(NamedTuple):
    passes: list[Pass]
    examples: int
    """In the global batch."""


class _Objective(nn.Module):
    """Puts the task's loss behind `forward`, where a strategy's wrapper needs it."""

    def __init__(self, task: AnyTask, model: nn.Module, gatherer: Gatherer) -> None:
        super().__init__()
        self.task, self.model, self.gatherer = task, model, gatherer
        self.metrics: Mapping[str, Loss] = {}
        """Of the last pass."""

    def forward(self, batch: Any) -> tuple[Tensor, Tensor | int, list[Tensor]] | None:
        """What was gathered is returned too, or DDP would take its parameters for unused."""
        self.task.gatherer = self.gatherer
        try:
            total, items = checked_loss(result := self.task.loss(self.model, batch))
        except RowsNeeded:  # which must not pass through a wrapper, and leave it halfway
            return None
        finally:
            self.task.gatherer = None
        self.metrics = getattr(result, "metrics", {})
        return total, items, self.gatherer.own


class GradientStep(Update[Work]):
    """The same update on any number of workers. On a GPU, the host waits once in it."""

    def __init__(
        self, task: AnyTask, model: nn.Module, group: Group, strategy: Strategy | None = None
    ) -> None:
        """`strategy` is the one that has built the model."""
        self.task, self.model, self.group = task, model, group
        self.train = task.config.train
        self.randomness = Randomness(model, group, self.train.dropout_seed == "example")
        self.strategy = strategy or strategy_for(task, group)
        self.gatherer = Gatherer(group, self.train.micro_batches or 1)
        self._unwrapped = _Objective(task, model, self.gatherer)
        self.objective = self.strategy.wrap(self._unwrapped)
        self.named_sums = NamedSums(group)
        # The loss is a sum, so the usual first scale of 65,536 would overflow for many steps.
        self.scaler = torch.amp.GradScaler(
            group.device.type, init_scale=256, enabled=self.train.precision == "fp16"
        )
        self.buffer_sync = BufferSync(model, group)
        self._sparse = sparse_parameters(model)
        self._warned_of_overflow = False

    @cached_property
    def optimizers(self) -> Optimizers:
        """Made at their first use, when the model is wrapped and has its weights."""
        optimizers = optimizers_for(self.task, self.model)
        self.strategy.check_optimizers(optimizers.members)
        return optimizers

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [each for each in self.optimizers.parameters() if each.requires_grad]

    @property
    def optimiser(self) -> torch.optim.Optimizer:
        """The only optimizer of stored task code, which may also replace it."""
        return self.optimizers.members[0]

    @optimiser.setter
    def optimiser(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers = Optimizers(self.model, [optimizer])

    def load(self, data: Dataset, plan: Plan, step: int) -> Work:
        micro_batches = plan.micro_batches(step)
        examples = sum(len(each.indices) for each in micro_batches)
        own = self.group.shard(micro_batches)
        least = -(-len(micro_batches) // self.group.data_size) if self.strategy.layout else 1
        passes = [
            Pass(
                data.batch(each.indices, each.seeds),
                each.dropout_seed,
                len(each.indices) / examples if index < len(own) else 0.0,
                self.randomness.keys(data, each.indices, each.seeds),
            )
            for index, each in enumerate([*own, *micro_batches[:1] * (least - len(own))])
        ]
        return Work(passes, examples)

    def backward(self, work: Work) -> Tensor:
        """Make a step's passes, and leave the summed gradients. Returns what `_accumulate` does."""
        self.buffer_sync.begin()
        self.gatherer.begin(work.examples)
        self.optimizers.zero_grad()
        with self.strategy.passes():
            with suppress(RowsNeeded), self.randomness:
                return self._accumulate(work.passes)
            self._undo_buffers()
            with self.randomness:
                self.gatherer.rehearse(partial(self._rehearsal, work.passes))
                return self._accumulate(work.passes)

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float] = ()) -> Outcome:
        rows = self.backward(work)
        disagreements = self.buffer_sync.finish()
        levels = self._finish_gradients(rows[:, 1].sum())
        norm = levels["grad_norm"]
        figures = torch.stack([*levels.values(), *disagreements]).double()
        arrival = to_host([torch.cat([rows.flatten(), figures])])
        # A GPU decides by itself whether to skip, and so has work while the host reads on.
        if queued := norm.is_cuda and self.optimizers.can_skip_on_device:
            self.optimizers.skip_unless(norm.isfinite() & rows[:, 0].sum().isfinite())
            self._descend(rate, norm)
        with self.group.waiting():  # the step's one wait for the device, and so for NCCL
            flat = arrival()[0].tolist()
        table, rest = flat[: rows.numel()], flat[rows.numel() :]
        width = rows.shape[1]
        total, items, changed, _, *named = (sum(table[column::width]) for column in range(width))
        if len(set(table[3::width])) > 1:
            raise UsageError(f"In step {step:,} the workers called other blocks. {UNEVEN}")
        found = self.buffer_sync.learn(bool(changed), rest[len(levels) :])
        note, warning = describe(found) if found and self.train.micro_batches != 1 else (None, None)
        read = dict(zip(levels, rest, strict=False))
        means, levels_read = self.named_sums.finish(named), read | self.optimizers.curves(rate)
        outcome = Outcome(work.examples, total, items, (), levels_read, means, warning, note)
        if not math.isfinite(total):
            raise DivergedError("loss", step)
        overflowed = not math.isfinite(read["grad_norm"])
        if overflowed and (not self.scaler.is_enabled() or self.scaler.get_scale() < 2**-16):
            raise DivergedError("gradient", step)
        if not (overflowed or queued):
            self._descend(rate, norm)
        self.optimizers.schedulers.after_step(step)
        return self._rescale(step, outcome, overflowed) if self.scaler.is_enabled() else outcome

    def _rescale(self, step: int, outcome: Outcome, overflowed: bool) -> Outcome:
        """After an overflow in fp16, there was no update, and the loss scale falls."""
        if overflowed:  # perhaps only in another rank's shard
            for found in self.scaler._found_inf_per_device(self.optimizers).values():  # type: ignore[arg-type]
                found.fill_(1)
        self.scaler.update()
        told = [outcome.warning]
        if overflowed and not self._warned_of_overflow:
            self._warned_of_overflow = True
            told.append(
                f"Step {step:,} made no update: its gradient overflowed in fp16, so the loss scale "
                "falls. The curve train/skipped has the share of such steps. bf16 has none."
            )
        return replace(
            outcome,
            levels={name: value for name, value in outcome.levels.items() if math.isfinite(value)},
            means={**outcome.means, "skipped": (float(overflowed), 1.0)},
            warning=" ".join(filter(None, told)) or None,
        )

    def _forward(self, index: int, each: Pass) -> tuple[Tensor, Tensor | int, Tensor]:
        """Return a pass's total and items, and what to backpropagate."""
        group, precision = self.group, self.train.precision
        self.randomness.begin_pass(each.dropout_seed, each.keys)
        self.gatherer.begin_pass(index)
        with autocast(group.device, precision):
            if (result := self.objective(group.to_device(each.batch, precision))) is None:
                raise RowsNeeded
        total, items, _ = result
        return total, items, self.scaler.scale(total if each.share else total * 0)

    def _undo_buffers(self) -> None:
        self.buffer_sync.notice(False)
        self.buffer_sync.collect(0.0)

    def _rehearsal(self, passes: list[Pass]) -> Iterator[Tensor]:
        """Make forward passes that leave no trace, for `Task.gather`."""
        snapshot = BufferSnapshot(self.model, self.changing_buffers())
        for index, each in enumerate(passes):
            with self.strategy.no_sync(self.objective):
                yield self._forward(index, each)[2]
            self._undo_buffers()
        snapshot.restore()

    def _accumulate(self, passes: list[Pass]) -> Tensor:
        """Sum the gradients over all micro-batches of all ranks.

        Returns a row for each rank: its `OWN_COLUMNS`, and then those of the `NamedSums`.
        """
        group, width = self.group, OWN_COLUMNS + self.named_sums.width
        rows = torch.zeros(group.size, width, dtype=torch.float64, device=group.device)
        for index, each in enumerate(passes):
            last = index == len(passes) - 1
            with nullcontext() if last else self.strategy.no_sync(self.objective):
                total, items, loss = self._forward(index, each)
                if each.share:
                    rows[group.rank, 0] += total.detach()
                    rows[group.rank, 1] += items
                    if metrics := self._unwrapped.metrics:
                        self.named_sums.add(rows[group.rank, OWN_COLUMNS:], metrics)
                if (changed := self.buffer_sync.notice(last)) is not False:
                    rows[group.rank, 2] += changed
                if last and (trace := self.strategy.trace()):
                    rows[group.rank, 3] += trace
                if last:
                    wait = group.start_sum(rows)  # overlaps the backward pass
                self.gatherer.backward(loss)
            self.buffer_sync.collect(each.share)
        with group.waiting():
            wait()
        return rows

    def _finish_gradients(self, items: Tensor) -> dict[str, Tensor]:
        """Divide by the global count and add the penalty. Returns the norm and any penalty."""
        for each in self.parameters:
            sparse = each in self._sparse
            if each.grad is None:  # unused in this batch, which must not depend on how it is cut
                each.grad = _no_rows(each) if sparse else torch.zeros_like(each)
            if sparse:
                each.grad = self.strategy.reduce_sparse(each.grad)
        self.scaler.unscale_(self.optimizers)  # type: ignore[arg-type]
        gradients = list(map(_gradient_values, self.parameters))
        torch._foreach_div_(gradients, torch.where(items > 0, items, 1).to(gradients[0].dtype))
        found = self.strategy.penalty(partial(self.task.penalty, self.model), self.parameters)
        if found is None:
            return {"grad_norm": self.strategy.grad_norm(gradients)}
        self._add_gradients(found[1])
        norm = self.strategy.grad_norm(list(map(_gradient_values, self.parameters)))
        return {"grad_norm": norm, "penalty": found[0]}

    def _add_gradients(self, extra: Sequence[Tensor | None]) -> None:
        pairs = zip(self.parameters, extra, strict=True)
        added: dict[Any, Tensor] = {each: more for each, more in pairs if more is not None}
        for each, more in added.items():
            if each.grad.is_sparse and not more.is_sparse:
                each.grad = each.grad.to_dense()
        if added:
            torch._foreach_add_([each.grad for each in added], list(added.values()))

    def _descend(self, rate: float, norm: Tensor) -> None:
        if self.train.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.train.clip_norm, norm, True)
        self.optimizers.step(rate)

    def validated(self, monitored: float) -> None:
        self.optimizers.schedulers.after_validation(monitored)

    def micro_batch_note(self) -> str | None:
        return self.randomness.note(self.train)

    def micro_batch_dependence(self) -> list[str]:
        changed = [f"changes a buffer ({name})" for name in self.buffer_sync.uneven()[:1]]
        return self.randomness.causes() + changed

    def release(self) -> None:
        """Drop DDP, before the process group goes.

        Were DDP the group's last owner, it would wait for gloo's threads while holding the GIL
        that they need: https://github.com/pytorch/pytorch/issues/56297
        """
        del self.objective
        gc.unfreeze()
        gc.collect()

    def changing_buffers(self) -> Sequence[str]:
        return self.buffer_sync.changing()

    def state_bytes(self) -> int:
        return self.optimizers.state_bytes()

    def state_dict(self) -> dict[str, Any]:
        own = {"scaler": self.scaler.state_dict(), "buffers": self.buffer_sync.state_dict()}
        return self.optimizers.state_dict() | own

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.optimizers.load_state_dict(stored)
        self.scaler.load_state_dict(stored["scaler"])
        self.buffer_sync.load_state_dict(
            stored.get("buffers", {"probed": False, "kinds": {}, "values": {}})
        )


def _no_rows(table: Tensor) -> Tensor:
    """Return the sparse gradient of a table that nothing was looked up in."""
    indices, values = table.new_empty(1, 0, dtype=torch.int64), table.new_empty(0, table.shape[1])
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def _gradient_values(parameter: Any) -> Tensor:
    """Return a dense tensor that shares the gradient's memory. A sparse one is coalesced first."""
    gradient: Tensor = parameter.grad
    if not gradient.is_sparse:
        return gradient
    parameter.grad = gradient = gradient.coalesce()
    return gradient.values()
