"""A task with its own `Update`: sign descent, with a momentum that a resume must restore."""

from typing import ClassVar

import torch
from torch import nn

from raytrain.engine.update import Outcome, Update
from raytrain.simple import Field, TableTask


class SignDescent(Update):
    def __init__(self, task, model, group):
        self.task, self.model, self.group = task, model, group
        self.momenta = [torch.zeros_like(each) for each in model.parameters()]

    def load(self, data, plan, step):
        return [data.batch(each.indices, each.seeds) for each in plan.slices(step)]

    def apply(self, step, work, rate, message):
        losses = [self.task.loss(self.model, batch) for batch in work]
        total, items = (sum(column) for column in zip(*losses, strict=True))
        weights = list(self.model.parameters())
        gradients = torch.autograd.grad(total / items, weights)
        with torch.no_grad():
            for weight, momentum, gradient in zip(weights, self.momenta, gradients, strict=True):
                weight -= rate * self.task.config.optim.lr * momentum.lerp_(gradient, 0.1).sign()
        sent = self.group.interleave(torch.tensor([message], dtype=torch.float64), self.group.size)
        return Outcome(items, total.item(), items, sent.tolist())

    def state_dict(self):
        return {"momenta": self.momenta}

    def load_state_dict(self, stored):
        self.momenta = stored["momenta"]


class Line(TableTask):
    defaults: ClassVar = {"optim.lr": 0.05}
    inputs = (Field("x", "number"),)
    targets = (Field("y", "number"),)

    def sample(self, random):
        for x in random.normal(size=200):
            yield {"x": x, "y": 3 * x - 1}

    def network(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, model, batch):
        return model(batch["x"][:, None])[:, 0]

    def losses(self, outputs, batch):
        return (outputs - batch["y"]).square()

    def answers(self, outputs, batch):
        return {"y": outputs}

    def update(self, model, group):
        return SignDescent(self, model, group)
