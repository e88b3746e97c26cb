"""The video question answering task: its data, model, loss and scores, wired together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import torch
from safetensors.torch import load_file
from torch import Tensor

from raytrain.data.rows import Names, move_rows
from raytrain.task import Assets, Loss, NewData, OnProgress, Prepared, ScoreTerms, Task, Weights

from . import metrics, report
from .config import VqaConfig
from .data.dataset import Batch, Questions, links_of
from .data.encode import IGNORED
from .data.vocabulary import UNKNOWN, Vocabulary
from .models.backbones import WEIGHTS
from .models.lrce import Lrce
from .predictor import VqaPredictor
from .prepare import prepare, prepare_new

FINE_TUNING_RATE = 2e-5
"""The rate that suits a new model would wipe out what a pretrained encoder knows."""


class VideoQA(Task[VqaConfig, Questions, Lrce]):
    """Answer questions about videos and images, with LRCE."""

    settings = VqaConfig
    unrecorded: ClassVar = {
        "data.spread_one_clip": False,
        "data.segments": False,
        "data.normalize_answers": False,
    }
    mixed_precision = True
    # Compiled whole, the fusion would be unrolled into a copy of each layer for each clip.
    compiled_methods = ("video.forward", "text.forward", "fusion.layers.*.forward")
    defaults: ClassVar[Mapping[str, Any]] = {
        "train.batch_size": 64,
        "train.epochs": 12,
        "train.clip_norm": 1.0,
        "optim.lr": 2e-3,
        "optim.betas": (0.9, 0.98),
        "optim.schedule": "cosine",
        "optim.warmup": "1ep",
    }

    adjustable = (
        *("data.video", "data.question", "data.answer", "data.choices", "data.type"),
        *("data.encoding", "data.on_bad", "data.first_choice", "data.subset"),
        *("data.start", "data.end", "data.segments", "data.time_unit", "data.frame_rate"),
        *("data.decimal", "data.answer_separator"),
    )

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        names = {part: str(given.get(f"model.{part}_encoder")) for part in ("video", "text")}
        parts = [part for part, name in names.items() if name.lower() not in ("none", "auto")]
        rates = {f"optim.group_lr.{part}": FINE_TUNING_RATE for part in parts}
        return {**cls.defaults, **rates, **({"data.frame_size": 224} if "video" in parts else {})}

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        return prepare(self.config, cache, progress, self.worker_devices)

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        return prepare_new(self.config.data, path, split, assets, cache, progress)

    def open(self, folder: Path, split: str) -> Questions:
        return Questions(folder, split, self.config.data)

    def build_model(self, assets: Assets) -> Lrce:
        return Lrce(self.config, Vocabulary.from_assets(assets), assets)

    def load_pretrained(self, model: Lrce, folder: Path) -> None:
        for module, entry in links_of(folder)["weights"].items():
            model.get_submodule(module).load_state_dict(
                load_file(folder.with_name(entry) / WEIGHTS)
            )

    def loss(self, model: Lrce, batch: Batch) -> Loss:
        losses = model.losses(model(batch), batch.labels, batch.targets)
        return Loss(losses.sum(), (batch.labels != IGNORED).sum())

    def penalty(self, model: Lrce) -> Tensor | None:
        if not self.config.model.penalty:
            return None
        norms = [each.norm() for each in model.parameters() if each.requires_grad]
        return self.config.model.penalty * torch.stack(norms).sum()

    def predict(self, model: Lrce, batch: Batch) -> dict[str, Tensor]:
        outputs = model(batch)
        loss = model.losses(outputs, batch.labels, batch.targets)
        if model.kind == "count":
            return {"output": outputs, "loss": loss}
        return {"output": outputs.argmax(1), "confidence": outputs.softmax(1).amax(1), "loss": loss}

    def score(self, data: Questions, predictions: pa.Table) -> dict[str, float]:
        return metrics.score(data, predictions)

    def score_terms(self, data: Questions, predictions: pa.Table) -> ScoreTerms:
        return metrics.score_terms(data, predictions)

    def report(self, data: Questions, predictions: pa.Table) -> dict[str, bytes | pa.Table]:
        table = report.prediction_table(data, predictions)
        return {"predictions": table, "examples.png": report.example_picture(data, table)}

    def predictor(self, model: Lrce, assets: Assets) -> VqaPredictor:
        return VqaPredictor(self.config, model, assets)

    def model_family(self) -> str:
        model = self.config.model
        pretrained = [part for part in ("video", "text") if getattr(model, f"{part}_encoder")]
        return model.name if all(map(model.frozen, pretrained)) else "finetune"

    def adapt(self, weights: Weights, theirs: Assets, model: Lrce, ours: Assets) -> Weights:
        """Move the rows of words and answers to where this vocabulary has them."""
        old, new = Vocabulary.from_assets(theirs), Vocabulary.from_assets(ours)
        marks = range(UNKNOWN + 1)
        names: dict[str, tuple[Names, Names]] = {
            "text.words.weight": ([*marks, *old.words], [*marks, *new.words])
        }
        if old.head != new.head:
            weights = {key: each for key, each in weights.items() if not key.startswith("head.")}
        elif new.head == "open":
            names |= dict.fromkeys(("head.weight", "head.bias"), (old.answers, new.answers))
        return move_rows(weights, model, names)
