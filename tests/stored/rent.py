"""The `TableTask` of the recording, with a field of each kind."""

from typing import ClassVar

import torch
from torch import nn

from raytrain.simple import Field, TableTask, positions


class Rent(TableTask):
    defaults: ClassVar = {"optim.lr": 0.01, "train.batch_size": 7}
    inputs = (
        Field("area", "number"),
        Field("rooms", "integer"),
        Field("district", "text"),
        Field("lift", "boolean", required=False),
        Field("floors", "integer", many=True, required=False),
        Field("plan", "bytes", required=False),
    )
    targets = (Field("rent", "number"),)
    metrics: ClassVar = {"mae": "min"}

    def learn(self, train):
        return {"districts": sorted(set(train["district"]))}

    def encode(self, columns, seeds):
        district = positions(columns["district"], self.facts["districts"])
        features = [columns["area"] / 60, columns["rooms"] / 4, district / 3]
        return {**columns, "features": torch.stack(features, 1)}

    def network(self):
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, model, batch):
        return 700 * (1 + model(batch["features"])[:, 0])

    def losses(self, outputs, batch):
        return ((outputs - batch["rent"]) / 700).square()

    def answers(self, outputs, batch):
        return {"rent": outputs}

    def measure(self, answers, truth):
        return {"mae": abs(answers["rent"] - truth["rent"]).mean()}
