"""`compare --significance`: the statistics in simulations, and the command on real runs."""

import csv
import gzip
import io
import random

import numpy as np
import pytest
from harness import folder, predictions, raytrain, refused, shared
from record_kit import mine
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest
from scipy import sparse, stats
from sklearn.metrics import roc_auc_score
from torch_kit import write

from raytrain.data.terms import auc_terms, jackknife, mean_of
from raytrain.runs import home, terms
from raytrain.search.report import resampling
from raytrain.search.report.resampling import System, holm
from raytrain.settings import registry
from raytrain.task import ScoreTerms
from raytrain.tasks.translation import metrics

FED = "submit task=federated data.sample_examples=1500 model.width=16 train.threads=1"


def system(*seeds, units=None):
    made = (terms.UnitTerms.of(ScoreTerms({"x": mean_of(e)}, units=units)) for e in seeds)
    return System([each.sums["x"][1] for each in made], "mean")


@pytest.mark.parametrize(
    ("seeds", "seed_effect", "least"), [(1, 0, 0.03), (3, 0, 0.015), (4, 0.5, 0.03)]
)
def test_exchangeable_systems_are_told_apart_one_time_in_twenty(
    seeds, seed_effect, least, monkeypatch
):
    """With several seeds and no effect of theirs, chance spread makes the test a little strict."""
    monkeypatch.setattr(resampling, "TRIALS", 500)
    monkeypatch.setattr(resampling, "RESAMPLES", 250)
    rng, rejected = np.random.default_rng(0), []
    for _ in range(500):
        hardness = rng.normal(size=40)
        scores = hardness + rng.normal(size=(2, seeds, 40))
        scores += seed_effect * rng.normal(size=(2, seeds, 1))
        one, other = (
            System([sparse.csr_array(mean_of(e).rows) for e in own], "mean") for own in scores
        )
        rejected.append(one.p_value(other) < 0.05)
    print(f"rejected {np.mean(rejected):.1%}")
    assert least <= np.mean(rejected) <= 0.07


def test_a_mean_has_the_textbook_interval_and_p_value():
    rng = np.random.default_rng(1)
    one = rng.normal(size=800)
    other = one + rng.normal(0.06, 1, 800)
    textbook = stats.ttest_rel(other, one)
    assert system(other).p_value(system(one)) == pytest.approx(textbook.pvalue, abs=0.015)
    bounds = tuple(textbook.confidence_interval())
    assert system(other).gain_interval(system(one)) == pytest.approx(bounds, abs=0.008)
    assert system(one).p_value(system(one)) == 1


def test_copies_within_a_unit_are_no_evidence_and_many_units_keep_their_interval():
    values = np.random.default_rng(2).normal(size=100)
    copied = system(values.repeat(25), units=[f"video {n}" for n in range(100) for _ in range(25)])
    assert copied.interval() == pytest.approx(system(values).interval())
    many = np.random.default_rng(3).normal(size=25_000)
    assert (made := system(many)).units == terms.MAX_ROWS
    assert np.ptp(made.interval()) == pytest.approx(2 * 1.96 / 25_000**0.5, rel=0.08)
    assert made.scores[0] == pytest.approx(many.mean())


def test_holms_correction_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_auc_and_the_jackknife_have_the_spread_of_a_plain_bootstrap():
    rng = np.random.default_rng(4)
    labels = rng.random(400) < 0.3
    estimates = (labels + rng.normal(size=400)).round(1)
    area, rows = auc_terms(labels, estimates)
    assert area == pytest.approx(roc_auc_score(labels, estimates))
    draws = rng.integers(400, size=(300, 400))
    plain = 2 * 1.96 * np.std([roc_auc_score(labels[e], estimates[e]) for e in draws])
    found = jackknife(
        lambda kept: {"auc": roc_auc_score(labels[kept], estimates[kept])}, np.ones(400, int), ""
    )
    for each in (rows, found.terms["auc"].rows):
        made = System([sparse.csr_array(each)], "mean")
        assert made.scores[0] == pytest.approx(area)
        assert np.ptp(made.interval()) == pytest.approx(plain, rel=0.2)


