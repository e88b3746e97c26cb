"""Partitions, client sampling, and the settings that must fit them."""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from fed_kit import configure, prepare
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from raytrain.config import flatten
from raytrain.engine.plan import derive_seed
from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.tasks.federated import metrics
from raytrain.tasks.federated.data import partition
from raytrain.tasks.federated.data.partition import Clients, log_dirichlet
from raytrain.tasks.federated.training.sampling import Sampler

LABELS = np.arange(2000) % 10
TINY = "data.sample_examples=100"


def counts(owners, labels=LABELS):
    table = np.zeros((owners.max() + 1, labels.max() + 1), int)
    np.add.at(table, (owners, labels), 1)
    return table


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(1, 60), st.floats(0, 1))
def test_heterogeneity_leaves_no_example_out_and_no_client_empty(labels, clients, share):
    clients = min(clients, len(labels))
    sizes = np.bincount(partition.by_heterogeneity(np.array(labels), clients, share, 0))
    assert len(sizes) == clients
    assert sizes.sum() == len(labels)
    assert sizes.min() >= max(1, sizes.max() - 2)


def test_heterogeneity_is_the_share_dealt_in_label_order():
    assert (counts(partition.by_heterogeneity(LABELS, 10, 1.0, 0)) == 200 * np.eye(10)).all()
    mixed = counts(partition.by_heterogeneity(LABELS, 10, 0.7, 0))
    assert mixed.diagonal().min() >= 140
    assert mixed.diagonal().mean() == pytest.approx(146, abs=3)
    assert counts(partition.by_heterogeneity(LABELS, 10, 0.0, 0)).max() < 40


def test_users_stay_whole_and_are_ordered_by_their_share_of_positives():
    users = np.arange(40).repeat(4)
    labels = (np.tile(np.arange(4), 40) < users % 5).astype(np.int64)
    owners = partition.users_by_heterogeneity(labels, users, 5, 1.0, 0)
    assert (owners == users % 5).all()
    mixed = partition.users_by_heterogeneity(labels, users, 5, 0.5, 0).reshape(40, 4)
    assert (mixed == mixed[:, :1]).all()
    assert np.bincount(mixed[:, 0]).tolist() == [8] * 5


def test_dirichlet_runs_from_one_owner_a_class_to_even_shares():
    assert ((counts(partition.by_dirichlet(LABELS, 5, 1e-6, 0)) > 0).sum(0) == 1).all()
    assert abs(counts(partition.by_dirichlet(LABELS, 5, 1e6, 0)) - 40).max() <= 1
    draws = np.exp([log_dirichlet(derive_seed(seed), 0.3, 4) for seed in range(1500)])
    assert draws.var() == pytest.approx(0.25 * 0.75 / (4 * 0.3 + 1), rel=0.06)


def test_the_partition_follows_the_data_seed_alone():
    one, same, other = (
        prepare(f"{TINY} {x}")[1].fingerprint for x in ("", "seed=1", "data.seed=1")
    )
    assert one == same != other


def sampler(line, clients=None):
    clients = clients or Clients(np.arange(2000) % 12, LABELS)
    return Sampler(configure(line).config, clients)


def test_uniform_sampling_gives_every_set_the_same_chance():
    drawing = sampler("federated.sampled=2", Clients(np.arange(4), np.zeros(4, np.int64)))
    seen = Counter(tuple(drawing.draw(number).tolist()) for number in range(3000))
    assert set(seen) == {(a, b) for b in range(4) for a in range(b)}
    assert all(430 < count < 570 for count in seen.values())


def test_dirichlet_sampling_keeps_its_odds():
    drawing = sampler("federated.sampling=dirichlet federated.sampled=1")
    seen = np.bincount([drawing.draw(number)[0] for number in range(2000)], minlength=12)
    assert seen / 2000 == pytest.approx(np.exp(drawing.log_odds), abs=0.03)


def test_target_sampling_prefers_clients_near_the_target():
    owners = partition.by_heterogeneity(LABELS, 6, 0.9, 0)
    drawing = sampler("federated.sampling=target", Clients(owners, LABELS))
    shares = counts(owners) / np.bincount(owners)[:, None]
    target = np.exp(log_dirichlet(derive_seed(0, "odds"), 1.0, 6)) @ shares
    assert drawing.log_odds == pytest.approx([-5 * entropy(each, target) for each in shares])


@pytest.mark.parametrize("kind", ["dirichlet", "target"])
def test_odds_that_underflow_still_give_a_full_round(kind):
    line = f"federated.sampling={kind} federated.sampling_alpha=1e-6 federated.sampled=7"
    drawing = sampler(line, Clients(LABELS, LABELS))
    assert np.isfinite(drawing.log_odds).all()
    assert len(set(drawing.draw(0))) == 7


