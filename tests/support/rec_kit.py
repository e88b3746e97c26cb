"""The recommendation task in this process, through the engine's own pieces."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain.config import values
from raytrain.data.splits import SPLITS
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.evaluator import predict_split
from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.errors import UsageError
from raytrain.inference.model import SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides

MODELS = "pop bpr neumf lightgcn multivae ease als itemknn gru4rec sasrec narm stamp".split()  # noqa: SIM905
SEQUENTIAL = MODELS[8:]
SMALL = "model.width=16 model.hidden=16 model.mlp=16,8"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def write_histories(histories, name="table.csv"):
    """Write {user: items}, where each letter is an item and the rows are in order of time."""
    pairs = [(user, item) for user, items in histories.items() for item in items]
    rows = (f"{user},{item},{time}\n" for time, (user, item) in enumerate(pairs))
    return write(name, "user,item,time\n" + "".join(rows))


class Job:
    def __init__(self, line=""):
        torch.set_num_threads(1)
        given = parse_overrides(shlex.split(f"task=recommendation {line}"))
        task = registry.configure(given)
        self.prepared = task.prepare(Path("cache"), print)
        self.task = registry.configure(values(task.config) | dict(self.prepared.settings))
        self.model = new_model(self.task, self.prepared.assets)
        self.catalogue = self.model.catalogue
        self.group = Group(0, 1, torch.device("cpu"), Heartbeat(0, 0))
        self.told = "\n".join([*self.prepared.notes, *self.prepared.warnings])

    def open(self, split):
        return self.task.open(self.prepared.folder, split)

    def rows(self, split):
        catalogue = self.catalogue
        users, rows = catalogue.rows(SPLITS.index(split))
        pairs = zip(users, catalogue.item[rows], strict=True)
        return [(catalogue.user_ids[user], catalogue.item_ids[item]) for user, item in pairs]

    def histories(self, split):
        found = {}
        for user, item in self.rows(split):
            found[user] = found.get(user, "") + item
        return found

    def train(self):
        data, update = self.open("train"), self.task.update(self.model, self.group)
        plan = Plan(self.task.config, len(data), data.lengths())
        for step in range(1, plan.steps + 1):
            self.outcome = update.apply(step, update.load(data, plan, step), 1.0)
        return self

    def predictions(self, split="test"):
        data = self.open(split)
        return predict_split(self.task, self.model, data, len(data), self.group, lambda: False)

    def lists(self, split="test"):
        ids, lists = self.catalogue.item_ids, self.predictions(split)["items"].to_pylist()
        return [[ids[item] for item in items if item >= 0] for items in lists]

    def scores(self, split="test"):
        return self.task.score(self.open(split), self.predictions(split))

    def answers(self, content):
        saved = SavedModel(self.task, self.prepared.assets, self.model.state_dict(), [0])
        return list(InferenceModel(saved).answers(Path(write("asked", content))))


def matrix(job):
    seen = np.zeros((job.catalogue.users, job.catalogue.items))
    seen[job.catalogue.graph()] = 1
    return seen


def refuses(line, *fragments):
    with pytest.raises(UsageError) as caught:
        Job(line)
    for fragment in fragments:
        assert fragment in str(caught.value)
