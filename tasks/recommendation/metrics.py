"""The metrics, each computed once over all examples, by RecBole's definitions."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from raytrain.data.terms import auc_terms, mean_of
from raytrain.task import Indices, Terms

from .models.base.ragged import Lists, contains

Floats = NDArray[np.float64]
TAIL = 0.1
"""Share of the training items that the metric `tail` counts."""
HEAD = 0.2
"""Share of the training items that count as popular, where scores are reported apart."""
APART = ("ndcg", "recall")
LOWER_IS_BETTER = ("loss", "log_loss", "mae", "rmse", "gini", "popularity")


def hits(lists: Indices, relevant: Lists) -> NDArray[np.bool_]:
    """Mark the listed items that are in the sorted sets."""
    keys = np.arange(len(lists))[:, None] << 32 | np.maximum(lists, 0)
    return contains(relevant.keys(), keys) & (lists >= 0)


def _accuracy(found: NDArray[np.bool_], relevant: Indices, k: int) -> dict[str, Floats]:
    ranks, count = np.arange(1, found.shape[1] + 1), found.sum(1)
    gains, possible = 1 / np.log2(ranks + 1), np.minimum(relevant, k)
    return {
        "ndcg": (found * gains).sum(1) / gains.cumsum()[possible - 1],
        "recall": count / relevant,
        "mrr": (found / ranks).max(1),
        "hit": np.minimum(count, 1.0),
        "precision": count / k,
        "map": (found * found.cumsum(1) / ranks).sum(1) / possible,
    }


def _diversity(lists: Indices, counts: Indices) -> dict[str, Floats]:
    listed, items = lists >= 0, len(counts)
    shown = np.sort(np.bincount(lists[listed], minlength=items))
    trained = np.flatnonzero(counts)
    rare = np.zeros(items, bool)
    rarest_first = trained[counts[trained].argsort(kind="stable")]
    rare[rarest_first[: max(1, int(TAIL * len(trained)))]] = True
    lengths = np.maximum(listed.sum(1), 1)
    return {
        "coverage": shown > 0,
        "gini": (2 * np.arange(1, items + 1) - items - 1) * shown / max(1, shown.sum()),
        "popularity": (counts[lists] * listed).sum(1) / lengths,
        "tail": (rare[lists] & listed).sum(1) / lengths,
    }


def of_lists(
    lists: Indices, relevant: Lists, counts: Indices, names: Sequence[str], cutoffs: Sequence[int]
) -> dict[str, float]:
    """Score rows of items, best first, where −1 fills a short list. `counts` are of training."""
    found = hits(lists, relevant)
    scores: dict[str, float] = {}
    for k in cutoffs:
        terms = _accuracy(found[:, :k], relevant.sizes, k) | _diversity(lists[:, :k], counts)
        scores |= {f"{name}_at_{k}": float(terms[name].mean()) for name in names}
    return scores


def _apart(
    lists: Indices, relevant: Lists, counts: Indices, names: Sequence[str], cutoffs: Sequence[int]
) -> Iterator[tuple[str, NDArray[np.bool_], Floats]]:
    """Yield a score's name, the lists that count for it, and their values."""
    trained = np.sort(counts[counts > 0])[::-1]
    popular = counts[relevant.item] >= trained[max(1, int(HEAD * len(trained))) - 1]
    for group, own in (("popular", relevant.where(popular)), ("rare", relevant.where(~popular))):
        found, sizes = hits(lists, own)[own.sizes > 0], own.sizes[own.sizes > 0]
        for k in cutoffs if len(sizes) else ():
            terms = _accuracy(found[:, :k], sizes, k)
            for name in (each for each in APART if each in names):
                yield f"{group}/{name}_at_{k}", own.sizes > 0, terms[name]


def by_popularity(
    lists: Indices, relevant: Lists, counts: Indices, names: Sequence[str], cutoffs: Sequence[int]
) -> dict[str, float]:
    """Score the same lists on the popular held-out items alone, and on the rare ones.

    Each is a mean over the lists that have such an item. Equally frequent items stay together.
    """
    found = _apart(lists, relevant, counts, names, cutoffs)
    return {name: float(values.mean()) for name, _, values in found}


def list_terms(
    lists: Indices, relevant: Lists, counts: Indices, names: Sequence[str], cutoffs: Sequence[int]
) -> dict[str, Terms]:
    """Coverage and the Gini index describe all lists together, and have no terms."""
    found, terms = hits(lists, relevant), dict[str, Terms]()
    for k in cutoffs:
        values = _accuracy(found[:, :k], relevant.sizes, k) | _diversity(lists[:, :k], counts)
        terms |= {f"{n}_at_{k}": mean_of(values[n]) for n in names if n not in ("coverage", "gini")}
    for name, counted, own in _apart(lists, relevant, counts, names, cutoffs):
        totals = np.zeros(len(lists))
        totals[counted] = own
        terms[name] = mean_of(totals, counted)
    return terms


def auc(labels: Floats, estimates: Floats) -> float:
    """The chance that a row with label 1 is above one with label 0. A tie counts half."""
    return auc_terms(labels > 0.5, estimates)[0]


def _log_losses(labels: Floats, estimates: Floats) -> Floats:
    clipped = estimates.clip(1e-15, 1 - 1e-15)
    return np.asarray(-labels * np.log(clipped) - (1 - labels) * np.log1p(-clipped))


def label_terms(labels: Floats, estimates: Floats, binary: bool) -> dict[str, Terms]:
    errors = estimates - labels
    terms = {"rmse": mean_of(errors**2, formula="root"), "mae": mean_of(abs(errors))}
    if binary:
        terms["log_loss"] = mean_of(_log_losses(labels, estimates))
        if 0 < (labels > 0.5).sum() < len(labels):
            terms["auc"] = Terms(auc_terms(labels > 0.5, estimates)[1])
    return terms


def of_labels(labels: Floats, estimates: Floats, binary: bool) -> dict[str, float]:
    """AUC is left out where all labels are the same."""
    errors, scores = estimates - labels, {}
    if binary:
        if 0 < (labels > 0.5).sum() < len(labels):
            scores["auc"] = auc(labels, estimates)
        scores["log_loss"] = float(_log_losses(labels, estimates).mean())
    return scores | {"rmse": float(np.sqrt((errors**2).mean())), "mae": float(abs(errors).mean())}
