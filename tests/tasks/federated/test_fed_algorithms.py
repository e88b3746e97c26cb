"""The round against known answers, and against each algorithm written out from its paper."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fed_kit import Training, advance, configure, group
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from raytrain.engine.update import DivergedError
from raytrain.task import Dataset
from raytrain.tasks.federated import metrics
from raytrain.tasks.federated.data.dataset import Batch
from raytrain.tasks.federated.data.partition import Clients
from raytrain.tasks.federated.data.schema import Schema
from raytrain.tasks.federated.models.dense import Dense
from raytrain.tasks.federated.training import assignment
from raytrain.tasks.federated.training.algorithms import ALGORITHMS
from raytrain.tasks.federated.training.gradients import InTurn, Together
from raytrain.tasks.federated.training.round import Round
from raytrain.tasks.federated.training.variates import Remembered

FEDERATED = [name for name, rules in ALGORITHMS.items() if not rules.baseline]


class Rows(Dataset):
    def __init__(self, inputs, labels, owners):
        self.inputs, self.labels = inputs.double(), labels
        self.clients = Clients(np.array(owners), labels.numpy())

    def __len__(self):
        return len(self.labels)

    def batch(self, indices, seeds):
        return Batch(self.inputs[indices], self.labels[indices])


def round_of(line, model, data, losses=metrics.cross_entropy):
    config = configure(f"train.precision=fp64 {line}").config
    return Round(config, model, losses, data, data.clients, group(), Path())


def assert_mean_of_variates(update):
    if variates := update.variates:
        held = isinstance(variates, Remembered)
        masses = update.assigner.masses if held else update.assigner.masses[variates.chosen]
        mean = np.average(variates.rows, 0, masses)
        np.testing.assert_allclose(variates.mean, mean, rtol=0, atol=1e-11)


class Quartic(Dense):
    """x⁴ − 3x³ + cx² + x, where a client's one example is its c. As a `Dense`, it is stacked."""

    def __init__(self):
        nn.Module.__init__(self)
        self.dropout = nn.Dropout(0)
        self.x = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def stacked(self, parameters, c):
        [x] = parameters
        return (x * (1 + x * (c.view(len(x), -1) + x * (x - 3))))[:, None]


def solve_quartic(algorithm, h, settled=1e-9):
    """Take 500 rounds, or stop where the rest of them could not move the fifth decimal."""
    model, data = Quartic(), Rows(torch.tensor([[h], [-2 * h]]), torch.tensor([0, 0]), [0, 1])
    line = (
        f"federated.algorithm={algorithm} federated.local_steps=8 train.batch_size=1 "
        "optim.lr=0.01 federated.clip=0.05 optim.weight_decay=0"
    )
    update, path = round_of(line, model, data, lambda scores, _: scores[:, 0]), []
    while len(path) < 500 and not (len(path) > 3 and np.ptp(path[-4:]) < settled):
        advance(update, len(path) + 1)
        assert_mean_of_variates(update)
        path.append(model.x.item())
    return f"{path[-1]:.5f}"


KNOWN = {
    1: ("2.31137", "2.29962", "2.30003"),
    2: ("2.41421", "2.36739", "2.35000"),
    4: ("2.59789", "2.43280", "1.65448"),
    8: ("2.90816", "2.47456", "1.00000"),
}
"""The synthetic problem of the EPISODE paper: its minimiser, and where FedAvg and CELGC end."""


@pytest.mark.parametrize("h", KNOWN)
@pytest.mark.slow
def test_the_known_answers(h):
    minimiser, fedavg, local_clip = KNOWN[h]
    exact = dict.fromkeys(("episode", "episode_mem", "scaffold_clip", "minibatch_clip"), minimiser)
    expected = exact | {"fedavg": fedavg, "local_clip": local_clip}
    assert {name: solve_quartic(name, h) for name in expected} == expected


OWNERS = [0] * 6 + [1] * 2 + [2] * 3 + [3] * 6 + [4]
"""Every size divides the batch of 6, so a batch's gradient is that of the client's whole data."""
LR, CLIP, DECAY, MU, STEPS = 0.4, 0.07, 0.02, 0.3, 3
SMALL = (
    f"train.batch_size=6 federated.sampled=3 federated.local_steps={STEPS} optim.lr={LR} "
    f"federated.clip={CLIP} optim.weight_decay={DECAY} federated.mu={MU}"
)
RATES = (1, 1, 1, 0.5, 0.5, 0.25)


@pytest.fixture
def data():
    torch.manual_seed(0)
    return Rows(torch.randn(len(OWNERS), 4), torch.randint(3, (len(OWNERS),)), OWNERS)


