"""Classifying new inputs with a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.images import png
from raytrain.engine.loading import to_device
from raytrain.errors import UsageError, quote
from raytrain.task import Field, Predictor

from .config import FederatedConfig
from .data import features, requests
from .data.dataset import pad_texts
from .data.encode import number_texts
from .data.readers.cells import values_of
from .data.requests import Input
from .data.schema import Schema
from .data.words import FIRST


def _takes(schema: Schema) -> list[Field]:
    if schema.kind == "images":
        return [Field("image", "bytes")]
    if schema.kind == "text":
        return list(
            map(Field, schema.columns or (["text"], ["text1", "text2"])[schema.shape[0] - 1])
        )
    if schema.features:
        return [
            Field(f.name, "text" if f.categories else "number", bool(f.length), not f.gaps)
            for f in schema.features
        ]
    return [Field(name, "number") for name in schema.columns] or [Field("values", "number", True)]


class FederatedPredictor(Predictor[Input]):
    def __init__(self, config: FederatedConfig, model: nn.Module, schema: Schema) -> None:
        self.config = config
        self.model = model
        self.schema = schema
        self.chunk = config.train.eval_batch_size or config.train.batch_size
        self.confidence = "margin" if config.federated.loss == "hinge" else "probability"
        self.takes, self.columns = _takes(schema), requests.columns_of(schema)
        self.gives = (Field("input"), Field("label"), Field(self.confidence, "number"))

    def read(self, path: Path) -> Iterator[Input]:
        return requests.read(path, self.schema, self.config.data)

    def parse(self, request: Mapping[str, Any]) -> Input:
        if self.schema.features:
            return Input(None, values_of(request, self.columns, "point"))
        schema, values = self.schema, [request[each.name] for each in self.takes]
        if schema.kind == "images":
            return Input(None, values[0])
        if schema.kind == "text":
            empty = [each.name for each in self.takes if not request[each.name]]
            return Input(None, f"{empty[0]} is empty" if empty else tuple(values))
        if len(numbers := np.array(values, np.float32).ravel()) != schema.shape[0]:
            raise UsageError(f"the model takes {schema.shape[0]:,} values, not {len(numbers):,}.")
        return Input(None, numbers)

    def example(self) -> dict[str, Any]:
        schema = self.schema
        if schema.kind == "images":
            return {"image": png(Image.linear_gradient("L").resize((16, 16)))}
        if schema.kind == "text":
            return {each.name: "a text to classify" for each in self.takes}
        if schema.features:
            return {
                f.name: f.categories[-1] if f.categories else [0.0] * f.length or f.fill
                for f in schema.features
            }
        return {each.name: [0.0] * schema.shape[0] if each.many else 0.0 for each in self.takes}

    def answer(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        values = [
            requests.pixels(value, self.schema, self.config.data)
            if isinstance(value, Path | bytes)
            else value
            for _, value in inputs
        ]
        usable = [value for value in values if not isinstance(value, str)]
        results = iter(self._classify(usable) if usable else ())
        return [
            ({"input": place} if place else {})
            | ({"error": value} if isinstance(value, str) else next(results))
            for (place, _), value in zip(inputs, values, strict=True)
        ]

    def _batch(self, values: list[Any]) -> Tensor:
        if self.schema.features:
            return torch.from_numpy(features.expand(np.stack(values), self.schema.features))
        if self.schema.kind != "text":
            return torch.from_numpy(np.stack(values))
        arrays = number_texts(values, self.schema, self.config.data)
        return torch.from_numpy(pad_texts(arrays["words"], arrays["inputs"]))

    def _classify(self, values: list[Any]) -> Iterator[dict[str, Any]]:
        """A hinge loss trains no probabilities, so its answers give the lead over the runner-up."""
        batch, device = self._batch(values), next(self.model.parameters()).device
        scores = self.model(to_device(batch, device, self.config.train.precision)).double().cpu()
        hinge = (name := self.confidence) == "margin"
        confidence = -scores.topk(2).values.diff()[:, 0] if hinge else scores.softmax(1).amax(1)
        for value, example, row, sure in zip(
            values, batch, scores, confidence.tolist(), strict=True
        ):
            if not row.isfinite().all():
                yield {"error": "its values are too large for the model"}
                continue
            result = {"label": self.schema.classes[int(row.argmax())], name: round(sure, 4)}
            if self.schema.kind == "text" and (example < FIRST).all():
                result["warning"] = "the model knows none of its words"
            if self.schema.features:
                for column, [cell] in features.unknown(value[None], self.schema.features):
                    result["warning"] = f"no training example has {quote(cell)} as its {column}"
            yield result
