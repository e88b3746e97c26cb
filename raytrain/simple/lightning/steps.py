"""Calling a LightningModule's steps: for a loss and its curves, for scores, and for answers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain.engine.loading import map_tensors
from raytrain.engine.losses import described
from raytrain.errors import UsageError
from raytrain.simple.lightning import logs
from raytrain.simple.lightning.hooks import overrides
from raytrain.simple.lightning.trainer import StandIn
from raytrain.simple.means import sums_of

STEPS = {"test": "test_step", "val": "validation_step", "train": "training_step"}
"""A module that lacks one evaluates with the next."""


def step_for(module: Any, stage: str) -> str:
    names = list(STEPS.values())
    return next(each for each in names[names.index(STEPS[stage]) :] if overrides(module, each))


def _same(logged: Any, loss: Tensor) -> bool:
    if isinstance(logged, Tensor):  # without waiting for the device
        return logged.data_ptr() == loss.data_ptr()
    return bool(logged == loss.item())


def _counted(logged: logs.Logged, examples: int, fixed: bool) -> tuple[Any, Any]:
    return logged.value, examples if fixed or logged.count is None else logged.count


def train(trainer: StandIn, batch: Any, examples: int, fixed: Collection[str]) -> dict[str, Any]:
    """Return what `TorchTask.step` does. The `fixed` names have a batch_size that says nothing."""
    result = trainer.call("train", STEPS["train"], batch, trainer.done % trainer.plan.per_epoch)
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(
            f"`training_step` returned {described(loss)} as its loss. Return a mean loss, or a "
            'dict that has "loss". To skip a batch, return the loss times 0.'
        )
    means: dict[str, Any] = {"loss": loss}
    for name, each in logs.renamed(trainer.logged).items():
        curve = "logged_loss" if name == "loss" else name
        if logs.is_metric(each.value):
            if any(getattr(part, "update_called", False) for part in each.value.modules()):
                means[curve] = logs.computed(name, each.value)
            continue
        value, count = _counted(each, examples, name in fixed)
        if is_loss := _same(value, loss):
            means["loss"] = loss, count
        if name != "loss" or not is_loss:
            means[curve] = value, count
    trainer.reset_metrics()
    return means


def _returned_loss(result: Any) -> Any:
    if isinstance(result, Mapping):
        result = next((v for k, v in result.items() if logs.short_name(str(k)) == "loss"), None)
    return result if logs.is_number(result) else None


def evaluate(
    trainer: StandIn, stage: str, batch: Any, rows: range, fixed: Collection[str]
) -> bytes:
    """Return a batch's record, for `logs.scores`. `rows` are its places in the split."""
    settings, method = trainer.task.config.train, step_for(trainer.model, stage)
    index, examples = rows.start // (settings.eval_batch_size or settings.batch_size), len(rows)
    result = trainer.call(stage, method, batch, index)
    logged = logs.renamed(trainer.logged)
    if "loss" not in logged and (loss := _returned_loss(result)) is not None:
        logged["loss"] = logs.Logged(loss)
    record, means = dict[str, tuple[str, Any]](), dict[str, Any]()
    for name, each in logged.items():
        if logs.is_metric(each.value):
            record[name] = "metric", logs.states_of(name, each.value, trainer.metrics)
        elif each.reduction == "mean":
            means[name] = _counted(each, examples, name in fixed)
        else:
            record[name] = each.reduction, float(each.value)
    sums = sums_of({"loss": 0.0} | means, examples)
    record |= {name: ("mean", tuple(map(float, sums[name]))) for name in means}
    packed = logs.packed({name: record[name] for name in logged})
    trainer.reset_metrics()
    return packed


class InputForm(NamedTuple):
    """How an input is put into a batch: alone, under a key, or first among so many entries."""

    key: str | None = None
    entries: int = 0

    def batch(self, input: Tensor) -> Any:
        if self.key is not None:
            return {self.key: input}
        return [input, *[None] * (self.entries - 1)] if self.entries else input


def input_of(batch: Any) -> tuple[Tensor | None, InputForm]:
    """Return a training batch's input, and its place there."""
    if isinstance(batch, Mapping):
        found = ((v, InputForm(k)) for k, v in batch.items() if isinstance(v, Tensor))
        return next(found, (None, InputForm()))
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Tensor):
        return batch[0], InputForm(entries=len(batch))
    return batch if isinstance(batch, Tensor) else None, InputForm()


def answer(trainer: StandIn, input: Tensor, form: InputForm) -> dict[str, Any]:
    """Return the columns of `predict_step`, or else of `forward`."""
    if overrides(trainer.model, "predict_step"):
        result = trainer.call("predict", "predict_step", form.batch(input), 0)
    else:
        trainer.stage = "predict"
        result = trainer.model(input_of(trainer.transferred(form.batch(input)))[0])
    if isinstance(result, tuple):
        names = getattr(result, "_fields", [f"output_{n + 1}" for n in range(len(result))])
        result = dict(zip(names, result, strict=True))
    columns = result if isinstance(result, Mapping) else {"output": result}
    found = {str(name): column for name, column in columns.items() if column is not None}
    if not found or any(len(column) != len(input) for column in found.values()):
        raise UsageError("It does not give a row for each input.")
    detached: dict[str, Any] = map_tensors(torch.detach, found)
    return detached
