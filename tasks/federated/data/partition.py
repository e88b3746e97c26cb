"""Partitioning the training examples among clients: by heterogeneity, Dirichlet or user."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain.engine.plan import derive_seed, shuffled, stream
from raytrain.errors import UsageError
from raytrain.task import Indices, Seeds

from ..config import MAX_CLIENTS, Federation

CLIENTS, HETEROGENEITY, ALPHA = 8, 0.7, 0.5


def as_uniform(words: Seeds) -> NDArray[np.float64]:
    """Turn random words into numbers strictly between 0 and 1."""
    return ((words >> np.uint64(12)) + 0.5) / 2.0**52


def uniform(seed: int, count: int) -> NDArray[np.float64]:
    return as_uniform(stream(seed, 0, count))


def log_dirichlet(seed: int, alpha: float, count: int) -> NDArray[np.float64]:
    """Return the logarithms of one draw from a symmetric Dirichlet distribution.

    At a small alpha the shares themselves underflow, so Gamma(a) is taken as Gamma(a + 1) U^(1/a).
    The legacy generator is the one whose numbers NumPy keeps the same in every release.
    """
    gammas = np.random.RandomState(seed % 2**32).standard_gamma(alpha + 1, count)
    logs: NDArray[np.float64] = np.log(gammas)
    logs += np.log(uniform(derive_seed(seed, "boost"), count)) / alpha
    logs -= logs.max()
    logs -= np.log(np.exp(logs).sum())
    return logs


class LabelShares(NamedTuple):
    """The share of each label that a client has at all, ordered by client."""

    client: Indices
    label: Indices
    share: NDArray[np.float64]


class Clients:
    """The clients that have examples, counted from 0 without gaps."""

    def __init__(self, owners: Indices, labels: Indices) -> None:
        self.numbers, self.owners, self.sizes = np.unique(
            owners, return_inverse=True, return_counts=True
        )
        """`numbers` are those from before any empty client was left out."""
        self._labels = labels
        self._order = np.argsort(self.owners, kind="stable")
        self._edges = np.append(0, self.sizes.cumsum())

    def __len__(self) -> int:
        return len(self.sizes)

    def examples(self, client: int) -> Indices:
        return self._order[self._edges[client] : self._edges[client + 1]]

    @cached_property
    def mix(self) -> LabelShares:
        classes = int(self._labels.max()) + 1
        pairs, counts = np.unique(self.owners * classes + self._labels, return_counts=True)
        client, label = np.divmod(pairs, classes)
        return LabelShares(client, label, counts / self.sizes[client])


def pooled(labels: Indices, count: int, seed: int) -> Clients:
    """Equal random shards. A batch from each of them is a batch from all examples."""
    return Clients(shuffled(derive_seed(seed, "pooled"), len(labels)) % count, labels)


def _classes(labels: Indices, seed: int) -> list[Indices]:
    """Return each class's examples, shuffled."""
    order = shuffled(derive_seed(seed, "partition"), len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return np.split(order, np.bincount(labels).cumsum()[:-1])


def _shard_pools(even: Indices, skewed: Indices, count: int) -> Indices:
    """Give client j the j-th shard of each pool, and return the owner of each item.

    One pool's remainder goes to the first clients and the other's to the last, so no client is
    empty while there are enough items.
    """
    owners, clients = np.empty(len(even) + len(skewed), np.int64), np.arange(count)
    for pool, queue in ((even, clients), (skewed, clients[::-1])):
        owners[pool] = clients.repeat(len(pool) // count + (queue < len(pool) % count))
    return owners


def by_heterogeneity(labels: Indices, count: int, heterogeneity: float, seed: int) -> Indices:
    """The partition of the EPISODE papers, after Karimireddy et al. 2020."""
    cut = [
        np.split(each, [round((1 - heterogeneity) * len(each))]) for each in _classes(labels, seed)
    ]
    even, skewed = (np.concatenate(parts) for parts in zip(*cut, strict=True))
    return _shard_pools(even[shuffled(derive_seed(seed, "pool"), len(even))], skewed, count)


def users_by_heterogeneity(
    labels: Indices, users: Indices, count: int, heterogeneity: float, seed: int
) -> Indices:
    """Assign entire users, sorted by mean label: of two classes, their share of the second."""
    _, users, sizes = np.unique(users, return_inverse=True, return_counts=True)
    order = shuffled(derive_seed(seed, "users"), len(sizes))
    even, skewed = np.split(order, [round((1 - heterogeneity) * len(order))])
    leaning = np.bincount(users, labels) / sizes
    return _shard_pools(even, skewed[np.argsort(leaning[skewed], kind="stable")], count)[users]


def by_dirichlet(labels: Indices, count: int, alpha: float, seed: int) -> Indices:
    """Divide each class among the clients in shares drawn from Dir(alpha)."""
    owners = np.empty(len(labels), np.int64)
    for label, examples in enumerate(_classes(labels, seed)):
        shares = np.exp(log_dirichlet(derive_seed(seed, "shares", label), alpha, count))
        places = (np.arange(len(examples)) + 0.5) / max(1, len(examples))
        owners[examples] = np.searchsorted(shares.cumsum()[:-1], places)
    return owners


def _kind(settings: Federation, users: int, natural: bool) -> str:
    kind: str = settings.partition
    if kind == "auto" and settings.alpha is not None:
        kind = "dirichlet"
    elif kind == "auto":
        unasked = settings.clients is None and settings.heterogeneity is None
        kind = "user" if users and natural and unasked else "heterogeneity"
    for key, owner in (("heterogeneity", "heterogeneity"), ("alpha", "dirichlet")):
        if getattr(settings, key) is not None and kind != owner:
            raise UsageError(
                f"federated.{key} belongs to federated.partition={owner}, and the partition is "
                f"{kind}. Clear it with federated.{key}=none."
            )
    return kind


def resolve(settings: Federation, users: int, natural: bool) -> dict[str, Any]:
    """Return the partition's settings, filled in. `natural` users are clients unless told."""
    kind = _kind(settings, users, natural)
    filled: dict[str, Any] = {"partition": kind, "clients": settings.clients or CLIENTS}
    if kind == "dirichlet":
        return filled | {"alpha": settings.alpha or ALPHA}
    if kind == "heterogeneity":
        if settings.clients == 1 and settings.heterogeneity:
            raise UsageError("One client has all the data, so federated.heterogeneity must be 0.")
        usual = HETEROGENEITY if filled["clients"] > 1 else 0.0
        given = settings.heterogeneity
        return filled | {"heterogeneity": usual if given is None else given}
    if not users:
        raise UsageError(
            "federated.partition=user needs users, and this data has none. "
            "In a table, name their column with data.user."
        )
    if users > MAX_CLIENTS or settings.clients not in (None, users):
        raise UsageError(
            f"federated.partition=user makes a client of each of the {users:,} training users, and "
            f"may make {MAX_CLIENTS:,}. Clear federated.clients, or pool the users into that many "
            "with federated.partition=heterogeneity."
        )
    return filled | {"clients": users}


def assign(settings: Federation, labels: Indices, users: Indices | None, seed: int) -> Clients:
    """Assign the examples to clients, by settings that `resolve` has filled in."""
    count, heterogeneity = settings.clients or CLIENTS, settings.heterogeneity or 0.0
    if settings.partition == "dirichlet":
        owners = by_dirichlet(labels, count, settings.alpha or ALPHA, seed)
    elif users is None:
        owners = by_heterogeneity(labels, count, heterogeneity, seed)
    elif settings.partition == "user":
        owners = users
    else:
        owners = users_by_heterogeneity(labels, users, count, heterogeneity, seed)
    return Clients(owners, labels)
