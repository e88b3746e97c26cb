"""One optimiser step, the same on any number of workers."""

import gc
import inspect
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.engine.buffer_sync import BufferSync, describe
from raytrain.engine.group import Group
from raytrain.engine.loading import autocast, to_device, to_host
from raytrain.engine.optim.optimizer import (
    BY_NAME,
    build_optimizer,
    named,
    state_bytes,
    trained_names,
)
from raytrain.engine.plan import Plan
from raytrain.engine.update import DivergedError, Outcome, Update
from raytrain.task import AnyTask, Dataset


class Pass(NamedTuple):
    """One forward and backward pass of this rank."""

    batch: Any
    dropout_seed: int
    share: float
    """Of the global batch's examples. 0 marks the dummy pass of a rank without a slice."""


class Work(NamedTuple):
    passes: list[Pass]
    examples: int
    """In the global batch."""


class _Objective(nn.Module):
    """Puts the task's loss behind `forward`, where DDP needs it."""

    def __init__(self, task: AnyTask, model: nn.Module) -> None:
        super().__init__()
        self.task = task
        self.model = model

    def forward(self, batch: Any) -> tuple[Tensor, Tensor | int]:
        total, items = self.task.loss(self.model, batch)
        return total, items


def _sum_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # DDP would average over ranks; the step divides by the count instead.
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    if bucket.is_last():
        group.begin_wait()
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed


