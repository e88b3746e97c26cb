"""Matrix factorisation with Bayesian personalised ranking (Rendle et al., 2009)."""

from typing import ClassVar

from .base.factors import Factors


class Bpr(Factors):
    defaults: ClassVar = {
        **Factors.defaults,
        "optim.lr": 0.005,
        "model.l2": 0.006,
        "train.patience": 12,
    }
    uses = (*Factors.uses, "sparse")
