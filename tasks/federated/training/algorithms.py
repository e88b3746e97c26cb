"""The algorithms, each a choice among four rules, and the clipped step that they share.

FedAvg: McMahan et al. 2017. FedProx: Li et al. 2020. SCAFFOLD: Karimireddy et al. 2020. FedAdam and
FedYogi: Reddi et al. 2021. EPISODE and EPISODE++: Crawshaw, Bao and Liu, ICLR and NeurIPS 2023.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..config import AlgorithmName, FederatedConfig


@dataclass(frozen=True)
class Algorithm:
    steps: Literal["local", "once", "every_batch"] = "local"
    """Clients step on their own, or the server does on their gradients: once, or for each batch."""
    drift: Literal["proximal", "fresh", "remembered"] | None = None
    """What holds a client back: a pull to the server's model, or a kind of control variate."""
    clips: Literal["step", "round"] | None = None
    """Whose norm decides: each step's direction, or the mean control variate for a whole round."""
    server: Literal["adam", "yogi"] | None = None
    baseline: Literal["alone", "pooled"] | None = None
    """No federation: one client trains by itself, or all examples are in one place."""

    @property
    def can_be_private(self) -> bool:
        return self.steps == "local" and self.drift in (None, "proximal") and not self.baseline


ALGORITHMS: Mapping[AlgorithmName, Algorithm] = {
    "fedavg": Algorithm(),
    "local_clip": Algorithm(clips="step"),
    "fedprox": Algorithm(drift="proximal"),
    "scaffold": Algorithm(drift="remembered"),
    "scaffold_clip": Algorithm(drift="remembered", clips="step"),
    "episode": Algorithm(drift="fresh", clips="round"),
    "episode_mem": Algorithm(drift="remembered", clips="round"),
    "minibatch_clip": Algorithm(steps="once", clips="step"),
    "naive_parallel_clip": Algorithm(steps="every_batch", clips="step"),
    "minibatch_sgd": Algorithm(steps="once"),
    "fedadam": Algorithm(server="adam"),
    "fedyogi": Algorithm(server="yogi"),
    "local_only": Algorithm(baseline="alone"),
    "centralised": Algorithm(steps="every_batch", baseline="pooled"),
}


class Descent:
    """Steps along a direction. The schedule scales the rate and the clipped length alike."""

    def __init__(self, config: FederatedConfig) -> None:
        self.clips = ALGORITHMS[config.federated.algorithm].clips is not None
        self.lr = config.optim.lr
        self.length = config.federated.clip or self.lr

    def __call__(
        self, weights: Tensor, direction: Tensor, rate: float, judged: Tensor | None = None
    ) -> Tensor | int:
        """Move each row of `weights` in place, and return how many steps were clipped.

        `judged` is the norm that decides for all rows. Without it, each row's own does.
        """
        if not self.clips:
            weights.sub_(direction, alpha=self.lr * rate)
            return 0
        norms = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
        clipped = (norms if judged is None else judged.expand_as(norms)) > self.length / self.lr
        sizes = torch.where(clipped, self.length / (norms + 1e-10), self.lr)
        weights.addcmul_(direction, sizes, value=-rate)
        return clipped.sum()
