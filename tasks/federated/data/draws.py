"""Random numbers that partitions and client sampling share."""

import numpy as np
from numpy.typing import NDArray

from raytrain.engine.plan import derive_seed, stream


def uniform(seed: int, count: int) -> NDArray[np.float64]:
    """Return numbers strictly between 0 and 1."""
    return ((stream(seed, 0, count) >> np.uint64(12)) + 0.5) / 2.0**52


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
