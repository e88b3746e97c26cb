"""The recommendation task: its data, models, updates and scores, wired together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from raytrain.data.rows import move_rows
from raytrain.data.splits import SPLITS
from raytrain.engine.group import Group
from raytrain.engine.update import Update
from raytrain.task import Assets, Loss, NewData, OnProgress, Prepared, ScoreTerms, Task, Weights

from . import models, report
from .config import RecommendationConfig
from .data.dataset import Examples, Selection
from .evaluation import evaluate
from .models.base.catalogue import Catalogue, read_files
from .models.base.recommender import Batch, ClosedForm, Recommender
from .models.base.touched import Compact, touched_rows
from .models.bpr import Bpr
from .predictor import RecommendationPredictor
from .prepare import prepare, prepare_new
from .updates import Fit, NumberedStep, PairwiseStep


class Recommendation(Task[RecommendationConfig, Examples, Recommender]):
    """Recommend items to users, with RecBole's models and protocols."""

    settings = RecommendationConfig
    loss_unit = "targets"
    compiled_methods = ("loss",)
    adjustable = (
        *("data.user", "data.item", "data.rating", "data.time", "data.header", "data.day_first"),
        *("data.order", "data.layout", "data.on_bad"),
        *("eval.mode", "eval.k", "eval.metrics", "eval.exclude_seen"),
    )
    unrecorded: ClassVar[Mapping[str, Any]] = {"data.negatives": "none", "model.sparse": False}
    defaults: ClassVar[Mapping[str, Any]] = {
        "train.batch_size": 2048,
        "train.eval_batch_size": 1024,
        "train.epochs": 300,
        "train.patience": 10,
        "train.log_every": "1ep",
        "optim.weight_decay": 0,
        "checkpoint.every": "10ep",
        "checkpoint.keep": 1,
    }

    def __init__(self, config: RecommendationConfig) -> None:
        super().__init__(config)
        self._catalogue: Catalogue | None = None
        self._baselines: dict[tuple[int, int], dict[str, float]] = {}

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        name = str(given.get("model.name", "bpr")).lower()
        kind = models.load(name if name in models.names() else "bpr")
        defaults = {**cls.defaults, **kind.defaults}
        if given.get("model.loss") == "sampled_softmax":
            defaults |= {"model.negatives": 1024}
        if given.get("optim.name", "adamw") != "adamw":  # others' decay has another scale
            defaults |= {"optim.weight_decay": 0}
        if "train.batch_size" in given:
            defaults |= {"train.batch_tokens": None, "train.fit_batch": False}
        return defaults

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        # A subclass may read a batch's numbers, which a sparse update changes.
        return prepare(self.config, cache, self.worker_devices, type(self) is Recommendation)

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        return prepare_new(self.config, path, split, assets, cache)

    def _shared(self, assets: Assets) -> Catalogue:
        """The splits and the model use one copy."""
        if self._catalogue is None or self._catalogue.assets != assets:
            self._catalogue = Catalogue.from_assets(assets)
        return self._catalogue

    def open(self, folder: Path, split: str) -> Examples:
        catalogue = self._shared(read_files(folder))
        return Examples(catalogue, SPLITS.index(split), self.config)

    def build_model(self, assets: Assets) -> Recommender:
        return self.config.kind(self.config.model, self._shared(assets))

    def loss(self, model: Recommender, batch: Batch | Compact) -> Loss:
        with touched_rows(model, batch) as own:
            return Loss(model.loss(own), len(own.targets.items))

    def update(self, model: Recommender, group: Group) -> Update[Any]:
        if isinstance(model, ClosedForm):
            return Fit(model, group)
        # A subclass of either may have another loss than the one that PairwiseStep derives.
        plain = type(self) is Recommendation and type(model) is Bpr and not self.config.labelled
        alone = group.size == 1 and group.device.type == "cpu" and not self.config.model.sparse
        train = self.config.train
        eager = train.precision in ("fp32", "tf32", "fp64") and not train.compile
        return (PairwiseStep if plain and alone and eager else NumberedStep)(self, model, group)

    def predict(self, model: Recommender, batch: Selection) -> dict[str, Any]:
        return evaluate.predict(model, batch.examples, batch.ranges)

    def score(self, data: Examples, predictions: pa.Table) -> dict[str, float]:
        if (key := (data.part, len(predictions))) not in self._baselines:
            self._baselines[key] = evaluate.baseline(data, len(predictions))
        return evaluate.score(data, predictions) | self._baselines[key]

    def score_terms(self, data: Examples, predictions: pa.Table) -> ScoreTerms:
        return evaluate.score_terms(data, predictions)

    def report(self, data: Examples, predictions: pa.Table) -> Mapping[str, pa.Table]:
        return {"predictions": report.prediction_table(data, predictions)}

    def predictor(self, model: Recommender, assets: Assets) -> RecommendationPredictor:
        return RecommendationPredictor(model, self.config)

    def adapt(self, weights: Weights, theirs: Assets, model: Recommender, ours: Assets) -> Weights:
        """Move the rows of users and items to where this catalogue has them."""
        old, new = Catalogue.from_assets(theirs), model.catalogue
        ids = {"user": (old.user_ids, new.user_ids), "item": (old.item_ids, new.item_ids)}
        ids["attributes"] = old.attribute_names, new.attribute_names
        names = {key: ids[role] for key in weights for role in ids if key.startswith(role)}
        return move_rows(weights, model, names)
