"""Each model against its definition, and what it learns."""

import numpy as np
import pytest
import torch
from rec_kit import MODELS, SEQUENTIAL, SMALL, Job, matrix, refuses, write, write_histories

from raytrain.engine.plan import stream
from raytrain.tasks.recommendation import models
from raytrain.tasks.recommendation.data.dataset import make_query
from raytrain.tasks.recommendation.models import ease
from raytrain.tasks.recommendation.models.base.dots import dots
from raytrain.tasks.recommendation.models.base.ragged import Lists
from raytrain.tasks.recommendation.models.base.sequential import additive_attention

EXACT = f"{SMALL} data.sample_users=12 train.precision=fp64 model.dropout=0 model.noise=0"
SAMPLED = "sasrec model.loss=sampled_softmax model.negatives=50"
SPARSE = "bpr model.sparse=true"


def batch_of(data, indices):
    return data.batch(indices, stream(0, 0, len(data))[indices])


def test_the_tests_cover_every_model():
    assert models.names() == sorted(MODELS)


@pytest.mark.parametrize("name", [*MODELS[1:], "gru4rec model.loss=bpr", SAMPLED, SPARSE])
def test_each_model_finds_the_planted_tastes(name):
    size = 512 if name in (*MODELS[:4], SPARSE) else 50
    line = f"{SMALL} data.sample_users=200 train.batch_size={size}"
    scores = Job(f"model.name={name} {line} train.steps=80 optim.lr=0.02").train().scores()
    assert scores["recall_at_10"] > max(0.2, 4 * scores["baseline/recall_at_10"])


@pytest.mark.parametrize("name", ["bpr", "neumf", "lightgcn"])
@pytest.mark.parametrize("labels", ["data.threshold=4", ""])
def test_labels_and_ratings_are_learned(name, labels):
    rows = (f"{u},{i},{5 if (u + i) % 2 else 1}\n" for u in range(20) for i in range(u % 3, 30))
    write("t.csv", "".join(rows))
    line = f"model.name={name} {SMALL} data.path=t.csv eval.mode=labelled {labels}"
    scores = Job(f"{line} train.steps=100 optim.lr=0.05").train().scores()
    assert scores["rmse"] < scores["baseline/rmse"] / 2
    assert scores.get("auc", 0) > 0.95 if labels else "auc" not in scores


@pytest.mark.parametrize("name", [m for m in MODELS if m not in ("pop", "ease", "als", "itemknn")])
def test_the_loss_adds_up_over_examples(name):
    job = Job(f"model.name={name} {EXACT} model.history=7 model.l2=0.1 model.anneal=1")
    data, job.model.step = job.open("train"), 1
    everything = np.arange(len(data))
    whole, *parts = (
        job.model.loss(batch_of(data, own)) for own in (everything, *np.split(everything, [5]))
    )
    assert whole.item() == pytest.approx(sum(parts).item(), rel=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_chosen_items_score_as_they_do_among_all(name):
    job = Job(f"model.name={name} {EXACT} train.steps=2").train()
    data, model = job.open("test"), job.model.eval()
    user = data.ranges.user
    codes = model.encode(make_query(user, data.history(user, data.ranges.first)))
    rows, items = torch.tensor([3, 0, 3]), torch.tensor([[5, 1], [2, 2], [0, 40]])
    with torch.no_grad():
        expected = model.score_all(codes)[rows[:, None], items]
    torch.testing.assert_close(model.score(codes, rows, items), expected)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_one_causal_pass_equals_one_pass_for_each_prefix(name):
    line = f"model.name={name} {EXACT} train.steps=3 optim.lr=0.05"
    job, prefixes = Job(line).train(), Job(f"{line} model.stride=1").open("train")
    windows = job.open("train")
    assert len(windows) == 12 < len(prefixes)
    once, each = (job.model.loss(batch_of(d, np.arange(len(d)))) for d in (windows, prefixes))
    assert once.item() == pytest.approx(each.item(), rel=1e-10)
    query = make_query(prefixes.ranges.user, prefixes.history(*prefixes.ranges[:2]))
    targets = prefixes.targets(np.arange(len(prefixes)), prefixes.ranges.first, None)
    evaluated = job.model.losses(job.model.encode(query), targets).sum()
    assert evaluated.item() == pytest.approx(once.item(), rel=1e-10)


def test_windows_train_each_target_once_and_read_only_what_came_before():
    path = write_histories({"u": "abcdefghij"})
    data = Job(f"model.name=stamp data.path={path} model.history=4 model.stride=3").open("train")
    query, targets = batch_of(data, np.arange(len(data)))
    assert [each.tolist() for each in query.history.split(query.lengths.tolist())] == [
        *([3, 4, 5, 6], [0, 1, 2, 3], [0])
    ]
    assert targets.items[:, 0].tolist() == [5, 6, 7, 2, 3, 4, 1]
    assert (query.history[targets.code] + 1).tolist() == targets.items[:, 0].tolist()


def test_attention_in_blocks_equals_its_formula():
    queries, keys, values = torch.randn(3, 2, 23, 4, dtype=torch.float64)
    vector = torch.randn(4, dtype=torch.float64)
    weights = ((queries[:, :, None] + keys[:, None]).sigmoid() @ vector).tril()
    torch.testing.assert_close(additive_attention(queries, keys, values, vector), weights @ values)


def test_the_gradient_of_dots_is_right():
    left, right = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (4, 5))
    rows, columns = torch.tensor([2, 0, 2]), torch.tensor([[1, 1], [3, 0], [0, 1]])
    assert torch.autograd.gradcheck(lambda *tables: dots(*tables, rows, columns), (left, right))


