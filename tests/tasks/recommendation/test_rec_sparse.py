"""Steps that cost their batch: sparse updates, and the sampled softmax."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same_bits, curve, raytrain, weights
from rec_kit import SMALL, Job, refuses

from raytrain.config import values
from raytrain.engine.plan import Plan
from raytrain.settings import registry
from raytrain.tasks.recommendation.models.base.recommender import PooledTargets

EXACT = f"{SMALL} data.sample_users=30 train.precision=fp64 train.patience=0"
ABLE = [
    "bpr train.batch_size=20",
    "neumf train.batch_size=20",
    "sasrec model.loss=sampled_softmax model.negatives=9 train.batch_size=5",
    "gru4rec model.loss=bpr train.batch_size=5",
]


def first_work(job):
    data, update = job.open("train"), job.task.update(job.model, job.group)
    return update, update.load(data, Plan(job.task.config, len(data), data.lengths()), 1)


@pytest.mark.parametrize("model", ABLE)
def test_the_gradient_is_the_dense_one_and_has_only_the_touched_rows(model):
    sparse, dense = (Job(f"model.name={model} {EXACT} model.sparse={x}") for x in ("true", "false"))
    for job in (sparse, dense):
        update, work = first_work(job)
        update.backward(work)
    for (name, ours), theirs in zip(sparse.model.named_parameters(), dense.model.parameters()):  # noqa: B905
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=0, atol=1e-12)
        if name in ("users", "items"):
            rows = ours.grad.coalesce().indices()[0]
            assert rows.equal(theirs.grad.any(1).nonzero()[:, 0]) and len(rows) < len(ours)


@pytest.mark.parametrize("optimizer", ["adamw optim.weight_decay=0.1", "sgd"])
def test_a_step_leaves_the_other_rows_alone(optimizer):
    job = Job(f"model.name={ABLE[0]} {EXACT} optim.name={optimizer}")
    data, (update, _) = job.open("train"), first_work(job)
    for step in (1, 2, 3):
        before = job.model.items.detach().clone()
        work = update.load(data, Plan(job.task.config, len(data)), step)
        update.apply(step, work, 1.0)
        moved = (job.model.items != before).any(1).nonzero()[:, 0]
        assert moved.equal(work.passes[0].batch.rows["item"])


@pytest.mark.parametrize("model", [ABLE[0], ABLE[2]])
def test_sparse_updates_are_the_same_on_three_workers_and_through_a_resume(model):
    line = f"submit task=recommendation model.name={model} {EXACT} model.sparse=true"
    line += " train.log_every=1 train.eval_every=3 train.clip_norm=0.5 data.test=none train.steps="
    raytrain(f"{line}6 --name one")
    raytrain(f"{line}6 --name three", ranks=3)
    torch.testing.assert_close(weights("three"), weights("one"), rtol=0, atol=1e-8)
    assert curve("three") == pytest.approx(curve("one"), abs=1e-10)
    raytrain(f"{line}3 --name run")
    raytrain("resume run train.steps=6")
    assert_same_bits("one", "run")


def test_updates_are_sparse_where_that_saves_work_and_stored_runs_stay_dense():
    def sparse(line):
        return Job(f"data.sample_users=30 {line}").task.config.model.sparse

    assert sparse("train.batch_size=20") and not sparse("train.batch_size=200")
    few = "train.batch_size=2 model.negatives=9"
    assert sparse(f"model.name=stamp model.loss=sampled_softmax {few}")
    for other in ("model.name=stamp", "model.name=lightgcn", "optim.name=adafactor"):
        assert sparse(f"{other} {few}") is False
        refuses(f"{other} model.sparse=true", "updates every row")
    task = Job("train.batch_size=20").task
    own = type("Own", (type(task),), {})(registry.amend(task, {"model.sparse": None}).config)
    assert own.prepare(Path("cache"), print).settings["model.sparse"] is False
    earlier = {key: x for key, x in values(task.config).items() if key != "model.sparse"}
    assert registry.as_recorded(type(task), earlier).config.model.sparse is False


@pytest.mark.parametrize("sampling", ["uniform", "popular"])
def test_the_corrected_pool_estimates_the_full_softmax(sampling):
    line = f"model.name=stamp {EXACT} model.loss=sampled_softmax model.sampling={sampling}"
    job = Job(f"{line} model.negatives=100 train.steps=30 optim.lr=0.05").train()
    data, model = job.open("train"), job.model
    batch = data.batch(np.arange(2), np.arange(2, dtype=np.uint64))
    with torch.no_grad():
        codes = model._all_states(batch.query)[0][:5]
        targets = batch.targets._replace(code=torch.arange(5), items=batch.targets.items[:5])
        pools = [PooledTargets(*targets[:2], *data.pool(seed)) for seed in range(1000)]
        sampled = torch.stack([model.losses(codes, each).exp() for each in pools])
        full = model.losses(codes, targets).exp()
        uncorrected = model.losses(codes, pools[0]._replace(correction=torch.zeros(100))).exp()
    assert sampled.mean(0).tolist() == pytest.approx(full.tolist(), rel=0.05)
    assert uncorrected.tolist() != pytest.approx(sampled[0].tolist(), rel=0.2)
