"""Predicting for held-out examples, and scoring that beside the popularity baseline."""

import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raytrain.data.terms import mean_of
from raytrain.engine.loading import to_device
from raytrain.task import Indices, ScoreTerms

from .. import metrics
from ..data.dataset import Examples, Ranges, make_query
from ..models.base.catalogue import CONTEXT, TEST
from ..models.base.ragged import spans
from ..models.base.recommender import Recommender
from . import ranking


def _length(data: Examples) -> int:
    return min(max(data.config.eval.k), data.catalogue.items)


def _costs(data: Examples, ranges: Ranges) -> Indices:
    """Roughly the most numbers that each example needs at once, whatever the model."""
    config, catalogue = data.config, data.catalogue
    targets = ranges.end - ranges.first
    losses = targets * (1 + data.negatives) * config.model.width
    costs = np.maximum(losses, ranges.end - catalogue.start(CONTEXT)[ranges.user])
    return np.asarray(np.maximum(costs, _length(data) + 4 * targets * data.sampled))


def _predict_chunk(model: Recommender, data: Examples, ranges: Ranges) -> dict[str, Tensor]:
    config, columns = data.config, {}
    query = make_query(ranges.user, data.history(ranges.user, ranges.first))
    codes = model.encode(to_device(query, model.device, config.train.precision))
    popular = config.model.sampling == "popular"
    drawn = data.fixed_negatives(ranges, data.negatives, popular) if data.negatives else None
    targets = data.targets(*spans(ranges.first, ranges.end), drawn)
    targets = to_device(targets, model.device, config.train.precision)
    if model.objective(config.model):
        losses = model.losses(codes, targets).double()
        columns["loss"] = losses.new_zeros(len(codes)).index_add_(0, targets.code, losses)
    if config.labelled:
        columns["estimate"] = model.estimates(model.score(codes, targets.code, targets.items)[:, 0])
    elif data.sampled:
        columns["items"] = ranking.rank_among(model, codes, data.candidates(ranges), _length(data))
    else:
        columns["items"] = ranking.rank_all(model, codes, data.excluded(ranges), _length(data))[1]
    return columns


def predict(model: Recommender, data: Examples, ranges: Ranges) -> dict[str, Any]:
    history = ranges.first - data.catalogue.start(CONTEXT)[ranges.user]
    longest = min(int(history.max()), data.config.model.history)
    own = model.encoding_floats(int(history.max()) if model.reads == "set" else longest)
    if model.objective(data.config.model) == "softmax":
        own = max(own, data.catalogue.items)
    elif not (data.sampled or data.config.labelled):
        own = max(own, ranking.floats_of_rank_all(model, _length(data)))
    with torch.autocast(model.device.type, enabled=False):  # 16 bits would tie many scores
        parts = [
            _predict_chunk(model, data, ranges.take(chunk))
            for chunk in ranking.chunks(np.maximum(_costs(data, ranges), own), model.device)
        ]
    columns: dict[str, Any] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if (items := columns.get("items")) is not None:
        flat = items.flatten().int().cpu().numpy()
        columns["items"] = pa.FixedSizeListArray.from_arrays(flat, items.shape[1])
    return columns


def ranked_items(predictions: pa.Table) -> Indices:
    flat = predictions["items"].combine_chunks().flatten().to_numpy()
    return np.asarray(flat, np.int64).reshape(len(predictions), -1)


def _scores(data: Examples, ranges: Ranges, answers: Any) -> dict[str, float]:
    catalogue, evaluation = data.catalogue, data.config.eval
    if catalogue.label is not None:
        return metrics.of_labels(
            catalogue.label[ranges.first].astype(float), answers, catalogue.binary
        )
    given = answers, data.relevant(ranges), catalogue.counts, evaluation.metrics, evaluation.k
    return metrics.of_lists(*given) | (metrics.by_popularity(*given) if data.part == TEST else {})


def _popular(data: Examples, ranges: Ranges) -> Indices:
    order = data.catalogue.by_popularity
    if data.sampled:
        return ranking.popular_among(order, data.candidates(ranges), _length(data))
    return ranking.popular_unseen(order, data.excluded(ranges), _length(data))


def baseline(data: Examples, count: int) -> dict[str, float]:
    """Score popularity under the same protocol. Validation shows only the monitored metric."""
    catalogue, ranges = data.catalogue, data.ranges.take(slice(count))
    if data.config.labelled:
        answers: Any = catalogue.item_means[catalogue.item[ranges.first]]
    else:
        parts = ranking.chunks(_costs(data, ranges))
        answers = np.concatenate([_popular(data, ranges.take(chunk)) for chunk in parts])
    scores = _scores(data, ranges, answers)
    if data.part != TEST:
        monitor = (data.config.train.monitor or "").removeprefix("val/")
        name = monitor if monitor in scores else next(iter(scores))
        scores = {name: scores[name]}
    return {f"baseline/{name}": value for name, value in scores.items()}


def score(data: Examples, predictions: pa.Table) -> dict[str, float]:
    ranges = data.ranges.take(slice(len(predictions)))
    answers = (
        predictions["estimate"].to_numpy() if data.config.labelled else ranked_items(predictions)
    )
    scores = _scores(data, ranges, answers)
    if "loss" in predictions.column_names:
        scores["loss"] = predictions["loss"].to_numpy().sum() / (ranges.end - ranges.first).sum()
    return scores


def score_terms(data: Examples, predictions: pa.Table) -> ScoreTerms:
    catalogue, evaluation, ranges = data.catalogue, data.config.eval, data.ranges
    if catalogue.label is not None:
        labels, estimates = catalogue.label[ranges.first], predictions["estimate"].to_numpy()
        terms = metrics.label_terms(labels.astype(float), estimates, catalogue.binary)
    else:
        given = ranked_items(predictions), data.relevant(ranges), catalogue.counts
        terms = metrics.list_terms(*given, evaluation.metrics, evaluation.k)
    if "loss" in predictions.column_names:
        terms["loss"] = mean_of(predictions["loss"].to_numpy(), ranges.end - ranges.first)
    held = np.concatenate([ranges.user, catalogue.item[ranges.first]]).astype(np.int64)
    return ScoreTerms(terms, "users", ranges.user, hashlib.sha256(held.data).hexdigest())
