"""A federated round: local training and aggregation, the same on any number of workers."""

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
from .privacy import GaussianMechanism
from .sampling import Sampler
from .server import AdaptiveServer
from .variates import Fresh, Remembered

REMEDY = "Try a lower optim.lr, or an algorithm that clips and a lower federated.clip."
LOCAL, GLOBAL, CLIPPED, CUT, TALLY = slice(0, 2), slice(2, 4), 4, 5, 6
"""A tally holds loss and right answers of all batches, the same of those that met the server's
weights, the number of clipped steps, and that of changes that were clipped for privacy."""


class Exchange(NamedTuple):
    """The work between two updates of the server's model."""

    chunks: list[ClientChunk]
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
        secret: bytes = b"",
    ) -> None:
        """A private run needs the `secret`."""
        self.config = config
        self.group = group
        self.rules = rules = ALGORITHMS[config.federated.algorithm]
        by_example = config.train.dropout_seed == "example"
        self.gradients = gradients_of(model, losses, group, config.train.precision, by_example)
        self.assigner = Assigner(config, data, clients, self.gradients, group)
        self.sampler = Sampler(config, clients, secret)
        self.privacy = None
        if config.federated.dp_epsilon:
            assert secret
            self.privacy = GaussianMechanism(config.federated, len(clients), secret)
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
            chunks = self.assigner.chunks(chosen, "steps", number, self.batches, size)
            probes = self.assigner.chunks(chosen, "variates", number, 1, self.batches * size)
            work.append(Exchange(list(chunks), list(probes) if self.rules.drift == "fresh" else []))
        return work

    def apply(
        self, step: int, work: list[Exchange], rate: float, message: Sequence[float] = ()
    ) -> Outcome:
        counted = [each.clone() for each in self.gradients.counters]
        tally = torch.stack([self._exchange(step, each, rate) for each in work]).sum(0)
        for counter, before in zip(self.gradients.counters, counted, strict=True):
            counter.copy_(before + self.config.federated.local_steps)
        state = [each.read() for each in (self.gradients.weights, self.gradients.statistics)]
        finite = torch.cat([*state, tally]).isfinite().all()
        with self.group.waiting():  # the wait for the device, and so for NCCL
            *figures, is_finite = torch.cat([tally, finite[None]]).tolist()
        if not is_finite:
            raise DivergedError("loss or the model", step, REMEDY)
        clients = sum(len(chunk.clients) for each in work for chunk in each.chunks)
        return self._outcome(step, figures, clients // self.exchanges)

    def _exchange(self, step: int, work: Exchange, rate: float) -> Tensor:
        """Update the model. Returns the tally of all ranks."""
        weights, statistics = self.gradients.weights.read(), self.gradients.statistics.read()
        round_norm = self._open_variates(step, work, weights, statistics)
        sizes = [len(weights), len(statistics), TALLY]
        sums = weights.new_zeros(sum(sizes), dtype=torch.float64)
        results, moved, tally = sums.split(sizes)
        for chunk in work.chunks:
            rows = statistics.repeat(len(chunk.own), 1)
            if self.rules.steps == "local":
                sent = self._train(chunk, weights, rows, rate, round_norm, tally)
            else:
                sent = self._measure(chunk, weights, rows, tally)
            if self.privacy:
                sent, cut = self.privacy.clipped(sent - weights)
                tally[CUT] += cut
            results += self.assigner.weigh(chunk.own, sent)
            moved += self.assigner.weigh(chunk.own, rows)
        with self.group.waiting():
            self.group.start_sum(sums)()
        if isinstance(self.variates, Remembered):
            self.variates.settle()
        mass = float(sum(self.assigner.masses[chunk.clients].sum() for chunk in work.chunks))
        if self.privacy:
            mean = weights + self.privacy.mean(results, step)
            self.gradients.weights.write(self._serve(step, weights, mean, rate, tally))
        elif mass:  # Poisson sampling may find nobody
            self.gradients.weights.write(self._serve(step, weights, results / mass, rate, tally))
            self.gradients.statistics.write(moved / mass)
        return sums[-TALLY:]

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
        elif step == 1:  # a mean of zeros says nothing, so each step is round_norm by its own norm
            return None
        return self.variates.mean.norm() if self.rules.clips == "round" else None

    def _train(
        self,
        chunk: ClientChunk,
        start: Tensor,
        statistics: Tensor,
        rate: float,
        round_norm: Tensor | None,
        tally: Tensor,
    ) -> Tensor:
        """Take the local steps of this rank's clients, and return the weights that they reach."""
        weights = start.repeat(len(chunk.own), 1)
        correction = self.variates.correction(chunk.own) if self.variates else None
        raw = torch.zeros_like(weights) if isinstance(self.variates, Remembered) else None
        for number, batch in enumerate(chunk.batches):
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
            tally[CLIPPED] += self.descend(weights, direction, rate, round_norm)
        if raw is not None and isinstance(self.variates, Remembered):
            self.variates.replace(chunk, raw.div_(self.batches))
        return weights

    def _measure(
        self, chunk: ClientChunk, weights: Tensor, statistics: Tensor, tally: Tensor
    ) -> Tensor:
        """Return the mean gradients of this rank's clients at the server's weights."""
        if not chunk.batches:
            return weights.new_empty(0, len(weights))
        gradients, scored = self.gradients.mean(weights, statistics, chunk.batches)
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

    def _outcome(self, step: int, tally: list[float], clients: int) -> Outcome:
        local, steps = self.rules.steps == "local", self.config.federated.local_steps
        examples = clients * steps * self.config.train.batch_size
        at_server = examples // steps if local else examples
        means = {
            "accuracy": (tally[LOCAL][1], examples),
            "global_loss": (tally[GLOBAL][0], at_server),
            "global_accuracy": (tally[GLOBAL][1], at_server),
            "clipped": (tally[CLIPPED], clients * steps if local else self.exchanges),
        }
        levels = {"bytes_sent": float(self._bytes_sent(step))}
        if self.privacy:
            levels["epsilon"] = self.privacy.budget.spent(step)
            means["dp_clipped"] = tally[CUT], clients
        return Outcome(examples, tally[LOCAL][0], examples, levels=levels, means=means)

    def _bytes_sent(self, rounds: int) -> int:
        """Count what a server and its clients would have sent, both ways, without compression."""
        if self.rules.baseline:
            return 0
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
