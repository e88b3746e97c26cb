"""Client sampling: which clients take part in each round."""

import numpy as np
from numpy.typing import NDArray

from raytrain.engine.plan import derive_seed, shuffled, stream
from raytrain.errors import UsageError
from raytrain.task import Indices

from ..config import FederatedConfig
from ..data.partition import Clients, log_dirichlet, uniform
from .algorithms import ALGORITHMS
from .privacy import secret_uniform

USUAL_COUNT = 20
SHARPNESS = 5.0
"""Of target sampling: a client's odds are exp(-SHARPNESS × its divergence from the target)."""


def _some_of(seed: int, count: int, total: int) -> Indices:
    """Floyd's algorithm (Bentley and Floyd 1987), whose cost does not grow with the total."""
    chosen: set[int] = set()
    for top, drawn in enumerate(stream(seed, 0, count).tolist(), total - count):
        chosen.add(top if (pick := drawn % (top + 1)) in chosen else pick)
    return np.array(sorted(chosen), np.int64)


def _log_odds_of_target(clients: Clients, mixture: NDArray[np.float64]) -> NDArray[np.float64]:
    client, label, share = clients.mix
    target = np.bincount(label, mixture[client] * share).clip(np.finfo(float).tiny)
    terms = share * (np.log(share) - np.log(target[label]))
    return -SHARPNESS * np.bincount(client, terms).astype(np.float64)


class Sampler:
    """Draws without replacement. Raises UsageError if the settings do not fit the clients."""

    def __init__(self, config: FederatedConfig, clients: Clients, secret: bytes = b"") -> None:
        """A private run gives its `secret`: who took part must not be known."""
        self.secret = secret
        self.settings = settings = config.federated
        self.seed = config.seed
        self.total = len(clients)
        periodic = settings.sampling == "periodic"
        pool = settings.block if periodic and settings.block else self.total
        self.count = settings.sampled or min(pool, USUAL_COUNT)
        self.baseline = ALGORITHMS[settings.algorithm].baseline
        self.block = settings.block or self.count
        if self.count > self.total:
            raise UsageError(
                f"federated.sampled={self.count} is more than the {self.total:,} clients that "
                "have examples. Lower it, or raise federated.clients."
            )
        if periodic and (self.block < self.count or self.total % self.block):
            raise UsageError(
                f"federated.block={self.block} must divide the {self.total:,} clients, and be at "
                f"least federated.sampled={self.count}."
            )
        self.size = 1 if self.baseline == "alone" else self.count
        """Clients in a round, or their expected number."""
        self.log_odds: NDArray[np.float64] | None = None
        if settings.sampling in ("dirichlet", "target"):
            seed = derive_seed(self.seed, "odds")
            self.log_odds = log_dirichlet(seed, settings.sampling_alpha, self.total)
            if settings.sampling == "target":
                self.log_odds = _log_odds_of_target(clients, np.exp(self.log_odds))

    def draw(self, number: int) -> Indices:
        """Return the clients of round `number`, which counts from 0, in rising order."""
        if self.baseline == "alone":  # so many seeds in a row give each client one turn
            return shuffled(derive_seed("alone"), self.total)[[self.seed % self.total]]
        if self.baseline == "pooled":
            return np.arange(self.count)
        seed = derive_seed(self.seed, "clients", number)
        if self.settings.sampling == "poisson":
            drawn = secret_uniform(self.secret or str(seed).encode(), "clients", number, self.total)
            return np.flatnonzero(drawn < self.count / self.total)
        if self.log_odds is not None:
            # The first to arrive at exponential times are a draw of one client after another.
            times = np.log(-np.log(uniform(seed, self.total))) - self.log_odds
            return np.sort(np.argpartition(times, self.count - 1)[: self.count])
        if self.settings.sampling == "periodic":
            block = number // self.settings.period % (self.total // self.block)
            return block * self.block + _some_of(seed, self.count, self.block)
        return _some_of(seed, self.count, self.total)
