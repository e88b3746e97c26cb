"""Losses, and the scores of a split, each computed once over all its examples."""

from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.data.terms import auc_terms, mean_of
from raytrain.task import Indices, Terms

from .data.dataset import UNSEEN, Examples
from .data.partition import Clients

AUC_CLASSES = 100
"""With more, no AUC is computed: it needs each class's probability for each example."""


def hinge(scores: Tensor, labels: Tensor) -> Tensor:
    """Crammer and Singer (2001): how far the worst rival is within a margin of 1."""
    classes = torch.arange(scores.shape[1], device=scores.device)
    own = labels[:, None] == classes.view(-1, *[1] * (labels.ndim - 1))
    return (scores + ~own).max(1).values - (scores * own).sum(1)


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    # F.cross_entropy has no deterministic CUDA kernel for scores with a third axis:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/__init__.py#L1459
    return -scores.log_softmax(1).gather(1, labels[:, None]).squeeze(1)


LOSSES = {"hinge": hinge, "cross_entropy": cross_entropy}


def column(predictions: pa.Table, name: str) -> NDArray[np.generic]:
    return np.from_dlpack(predictions[name].combine_chunks())  # to_numpy would import pandas


def monitors(val: Examples) -> dict[str, Literal["min", "max"]]:
    ranked = len(val.schema.classes) <= AUC_CLASSES and len(np.unique(val.labels)) > 1
    others = ["macro_f1", "balanced_accuracy", *["auc"] * ranked]
    return {"accuracy": "max", "loss": "min", **dict.fromkeys(others, "max")}


def _areas(labels: Indices, predictions: pa.Table) -> list[tuple[float, NDArray[np.float64]]]:
    """Each class of the split against the rest."""
    if "log_probabilities" not in predictions.column_names or len(np.unique(labels)) < 2:
        return []
    flat = predictions["log_probabilities"].combine_chunks().flatten()
    estimates = np.asarray(np.from_dlpack(flat), float).reshape(len(labels), -1)
    known = np.unique(labels[labels != UNSEEN])
    return [auc_terms(labels == each, estimates[:, each]) for each in known]


def class_scores(labels: Indices, predictions: pa.Table) -> dict[str, float]:
    """As scikit-learn defines them. Labels that training lacks count as one more class."""
    true, guessed = labels - UNSEEN, column(predictions, "output").astype(int) - UNSEEN
    size = max(true.max(), guessed.max()) + 1
    hits, given, said = (
        np.bincount(x, minlength=size) for x in (true[true == guessed], true, guessed)
    )
    either = given + said > 0
    scores = {
        "macro_f1": (2 * hits[either] / (given + said)[either]).mean(),
        "balanced_accuracy": (hits[given > 0] / given[given > 0]).mean(),
    }
    areas = [area for area, _ in _areas(labels, predictions)]
    return scores | ({"auc": float(np.mean(areas))} if areas else {})


def terms(labels: Indices, predictions: pa.Table, classes: int) -> dict[str, Terms]:
    from scipy import sparse

    guessed = column(predictions, "output").astype(int)
    right, rows = guessed == labels, np.arange(len(labels))

    def by_class(chosen: Indices, totals: NDArray[np.generic]) -> sparse.csr_array:
        """A total and a count of 1, in the pair of columns of each row's class."""
        columns = 2 * (chosen - UNSEEN)
        places = np.tile(rows, 2), np.append(columns, columns + 1)
        values = np.append(totals, np.ones(len(rows)))
        return sparse.csr_array((values, places), (len(rows), 2 * classes + 2))

    found = {
        "accuracy": mean_of(right),
        "loss": mean_of(column(predictions, "loss"), labels != UNSEEN),
        "macro_f1": Terms(by_class(labels, right) + by_class(guessed, right)),
        "balanced_accuracy": Terms(by_class(labels, right)),
    }
    areas = [rows for _, rows in _areas(labels, predictions)]
    return found | ({"auc": Terms(np.hstack(areas))} if areas else {})


def accuracy_by_mix(
    clients: Clients, labels: Indices, right: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return each client's accuracy on a split that is reweighted to the client's own labels.

    Classes that the split lacks are left out, and a client that has no others gets NaN.
    """
    client, label, share = clients.mix
    seen, classes = labels != UNSEEN, int(label.max()) + 1
    counts = np.bincount(labels[seen], minlength=classes)
    by_class = np.bincount(labels[seen], right[seen], classes) / counts.clip(1)
    covered = np.bincount(client, share * (counts[label] > 0))
    return np.bincount(client, share * by_class[label]) / np.where(covered > 0, covered, np.nan)


def accuracy_by_user(users: Indices, right: NDArray[np.bool_]) -> NDArray[np.float64]:
    _, users, counts = np.unique(users, return_inverse=True, return_counts=True)
    return np.bincount(users, right) / counts


def client_statistics(accuracies: NDArray[np.float64]) -> dict[str, float]:
    known = accuracies[~np.isnan(accuracies)]
    if not len(known):
        return {}
    lowest, tenth, median, highest = np.percentile(known, [0, 10, 50, 100]).tolist()
    figures = {"min": lowest, "p10": tenth, "median": median, "max": highest, "std": known.std()}
    return {f"client_accuracy/{name}": float(value) for name, value in figures.items()}
