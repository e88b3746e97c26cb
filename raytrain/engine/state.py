"""The trainer's checkpointed state, and the best steps, early stopping and plateaus from it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytrain.config import Config
from raytrain.engine.update import Outcome

REMEMBERED = 16
"""Of the best validations and of the latest: this many more than checkpoints are kept."""


class Validation(NamedTuple):
    step: int
    cost: float
    """The monitored metric, negated if higher is better."""
    scheduled: bool
    """False for the extra one at the end of a run. It can be the best, but it does not count
    towards patience, so that an extended run continues as a longer one would have."""


@dataclass(frozen=True)
class Streaks:
    """All that patience and plateaus need to know of the scheduled validations up to a step."""

    through: int = -1
    count: int = 0
    best: float | None = None
    drought: int = 0
    """How many in a row have brought no new best."""
    ended: tuple[tuple[int, int], ...] = ()
    """The length of each earlier drought, and how often there was one."""

    def after(self, new: Validation) -> "Streaks":
        if self.best is not None and new.cost >= self.best:
            return Streaks(new.step, self.count + 1, self.best, self.drought + 1, self.ended)
        ended = Counter(dict(self.ended)) + Counter([self.drought])
        return Streaks(new.step, self.count + 1, new.cost, 0, tuple(sorted(ended.items())))


@dataclass
class TrainState:
    """Checkpointed with the weights. Equal on all ranks, but for the seconds."""

    step: int = 0
    examples: int = 0
    items: int = 0
    """Counted by all losses so far."""
    validations: list[Validation] = field(default_factory=list)
    """The best and the latest, in order of steps. All would make each step and save grow."""
    loss_total: float = 0.0
    """Summed since the last point of the loss curve, as are `loss_items` and `means`."""
    loss_items: float = 0.0
    means: dict[str, tuple[float, float]] = field(default_factory=dict)
    train_s: float = 0.0
    evaluate_s: float = 0.0
    folded: Streaks = Streaks()
    mendings: int = 0
    """How often the task's code had changed when the validations were scored."""
    changing: list[str] = field(default_factory=list)
    """The buffers that training writes."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainState":
        state = cls(**stored)
        state.validations = [Validation(*row) for row in stored["validations"]]
        state.folded = Streaks(**stored.get("folded", {}))
        return state

    def add(self, outcome: Outcome) -> None:
        self.step += 1
        self.examples += outcome.examples
        self.items += round(outcome.loss_items)
        self.loss_total += outcome.loss_total
        self.loss_items += outcome.loss_items
        for name, (total, count) in outcome.means.items():
            before = self.means.get(name, (0.0, 0.0))
            self.means[name] = before[0] + total, before[1] + count

    def add_validation(self, new: Validation, kept: int) -> None:
        self.validations.append(new)
        self.folded = self.streaks()
        best, latest = (
            set(self.ranking()[: kept + REMEMBERED]),
            self.validations[-kept - REMEMBERED :],
        )
        self.validations = [
            each for each in self.validations if each.step in best or each.step >= latest[0].step
        ]

    def rescore(self, costs: Mapping[int, float]) -> None:
        """Keep only these validations, with these costs. Patience counts from their best."""
        self.folded = self.streaks()
        known = (each for each in self.validations if each.step in costs)
        self.validations = [each._replace(cost=costs[each.step]) for each in known]
        best = min((each.cost for each in self.validations if each.scheduled), default=None)
        self.folded = replace(self.folded, best=best)

    def begin_point(self) -> None:
        self.loss_total = self.loss_items = 0.0
        self.means = {}

    @property
    def validated(self) -> bool:
        return bool(self.validations) and self.validations[-1].step == self.step

    def ranking(self) -> list[int]:
        """Return the remembered steps, best first. Of equal ones the earliest wins."""
        return [each.step for each in sorted(self.validations, key=lambda each: each.cost)]

    def streaks(self) -> Streaks:
        streaks = self.folded
        for each in self.validations:  # format 1 has them all, and none folded
            if each.step > streaks.through and each.scheduled:
                streaks = streaks.after(each)
        return streaks

    def out_of_patience(self, config: Config) -> bool:
        return 0 < config.train.patience <= self.streaks().drought

    def plateaus(self, config: Config) -> int:
        if config.optim.schedule != "plateau":
            return 0
        streaks, patience = self.streaks(), config.optim.plateau_patience
        droughts = (*streaks.ended, (streaks.drought, 1))
        return sum(length // patience * times for length, times in droughts)
