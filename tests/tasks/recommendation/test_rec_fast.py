"""The fast paths of recommendation, each against the general one."""

import numpy as np
import pytest
import torch
from rec_kit import SMALL, Job, write_histories

from raytrain.engine.plan import stream
from raytrain.engine.update import DivergedError
from raytrain.tasks.recommendation import task as module
from raytrain.tasks.recommendation.data.negatives import NegativeSampler
from raytrain.tasks.recommendation.models import neumf
from raytrain.tasks.recommendation.models.base import dots, sequential
from raytrain.tasks.recommendation.models.base.ragged import Lists, stable_order
from raytrain.tasks.recommendation.updates import NumberedStep, PairwiseStep

EXACT = f"{SMALL} data.sample_users=12 train.precision=fp64 model.sparse=false"


@pytest.mark.parametrize(
    "line",
    [
        "model.l2=0 model.negatives=1 optim.name=sgd",
        "model.l2=0.3 train.clip_norm=0.01 optim.name=sgd",
        "data.path=table.csv data.val=none data.test=none train.patience=0",
        "train.micro_batches=2",
    ],
)
def test_the_hand_derived_step_is_the_general_one(line, monkeypatch):
    write_histories({"has all": "abc", "some": "ab"})
    ours = Job(f"{EXACT} train.steps=5 {line}").train()
    assert type(ours.task.update(ours.model, ours.group)) is PairwiseStep
    monkeypatch.setattr(module, "PairwiseStep", NumberedStep)
    theirs = Job(f"{EXACT} train.steps=5 {line}").train()
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-12
    )
    for field, value in vars(theirs.outcome).items():
        torch.testing.assert_close(
            getattr(ours.outcome, field), value, rtol=1e-12, atol=0, check_dtype=False
        )


@pytest.mark.filterwarnings("error")
def test_the_hand_derived_step_reports_a_divergence():
    job = Job(EXACT)
    job.model.users.data[:] = torch.inf
    with pytest.raises(DivergedError, match="loss is not finite at step 1"):
        job.train()


@pytest.mark.parametrize("change", [("BLOCK", 20), ("SMALL", 0), ("_suits_numpy", lambda _: False)])
def test_every_way_to_dots_is_the_plain_product(change, monkeypatch):
    monkeypatch.setattr(dots, *change)
    tables = [torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (9, 5)]
    rows, columns = torch.randint(9, (20,)), torch.randint(5, (20, 2))
    plain = (tables[0][rows, None] * tables[1][columns]).sum(2)
    ours, theirs = (
        (each, *torch.autograd.grad(each.sin().sum(), tables))
        for each in (dots.dots(*tables, rows, columns), plain)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("weights", [None, np.array([2, 0, 1, 3])])
def test_a_table_of_negatives_changes_no_draw(weights):
    seen = Lists.of([np.array(each, np.int64) for each in ([0, 1, 2, 3], [], [0, 3], [0, 1, 2, 3])])
    asked = np.array([3, 2, 1, 0, 2]), stream(1, 0, 5), 50
    tabled = NegativeSampler(seen, 4, weights).tabulate()
    assert tabled.table
    assert tabled.draw(*asked).tolist() == NegativeSampler(seen, 4, weights).draw(*asked).tolist()


@pytest.mark.parametrize(("mlp", "pairs"), [("8", 150), ("16,8,4", 2000)])
def test_both_scores_of_neumf_are_its_definition(mlp, pairs, monkeypatch):
    monkeypatch.setattr(neumf, "PAIRS", pairs)
    model = Job(f"model.name=neumf {EXACT} model.mlp={mlp}").model.eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_()
    users, items = torch.broadcast_tensors(model.users[:, None], model.items)
    hidden = (model.first_user(users[..., 16:]) + model.first_item(items[..., 16:])).relu()
    for layer in model.layers:
        hidden = layer(hidden).relu()
    expected = model.output(torch.cat([(users * items)[..., :16], hidden], 2))[..., 0]
    rows, every = torch.arange(len(users)), torch.arange(items.shape[1]).expand(len(users), -1)
    torch.testing.assert_close(model.score(model.users, rows, every), expected)
    torch.testing.assert_close(model.score_all(model.users), expected)


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_the_packed_sort_is_numpys_stable_one_even_where_its_words_tie(size):
    draw = np.random.default_rng(size)
    few, alike = draw.integers(0, 9, size), draw.integers(0, 50, size)
    for keys in (few, np.sort(few), few << 58 | alike):
        assert (stable_order(keys) == np.argsort(keys, kind="stable")).all()
        for minor in (alike.astype(np.uint64), draw.integers(0, 2**64, size, np.uint64)):
            assert (stable_order(keys, minor) == np.lexsort([minor, keys])).all()


@pytest.mark.parametrize("name", ["sasrec", "gru4rec"])
def test_the_fused_softmax_trains_as_the_plain_one(name, monkeypatch):
    line = f"model.name={name} data.sample_users=30 train.precision=fp64 train.steps=3"
    plain, calls, fuse = Job(line).train(), [], sequential.tied_cross_entropy
    monkeypatch.setattr(sequential, "BLOCK_OF_LOGITS", 0)
    monkeypatch.setattr(sequential, "tied_cross_entropy", lambda *a: calls.append(1) or fuse(*a))
    fused = Job(line).train()
    assert len(calls) == 3
    assert fused.outcome.loss_total == pytest.approx(plain.outcome.loss_total, rel=1e-12)
    torch.testing.assert_close(
        fused.model.state_dict(), plain.model.state_dict(), atol=1e-8, rtol=0
    )