def test_the_paired_test_agrees_with_sacrebleus_on_multi30k():
    text = gzip.decompress((shared("multi30k") / "test_2016_flickr.de.gz").read_bytes())
    references, rng = text.decode().splitlines()[:300], random.Random(0)
    outputs = [
        [" ".join(w for w in line.split() if rng.random() > lost) for line in references]
        for lost in (0.2, 0.215)
    ]
    theirs = {"bleu": BLEU(), "chrf": CHRF(), "ter": TER()}
    _, results = PairedTest(list(zip("ab", outputs, strict=True)), theirs, [references], "ar")()
    ways = metrics.directions(registry.configure({"task": "translation"}).config, ["spaced"] * 2)
    ours = [metrics.Statistics(ways, e, references, [0] * 300, [1] * 300, True) for e in outputs]
    for name, key in (("bleu", "BLEU"), ("chrf", "chrF2"), ("ter", "TER")):
        own = (each.terms()[name] for each in ours)
        one, other = (System([sparse.csr_array(e.rows)], e.formula) for e in own)
        assert other.scores[0] == pytest.approx(results[key][1].score)
        p, reference = other.p_value(one), results[key][1].p_value
        if name == "ter":  # whole numbers of edits often tie, which sacreBLEU counts as smaller
            edits = (other.seeds[0] - one.seeds[0]).toarray()[:, 0]
            swapped = np.random.default_rng(0).choice([-1, 1], (20_000, 300)) @ edits
            reference += np.mean(abs(swapped) == abs(edits.sum()))
        assert p == pytest.approx(reference, abs=0.02)
        assert 0.001 < results[key][1].p_value < 0.99


@pytest.mark.slow
def test_the_command_combines_seeds_marks_tables_and_tests_an_older_run_again():
    for name, steps, seed in (("a0", 0, 0), ("a1", 0, 1), ("b0", 60, 0), ("b1", 60, 1)):
        raytrain(f"{FED} train.steps={steps} seed={seed} --name {name}")
    line = "compare a0 a1 b0 b1 --significance"
    result = raytrain(f"{line} --json")
    first, second = (row["metrics"]["test/accuracy"] for row in result.json)
    assert first["gain"] is None
    assert second["interval"][0] < second["mean"] < second["interval"][1]
    assert second["gain"]["difference"] == pytest.approx(second["mean"] - first["mean"])
    assert second["gain"]["significant"]
    assert "the test's 150 examples" in result.err
    assert "interval" not in result.json[0]["metrics"]["val/accuracy"]

    assert raytrain(f"{line} --format latex").out.count(r"^\dagger$") == 1
    rows = raytrain(f"{line} --baseline b1 --format markdown").out.splitlines()
    assert ["†" in row for row in rows[2:]] == [True, False]
    row = [*csv.DictReader(io.StringIO(raytrain(f"{line} --format csv").out))][1]
    assert float(row["test/accuracy low"]) == second["interval"][0]
    assert row["test/accuracy significant"] == "True"
    crossed = raytrain(f"{line} --rows train.steps --columns federated.algorithm").out
    assert crossed.count("†") == 1
    both = raytrain(f"{line} --metric accuracy --metric auc --json").json[1]["metrics"]
    gains = [both[name]["gain"] for name in ("test/accuracy", "test/auc")]
    assert [e["p"] for e in gains] == holm([e["p_uncorrected"] for e in gains])

    (folder("b0") / terms.FILE).unlink()
    (folder("b1") / terms.FILE).write_bytes((folder("a1") / terms.FILE).read_bytes())
    (folder("a0") / terms.FILE).write_bytes(b"damaged")
    again = raytrain(f"{line} --json")
    assert again.json == result.json
    assert again.err.count("again, for what each example adds") == 3
    assert not (folder("b0") / terms.FILE).exists()
    assert "again" not in raytrain(line).err

    raytrain(f"{FED} train.steps=0 data.seed=1 --name other")
    refused("compare a0 other --significance", "tested on different ones")
    refused("compare a0 --significance --metric val/loss", "needs test scores")
    refused("compare a0 --significance --metric client_accuracy/min", "cannot be resampled")
    refused("compare a0 b0 --baseline a0", "--baseline needs --significance")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "unit", "left_out"),
    [
        ("vqa data.sample_videos=40 model.width=16", "videos or images", ()),
        ("translation data.sample_pairs=200 data.both_directions=true", "sentences", ()),
        ("recommendation", "users", ("coverage", "gini")),
        ("federated data.sample_examples=300", "examples", ("client_accuracy",)),
    ],
)
def test_a_built_in_task_keeps_terms_for_its_scores(job, unit, left_out):
    summary = raytrain(f"submit task={job} train.steps=3 --name run --json").json
    names = {key[5:] for key in summary["metrics"] if key.startswith("test/")}
    kept = terms.stored(home.find("run"))
    assert {*kept.sums} == {each for each in names if not each.startswith(("baseline", *left_out))}
    assert kept.unit == unit
    if job.startswith("vqa"):
        assert kept.units == len({row["media"] for row in predictions("run")})
    assert (kept.units < summary["examples"]["test"]) == job.startswith(("vqa", "translation"))


