"""Answering new inputs with a run's best weights."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from raytrain import memory, registry
from raytrain.config import resumable, values
from raytrain.engine.initial import new_model
from raytrain.engine.loading import autocast
from raytrain.errors import RaytrainError, UsageError
from raytrain.runs.checkpoints import WEIGHTS
from raytrain.runs.run import Run
from raytrain.task import AnyTask


def _task(run: Run, changes: Mapping[str, Any]) -> AnyTask:
    before = registry.configure(run.settings())
    if changes.get("task", run.identity.task) != run.identity.task:
        raise UsageError(f"task cannot change: {run.name} is a {run.identity.task} run.")
    task = registry.configure(values(before.config) | dict(changes))
    old, free = values(before.config), resumable(task.settings)
    fixed = [k for k, value in values(task.config).items() if k not in free and value != old.get(k)]
    if fixed:
        raise UsageError(f"{', '.join(fixed)} cannot change: the model was trained with it.")
    return task


class Trained:
    """A run's best model, ready to answer. It needs neither the training data nor the cache."""

    def __init__(self, run: Run, changes: Mapping[str, Any]) -> None:
        task = _task(run, changes)
        self.train = task.config.train
        if (best := run.best()) is None:
            raise UsageError(f"{run.name} has no checkpoint yet.")
        if damage := best.damage(WEIGHTS):
            raise RaytrainError(damage)
        if changes.get("train.device") == "cuda" and not torch.cuda.is_available():
            raise UsageError("train.device=cuda, and this machine has no GPU.")
        cuda = self.train.device != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if cuda else "cpu")
        if self.train.threads:
            torch.set_num_threads(self.train.threads)
        assets = run.assets()
        model = new_model(task, assets)
        model.load_state_dict(load_file(best.weights))
        self.predictor = task.predictor(model.to(self.device).eval(), assets)
        memory.tune_for_training()

    def answers(self, path: Path) -> Iterator[Mapping[str, Any]]:
        """Yield one answer for each input of a file, in order."""
        inputs = iter(self.predictor.read(path))
        while chunk := list(islice(inputs, self.predictor.chunk)):
            with torch.no_grad(), autocast(self.device, self.train.precision):
                answers = self.predictor.answer(chunk)
            if len(answers) != len(chunk):
                raise RaytrainError(f"The task answered {len(answers)} of {len(chunk)} inputs.")
            yield from answers