@pytest.fixture
def dense(data):
    return Dense(Schema("numbers", [4], list("abc"), [0.1] * 4, [2.0] * 4), [5], 0).double()


class Paper:
    """One client and one step at a time, with none of the round's code."""

    def __init__(self, name, model, data, draw, by_examples, initialise=True):
        self.name, self.model, self.data, self.draw = name, copy.deepcopy(model), data, draw
        self.x = parameters_to_vector(model.parameters()).detach()
        self.mass = [OWNERS.count(i) if by_examples else 1 for i in range(5)]
        self.memory = {i: self.gradient(i, self.x) * initialise for i in range(5)}
        self.blind = not initialise
        self.m = self.v = torch.zeros_like(self.x)
        self.clipped = []

    def gradient(self, client, at):
        vector_to_parameters(at.clone(), self.model.parameters())
        own = torch.tensor(OWNERS) == client
        loss = F.cross_entropy(self.model(self.data.inputs[own]), self.data.labels[own])
        return parameters_to_vector(torch.autograd.grad(loss, list(self.model.parameters())))

    def mean(self, values):
        return sum(self.mass[i] * v for i, v in values.items()) / sum(self.mass[i] for i in values)

    def step(self, d, norm, rate):
        eta, gamma = LR * rate, CLIP * rate
        self.clipped.append(("clip" in self.name or "episode" in self.name) and norm > gamma / eta)
        return gamma * d / (d.norm() + 1e-10) if self.clipped[-1] else eta * d

    def server_step(self, number, rate):
        d = DECAY * self.x + self.mean({i: self.gradient(i, self.x) for i in self.draw(number)})
        self.x = self.x - self.step(d, d.norm(), rate)

    def client(self, i, variates, rate, t):
        y, raw, mean = self.x, [], self.mean(variates)
        for _ in range(STEPS):
            raw.append(self.gradient(i, y))
            d = raw[-1] + DECAY * y
            if self.name == "fedprox":
                d = d + MU * (y - self.x)
            if self.name.startswith(("scaffold", "episode")):
                d = d - variates[i] + mean
            whole_round = self.name.startswith("episode") and not (self.blind and t == 1)
            y = y - self.step(d, (mean if whole_round else d).norm(), rate)
        self.memory[i] = sum(raw) / STEPS
        return y

    def round(self, t, rate):
        if self.name == "naive_parallel_clip":
            for number in range((t - 1) * STEPS, t * STEPS):
                self.server_step(number, rate)
        elif self.name.startswith("minibatch"):
            self.server_step(t - 1, rate)
        else:
            chosen, variates = self.draw(t - 1), dict(self.memory)
            if self.name == "episode":
                variates = {i: self.gradient(i, self.x) for i in chosen}
            self.serve(self.mean({i: self.client(i, variates, rate, t) for i in chosen}), t)

    def serve(self, average, t):
        delta = average - self.x
        self.m = 0.9 * self.m + 0.1 * delta
        if self.name == "fedadam":
            self.v = 0.99 * self.v + 0.01 * delta**2
            eta = 0.1 * math.sqrt(1 - 0.99 ** (t + 1)) / (1 - 0.9 ** (t + 1))
            self.x = self.x + eta * self.m / (self.v.sqrt() + 1e-3)
        elif self.name == "fedyogi":
            self.v = self.v - 0.01 * delta**2 * (self.v - delta**2).sign()
            self.x = self.x + 0.01 * self.m / (self.v.sqrt() + 1e-3)
        else:
            self.x = average


def follow_paper(name, line, model, data, **options):
    update = round_of(f"{SMALL} federated.algorithm={name} {line}", model, data)
    paper = Paper(name, model, data, lambda n: update.sampler.draw(n).tolist(), **options)
    for t, rate in enumerate(RATES, 1):
        before = len(paper.clipped)
        outcome = advance(update, t, rate)
        paper.round(t, rate)
        ours = parameters_to_vector(model.parameters())
        torch.testing.assert_close(ours, paper.x, rtol=0, atol=1e-12)
        assert outcome.means["clipped"] == (sum(steps := paper.clipped[before:]), len(steps))
        assert_mean_of_variates(update)
    return update, {bool(each) for each in paper.clipped}


@pytest.mark.parametrize("name", FEDERATED)
def test_stacked_clients_follow_the_paper(name, dense, data):
    update, decisions = follow_paper(
        name, "", dense, data, by_examples=name in ("fedadam", "fedyogi")
    )
    assert isinstance(update.gradients, Together)
    assert decisions == ({True, False} if ALGORITHMS[name].clips else {False})


