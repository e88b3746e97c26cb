"""Running the federated task's parts in the test's own process."""

import os
from pathlib import Path

import torch

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry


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


def advance(update, step, rate=1.0):
    return update.apply(step, update.load(None, None, step), rate)


class Training:
    """A task's model and round, without the engine's loop around them."""

    def __init__(self, line, ranks=None):
        torch.set_num_threads(1)
        self.task, self.prepared = prepare(line)
        self.data = self.task.open(self.prepared.folder, "train")
        self.model = new_model(self.task, self.prepared.assets).train()
        self.round = self.task.update(self.model, ranks or group())
        self.task.load_pretrained(self.model, self.prepared.folder)
        self.outcomes = []

    def run(self, rounds):
        for _ in range(rounds):
            self.outcomes.append(advance(self.round, len(self.outcomes) + 1))
        return self
