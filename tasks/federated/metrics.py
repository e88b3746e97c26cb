"""Losses, and the scores of a split, each computed once over all its examples."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.task import Indices

from .data.dataset import UNSEEN
from .data.partition import Clients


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