@pytest.mark.parametrize("name", FEDERATED)
def test_clients_in_turn_follow_it_with_the_other_weighting(name, dense, data):
    by_examples = name not in ("fedadam", "fedyogi")
    line = f"federated.weighting={'examples' if by_examples else 'equal'} train.micro_batches=2"
    update, _ = follow_paper(name, line, nn.Sequential(dense), data, by_examples=by_examples)
    assert isinstance(update.gradients, InTurn)


@pytest.mark.parametrize("name", ["scaffold", "scaffold_clip", "episode_mem"])
def test_variates_may_start_at_zero_and_live_on_disk(name, dense, data):
    line = "federated.init_variates=false federated.memory_mb=0"
    update, _ = follow_paper(name, line, dense, data, by_examples=False, initialise=False)
    assert isinstance(update.variates.rows, np.memmap)
    assert not list(Path().iterdir()), "the file must have no name"


def test_batch_norm_restarts_for_each_client_and_is_averaged_outside_the_server(data):
    model = nn.Sequential(norm := nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    update, expected = round_of(f"{SMALL} federated.algorithm=fedadam", model, data), 0
    for step in (1, 2):
        advance(update, step)
        taking_part = np.isin(OWNERS, update.sampler.draw(step - 1))
        expected = 0.9**STEPS * expected + (1 - 0.9**STEPS) * data.inputs[taking_part].mean(0)
        torch.testing.assert_close(norm.running_mean, expected)
        assert norm.num_batches_tracked == step * STEPS


def test_episode_measures_its_variates_on_a_whole_round_of_examples(dense, data):
    update = round_of(f"{SMALL} federated.algorithm=episode", nn.Sequential(dense), data)
    [exchange] = update.load(None, None, 1)
    sizes = [len(own.labels) for turn in exchange.probes for b in turn.batches for own, *_ in b]
    assert sizes == [6 * STEPS] * 3


def test_a_client_sees_each_of_its_examples_once_a_pass():
    data = Rows(torch.arange(14.0)[:, None], torch.zeros(14, dtype=torch.long), [0, 1] * 7)
    update = round_of("train.batch_size=3 federated.local_steps=2", nn.Linear(1, 2), data)
    chunks = [update.load(None, None, step)[0].chunks[0] for step in range(1, 8)]
    passes = torch.cat([batch[1][0].inputs for each in chunks for batch in each.batches]).view(6, 7)
    assert (passes.sort().values == torch.arange(1, 14, 2)).all()
    assert len(passes.unique(dim=0)) > 1


def test_the_figures_of_a_round(dense, data):
    update = round_of(f"{SMALL} federated.algorithm=scaffold", dense, data)
    owners, size = torch.tensor(OWNERS), sum(each.numel() for each in dense.parameters())
    losses = F.cross_entropy(dense(data.inputs), data.labels, reduction="none").detach()
    at_server = np.mean([losses[owners == client].mean() for client in update.sampler.draw(0)])
    first, second = advance(update, 1), advance(update, 2)
    assert first.examples == first.loss_items == 3 * STEPS * 6
    assert np.divide(*first.means["global_loss"]) == pytest.approx(at_server)
    # To start, a model goes to all five and a variate comes back. Then three swap both.
    assert first.levels["bytes_sent"] == 8 * size * (5 * 2 + 3 * 4)
    assert second.levels["bytes_sent"] - first.levels["bytes_sent"] == 8 * size * 3 * 4


def test_a_round_touches_only_its_sampled_clients(monkeypatch):
    line = "data.sample_examples=1000 model.name=logreg federated.clients=800 federated.sampled=3"
    training, loaded = Training(line).run(1), []
    passes, before = assignment._passes, training.round.variates.rows.copy()
    monkeypatch.setattr(assignment, "_passes", lambda *key: loaded.append(key) or passes(*key))
    changed = (training.run(1).round.variates.rows != before).any(1)
    assert len(loaded) == 3
    assert np.flatnonzero(changed).tolist() == training.round.sampler.draw(1).tolist()


def test_divergence_is_named_with_a_remedy(dense, data):
    update = round_of("federated.algorithm=fedavg optim.lr=1e200", dense, data)
    with pytest.raises(DivergedError, match=r"not finite at step 1.*algorithm that clips"):
        advance(update, 1)


def test_the_losses():
    scores = torch.tensor([[1, 2, 1.5], [3, 1, 2.5], [5, 0, 0]])
    assert metrics.hinge(scores, torch.tensor([0, 0, 0])).tolist() == [2, 0.5, 0]
    stack, labels = torch.randn(2, 5, 3), torch.randint(5, (2, 3))
    expected = F.cross_entropy(stack, labels, reduction="none")
    torch.testing.assert_close(metrics.cross_entropy(stack, labels), expected)
    flat = metrics.hinge(stack.mT.flatten(0, 1), labels.flatten())
    torch.testing.assert_close(metrics.hinge(stack, labels).flatten(), flat)