@pytest.mark.slow
def test_users_own_tasks_are_compared_or_told_what_they_lack():
    write()
    for name, size in (("small", 7), ("large", 64)):
        raytrain(f"submit task=own.py data.test=0.3 train.batch_size={size} --name {name}")
    result = raytrain("compare small large --significance --json")
    assert result.err.count("again, for what each example adds") == 2
    assert "differs:" not in result.err
    assert 0 < result.json[1]["metrics"]["test/loss"]["gain"]["p"] <= 1

    mine()
    for steps in (0, 100):
        raytrain(f"submit task=mine.py train.steps={steps} --name mine{steps}")
    result = raytrain("compare mine0 mine100 --significance --metric accuracy --metric loss")
    assert result.out.count("†") == 2

    raytrain("submit task=toy train.steps=1 --name toy")
    refused("compare toy --significance", "score_terms")


@pytest.mark.slow
def test_a_tasks_own_terms_count_and_an_error_in_them_does_not_cost_the_run():
    method = """
    def score_terms(self, data, predictions):
        import numpy as np
        from raytrain.task import ScoreTerms, Terms
        if self.config.seed:
            raise KeyError("speaker")
        rows = np.array([[each, 1] for each in predictions["loss"].to_pylist()])
        terms = {"loss": Terms(rows), "accuracy": Terms(rows)}
        return ScoreTerms(terms, "speakers", [n % 7 for n in range(len(rows))])
"""
    mine(more=method)
    raytrain("submit task=mine.py train.steps=2 --name good")
    kept = terms.stored(home.find("good"))
    assert (kept.unit, kept.units, [*kept.sums]) == ("speakers", 7, ["loss"])
    result = raytrain("submit task=mine.py train.steps=2 seed=1 --json")
    assert result.json["status"] == "finished"
    assert "Nothing is kept for `compare --significance`: KeyError('speaker')" in result.err


@pytest.mark.slow
def test_a_lightning_modules_logged_scores_are_resampled():
    raytrain("new lit --kind lightning")
    for steps in (0, 30):
        raytrain(f"submit task=lit.py train.steps={steps} train.eval_batch_size=4 --name l{steps}")
    result = raytrain("compare l0 l30 --significance --json")
    assert "again" not in result.err
    assert result.json[1]["metrics"]["test/loss"]["gain"]["significant"]
