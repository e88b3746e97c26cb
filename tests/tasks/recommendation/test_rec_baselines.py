"""als and itemknn against their definitions, and on any number of workers."""

import numpy as np
import pytest
import torch
from harness import curve, predictions, raytrain, weights
from rec_kit import Job, matrix, write_histories

from raytrain.tasks.recommendation.models import itemknn
from raytrain.tasks.recommendation.models.base.ragged import Lists

ALS = "model.name=als data.sample_users=30 train.precision=fp64 model.width=6 model.l2=2"


def solved(seen, fixed, confidence):
    matrices = np.einsum("rc,ck,cl->rkl", 1 + confidence * seen, fixed, fixed) + 2 * np.eye(6)
    return np.linalg.solve(matrices, ((1 + confidence) * seen @ fixed)[..., None])[..., 0]


def test_enough_conjugate_gradients_solve_the_normal_equations():
    job = Job(f"{ALS} model.confidence=5 model.cg_steps=12 train.steps=2")
    seen, items = matrix(job), job.model.items.numpy().copy()
    for _ in range(2):
        users = solved(seen, items, 5)
        items = solved(seen.T, users, 5)
    job.train()
    np.testing.assert_allclose(job.model.users, users, atol=1e-9)
    np.testing.assert_allclose(job.model.items, items, atol=1e-9)
    new = job.model.fold_in()(Lists(len(seen), *job.catalogue.graph()))
    np.testing.assert_allclose(new, solved(seen, items, 5), atol=1e-8)


def test_the_loss_of_als_is_its_objective_and_falls_in_every_step():
    job, losses = Job(f"{ALS} model.confidence=5 train.steps=1"), []
    for _ in range(4):
        seen, users, items = matrix(job.train()), job.model.users.numpy(), job.model.items.numpy()
        errors = ((1 + 5 * seen) * (seen - users @ items.T) ** 2).sum()
        losses.append(errors + 2 * ((users**2).sum() + (items**2).sum()))
        assert job.outcome.loss_total == pytest.approx(losses[-1], rel=1e-10)
    assert (np.diff(losses) < 0).all()


@pytest.mark.parametrize(("shrink", "pairs"), [(0, 1 << 22), (3, 100)])
def test_itemknn_keeps_the_nearest_items_and_the_first_of_equals(shrink, pairs, monkeypatch):
    monkeypatch.setattr(itemknn, "PAIRS", pairs)
    line = f"model.name=itemknn data.sample_users=30 model.neighbours=7 model.shrink={shrink}"
    job = Job(f"{line} train.precision=fp64").train()
    seen = matrix(job)
    norms = np.sqrt(seen.sum(0))
    cosines = seen.T @ seen / (np.outer(norms, norms) + shrink).clip(min=1e-9)
    np.fill_diagonal(cosines, 0)
    np.put_along_axis(cosines, np.argsort(-cosines, 1, kind="stable")[:, 7:], 0, 1)
    found = job.model.similarities(torch.arange(len(cosines)))
    np.testing.assert_allclose(found, cosines, atol=1e-12)


@pytest.mark.parametrize("name", ["als", "itemknn"])
def test_they_are_the_same_on_three_workers_and_through_a_resume(name):
    line = f"submit task=recommendation model.name={name} data.sample_users=50 train.threads=1"
    line += " train.patience=0 train.steps="
    raytrain(f"{line}4 --name one")
    raytrain(f"{line}4 --name three", ranks=3)
    torch.testing.assert_close(weights("three"), weights("one"), rtol=0, atol=0)
    assert curve("three") == pytest.approx(curve("one"), rel=1e-9)
    assert predictions("three") == predictions("one")
    if name == "als":
        raytrain(f"{line}2 --name run", ranks=3)
        raytrain("resume run train.steps=4")
        torch.testing.assert_close(weights("run"), weights("one"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["als", "itemknn"])
def test_a_worker_may_have_no_rows(name):
    path = write_histories({"u": "ab"})
    line = f"submit task=recommendation model.name={name} data.path={path} train.steps=1"
    line += " data.val=none data.test=none --name"
    raytrain(f"{line} one")
    raytrain(f"{line} three", ranks=3)
    torch.testing.assert_close(weights("three"), weights("one"))
