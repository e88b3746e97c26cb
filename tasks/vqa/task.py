"""The task as the engine sees it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor

from raytrain.task import Assets, Loss, OnProgress, Prepared, Task, Weights

from . import metrics, report
from .config import VqaConfig
from .data import Batch, Questions
from .encode import IGNORED
from .model import Lrce
from .prepare import prepare
from .vocabulary import Vocabulary
from .words import UNKNOWN


class VideoQA(Task[VqaConfig, Questions, Lrce]):
    """Answer questions about videos and images, with LRCE."""

    settings = VqaConfig
    defaults: ClassVar[Mapping[str, Any]] = {
        "train.batch_size": 64,
        "train.epochs": 12,
        "train.clip_norm": 1.0,
        "optim.lr": 2e-3,
        "optim.betas": (0.9, 0.98),
        "optim.schedule": "cosine",
        "optim.warmup": "1ep",
    }

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        return prepare(self.config, cache, progress)

    def open(self, folder: Path, split: str) -> Questions:
        return Questions(folder, split, self.config.data)

    def build_model(self, assets: Assets) -> Lrce:
        return Lrce(self.config, Vocabulary.from_assets(assets))

    def loss(self, model: Lrce, batch: Batch) -> Loss:
        return Loss(model.losses(model(batch), batch.labels).sum(), (batch.labels != IGNORED).sum())

    def penalty(self, model: Lrce) -> Tensor | None:
        if not self.config.model.penalty:
            return None
        norms = [each.norm() for each in model.parameters() if each.requires_grad]
        return self.config.model.penalty * torch.stack(norms).sum()

    def predict(self, model: Lrce, batch: Batch) -> dict[str, Tensor]:
        outputs = model(batch)
        loss = model.losses(outputs, batch.labels)
        if model.kind == "count":
            return {"output": outputs, "loss": loss}
        return {"output": outputs.argmax(1), "confidence": outputs.softmax(1).amax(1), "loss": loss}

    def score(self, data: Questions, predictions: pa.Table) -> dict[str, float]:
        return metrics.score(data, predictions)

    def report(self, data: Questions, predictions: pa.Table) -> dict[str, bytes | pa.Table]:
        table = report.prediction_table(data, predictions)
        return {"predictions": table, "examples.png": report.example_picture(data, table)}

    def adapt(self, weights: Weights, theirs: Assets, model: Lrce, ours: Assets) -> Weights:
        """Move the rows of words and answers to where this vocabulary has them."""
        old, new, own = (
            Vocabulary.from_assets(theirs),
            Vocabulary.from_assets(ours),
            model.state_dict(),
        )
        weights = {
            k: v for k, v in weights.items() if old.head == new.head or not k.startswith("head.")
        }
        moves = {"text.words.weight": (old.words, new.words, UNKNOWN + 1)}
        if old.head == new.head == "open":
            moves |= dict.fromkeys(("head.weight", "head.bias"), (old.answers, new.answers, 0))
        for key, (before, after, first) in moves.items():
            if key in weights and weights[key].shape == (first + len(before), *own[key].shape[1:]):
                rows = {item: row for row, item in enumerate(before, first)}
                pairs = [(row, rows[item]) for row, item in enumerate(after, first) if item in rows]
                pairs += [(row, row) for row in range(first)]
                moved = own[key].cpu().clone()
                moved[[to for to, _ in pairs]] = weights[key][[of for _, of in pairs]].to(
                    moved.dtype
                )
                weights[key] = moved
        return weights
