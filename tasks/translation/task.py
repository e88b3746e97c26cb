"""The translation task: its data, models, loss and scores, wired together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch.nn import functional

from raytrain.data.rows import move_rows
from raytrain.errors import UsageError
from raytrain.storage.cache import digest
from raytrain.task import (
    Assets,
    CTranslate2Parts,
    HuggingFaceParts,
    Loss,
    NewData,
    OnProgress,
    Prepared,
    ScoreTerms,
    Task,
    Weights,
)

from . import metrics, report
from .config import PRESETS, PRETRAINED, SAMPLE, TranslationConfig
from .data.dataset import Batch, Pairs, facts_in
from .data.languages import SIDES
from .data.text import OTHERS
from .data.vocabulary import FILE, SentencePiece
from .models.base import TiedTranslator, Translator
from .models.converting import ctranslate2_parts
from .models.hybrid import Hybrid
from .models.layers import without_cudnn_attention
from .models.pretrained import Pretrained
from .models.transformer import Transformer
from .predictor import TranslationPredictor, translate
from .prepare import load_vocabulary, prepare, prepare_new, stored_assets


class Translation(Task[TranslationConfig, Pairs, Translator]):
    """Translate sentences, with a Transformer, a hybrid model or one from Hugging Face."""

    settings = TranslationConfig
    loss_unit = "tokens"
    mixed_precision = True
    compiled_methods = ("loss",)
    adjustable = (
        *("data.encoding", "data.columns", "data.val_set", "data.test_set"),
        *("decode.beam", "decode.length_penalty", "decode.max_ratio"),
        *("score.tokenizer", "score.lowercase", "score.ter"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "train.batch_size": 64,
        "train.eval_batch_size": 128,
        "train.clip_norm": 1.0,
        "optim.lr": 3e-3,
        "optim.betas": (0.9, 0.98),
        "optim.schedule": "linear",
        "optim.warmup": "0.5ep",
    }

    _scored: tuple[pa.Table, metrics.Statistics] | None = None
    """The last predictions that were scored, since the test's are asked about twice."""

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        name = str(given.get("model.name", "transformer"))
        own_data = given.get("data.path") or given.get("data.train_files")
        on_sample = name == "transformer" and not own_data
        return {**cls.defaults, **(SAMPLE if on_sample else PRESETS.get(name, PRETRAINED))}

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        return prepare(self.config, cache, progress)

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        return prepare_new(self.config, path, split, assets, cache, progress)

    def open(self, folder: Path, split: str) -> Pairs:
        return Pairs(folder, split, self.config.data.both_directions)

    def build_model(self, assets: Assets) -> Translator:
        model, vocabulary = self.config.model, load_vocabulary(assets, self.config)
        if model.pretrained:
            return Pretrained(assets, vocabulary)
        if model.name == "hybrid":
            return Hybrid(model, vocabulary)
        return Transformer(model, vocabulary, self.config.data.max_length)

    def load_pretrained(self, model: Translator, folder: Path) -> None:
        if isinstance(model, Pretrained):
            model.load_weights(folder.with_name(facts_in(folder)["pretrained"]))

    def loss(self, model: Translator, batch: Batch) -> Loss:
        with without_cudnn_attention(batch.source.device, batch.target.shape[1]):
            return Loss(model.loss(batch, self.config.model.label_smoothing), len(batch.labels))

    def predict(self, model: Translator, batch: Batch) -> dict[str, Any]:
        with without_cudnn_attention(batch.source.device):
            return self._predict(model, batch)

    def _predict(self, model: Translator, batch: Batch) -> dict[str, Any]:
        config, memory = self.config, model.encode(batch.source, batch.mask)
        losses = functional.cross_entropy(
            model.logits(memory, batch), batch.labels, reduction="none"
        )
        grid = torch.zeros(batch.target.numel(), 2, dtype=torch.float64, device=losses.device)
        grid[batch.places] = torch.stack([losses, torch.ones_like(losses)], 1).double()
        loss, tokens = grid.view(*batch.target.shape, 2).sum(1).T
        hypotheses = translate(model, memory, batch, config.decode, config.data.max_length)
        return {"hypothesis": hypotheses, "loss": loss, "tokens": tokens.long()}

    def _texts(self, data: Pairs, role: int, count: int) -> list[str]:
        """Return the sources (role 0) or the targets of the first examples."""
        if data.split == "train":  # it keeps only the pieces
            vocabulary = load_vocabulary(stored_assets(data.folder), self.config)
            sides = [vocabulary.decode(data.table[side][:count].to_pylist()) for side in (0, 1)]
        else:
            sides = [data.table[side][:count].to_pylist() for side in SIDES]
        places = (divmod(example, data.ways) for example in range(count))
        return [sides[way ^ role][pair] for pair, way in places]

    def _references(self, data: Pairs, count: int) -> list[list[str]]:
        """The way back has one reference, which is the source."""
        references = [[text] for text in self._texts(data, 1, count)]
        if data.split != "train":
            others = data.table[OTHERS][:count].to_pylist()
            for own, more in zip(references[:: data.ways], others, strict=False):
                own += more.split("\t")[1:]
        return references

    def _statistics(self, data: Pairs, predictions: pa.Table) -> metrics.Statistics:
        if not self._scored or self._scored[0] is not predictions:
            columns = predictions.to_pydict()
            found = metrics.Statistics(
                metrics.directions(self.config, data.facts["scripts"]),
                columns["hypothesis"],
                self._references(data, len(predictions)),
                *(columns["loss"], columns["tokens"], data.split == "test", data.sets),
            )
            self._scored = predictions, found
        return self._scored[1]

    def score(self, data: Pairs, predictions: pa.Table) -> dict[str, float]:
        return self._statistics(data, predictions).scores()

    def score_terms(self, data: Pairs, predictions: pa.Table) -> ScoreTerms:
        """A pair's two directions are drawn together."""
        terms, count = self._statistics(data, predictions).terms(), len(predictions)
        pairs = [example // data.ways for example in range(count)]
        return ScoreTerms(terms, "sentences", pairs, digest(self._references(data, count)))

    def report(self, data: Pairs, predictions: pa.Table) -> dict[str, bytes | pa.Table]:
        ways, count = metrics.directions(self.config, data.facts["scripts"]), len(predictions)
        sources, references = self._texts(data, 0, count), self._references(data, count)
        hypotheses = predictions["hypothesis"].to_pylist()
        return report.files(ways, sources, references, hypotheses, data.sets)

    def predictor(self, model: Translator, assets: Assets) -> TranslationPredictor:
        return TranslationPredictor(model, self.config)

    def huggingface_parts(self, model: Translator) -> HuggingFaceParts | None:
        if not isinstance(model, Pretrained):
            return None
        predictor = TranslationPredictor(model, self.config)
        return model.parts(predictor.way, predictor.decode)

    def ctranslate2_parts(self, model: Translator, assets: Assets) -> CTranslate2Parts | None:
        if isinstance(model, Pretrained):
            return None
        if type(model) is not Transformer:
            raise UsageError(
                f"CTranslate2 has no layers for model.name={self.config.model.name}. "
                "`--format mlflow` exports any model."
            )
        predictor = TranslationPredictor(model, self.config)
        return ctranslate2_parts(model, predictor.way, predictor.decode)

    def model_family(self) -> str:
        model = self.config.model
        if model.pretrained:
            return "pretrained"
        return "wide" if model.name != "hybrid" and model.width >= 256 else model.name

    def adapt(self, weights: Weights, theirs: Assets, model: Translator, ours: Assets) -> Weights:
        """Move each piece's embedding to where this vocabulary has it."""
        if not isinstance(model, TiedTranslator) or FILE not in theirs:
            return weights
        pieces = SentencePiece(theirs[FILE]).names(), SentencePiece(ours[FILE]).names()
        return move_rows(weights, model, {"embedding.weight": pieces})
