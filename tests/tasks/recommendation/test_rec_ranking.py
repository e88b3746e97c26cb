"""Lists and their metrics."""

import numpy as np
import pytest
import torch
from rec_kit import SMALL, Job, refuses, write_histories
from sklearn import metrics as sklearn

from raytrain.tasks.recommendation import metrics
from raytrain.tasks.recommendation.evaluation import ranking, tiles
from raytrain.tasks.recommendation.models.base.ragged import Lists

ACCURACY = ("recall", "precision", "mrr", "ndcg", "map", "hit")


def scored(lists, relevant, counts, names, k):
    sets = Lists.of([np.array(each) for each in relevant]).as_sets()
    return list(metrics.of_lists(np.array(lists), sets, np.array(counts), names, [k]).values())


def test_the_case_worked_by_hand():
    scores = scored([[0, 1, 2, 3, 4]], [[1, 3, 9]], [1] * 10, ACCURACY, 5)
    assert scores == pytest.approx([2 / 3, 0.4, 0.5, 0.49819, 1 / 3, 1], abs=5e-6)


def test_variety_counts_the_real_catalogue_and_only_listed_items():
    names = ("coverage", "gini", "popularity", "tail")
    scores = scored([[0, 1], [0, -1]], [[0], [0]], [6, 2, 3, 0], names, 2)
    assert scores == pytest.approx([2 / 4, (1 * 1 + 3 * 2) / (4 * 3), (4 + 6) / 2, 0.5 / 2])


def test_popular_and_rare_items_are_scored_apart():
    counts, lists = np.array([9, 1, 2, 3, 1, 0]), np.array([[1, 0], [0, 2], [0, 3]])
    relevant = Lists.of([np.array(each) for each in ([0, 1, 5], [4], [0])])
    assert metrics.by_popularity(lists, relevant, counts, ["recall", "ndcg"], [2]) == pytest.approx(
        {
            "popular/recall_at_2": 1,
            "popular/ndcg_at_2": (1 / np.log2(3) + 1) / 2,
            "rare/recall_at_2": (1 / 2 + 0) / 2,
            "rare/ndcg_at_2": 1 / (1 + 1 / np.log2(3)) / 2,
        }
    )


@pytest.mark.parametrize("k", [1, 7, 30])
def test_ranking_metrics_agree_with_scikit_learn(k):
    generator = np.random.default_rng(0)
    scores, truth = generator.random((40, 30)), generator.random((40, 30)) < 0.15
    truth[np.arange(40), generator.integers(30, size=40)] = True
    lists = ranking.top(torch.from_numpy(scores), k)[1].numpy()
    ours = scored(lists, map(np.flatnonzero, truth), [1] * 30, ACCURACY, k)
    listed = scores >= np.sort(scores)[:, -k, None]
    assert ours[0] == pytest.approx(sklearn.recall_score(truth, listed, average="samples"))
    assert ours[1] == pytest.approx(sklearn.precision_score(truth, listed, average="samples"))
    assert ours[3] == pytest.approx(sklearn.ndcg_score(truth, scores, k=k))
    if k == 30:
        assert ours[4] == pytest.approx(
            sklearn.label_ranking_average_precision_score(truth, scores)
        )


def test_labelled_metrics_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    labels, estimates = generator.integers(2, size=99) * 1.0, generator.integers(1, 9, 99) / 10
    theirs = {
        "auc": sklearn.roc_auc_score,
        "log_loss": sklearn.log_loss,
        "rmse": sklearn.root_mean_squared_error,
        "mae": sklearn.mean_absolute_error,
    }
    expected = {name: score(labels, estimates) for name, score in theirs.items()}
    assert metrics.of_labels(labels, estimates, True) == pytest.approx(expected)
    assert "auc" not in metrics.of_labels(labels * 0, estimates, True)


@pytest.mark.parametrize("width", [1, 5, 6, 103, 1001])
@pytest.mark.parametrize("levels", [2, 50, 10**6])
def test_ties_go_to_the_first_item_and_masked_items_are_never_listed(width, levels):
    generator = np.random.default_rng(width)
    scores = generator.integers(levels, size=(60, width)) * 1.0
    scores[generator.random((60, width)) < np.linspace(0, 1, 60)[:, None]] = -np.inf
    order = np.argsort(-scores, 1, kind="stable")[:, :5]
    expected = np.where(np.take_along_axis(scores, order, 1) > -np.inf, order, -1)
    assert ranking.top(torch.from_numpy(scores), 5)[1].tolist() == expected.tolist()


