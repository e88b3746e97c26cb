"""Matrix factorisation with Bayesian personalised ranking (Rendle et al., 2009)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .base.factors import Factors


class Bpr(Factors):
    defaults: ClassVar[Mapping[str, Any]] = {**Factors.defaults, "optim.lr": 0.01, "model.l2": 0.01}
