"""The federated classification task: its data, models, round and scores, wired together."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from raytrain.data.rows import move_rows
from raytrain.engine.group import Group
from raytrain.storage.cache import digest
from raytrain.task import Assets, Loss, NewData, OnProgress, Prepared, ScoreTerms, Task, Weights

from . import metrics, report
from .config import FederatedConfig
from .data.dataset import UNSEEN, Batch, Examples, has_training
from .data.encode import VECTORS
from .data.partition import Clients, pooled
from .data.schema import Schema
from .data.words import FIRST
from .models.factory import build
from .models.text import GAIN
from .predictor import FederatedPredictor
from .prepare import clients_of, prepare, prepare_new
from .training.algorithms import ALGORITHMS
from .training.round import Round
from .training.sampling import Sampler

ROUNDS = 200
PRIVATE = {
    "federated.algorithm": "fedavg",
    "federated.sampling": "poisson",
    "model.norm": "group",
    "train.log_every": 1,
}


class Federated(Task[FederatedConfig, Examples, nn.Module]):
    """Classify images, text or numbers with simulated clients: EPISODE++ and its rivals."""

    settings = FederatedConfig
    defaults: ClassVar[Mapping[str, Any]] = {
        "train.steps": ROUNDS,
        "train.eval_every": 20,
        "train.eval_batch_size": 256,
        "checkpoint.every": 100,
    }
    unrecorded: ClassVar = {"data.missing": "bad", "data.header": True, "data.image_bits": 8}
    adjustable = ("data.label", "data.decimal", "data.encoding", "data.header", "data.on_bad")
    compiled_methods = ("forward", "stacked")
    _train: Examples
    """Its clients are needed beside every split. The engine opens it first."""

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        length = {"train.steps": None if "train.epochs" in given else ROUNDS}
        private = str(given.get("federated.dp_epsilon")).lower() not in ("none", "null", "")
        return {**cls.defaults, **length, **(PRIVATE if private else {})}

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        return prepare(self.config, cache, progress)

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        return prepare_new(self.config.data, path, split, assets, cache, progress)

    def open(self, folder: Path, split: str) -> Examples:
        if split == "train" or (not hasattr(self, "_train") and has_training(folder)):
            self._train = Examples(folder, "train", self.config.data)
        return self._train if split == "train" else Examples(folder, split, self.config.data)

    @cached_property
    def clients(self) -> Clients:
        return clients_of(self.config, self._train)[1]

    def build_model(self, assets: Assets) -> nn.Module:
        return build(self.config.model, Schema.from_assets(assets))

    def load_pretrained(self, model: nn.Module, folder: Path) -> None:
        if self._train.schema.frozen_width:
            vectors = torch.from_numpy(np.load(folder / VECTORS))
            model.get_parameter("words.weight").copy_(vectors)

    def update(self, model: nn.Module, group: Group) -> Round:
        config, data, clients = self.config, self._train, self.clients
        losses = metrics.LOSSES[config.federated.loss]
        if ALGORITHMS[config.federated.algorithm].baseline == "pooled":
            shards = Sampler(config, clients).count
            clients = pooled(data.labels[: len(clients.owners)], shards, config.data.seed)
            uniform = config.federated.model_copy(update={"sampling": "uniform"})
            config = config.model_copy(update={"federated": uniform})
        secret = self.run_secret() if config.federated.dp_epsilon else b""
        return Round(config, model, losses, data, clients, group, data.folder.parent, secret)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        return Loss(self.predict(model, batch)["loss"].sum(), (batch.labels != UNSEEN).sum())

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        scores = model(batch.inputs).double()
        losses = metrics.LOSSES[self.config.federated.loss](scores, batch.labels.clamp(min=0))
        columns = {"output": scores.argmax(1), "loss": losses * (batch.labels != UNSEEN)}
        if scores.requires_grad or scores.shape[1] > metrics.AUC_CLASSES:
            return columns
        flat = scores.log_softmax(1).flatten().cpu().numpy()
        values = pa.Array.from_buffers(pa.float64(), len(flat), [None, pa.py_buffer(flat)])
        lists = pa.FixedSizeListArray.from_arrays(values, scores.shape[1])
        return columns | {"log_probabilities": lists}

    def score(self, data: Examples, predictions: pa.Table) -> dict[str, float]:
        labels = data.labels[: len(predictions)]
        right = metrics.column(predictions, "output") == labels
        loss = metrics.column(predictions, "loss").sum() / max(1, (labels != UNSEEN).sum())
        scores = {
            "accuracy": right.mean(),
            "loss": loss,
            **metrics.class_scores(labels, predictions),
        }
        if not has_training(data.folder):  # new data, which has no clients
            return scores
        if self.config.federated.partition == "user" and data.users is not None:
            accuracies = metrics.accuracy_by_user(data.users[: len(labels)], right)
        else:
            accuracies = metrics.accuracy_by_mix(self.clients, labels, right)
        majority = (labels == np.bincount(self._train.labels).argmax()).mean()
        if ALGORITHMS[self.config.federated.algorithm].baseline == "alone":
            client = Sampler(self.config, self.clients).draw(0)[0]
            own = metrics.accuracy_by_mix(self.clients, labels, right)[client]
            scores |= {} if np.isnan(own) else {"client_accuracy/own": own}
        return {**scores, **metrics.client_statistics(accuracies), "baseline/majority": majority}

    def score_terms(self, data: Examples, predictions: pa.Table) -> ScoreTerms:
        """Simulated clients have no test examples of their own. Users do."""
        terms = metrics.terms(data.labels, predictions, len(data.schema.classes))
        unit = "examples" if data.users is None else "clients"
        return ScoreTerms(terms, unit, data.users, digest(data.names["label"]))

    def report(self, data: Examples, predictions: pa.Table) -> dict[str, bytes | pa.Table]:
        synthetic = self.config.data.path is None
        return {
            "predictions": report.prediction_table(data, predictions),
            "clients.png": report.label_picture(self.clients, data.schema.classes, synthetic),
        }

    def predictor(self, model: nn.Module, assets: Assets) -> FederatedPredictor:
        return FederatedPredictor(self.config, model, Schema.from_assets(assets))

    def adapt(self, weights: Weights, theirs: Assets, model: nn.Module, ours: Assets) -> Weights:
        """Move the rows of words and classes to where this run has them."""
        old, new = Schema.from_assets(theirs), Schema.from_assets(ours)
        weights = dict(weights)
        if new.frozen_width:
            weights.pop("words.weight", None)
        elif old.frozen_width and "words.weight" in weights:
            weights["words.weight"] = weights["words.weight"] / GAIN
        classes = dict.fromkeys(("head.weight", "head.bias"), (old.classes, new.classes))
        words = [*range(FIRST), *old.words], [*range(FIRST), *new.words]
        return move_rows(weights, model, {**classes, "words.weight": words})
