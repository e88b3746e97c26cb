"""The loop's own state, and the choices that follow from the validations so far."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raytrain.config import Config
from raytrain.engine.update import Outcome


class Validation(NamedTuple):
    step: int
    cost: float
    """The monitored metric, negated if higher is better."""
    scheduled: bool
    """False for the extra one at the end of a run. It can be the best, but it does not count
    towards patience, so that an extended run goes on as a longer one would have."""


@dataclass
class Progress:
    """Checkpointed with the weights. Equal on all ranks, but for the seconds."""

    step: int = 0
    examples: int = 0
    items: int = 0
    """Counted by all losses so far."""
    validations: list[Validation] = field(default_factory=list)
    loss_total: float = 0.0
    """Summed since the last point of the loss curve, as are `loss_items` and `means`."""
    loss_items: float = 0.0
    means: dict[str, tuple[float, float]] = field(default_factory=dict)
    train_s: float = 0.0
    evaluate_s: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        progress = cls(**stored)
        progress.validations = [Validation(*row) for row in stored["validations"]]
        return progress

    def add(self, outcome: Outcome) -> None:
        self.step += 1
        self.examples += outcome.examples
        self.items += round(outcome.loss_items)
        self.loss_total += outcome.loss_total
        self.loss_items += outcome.loss_items
        for name, (total, count) in outcome.means.items():
            before = self.means.get(name, (0.0, 0.0))
            self.means[name] = before[0] + total, before[1] + count

    def begin_point(self) -> None:
        self.loss_total = self.loss_items = 0.0
        self.means = {}

    @property
    def validated(self) -> bool:
        return bool(self.validations) and self.validations[-1].step == self.step

    def ranking(self) -> list[int]:
        """Return the validated steps, best first. Of equal ones the earliest wins."""
        return [each.step for each in sorted(self.validations, key=lambda each: each.cost)]

    def _droughts(self) -> list[int]:
        """Count, at each scheduled validation, how many in a row brought no new best."""
        best, droughts = float("inf"), [0]
        for each in self.validations:
            if each.scheduled:
                droughts.append(0 if each.cost < best else droughts[-1] + 1)
                best = min(best, each.cost)
        return droughts

    def out_of_patience(self, config: Config) -> bool:
        return 0 < config.train.patience <= self._droughts()[-1]

    def plateaus(self, config: Config) -> int:
        if config.optim.schedule != "plateau":
            return 0
        patience = config.optim.plateau_patience
        return sum(drought > 0 and drought % patience == 0 for drought in self._droughts())
