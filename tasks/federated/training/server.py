"""The adaptive server optimizers (Reddi et al. 2021), with the rates of Flower 1.42."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from ..config import FederatedConfig

RATES = {"adam": 0.1, "yogi": 0.01}


class AdaptiveServer:
    """Takes the clients' mean change as a gradient, with its sign turned."""

    def __init__(
        self, kind: Literal["adam", "yogi"], config: FederatedConfig, like: Tensor
    ) -> None:
        self.kind = kind
        self.lr = config.federated.server_lr or RATES[kind]
        self.eps = config.federated.server_eps
        self.betas = config.optim.betas
        self.first = torch.zeros_like(like)
        self.second = torch.zeros_like(like)

    def step(self, weights: Tensor, change: Tensor, number: int) -> Tensor:
        """Return the weights after round `number`, which counts from 1."""
        beta1, beta2 = self.betas
        change = change.to(weights.dtype)
        square, lr = change.square(), self.lr
        self.first.lerp_(change, 1 - beta1)
        if self.kind == "adam":
            self.second.lerp_(square, 1 - beta2)
            lr *= math.sqrt(1 - beta2 ** (number + 1)) / (1 - beta1 ** (number + 1))
        else:
            self.second.addcmul_(square, (self.second - square).sign(), value=beta2 - 1)
        return weights.addcdiv(self.first, self.second.sqrt() + self.eps, value=lr)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "second": self.second}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.first.copy_(stored["first"])
        self.second.copy_(stored["second"])
