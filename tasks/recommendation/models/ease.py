"""EASE, a linear autoencoder with a closed form (Steck, 2019)."""

from math import isqrt
from typing import ClassVar

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.errors import UsageError
from raytrain.task import Loss

from .base.catalogue import Catalogue
from .base.config import RecommenderModel
from .base.recommender import ClosedForm, Query

MAX_ITEMS = 30_000
BYTES_PER_PAIR = 20
"""At the peak of a fit: the float32 weights and two float64 matrices, each items × items."""


class Ease(ClosedForm):
    """A query's code is its row of scores."""

    reads = "set"
    defaults: ClassVar = {**ClosedForm.defaults, "model.l2": 250}
    uses = ("l2",)

    def __init__(self, settings: RecommenderModel, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.weights = nn.Buffer(torch.zeros(catalogue.items, catalogue.items))

    @classmethod
    def check(cls, catalogue: Catalogue) -> None:
        if catalogue.items > MAX_ITEMS:
            raise UsageError(
                f"ease inverts a matrix of items × items, and {catalogue.items:,} items are over "
                f"its limit of {MAX_ITEMS:,}. Raise data.min_per_item, or choose another model."
            )

    @classmethod
    def check_memory(cls, catalogue: Catalogue, device: torch.device) -> None:
        needed, memory = BYTES_PER_PAIR * catalogue.items**2, psutil.virtual_memory().total
        holder = "this machine"
        if device.type == "cuda":  # the host still holds the counts and the checkpoint's copy
            memory, holder = min(
                (memory, holder), (torch.cuda.get_device_properties(device).total_memory, "its GPU")
            )
        if needed > memory:
            raise UsageError(
                f"ease needs about {needed / 1e9:.1f} GB a worker for {catalogue.items:,} items, "
                f"and {holder} has {memory / 1e9:.1f} GB, enough for "
                f"{isqrt(memory // BYTES_PER_PAIR):,}. Raise data.min_per_item, or choose another "
                "model."
            )

    def fit(self) -> Loss:
        """The loss is the squared error of the rebuilt histories, for each interaction."""
        from scipy.sparse import csr_array

        catalogue, l2 = self.catalogue, self.settings.l2
        user, item = catalogue.graph()
        seen = csr_array((np.ones(len(user)), (user, item)), (catalogue.users, catalogue.items))
        matrix = torch.from_numpy((seen.T @ seen).toarray()).to(self.device)
        matrix.diagonal().add_(l2)
        matrix, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise UsageError(f"With model.l2={l2:g}, ease's matrix has no inverse. Raise it.")
        matrix = torch.cholesky_inverse(matrix)
        diagonal = matrix.diagonal().clone()
        matrix /= -diagonal
        self.weights.copy_(matrix).fill_diagonal_(0)
        return Loss((1 / diagonal).sum() - l2 * matrix.norm().square(), len(user))

    def encode(self, query: Query) -> Tensor:
        starts = query.lengths.cumsum(0) - query.lengths
        return functional.embedding_bag(query.history, self.weights, starts, mode="sum")

    def encoding_floats(self, length: int) -> int:
        return self.catalogue.items

    def score_all(self, codes: Tensor) -> Tensor:
        return codes.clone()

    def score(self, codes: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        return codes[rows[:, None], items]

    def similarities(self, items: Tensor) -> Tensor:
        return self.weights[items]
