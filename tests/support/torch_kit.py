"""A small `TorchTask` in a file, to which a test adds or replaces methods."""

import textwrap
from pathlib import Path

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.settings import registry

BASE = """
import os, random, signal, time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn, optim

from raytrain.simple import Scheduled, TorchTask


class Points:
    def __init__(self, size, noisy=False):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noisy = noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        noise = torch.randn(4) + np.random.normal() + random.gauss() if self.noisy else 0
        return x + 0.1 * noise, int(x[0] > x[1])


class Base(TorchTask):
    defaults = {"train.batch_size": 8, "train.log_every": 1, "train.threads": 1, "optim.lr": 0.02}

    def dataset(self, split):
        return Points({"train": 53, "val": 11, "test": 7}[split])

    def network(self):
        hidden = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(5, 2))

    def step(self, model, batch):
        x, y = batch
        logits = model(x)
        right = logits.argmax(1) == y
        return {"loss": F.cross_entropy(logits, y), "accuracy": right.float().mean()}


class Own(Base):
    pass
"""
NOISY = """
def dataset(self, split):
    return Points({"train": 53, "val": 11, "test": 7}[split], noisy=True)
"""
UNTESTED = """
def dataset(self, split):
    return Points({"train": 53, "val": 11, "test": 0}[split])
"""
"""For a run that is extended, which would else have a test at each of its ends."""


def write(*methods, name="own.py"):
    body = "\n".join(textwrap.indent(textwrap.dedent(each), "    ") for each in methods)
    Path(name).write_text(BASE + body)


def configured(line=""):
    return registry.configure(dict(each.split("=") for each in f"task=own.py {line}".split()))


def prepared(line=""):
    return prepare(configured(line), lambda *_: None)


def plain_loop(line, make_optimizers, after_step=lambda model, step: None):
    """Train as a script would, on the run's batches. Returns the model and its losses."""
    task = configured(line)
    found = prepare(task, lambda *_: None)
    model, data = new_model(task, found.assets), task.dataset("train")
    plan, losses, stepped = Plan(task.config, len(data)), {}, make_optimizers(model)
    for step in range(1, plan.steps + 1):
        x, y = task.collate([data[index] for index in plan.batch(step)[0].tolist()])
        loss = task.step(model, (x.to(next(model.parameters()).dtype), y))["loss"]
        model.zero_grad()
        loss.backward()
        for each in stepped:
            each.step()
        after_step(model, step)
        losses[step] = loss.item()
    return model, losses
