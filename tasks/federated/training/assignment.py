"""Sharding a round's clients over the ranks, and loading each client's batches."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain.engine.group import Group
from raytrain.engine.plan import derive_seed, stream
from raytrain.task import Dataset, Indices

from ..config import FederatedConfig
from ..data.partition import Clients
from .algorithms import ALGORITHMS
from .gradients import Gradients

STACK_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}
"""A worker takes as many clients at once as have this many weights between them."""


class ClientChunk(NamedTuple):
    """Clients that are at work together. Rank r has every `size`-th of them, from the r-th."""

    clients: Indices
    own: Indices
    batches: list[Any]
    """One for each step, with examples for all of `own`. Empty if this rank has no client."""


@lru_cache(maxsize=64)  # a large client takes many rounds over one pass
def _passes(seed: int, size: int, first: int, count: int) -> Indices:
    """Return some of a client's passes over its examples, each in a new order."""
    return stream(seed, first * size, count * size).reshape(count, size).argsort().ravel()


class Assigner:
    """What a client is given depends on the seed, the client and the round, never on the rank."""

    def __init__(
        self,
        config: FederatedConfig,
        data: Dataset,
        clients: Clients,
        gradients: Gradients,
        group: Group,
    ) -> None:
        self.config = config
        self.data = data
        self.clients = clients
        self.gradients = gradients
        self.group = group
        weighting = config.federated.weighting
        adaptive = ALGORITHMS[config.federated.algorithm].server is not None
        adaptive = adaptive and not config.federated.dp_epsilon
        by_examples = weighting == "examples" or (weighting == "auto" and adaptive)
        self.masses = clients.sizes.astype(np.float64) if by_examples else np.ones(len(clients))
        """Each client's weight in an average. They are whole numbers, so their sums are exact."""

    def weigh(self, clients: Indices, rows: Tensor) -> Tensor:
        """Return the weighted sum of the clients' rows.

        In float64, the order in which ranks add up float32 rows hardly ever changes a bit.
        """
        masses = torch.from_numpy(self.masses[clients]).to(rows.device, non_blocking=True)
        return masses @ rows.double()

    def chunks(
        self, chosen: Indices, purpose: str, number: int, steps: int, batch: int
    ) -> Iterator[ClientChunk]:
        """Yield the chunks of round `number`, from 0. Each `purpose` has its own order of data."""
        group = self.group
        parts = max(group.size, self.config.train.micro_batches or 1)
        fitting = max(1, STACK_VALUES[group.device.type] // self.gradients.weights.size)
        size = group.size * min(fitting, -(-len(chosen) // parts) or 1)
        for start in range(0, len(chosen), size):
            clients = chosen[start : start + size]
            own = clients[group.rank :: group.size]
            yield ClientChunk(clients, own, self._batches(own, purpose, number, steps, batch))

    def _batches(
        self, own: Indices, purpose: str, number: int, steps: int, batch: int
    ) -> list[Any]:
        count = steps * batch
        indices = np.empty((len(own), count), np.int64)
        seeds = np.empty((len(own), count), np.uint64)
        for row, client in enumerate(own.tolist()):
            examples = self.clients.examples(client)
            seed = derive_seed(self.config.seed, purpose, client)
            first, offset = divmod(number * count, len(examples))
            order = _passes(seed, len(examples), first, -(-(offset + count) // len(examples)))
            indices[row] = examples[order[offset : offset + count]]
            seeds[row] = stream(derive_seed(seed, "example"), number * count, count)
        cuts = (slice(start, start + batch) for start in range(0, count if len(own) else 0, batch))
        return [self.gradients.load(self.data, indices[:, cut], seeds[:, cut]) for cut in cuts]
