"""Classifying new inputs with a trained model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.engine.loading import to_device
from raytrain.task import Predictor

from .config import FederatedConfig
from .data import pad_texts
from .encode import number_texts
from .readers import unlabelled
from .readers.unlabelled import Input
from .schema import Schema
from .words import FIRST


class Classifier(Predictor[Input]):
    def __init__(self, config: FederatedConfig, model: nn.Module, schema: Schema) -> None:
        self.config = config
        self.model = model
        self.schema = schema
        self.chunk = config.train.eval_batch_size or config.train.batch_size

    def read(self, path: Path) -> Iterator[Input]:
        return unlabelled.read(path, self.schema, self.config.data)

    def answer(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        usable = [each.value for each in inputs if not isinstance(each.value, str)]
        verdicts = iter(self._classify(usable) if usable else ())
        return [
            {"input": place, **({"error": value} if isinstance(value, str) else next(verdicts))}
            for place, value in inputs
        ]

    def _batch(self, values: list[Any]) -> Tensor:
        if self.schema.kind != "text":
            return torch.from_numpy(np.stack(values))
        arrays = number_texts(values, self.schema, self.config.data)
        return torch.from_numpy(pad_texts(arrays["words"], arrays["inputs"]))

    def _classify(self, values: list[Any]) -> Iterator[dict[str, Any]]:
        """A hinge loss trains no probabilities, so its answers give the lead over the runner-up."""
        batch, device = self._batch(values), next(self.model.parameters()).device
        scores = self.model(to_device(batch, device, self.config.train.precision)).double().cpu()
        if self.config.federated.loss == "hinge":
            name, sureness = "margin", -scores.topk(2).values.diff()[:, 0]
        else:
            name, sureness = "probability", scores.softmax(1).amax(1)
        for example, row, sure in zip(batch, scores, sureness.tolist(), strict=True):
            if not row.isfinite().all():
                yield {"error": "its values are too large for the model"}
                continue
            verdict = {"label": self.schema.classes[int(row.argmax())], name: round(sure, 4)}
            if self.schema.kind == "text" and (example < FIRST).all():
                verdict["warning"] = "the model knows none of its words"
            yield verdict