@pytest.mark.parametrize("k", [1, 4, 500])
@pytest.mark.parametrize("levels", [1, 2, 30])
def test_ranking_in_tiles_gives_the_same_lists_and_ties(levels, k, monkeypatch):
    model, generator = Job("model.width=3").model, np.random.default_rng(levels)
    items = model.catalogue.items
    with torch.no_grad():  # whole numbers, so that no rounding decides
        model.items.copy_(torch.randint(levels, model.items.shape))
    codes = torch.randint(-2, 3, (45, 3)).float()
    shares = np.linspace(0, 1, 45)
    excluded = Lists.of([np.flatnonzero(generator.random(items) <= each) for each in shares])
    plain = ranking.rank_all(model, codes, excluded, k)
    assert ranking.floats_of_rank_all(model, k) == items
    monkeypatch.setattr(ranking, "TILED_FROM", 0)
    monkeypatch.setattr(tiles, "ITEMS", 64)
    monkeypatch.setattr(tiles, "QUERIES", 16)
    assert ranking.floats_of_rank_all(model, k) != items
    torch.testing.assert_close(ranking.rank_all(model, codes, excluded, k), plain, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["bpr", "lightgcn", "pop", "neumf", "sasrec"])
def test_and_so_for_each_kind_of_model(name, monkeypatch):
    job = Job(f"model.name={name} data.sample_users=30 train.precision=fp64 train.steps=1").train()
    lists = job.lists()
    monkeypatch.setattr(ranking, "TILED_FROM", 0)
    assert job.lists() == lists


def test_each_phase_hides_the_earlier_items_but_never_its_own():
    path = write_histories({"u": "abcd", "v": "aeca", "w": "a"})
    line = f"model.name=pop data.path={path} data.split=leave_one_out data.dedupe=none"
    job = Job(line).train()
    assert list(map("".join, job.lists("val"))) == ["ecd", "bcd"]
    assert list(map("".join, job.lists("test"))) == ["ed", "abd"]
    assert job.prepared.protocol["seen_items"] == "left out"
    assert Job(f"{line} eval.exclude_seen=false").train().lists() == [list("abecd")] * 2


def test_sequential_models_hide_nothing_and_say_so():
    job = Job(f"model.name=stamp data.path={write_histories({'u': 'abcd'})}")
    assert sorted(job.lists()[0]) == list("abcd")
    assert job.prepared.protocol["seen_items"] == "ranked like any other"


@pytest.mark.parametrize("mode", ["full", "uni5", "pop5", "labelled data.threshold=4"])
def test_the_baseline_is_what_the_popularity_model_scores(mode):
    line = f"data.sample_users=90 eval.mode={mode} eval.k=3,500"
    own, beside = Job(f"{line} model.name=pop").train().scores(), Job(line).scores()
    names = [name for name in own if not name.startswith("baseline/")]
    assert [beside[f"baseline/{name}"] for name in names] == pytest.approx([own[n] for n in names])


@pytest.mark.parametrize("mode", ["uni3", "pop3"])
def test_sampled_negatives_are_unseen_and_always_the_same(mode):
    line = f"data.sample_users=40 eval.mode={mode} eval.k=400"
    job, other = Job(line), Job(f"{line} seed=5 train.eval_batch_size=7 train.steps=3").train()
    assert list(map(set, job.lists())) == list(map(set, other.lists()))
    assert mode in job.prepared.protocol["evaluation"]
    earlier, held = {*job.rows("train"), *job.rows("val")}, job.rows("test")
    for user, items in zip(job.histories("test"), job.lists(), strict=True):
        own = {item for who, item in held if who == user}
        assert own < set(items) and len(items) <= 4 * len(own)
        assert not earlier & {(user, item) for item in items}
        if mode == "pop3":
            assert set(items) - own <= {item for _, item in job.rows("train")}


@pytest.mark.parametrize("name", ["bpr", "neumf", "multivae", "ease", "narm"])
@pytest.mark.parametrize("mode", ["full", "uni20"])
def test_the_size_of_the_pieces_changes_nothing(name, mode, monkeypatch):
    line = f"model.name={name} {SMALL} data.sample_users=30 train.precision=fp64 train.steps=2"
    job = Job(f"{line} eval.mode={mode}").train()
    monkeypatch.setattr(ranking, "DENSE_FROM", 0)
    lists, scores = job.lists(), job.scores()
    monkeypatch.setattr(ranking, "BUDGET", 1000)
    monkeypatch.setattr(ranking, "DENSE_FROM", 2)
    assert job.lists() == lists
    assert job.scores() == pytest.approx(scores)


def test_no_piece_of_a_full_ranking_is_over_the_budget(monkeypatch):
    job, sizes = Job("model.width=4"), []
    score_all = job.model.score_all
    monkeypatch.setattr(ranking, "BUDGET", 10_000)
    job.model.score_all = lambda codes: sizes.append(len(codes)) or score_all(codes)
    job.predictions()
    assert sum(sizes) == 500
    assert max(sizes) * job.catalogue.items <= 10_000


def test_settings_that_cannot_work_are_refused():
    refuses("eval.mode=uni0", "uniN")
    refuses("eval.mode=labelled model.name=ease", "bpr, lightgcn, neumf, pop")
    refuses("data.threshold=4", "eval.mode=labelled", "data.min_rating")
    refuses("model.name=sasrek", "Did you mean sasrec")
    refuses("model.name=sasrec model.heads=5", "must divide")
    assert "bpr does not use model.layers" in Job("model.layers=3").told
