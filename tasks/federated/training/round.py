"""One round, the same on any number of workers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.engine.update import DivergedError, Outcome, Update
from raytrain.task import Dataset

from ..config import FederatedConfig
from ..data.partition import Clients
from .algorithms import ALGORITHMS, Descent
from .assignment import Assigner, ClientChunk
from .gradients import Losses, gradients_of
from .sampling import Sampler
from .server import AdaptiveServer
from .variates import Fresh, Remembered

REMEDY = "Try a lower optim.lr, or an algorithm that clips and a lower federated.clip."
LOCAL, GLOBAL, CLIPPED, TALLY = slice(0, 2), slice(2, 4), 4, 5
"""A tally holds loss and right answers of all batches, the same of those that met the server's
weights, and the number of clipped steps."""


class Exchange(NamedTuple):
    """The work between two updates of the server's model."""

    turns: list[ClientChunk]
    probes: list[ClientChunk]
    """The batches for fresh control variates."""


class Round(Update[list[Exchange]]):
    """A step is one exchange, or one for each batch if the algorithm's server steps that often."""

    def __init__(
        self,
        config: FederatedConfig,
        model: nn.Module,
        losses: Losses,
        data: Dataset,
        clients: Clients,
        group: Group,
        scratch: Path,
    ) -> None:
        self.config = config
        self.group = group
        self.rules = rules = ALGORITHMS[config.federated.algorithm]
        self.gradients = gradients_of(model, losses, group, config.train.precision)
        self.assigner = Assigner(config, data, clients, self.gradients, group)
        self.sampler = Sampler(config, clients)
        self.descend = Descent(config)
        self.exchanges = config.federated.local_steps if rules.steps == "every_batch" else 1
        self.batches = config.federated.local_steps // self.exchanges
        self.variates: Fresh | Remembered | None = None
        if rules.drift == "fresh":
            self.variates = Fresh(self.assigner, self.sampler.count, scratch)
        elif rules.drift == "remembered":
            self.variates = Remembered(self.assigner, scratch)
        self.server = None
        if rules.server:
            self.server = AdaptiveServer(rules.server, config, self.gradients.weights.read())

    def load(self, data: Dataset, plan: Plan, step: int) -> list[Exchange]:
        size, work = self.config.train.batch_size, []
        for number in range((step - 1) * self.exchanges, step * self.exchanges):
            chosen = self.sampler.draw(number)
            turns = self.assigner.turns(chosen, "steps", number, self.batches, size)
            probes = self.assigner.turns(chosen, "variates", number, 1, self.batches * size)
            work.append(Exchange(list(turns), list(probes) if self.rules.drift == "fresh" else []))
        return work

    def apply(
        self, step: int, work: list[Exchange], rate: float, message: Sequence[float]
    ) -> Outcome:
        counted = [each.clone() for each in self.gradients.counters]
        results = [self._exchange(step, each, rate, message) for each in work]
        for counter, before in zip(self.gradients.counters, counted, strict=True):
            counter.copy_(before + self.config.federated.local_steps)
        tally = torch.stack([tally for tally, _ in results]).sum(0)
        messages = results[-1][1]
        state = [each.read() for each in (self.gradients.weights, self.gradients.statistics)]
        finite = torch.cat([*state, tally]).isfinite().all()
        with self.group.waiting():  # the wait for the device, and so for NCCL
            *figures, sound = torch.cat([tally, messages.flatten(), finite[None]]).tolist()
        if not sound:
            raise DivergedError("loss or the model", step, REMEDY)
        starts = range(TALLY, len(figures), len(message) or 1)
        return self._outcome(step, figures, [figures[at : at + len(message)] for at in starts])

    def _exchange(
        self, step: int, work: Exchange, rate: float, message: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Update the model. Returns the tally and the messages of all ranks."""
        weights, statistics = self.gradients.weights.read(), self.gradients.statistics.read()
        judged = self._open_variates(step, work, weights, statistics)
        sizes = [len(weights), len(statistics), TALLY, self.group.size * len(message)]
        sums = weights.new_zeros(sum(sizes), dtype=torch.float64)
        results, moved, tally, messages = sums.split(sizes)
        said = messages.view(self.group.size, len(message))[self.group.rank]
        said.copy_(torch.tensor(message, dtype=torch.float64), non_blocking=True)
        for turn in work.turns:
            rows = statistics.repeat(len(turn.own), 1)
            if self.rules.steps == "local":
                sent = self._train(turn, weights, rows, rate, judged, tally)
            else:
                sent = self._measure(turn, weights, rows, tally)
            results += self.assigner.weigh(turn.own, sent)
            moved += self.assigner.weigh(turn.own, rows)
        with self.group.waiting():
            self.group.start_sum(sums)()
        if isinstance(self.variates, Remembered):
            self.variates.settle()
        mass = float(sum(self.assigner.masses[turn.clients].sum() for turn in work.turns))
        self.gradients.weights.write(self._serve(step, weights, results / mass, rate, tally))
        self.gradients.statistics.write(moved / mass)
        return tally, messages

    def _open_variates(
        self, step: int, work: Exchange, weights: Tensor, statistics: Tensor
    ) -> Tensor | None:
        """Bring the variates up to date. Returns the norm that decides the round, if one does."""
        if self.variates is None:
            return None
        if isinstance(self.variates, Fresh):
            self.variates.measure(work.probes, weights, statistics)
        elif step == 1 and self.config.federated.init_variates:
            self.variates.initialise(weights, statistics)
        elif step == 1:  # a mean of zeros says nothing, so each step is judged by its own norm
            return None
        return self.variates.mean.norm() if self.rules.clips == "round" else None

    def _train(
        self,
        turn: ClientChunk,
        start: Tensor,
        statistics: Tensor,
        rate: float,
        judged: Tensor | None,
        tally: Tensor,
    ) -> Tensor:
        """Take the local steps of this rank's clients, and return the weights that they reach."""
        weights = start.repeat(len(turn.own), 1)
        correction = self.variates.correction(turn.own) if self.variates else None
        raw = torch.zeros_like(weights) if isinstance(self.variates, Remembered) else None
        for number, batch in enumerate(turn.batches):
            direction, scored = self.gradients(weights, statistics, batch)
            tally[LOCAL] += scored
            if number == 0:
                tally[GLOBAL] += scored
            if raw is not None:
                raw += direction
            if decay := self.config.optim.weight_decay:
                direction.add_(weights, alpha=decay)
            if self.rules.drift == "proximal":
                direction.add_(weights - start, alpha=self.config.federated.mu)
            if correction is not None:
                direction += correction
            tally[CLIPPED] += self.descend(weights, direction, rate, judged)
        if raw is not None and isinstance(self.variates, Remembered):
            self.variates.replace(turn, raw.div_(self.batches))
        return weights

    def _measure(
        self, turn: ClientChunk, weights: Tensor, statistics: Tensor, tally: Tensor
    ) -> Tensor:
        """Return the mean gradients of this rank's clients at the server's weights."""
        if not turn.batches:
            return weights.new_empty(0, len(weights))
        gradients, scored = self.gradients.mean(weights, statistics, turn.batches)
        tally[LOCAL] += scored
        tally[GLOBAL] += scored
        return gradients

    def _serve(
        self, step: int, weights: Tensor, mean: Tensor, rate: float, tally: Tensor
    ) -> Tensor:
        """Return the server's next weights, given the mean of what the clients sent."""
        if self.rules.steps != "local":
            direction = mean.to(weights.dtype).add_(weights, alpha=self.config.optim.weight_decay)
            tally[CLIPPED] += self.descend(weights[None], direction[None], rate)
            return weights
        return self.server.step(weights, mean - weights, step) if self.server else mean

    def _outcome(self, step: int, tally: list[float], messages: list[list[float]]) -> Outcome:
        local, steps = self.rules.steps == "local", self.config.federated.local_steps
        examples = self.sampler.count * steps * self.config.train.batch_size
        at_server = examples // steps if local else examples
        means = {
            "accuracy": (tally[LOCAL][1], examples),
            "global_loss": (tally[GLOBAL][0], at_server),
            "global_accuracy": (tally[GLOBAL][1], at_server),
            "clipped": (tally[CLIPPED], self.sampler.count * steps if local else self.exchanges),
        }
        levels = {"bytes_sent": float(self._bytes_sent(step))}
        return Outcome(examples, tally[LOCAL][0], examples, messages, levels, means)

    def _bytes_sent(self, rounds: int) -> int:
        """Count what a server and its clients would have sent, both ways, without compression."""
        weights = self.gradients.weights
        model = weights.size + self.gradients.statistics.size
        each_way = model + (weights.size if self.variates else 0)
        values = 2 * each_way * self.sampler.count * self.exchanges * rounds
        if isinstance(self.variates, Remembered) and self.config.federated.init_variates:
            values += len(self.assigner.clients) * (model + weights.size)
        return values * weights.tensors[0].element_size()

    def _keeper(self) -> Remembered | AdaptiveServer | None:
        return self.variates if isinstance(self.variates, Remembered) else self.server

    def state_dict(self) -> dict[str, Any]:
        return keeper.state_dict() if (keeper := self._keeper()) else {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if keeper := self._keeper():
            keeper.load_state_dict(stored)
