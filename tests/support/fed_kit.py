"""Running the federated task's parts in the test's own process."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.errors import UsageError
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.tasks.federated.data.readers.locate import locate

QUICK = "federated.clients=2 federated.local_steps=2 train.batch_size=4 optim.lr=0.5 model.width=8"


def group(rank=0, size=1):
    return Group(rank, size, torch.device("cpu"), Heartbeat(rank, os.getpid()))


def configure(line=""):
    pairs = (each.split("=", 1) for each in line.split())
    return registry.configure({"task": "federated", **dict(pairs)})


def prepare(line=""):
    """Return the task, with the settings that follow from its data, and what it prepared."""
    cache = Path(os.environ["RAYTRAIN_HOME"], "cache")
    cache.mkdir(parents=True, exist_ok=True)
    prepared = configure(line).prepare(cache, lambda *_: None)
    found = " ".join(f"{k}={value}" for k, value in prepared.settings.items() if value is not None)
    return configure(f"{line} {found}"), prepared


def write(name, contents):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def picture(name, level=0):
    Image.new("L", (4, 4), level).save(path := write(name, ""))
    return path


def read(path, line=""):
    data = configure(f"data.path={path} {line}").config.data
    return locate(data.path, data).read(data, lambda *_: None)


def refused(path, words, line=""):
    with pytest.raises(UsageError, match=words):
        prepare(f"data.path={path} {line}")


def answers(training, path):
    predictor = training.task.predictor(training.model.eval(), training.prepared.assets)
    with torch.no_grad():
        return predictor.answer(list(predictor.read(Path(path))))


def evaluated(training, path):
    """Return new data as `evaluate` prepares it, and all its examples."""
    task, prepared = training.task, training.prepared
    arguments = prepared.assets, prepared.folder.parent, lambda *_: None
    new = task.prepare_new(Path(path).absolute(), "test", *arguments)
    return new, task.open(new.folder, "test").batch(np.arange(new.examples), None)


def advance(update, step, rate=1.0):
    return update.apply(step, update.load(None, None, step), rate)


class Training:
    """A task's model and round, without the engine's loop around them."""

    def __init__(self, line, ranks=None):
        torch.set_num_threads(1)
        self.task, self.prepared = prepare(line)
        self.data = self.task.open(self.prepared.folder, "train")
        self.model = new_model(self.task, self.prepared.assets).train()
        self.task.run_secret = lambda: b"known to the tests"
        self.round = self.task.update(self.model, ranks or group())
        self.task.load_pretrained(self.model, self.prepared.folder)
        self.outcomes = []

    def run(self, rounds):
        for _ in range(rounds):
            self.outcomes.append(advance(self.round, len(self.outcomes) + 1))
        return self
