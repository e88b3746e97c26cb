"""Client-level differential privacy: DP-FedAvg (McMahan et al. 2018), with Opacus's accountant."""

import hashlib
import logging
import math
import warnings
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.errors import UsageError

from ..config import Federation
from ..data.partition import as_uniform

USUAL_DELTA = 1e-5
ORDERS = [*(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 64), 128, 256, 512, 1024]
"""Those of the Rényi divergence. The best one gives ε."""


def usual_delta(clients: int) -> float:
    """A δ near 1 / clients would allow a release that gives one client away."""
    return float(min(USUAL_DELTA, 10 ** -math.ceil(math.log10(10 * clients))))


def secret_uniform(secret: bytes, purpose: str, number: int, count: int) -> NDArray[np.float64]:
    """Numbers strictly between 0 and 1, from a cryptographic stream."""
    drawn = hashlib.shake_256(secret + f"{purpose} {number}".encode()).digest(8 * count)
    return as_uniform(np.frombuffer(drawn, "<u8"))


@lru_cache
def _accountant() -> Any:
    # Without a handler there, the import would send every library's INFO lines to the terminal:
    # https://github.com/meta-pytorch/opacus/blob/v1.6.0/opacus/utils/module_utils.py#L25
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return import_module("opacus.accountants.analysis.rdp")
    finally:
        logging.root.removeHandler(handler)


@lru_cache
def _divergences(rate: float, multiplier: float) -> NDArray[np.float64]:
    found = _accountant().compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=ORDERS)
    return np.array(found)


def epsilon(rate: float, multiplier: float, rounds: int, delta: float) -> float:
    """Return what so many rounds of the sampled Gaussian mechanism spend."""
    with warnings.catch_warnings(action="ignore"):  # of an order at either end: the bound holds
        spent, _ = _accountant().get_privacy_spent(
            orders=ORDERS, rdp=_divergences(rate, multiplier) * rounds, delta=delta
        )
    return max(0.0, float(spent)) if rounds else 0.0


@lru_cache
def _multiplier(rate: float, rounds: int, budget: float, delta: float) -> float:
    """The least noise that keeps the budget, rounded up so that every machine finds the same."""
    from scipy.optimize import brentq

    def excess(power: float) -> float:
        return epsilon(rate, 10**power, rounds, delta) - budget

    if excess(5) > 0:
        raise UsageError(f"No amount of noise keeps federated.dp_epsilon={budget:g}. Raise it.")
    power = brentq(excess, -2, 5, xtol=1e-6) if excess(-2) > 0 else -2
    return float(10 ** (math.ceil(power * 1e4 + 0.1) / 1e4))


class Budget:
    """The accounting of a run, from settings that `prepare` has filled in."""

    def __init__(self, settings: Federation, clients: int) -> None:
        assert settings.dp_epsilon and settings.dp_delta and settings.dp_rounds
        assert settings.sampled
        self.rate, self.delta = settings.sampled / clients, settings.dp_delta
        self.multiplier = _multiplier(
            self.rate, settings.dp_rounds, settings.dp_epsilon, self.delta
        )

    def spent(self, rounds: int) -> float:
        return epsilon(self.rate, self.multiplier, rounds, self.delta)


class GaussianMechanism:
    def __init__(self, settings: Federation, clients: int, secret: bytes) -> None:
        self.budget, self.secret = Budget(settings, clients), secret
        self.clip, self.expected = settings.dp_clip, settings.sampled or 1

    def clipped(self, changes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clients' changes with norms of at most `dp_clip`, and how many were cut."""
        changes = changes.double()
        norms = torch.linalg.vector_norm(changes, dim=1, keepdim=True)
        return changes * (self.clip / norms.clamp(min=self.clip)), (norms > self.clip).sum()

    def mean(self, total: Tensor, step: int) -> Tensor:
        """The divisor is the expected number of clients, and never how many came."""
        drawn = torch.from_numpy(secret_uniform(self.secret, "noise", step, len(total)))
        noise: Tensor = torch.special.ndtri(drawn.to(total.device, non_blocking=True))
        return total.add(noise, alpha=self.budget.multiplier * self.clip) / self.expected
