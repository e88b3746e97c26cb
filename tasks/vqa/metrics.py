"""Scoring predictions. Each score is computed once, over all examples of a split."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raytrain.data.terms import mean_of
from raytrain.storage.cache import digest
from raytrain.task import ScoreTerms

from .data.accuracy import accuracy, token_f1
from .data.dataset import Questions
from .data.encode import IGNORED
from .data.vocabulary import Head, Vocabulary

MONITORS: Mapping[Head, Mapping[str, Literal["min", "max"]]] = {
    "open": {"accuracy": "max", "token_f1": "max", "loss": "min"},
    "choice": {"accuracy": "max", "loss": "min"},
    "count": {"mse": "min", "mse_rounded": "min", "accuracy": "max", "loss": "min"},
}


def rounded_counts(outputs: list[float], vocabulary: Vocabulary) -> list[str]:
    rounded = np.nan_to_num(outputs).round().clip(0, vocabulary.max_count)
    return [str(int(count)) for count in rounded]


def answers(data: Questions, predictions: pa.Table) -> list[str]:
    """Return the predicted answers as text."""
    vocabulary, outputs = data.vocabulary, predictions["output"].to_pylist()
    if vocabulary.head == "count":
        return rounded_counts(outputs, vocabulary)
    if vocabulary.head == "choice":
        choices = data.table["choices"].to_pylist()
        return [each[output] for each, output in zip(choices, outputs, strict=False)]
    return [vocabulary.answers[output] for output in outputs]


def accuracies(data: Questions, guesses: list[str]) -> list[float]:
    """Score the first questions: 0 or 1, or by soft accuracy where there are several answers."""
    truth = data.table.slice(0, len(guesses))
    if "answers" not in truth.column_names:
        return [float(a == b) for a, b in zip(guesses, truth["answer"].to_pylist(), strict=True)]
    loosely = data.vocabulary.head != "choice"
    pairs = zip(guesses, truth["answers"].to_pylist(), strict=True)
    return [accuracy(guess, given, loosely) for guess, given in pairs]


def _overlaps(truth: Mapping[str, list[Any]], guesses: list[str]) -> list[float]:
    given = truth.get("answers") or [[each] for each in truth["answer"]]
    return list(map(token_f1, guesses, given))


def score(data: Questions, predictions: pa.Table) -> dict[str, float]:
    truth = data.table.slice(0, len(predictions)).to_pydict()
    labels, predicted = np.array(truth["label"]), answers(data, predictions)
    right = np.array(accuracies(data, predicted))
    loss = sum(predictions["loss"].to_pylist()) / max(1, int((labels != IGNORED).sum()))
    scores = {}
    if data.vocabulary.head == "count":
        scores = {"mse": loss, "mse_rounded": np.square(np.array(predicted, float) - labels).mean()}
    scores |= {"accuracy": right.mean(), "loss": loss}
    if data.vocabulary.head == "open":
        scores["token_f1"] = np.mean(_overlaps(truth, predicted))
    types = np.array(truth["type"])
    for name in sorted(set(truth["type"])):
        scores[f"accuracy_by_type/{name}"] = right[types == name].mean()
    for baseline in ("question_only", "commonest_answer"):
        if baseline in truth:  # new data has no training split to take them from
            scores[f"baseline/{baseline}"] = np.mean(accuracies(data, truth[baseline]))
    return {name: float(value) for name, value in scores.items()}


def score_terms(data: Questions, predictions: pa.Table) -> ScoreTerms:
    """The questions about one video are drawn together, whichever segments they are about."""
    truth, predicted = data.table.to_pydict(), answers(data, predictions)
    head = data.vocabulary.head
    labels, types = np.array(truth["label"]), np.array(truth["type"])
    right = np.array(accuracies(data, predicted))
    terms = {"accuracy": mean_of(right), "loss": mean_of(predictions["loss"], labels != IGNORED)}
    if head == "count":
        errors = np.array(predicted, float) - labels
        terms |= {"mse": terms["loss"], "mse_rounded": mean_of(errors**2)}
    if head == "open":
        terms["token_f1"] = mean_of(_overlaps(truth, predicted))
    for name in sorted(set(truth["type"])):
        terms[f"accuracy_by_type/{name}"] = mean_of(right * (types == name), types == name)
    return ScoreTerms(terms, "videos or images", truth["media"], digest(truth["question"]))