@pytest.mark.parametrize(("name", "layers"), [("bpr", 0), ("lightgcn", 2)])
def test_factors_have_the_loss_and_the_gradient_of_their_formula(name, layers):
    job = Job(f"model.name={name} {EXACT} model.l2=0.3")
    model, seen = job.model, torch.from_numpy(matrix(job))
    graph = torch.block_diag(seen, seen.T).roll(len(seen), 1)
    scale = graph.sum(1).clamp(min=1).rsqrt()
    rows = torch.cat([model.users, model.items])
    powers = [(scale[:, None] * graph * scale).matrix_power(n) for n in range(layers + 1)]
    smooth = sum(powers) / len(powers) @ rows
    batch = batch_of(job.open("train"), np.arange(50))
    used = torch.column_stack([batch.query.user, batch.targets.items + len(seen)])
    user, liked, *others = smooth[used.T]
    expected = -(user * (liked - torch.stack(others))).sum(2).sigmoid().log().mean(0).sum()
    expected += 0.15 * rows[used].square().sum()
    ours, theirs = (
        (loss, *torch.autograd.grad(loss, list(model.parameters())))
        for loss in (model.loss(batch), expected)
    )
    torch.testing.assert_close(ours, theirs)


def test_ease_is_its_closed_form():
    job = Job(f"model.name=ease {EXACT} model.l2=3").train()
    seen = matrix(job)
    inverse = np.linalg.inv(seen.T @ seen + 3 * np.eye(seen.shape[1]))
    weights = np.eye(len(inverse)) - inverse / inverse.diagonal()
    np.testing.assert_allclose(job.model.weights, weights, atol=1e-12)
    assert job.outcome.loss_total == pytest.approx(((seen - seen @ weights) ** 2).sum())


def test_ease_refuses_a_catalogue_that_it_cannot_invert(monkeypatch):
    monkeypatch.setattr(ease, "MAX_ITEMS", 399)
    refuses("model.name=ease", "400 items", "data.min_per_item")


def test_ease_refuses_a_catalogue_that_outgrows_the_memory(monkeypatch):
    memory = ease.psutil.virtual_memory()._replace(total=20 * 399**2)
    monkeypatch.setattr(ease.psutil, "virtual_memory", lambda: memory)
    refuses("model.name=ease", "GB a worker for 400 items", "enough for 399", "data.min_per_item")


def test_the_kl_term_grows_with_the_step_up_to_its_cap():
    job = Job(f"model.name=multivae {EXACT} model.anneal=10 model.kl=0.3 train.steps=2").train()
    assert job.model.step == 2
    batch, losses = batch_of(job.open("train"), np.arange(12)), []
    for job.model.step in (0, 1, 3, 50):
        losses.append(job.model.loss(batch).item())
    added = np.array(losses[1:]) - losses[0]
    assert added / added[0] == pytest.approx([1, 3, 3])


@pytest.mark.parametrize("name", MODELS)
def test_held_out_splits_do_not_reach_training(name):
    held = {"one": ("u,e\nw,b", "u,d\nv,a"), "other": ("v,a\nw,c\nw,b", "u,e\nu,d\nv,d")}
    for folder, (val, test) in held.items():
        write_histories({"u": "abc", "v": "bce", "w": "ade"}, f"{folder}/train.csv")
        write(f"{folder}/val.csv", f"user,item\n{val}\n")
        write(f"{folder}/test.csv", f"user,item\n{test}\n")
    line = f"model.name={name} {SMALL} data.split=temporal train.steps=3"
    one, other = (Job(f"{line} data.path={f}").train().model.state_dict() for f in ("one", "other"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_mixed_precision_trains_and_ranks(name):
    job = Job(f"model.name={name} {SMALL} data.sample_users=12 train.precision=bf16 train.steps=2")
    assert np.isfinite(list(job.train().scores().values())).all()


def test_first_weights_follow_their_ids():
    old = Job(f"data.path={write_histories({'u': 'abc', 'v': 'a'})} data.split=temporal")
    new = Job(f"data.path={write_histories({'v': 'cza', 'u': 'a'})} data.split=temporal seed=1")
    moved = new.task.adapt(old.model.state_dict(), old.prepared.assets, new.model, {})
    assert moved["users"].equal(old.model.users[[1, 0]])
    expected = [old.model.items[2], new.model.items[1], old.model.items[0]]
    assert moved["items"].equal(torch.stack(expected))


def test_an_empty_history_has_finite_scores():
    for name in ("multivae", "ease", "itemknn"):
        model = Job(f"model.name={name} {EXACT}").model
        assert model.encode(make_query(np.zeros(1, np.int64), Lists.empty(1))).isfinite().all()
