"""Private runs: the mechanism, its accounting and its secret."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fed_kit import Training, prepare
from harness import curve, folder, raytrain, reach, refused, saved_steps, start, weights
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import special

from raytrain.errors import UsageError
from raytrain.tasks.federated.training.privacy import ORDERS, Budget, epsilon, usual_delta

SMALL = (
    "data.sample_examples=300 model.width=16 federated.clients=30 federated.sampled=3 "
    "federated.local_steps=2 train.batch_size=4 federated.dp_epsilon=4"
)
JOB = f"submit task=federated train.threads=1 {SMALL}"


def by_integration(rate, multiplier, rounds, delta):
    """The Rényi divergence from its definition, and the conversion of Balle et al. (2020)."""
    found = []
    for order in ORDERS[:-4]:
        x, width = np.linspace(-20 * multiplier, 20 * multiplier + order, 20_001, retstep=True)
        ratio = np.logaddexp(np.log1p(-rate), np.log(rate) + (x - 0.5) / multiplier**2)
        density = -((x / multiplier) ** 2) / 2 - np.log(multiplier * (2 * np.pi) ** 0.5)
        divergence = special.logsumexp(density + order * ratio, b=width) / (order - 1)
        found.append(
            rounds * divergence + np.log1p(-1 / order) - np.log(delta * order) / (order - 1)
        )
    return min(found)


@pytest.mark.parametrize(("budget", "rounds"), [(2, 200), (8, 30)])
def test_epsilon_matches_two_other_accountants(budget, rounds):
    line = f"{SMALL} federated.dp_epsilon={budget} train.steps={rounds}"
    found = Budget(prepare(line)[0].config.federated, 30)
    assert budget * 0.998 < found.spent(rounds) <= budget
    for taken in (rounds // 2, rounds):
        theirs = by_integration(0.1, found.multiplier, taken, 1e-5)
        assert found.spent(taken) == pytest.approx(theirs, rel=1e-6)
    mechanism = PoissonSubsampledGaussianMechanism(0.1, found.multiplier)
    exact = PRVAccountant([mechanism], 0.05, 1e-8, [rounds]).compute_epsilon(1e-5, [rounds])[1]
    assert 0.8 * budget < exact < found.spent(rounds)
    assert epsilon(0.1, 1.0, 0, 1e-5) == 0
    assert [usual_delta(each) for each in (30, 10_000, 10_001)] == [1e-5, 1e-5, 1e-6]


def test_the_accountant_leaves_logging_alone():
    code = (
        "import logging; from raytrain.tasks.federated.training.privacy import epsilon; "
        "epsilon(0.1, 1, 1, 1e-5); print(logging.root.level, logging.root.handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        str(logging.WARNING),
        "[]",
    ]


def test_a_round_adds_clipped_changes_and_noise_and_divides_by_the_expected_count():
    training = Training(f"{SMALL} federated.dp_clip=0.05 train.precision=fp64 train.steps=100")
    flat, privacy = training.round.gradients.weights, training.round.privacy
    counts = []
    for step in range(1, 101):
        before = flat.read()
        training.run(1)
        noise = privacy.mean(torch.zeros_like(before), step)
        assert noise.std() == pytest.approx(privacy.budget.multiplier * 0.05 / 3, rel=0.06)
        assert abs(noise.mean()) < 0.1 * noise.std()
        counts.append(count := len(training.round.sampler.draw(step - 1)))
        signal = float((flat.read() - before - noise).norm()) * 3
        assert signal <= count * 0.05 + 1e-9
        if count == 1:
            assert signal == pytest.approx(0.05)
        assert training.outcomes[-1].examples == count * 8
    assert {0, 1, 5} <= {*counts}
    draws = np.concatenate([training.round.sampler.draw(number) for number in range(2000)])
    assert np.bincount(draws) / 2000 == pytest.approx(0.1, abs=0.025)
    short = torch.full((1, 4), 0.01, dtype=torch.float64)
    assert privacy.clipped(short)[0].equal(short)


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ("federated.sampling=uniform", "assumes federated.sampling=poisson"),
        ("federated.algorithm=scaffold", "Use fedavg, local_clip, fedprox, fedadam, fedyogi"),
        ("federated.algorithm=centralised", "does not cover federated.algorithm"),
        ("federated.weighting=examples", "equal weight"),
        ("model.name=resnet32 model.norm=batch", "model.norm=group"),
        ("federated.dp_delta=0.1", "protects nobody"),
        ("federated.dp_epsilon=1e-4", "No amount of noise"),
        ("federated.dp_rounds=10", "would pass the privacy budget"),
    ],
)
def test_what_the_analysis_does_not_cover_is_refused(given, told):
    with pytest.raises(UsageError, match=told):
        prepare(f"{SMALL} {given}")


def test_a_private_resnet_has_group_norm_and_fedadam_equal_weights():
    training = Training(
        f"{SMALL} model.name=resnet32 federated.algorithm=fedadam federated.alpha=9"
    )
    kinds = {type(each) for each in training.model.modules()}
    assert torch.nn.GroupNorm in kinds
    assert torch.nn.BatchNorm2d not in kinds
    assert {*training.run(1).round.assigner.masses} == {1}


def test_a_given_seed_is_the_same_on_three_workers_and_through_a_kill():
    job = f"{JOB} train.precision=fp64 train.steps=150 optim.lr=0.01 checkpoint.every=7"
    whole = raytrain(f"{job} --name whole --json", RAYTRAIN_SECRET_SEED="abc").json
    raytrain(f"{job} --name three", ranks=3, RAYTRAIN_SECRET_SEED="abc")
    command = start(f"{job} --name killed", RAYTRAIN_SECRET_SEED="abc")
    reach(command, "killed", 10)
    command.kill()
    assert max(saved_steps("killed")) < 150
    raytrain("resume killed")
    for other in ("three", "killed"):
        torch.testing.assert_close(weights(other), weights("whole"), atol=1e-10, rtol=0)
        assert curve(other, "train/epsilon") == curve("whole", "train/epsilon")
    assert whole["metrics"]["train/epsilon"] == pytest.approx(4, rel=2e-3)
    refused("resume whole train.steps=151", "would pass the privacy budget")
    refused("resume whole federated.dp_rounds=99", "would change the steps already taken")


def test_the_secret_is_each_runs_own_and_reaches_neither_mlflow_nor_an_export(store):
    job = f"{JOB} train.steps=6 federated.dp_rounds=12"
    first = raytrain(f"{job} --name one --json", tracked=True).json["metrics"]["train/epsilon"]
    raytrain("export one -o model")
    secret = folder("one") / "secret.seed"
    assert secret.stat().st_mode & 0o077 == 0
    files = [*Path(os.environ["RAYTRAIN_HOME"]).rglob("*"), *Path("model").rglob("*")]
    spellings = secret.read_bytes(), secret.read_bytes().hex().encode()
    found = [f for f in files if f.is_file() and any(e in f.read_bytes() for e in spellings)]
    assert found == [secret]

    raytrain("fork one train.steps=12 --name fork")
    last = raytrain("resume one train.steps=12 --json").json["metrics"]["train/epsilon"]
    assert first < last <= 4
    assert curve("fork", "train/epsilon") == curve("one", "train/epsilon")
    assert not weights("fork")["head.bias"].equal(weights("one")["head.bias"])
    refused("fork one --step 6 federated.dp_epsilon=8", "ε is counted from round 1")
    refused("fork one --step 6 federated.sampled=5", "ε is counted from round 1")


@pytest.mark.slow
def test_check_holds_a_private_run_to_the_promises():
    assert raytrain(f"check task=federated {SMALL} --json").json["ok"]