def _without_buffer_sync() -> dict[str, Any]:
    """torch 2.13 renamed the option, and warns of the old name."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


class GradientStep(Update[Work]):
    def __init__(self, task: AnyTask, model: nn.Module, group: Group) -> None:
        self.task = task
        self.model = model
        self.group = group
        self.train = task.config.train
        self.optimizer = build_optimizer(model, task.config.optim)
        self.parameters = [p for each in self.optimizer.param_groups for p in each["params"]]
        # The loss is a sum, so the usual first scale of 65,536 would overflow for many steps.
        self.scaler = torch.amp.GradScaler(
            group.device.type, init_scale=256, enabled=self.train.precision == "fp16"
        )
        self.statistics = BufferSync(model, group)
        self.objective: nn.Module = _Objective(task, model)
        self._skipped = False
        if group.distributed:
            # A 1 x 1 convolution's gradient has other strides than its weight, on axes of size 1.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # find_unused_parameters also stops DDP from regrouping its buckets after the first
            # pass, which would make a resumed run add in another order than an unbroken one.
            with group.waiting():
                self.objective = DistributedDataParallel(
                    self.objective,
                    find_unused_parameters=True,
                    gradient_as_bucket_view=True,
                    **_without_buffer_sync(),
                )
            self.objective.register_comm_hook(group, _sum_bucket)

    def load(self, data: Dataset, plan: Plan, step: int) -> Work:
        micro_batches = plan.micro_batches(step)
        examples = sum(len(each.indices) for each in micro_batches)
        own = micro_batches[self.group.rank :: self.group.size]
        passes = [
            Pass(
                data.batch(each.indices, each.seeds),
                each.dropout_seed,
                len(each.indices) / examples if own else 0.0,
            )
            for each in own or micro_batches[:1]
        ]
        return Work(passes, examples)

    def apply(self, step: int, work: Work, rate: float, message: Sequence[float]) -> Outcome:
        # One row per rank: loss total, loss items, whether another buffer has changed, message.
        rows = torch.zeros(self.group.size, 3 + len(message), dtype=torch.float64)
        rows[self.group.rank, 3:] = torch.tensor(message, dtype=torch.float64)
        rows = rows.to(self.group.device, non_blocking=True)
        self.statistics.begin()
        self._accumulate(work.passes, rows)
        flags = self.statistics.finish()
        norm, penalty = self._finish_gradients(rows[:, 1].sum())
        extras = [norm] if penalty is None else [norm, penalty]
        figures = to_host([torch.cat([rows.flatten(), torch.stack([*extras, *flags]).double()])])
        # A GPU decides by itself whether to skip, and so has work while the host reads and goes on.
        if queued := norm.is_cuda and hasattr(self.optimizer, "found_inf"):
            sound = norm.isfinite() & rows[:, 0].sum().isfinite()
            vars(self.optimizer)["found_inf"] = sound.logical_not().float()
            self._descend(rate, norm)
        with self.group.waiting():  # the step's one wait for the device, and so for NCCL
            flat = figures()[0].tolist()
        width = rows.shape[1]
        table = [flat[start : start + width] for start in range(0, rows.numel(), width)]
        levels, apart = flat[rows.numel() :][: len(extras)], flat[rows.numel() + len(extras) :]
        found = self.statistics.learn(any(row[2] for row in table), apart)
        note, warning = describe(found) if found and self.train.micro_batches != 1 else (None, None)
        outcome = Outcome(
            examples=work.examples,
            loss_total=sum(row[0] for row in table),
            loss_items=sum(row[1] for row in table),
            messages=[row[3:] for row in table],
            levels=dict(zip(("grad_norm", "penalty"), levels, strict=False)),
            warning=warning,
            note=note,
        )
        if not math.isfinite(outcome.loss_total):
            raise DivergedError("loss", step)
        overflowed = not math.isfinite(outcome.levels["grad_norm"])
        if overflowed and (not self.scaler.is_enabled() or self.scaler.get_scale() < 2**-16):
            raise DivergedError("gradient", step)
        if not (overflowed or queued):
            self._descend(rate, norm)
        return self._rescale(step, outcome, overflowed) if self.scaler.is_enabled() else outcome

    def _rescale(self, step: int, outcome: Outcome, overflowed: bool) -> Outcome:
        """After an overflow in fp16, there was no update, and the loss scale falls."""
        self.scaler.update()
        told = [outcome.warning]
        if overflowed and not self._skipped:
            self._skipped = True
            told.append(
                f"Step {step:,} made no update: its gradient overflowed in fp16, so the loss scale "
                "falls. The curve train/skipped has the share of such steps. bf16 has none."
            )
        return replace(
            outcome,
            levels={name: value for name, value in outcome.levels.items() if math.isfinite(value)},
            means={"skipped": (float(overflowed), 1.0)},
            warning=" ".join(filter(None, told)) or None,
        )

    def _accumulate(self, passes: list[Pass], rows: Tensor) -> None:
        """Sum the gradients and `rows` over all slices of all ranks."""
        device, precision = self.group.device, self.train.precision
        self.optimizer.zero_grad()
        for number, each in enumerate(passes, 1):
            last = number == len(passes)
            self.group.seed(each.dropout_seed)
            with nullcontext() if last else getattr(self.objective, "no_sync", nullcontext)():
                with autocast(device, precision):
                    total, items = self.objective(to_device(each.batch, device, precision))
                if each.share:
                    rows[self.group.rank, 0] += total.detach()
                    rows[self.group.rank, 1] += items
                if (news := self.statistics.notice(last)) is not False:
                    rows[self.group.rank, 2] += news
                if last:
                    wait = self.group.start_sum(rows)  # overlaps the backward pass
                self.scaler.scale(total if each.share else total * 0).backward()
            self.statistics.collect(each.share)
            self.group.heartbeat.moves += 1
        with self.group.waiting():
            wait()

    def _finish_gradients(self, items: Tensor) -> tuple[Tensor, Tensor | None]:
        """Divide by the global count and add the penalty. Returns the norm and the penalty."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:  # unused in this batch, which must not depend on slicing
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.scaler.unscale_(self.optimizer)
        torch._foreach_div_(gradients, torch.where(items > 0, items, 1).to(gradients[0].dtype))
        if (penalty := self.task.penalty(self.model)) is not None:
            extra = torch.autograd.grad(penalty, self.parameters, materialize_grads=True)
            with torch.no_grad():  # in torch 2.8, the zeros for unused parameters require grad
                torch._foreach_add_(gradients, extra)
            penalty = penalty.detach()
        return nn.utils.get_total_norm(gradients, foreach=True), penalty

    def _descend(self, rate: float, norm: Tensor) -> None:
        if self.train.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.train.clip_norm, norm, True)
        for each in self.optimizer.param_groups:
            each["lr"] = each["peak"] * rate
        self.optimizer.step()

    def release(self) -> None:
        """Drop DDP, before the process group goes.

        Were DDP the group's last owner, it would wait for gloo's threads while holding the
        interpreter that they need.
        """
        del self.objective
        gc.unfreeze()
        gc.collect()

    def changing_buffers(self) -> Sequence[str]:
        return self.statistics.changing()

    def state_bytes(self) -> int:
        return state_bytes(self.parameters, self.task.config.optim)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()["state"]
        names = trained_names(self.model, self.task.config.optim)
        return {
            BY_NAME: {names[index]: value for index, value in state.items()},
            "scaler": self.scaler.state_dict(),
            "buffers": self.statistics.state_dict(),
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """A parameter that has no state begins anew, and one that is now frozen loses its own."""
        by_name = named(stored, trained_names(self.model, self.task.config.optim))[BY_NAME]
        places = {parameter: index for index, parameter in enumerate(self.parameters)}
        state = {
            places[parameter]: by_name[name]
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if name in by_name and parameter in places
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.scaler.load_state_dict(stored["scaler"])
        self.statistics.load_state_dict(
            stored.get("buffers", {"probed": False, "kinds": {}, "values": {}})
        )