def test_periodic_sampling_moves_from_block_to_block():
    drawing = sampler(
        "federated.sampling=periodic federated.block=4 federated.period=2 federated.sampled=3"
    )
    blocks = [(drawing.draw(number) // 4).tolist() for number in range(8)]
    assert blocks == [[block] * 3 for block in (0, 0, 1, 1, 2, 2, 0, 0)]


def test_empty_clients_are_named_or_left_out():
    line = f"{TINY} federated.clients=30 federated.alpha=0.001"
    with pytest.raises(UsageError, match=r"of the 30 clients get no examples: client \d+, "):
        prepare(line)
    task, prepared = prepare(f"{line} federated.on_empty=skip")
    task.open(prepared.folder, "train")
    assert task.clients.sizes.min() > 0
    assert task.config.federated.sampled == len(task.clients) < 30
    assert f"{30 - len(task.clients)} of the 30 clients" in prepared.warnings[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("federated.sampled=9", "more than the 8 clients"),
        ("federated.clients=1 federated.heterogeneity=0.5", "must be 0"),
        ("federated.partition=user", "needs users"),
        ("federated.alpha=1 federated.heterogeneity=0.5", "belongs to"),
        ("federated.sampling=periodic federated.block=3 federated.sampled=2", "must divide"),
        ("federated.local_steps=100000", "over the limit"),
        ("federated.spill_to=nowhere", "no folder"),
        ("model.name=rnn", "cannot read images"),
        ("model.name=resnet32 train.batch_size=1", "BatchNorm"),
        ("optim.name=adam", "fedadam"),
        ("optim.momentum=0.9", "plain SGD"),
        ("train.clip_norm=1", "federated.clip"),
    ],
)
def test_settings_that_do_not_fit_are_refused(line, words):
    with pytest.raises(UsageError, match=words):
        prepare(f"{TINY} {line}")


def test_variates_that_the_disk_cannot_hold_are_refused(monkeypatch):
    line = f"{TINY} model.width=4000 federated.clients=80 federated.memory_mb=10"
    assert "189 MB on disk" in prepare(line)[1].notes[-1]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300 << 20))
    with pytest.raises(UsageError, match=r"needs 945 MB .* 300 MB are free.*checkpoint.keep"):
        prepare(line)
    for more in ("keep", "average"):
        with pytest.raises(UsageError, match="needs 1,512 MB"):
            prepare(f"{line} checkpoint.{more}=5")
    assert prepare(f"{line} federated.algorithm=episode")[1].examples["train"] == 80


@pytest.mark.parametrize(
    ("given", "idle", "used"),
    [
        ("federated.clip=0.3", "federated.algorithm=fedavg", "federated.algorithm=local_clip"),
        ("federated.mu=0.3", "", "federated.algorithm=fedprox"),
        ("federated.server_lr=0.3", "", "federated.algorithm=fedyogi"),
        ("optim.betas=0.5,0.6", "", "federated.algorithm=fedadam"),
        ("federated.init_variates=false", "federated.algorithm=episode", ""),
        ("federated.block=4", "", "federated.sampling=periodic"),
        ("federated.period=3", "", "federated.sampling=periodic"),
        ("federated.sampling_alpha=3", "", "federated.sampling=target"),
        ("model.layers=2", "model.name=cnn", ""),
    ],
)
def test_an_unused_setting_gets_a_warning(given, idle, used):
    (warning,) = prepare(f"{TINY} {given} {idle}")[1].warnings
    assert warning.startswith(f"{given.partition('=')[0]} has no effect with ")
    assert not prepare(f"{TINY} {given} {used}")[1].warnings


def test_episode_plus_plus_goes_by_its_name():
    assert configure("federated.algorithm=EPISODE++").config.federated.algorithm == "episode_mem"


def test_a_clients_accuracy_weighs_the_classes_as_it_has_them():
    clients = Clients(np.array([0, 0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 1, 2, 2]))
    labels, right = np.array([0, 0, 1, -1]), np.array([True, False, True, False])
    accuracies = metrics.accuracy_by_mix(clients, labels, right)
    np.testing.assert_allclose(accuracies, [0.75 * 0.5 + 0.25, 1, np.nan])
    assert metrics.client_statistics(accuracies)["client_accuracy/min"] == 0.625
    assert metrics.accuracy_by_user(np.array([5, 9, 5, 5]), right).tolist() == [2 / 3, 0]


def test_the_papers_settings_ship():
    found = {}
    for name, path in registry.configs("federated").items():
        config = registry.configure(flatten(yaml.safe_load(path.read_text()))).config
        own = config.federated
        found[name] = own.algorithm, own.local_steps, own.clip, config.train.steps
    assert found == {
        "federated/cifar10": ("episode", 8, 0.1, None),
        "federated/sentiment140": ("episode_mem", 4, 0.01, 2000),
        "federated/snli": ("episode_mem", 4, 0.03, 5375),
    }
