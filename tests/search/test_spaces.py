"""Reading spaces, drawing points, and refusing mistakes before any trial."""

import math
from pathlib import Path

import pytest
from harness import Quiet, refused
from hypothesis import given
from hypothesis import strategies as st

from raytrain.cli.options import seconds_in
from raytrain.driver.plan import Labels
from raytrain.errors import UsageError
from raytrain.launch.resources import Resources
from raytrain.search.pbt import explore
from raytrain.search.request import gather, shipped
from raytrain.search.sampler import next_point, rng_for
from raytrain.search.space import Dimension, separate
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides
from raytrain.tuning import validate
from raytrain.tuning.submit import at_once


def request(line, space=None):
    return gather({}, space, parse_overrides(line.split()))


def vet(line, space=None, workers=1, **options):
    asked = request(f"task=toy {line}", space)
    resources = Resources(workers)
    return validate.validate_search(
        asked, validate.Options(**options), Labels(), resources, Quiet()
    )[0]


def draw(space, count, method="random", cost=None):
    space, points, costs = separate(space)[1], [], {}
    for number in range(count):
        points.append(next_point(space, method, 0, points, costs))
        costs[number] = cost(points[-1]) if cost else 0.0
    return points


@pytest.mark.parametrize(
    "text",
    [
        b"optim.lr: loguniform(1e-4, 1e-1)\nmodel.width: choice(8, 16)",
        b"\xef\xbb\xbfoptim:\r\n  lr: Log-Uniform( 0.0001,0.1 )\r\n\r\nmodel.width: choice:8,16,",
        b"optim: {lr: {log_uniform: [1.0e-4, 0.1]}}\nmodel.width:\n  choice:\n  - 8\n  - 16",
        "optim.lr: 'loguniform:1e-4,1e-1'  # é\nmodel.width: choice([8, '16'])".encode("utf-16"),
    ],
)
def test_every_way_to_write_a_space_gives_the_same(text):
    Path("space.yaml").write_bytes(text)
    assert vet("", "space.yaml").space == {
        "optim.lr": Dimension("loguniform", (1e-4, 0.1)),
        "model.width": Dimension("choice", (8, 16)),
    }


def test_options_may_be_lists_and_other_text_stays_fixed():
    assert vet("optim.betas=choice:[0.9,0.99],[0.8,0.9]").space["optim.betas"].values == (
        [0.9, 0.99],
        [0.8, 0.9],
    )
    fixed = {"data.path": "C:/data (old)", "model.prefix": "translate: a, b", "optim.betas": "0,0"}
    assert separate(fixed) == (fixed, {})


def test_the_command_line_wins_over_the_space_and_that_over_a_config():
    Path("space.yaml").write_text("optim.lr: uniform(0.1, 1)\nseed: int(1, 5)\ntrain.steps: 7")
    config = {"task": "toy", "optim.lr": "0.5", "train.steps": "9", "model.width": "4"}
    typed = {"seed": "3", "model.width": "grid:2,6"}
    asked = gather(config, "space.yaml", typed)
    assert list(asked.space) == ["optim.lr", "model.width"]
    assert asked.fixed == {"task": "toy", "train.steps": "7", "seed": "3"}
    assert list(gather(config, None, typed).space) == ["model.width"]
    assert list(request("task=toy optim.lr=0.1").space) == ["optim.weight_decay"]


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_space_is_valid(name):
    asked = request("task=toy" if name == "general" else "", name)
    companions = validate._companions(asked)
    for key in asked.space:
        validate._typed(asked, key, companions)
    for point in companions:
        registry.configure(asked.fixed | point)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("model.name=sasrec", "recommendation-sasrec"),
        ("task=vqa", "vqa"),
        ("task=translation", "translation"),
        ("task=translation model.name=transformer-big", "translation-wide"),
        ("task=translation model.name=some/model", "translation-pretrained"),
    ],
)
def test_the_space_suits_the_model(line, name):
    assert request(line).source == name


def test_what_pbt_leaves_out_of_a_shipped_space_keeps_the_user_s_value():
    asked = gather({"task": "recommendation", "model.width": "8"}, None, {})
    options = validate.Options(scheduler="pbt")
    spec, _ = validate.validate_search(asked, options, Labels(), Resources(), Quiet())
    assert ("model.width" not in spec.space, spec.fixed["model.width"]) == (True, 8)


def test_every_task_has_a_space_and_a_bare_search_names_its_choice():
    assert set(registry.names()) - {"toy"} <= set(shipped())
    assert "task=recommendation" in request("").notes[0]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("optim.lr=loguniform:0,1", {}, "must start above 0"),
        ("optim.lr=uniform:1,0.1", {}, "first number must be below"),
        ("optim.lr=uniform:0.1,inf", {}, "both finite"),
        ("optim.lr=uniform:0.1", {}, "two numbers"),
        ("optim.lr=logunifrm:0.1,1", {}, "Did you mean loguniform"),
        ("optim.lr=uniform:0,1", {}, "optim.lr=0.0: expected greater than 0"),
        ("optim.rate=uniform:0.1,1", {}, "Unknown setting 'optim.rate'"),
        ("optim.name=choice:adam,lion", {}, "optim.name='lion'"),
        ("optim.lr=choice:0.1,1e-1", {}, "has 0.1 twice"),
        ("optim.lr=choice:", {}, "1 to 1,000 values"),
        ("model.width=int:1.5,8", {}, "whole numbers"),
        ("model.width=loguniform:1000,8000", {}, "is a whole number"),
        ("model.batch_norm=uniform:0,1", {}, "not a number"),
        ("train.monitor=choice:loss,fit", {}, "cannot be searched"),
        ("train.monitor=test/loss", {}, "not a validation metric"),
        ("data.seed=int:0,9", {}, "changes what trials are scored on"),
        ("data.val=none", {}, "chooses by validation"),
        ("optim.lr=1 optim.weight_decay=0", {}, "Nothing is left to search"),
        ("", {"method": "grid"}, "needs listed values"),
        ("seed=int:0,9", {"seeds": 2}, "--seeds would set it too"),
        ("", {"trials": 6000, "seeds": 2}, "the limit is 10,000"),
        ("seed=int:0,1e9 model.width=int:2,1e9", {"method": "grid"}, "the limit is 10,000"),
        ("train.epochs=1", {"scheduler": "asha"}, "a trial has only 1"),
        ("", {"interval": 2}, "needs --scheduler"),
        ("", {"scheduler": "pbt", "seeds": 2}, "nor --seeds"),
        ("", {"scheduler": "pbt", "trials": 1}, "at least two"),
        ("model.width=choice:4,8", {"scheduler": "pbt"}, "shapes the model"),
        ("train.batch_size=choice:4,8", {"scheduler": "pbt"}, "shapes the data or the steps"),
    ],
)
def test_a_mistake_is_named(line, options, message):
    with pytest.raises(UsageError, match=message):
        vet(line, **options)


def test_a_mistake_exits_2_before_any_trial():
    Path("space.yaml").write_text("optim.lr: uniform(1, 0)")
    refused("tune task=toy --space space.yaml", "space.yaml: optim.lr='uniform(1, 0)'")
    refused("tune task=toy --space vqa", "is for task=vqa")
    refused("tune --space vqaa", "Did you mean vqa?")
    refused("tune task=toy --time soon", "like 90s, 45m or 1h30m")


def test_times():
    with pytest.raises(ValueError, match="1h30m"):
        seconds_in("1h30")
    assert [seconds_in(each) for each in ("90", "1.5m", "1h 30min", "2D")] == [90, 90, 5400, 172800]


@given(
    st.sampled_from(["uniform", "loguniform", "int"]),
    st.floats(1e-9, 1e6),
    st.floats(1.0001, 1e6),
    st.floats(0, 1, exclude_max=True),
)
def test_draws_and_pbt_s_changes_stay_in_range(kind, low, ratio, share):
    low, high = (int(low), int(low * ratio) + 1) if kind == "int" else (low, low * ratio)
    dimension, draws = Dimension(kind, (low, high)), rng_for(share)
    value = dimension.at(share)
    for _ in range(20):
        assert low <= value <= high
        assert isinstance(value, int) == (kind == "int")
        value = explore(dimension, value, draws)


def test_draws_follow_their_distributions():
    points = draw({"a": "loguniform:1e-4,1", "b": "uniform:0,1", "c": "int:1,3"}, 300)
    assert sum(point["a"] < 1e-2 for point in points) == pytest.approx(150, abs=25)
    assert sum(point["b"] < 0.25 for point in points) == pytest.approx(75, abs=20)
    assert {point["c"] for point in points} == {1, 2, 3}


@pytest.mark.parametrize("method", ["grid", "random", "optuna"])
def test_a_finite_space_is_covered_without_repeats(method):
    points = draw({"a": "grid:x,y", "b": "choice:p,q,r", "c": "int:1,4"}, 24, method)
    assert len({tuple(point.values()) for point in points}) == 24
    assert vet("model.width=choice:2,4 seed=int:1,3", method=method, trials=50).points == 6


def test_the_cells_of_a_grid_get_the_same_draws():
    one, other, third, _ = draw({"a": "grid:x,y", "lr": "uniform:0,1"}, 4)
    assert one["lr"] == other["lr"] != third["lr"]


def test_optuna_closes_in_on_each_cell_s_own_best_and_avoids_failures():
    def cost(point):
        wanted = {"low": -5, "high": -2}[point["a"]]
        return math.inf if point["lr"] > 0.1 else abs(math.log10(point["lr"]) - wanted)

    space = {"a": "grid:low,high", "lr": "loguniform:1e-6,1"}
    late = {method: draw(space, 60, method, cost)[30:] for method in ("optuna", "random")}
    near = {method: sum(cost(point) < 0.7 for point in late[method]) for method in late}
    assert near["optuna"] >= 1.5 * near["random"]


def test_concurrency_follows_the_resources(monkeypatch):
    for module in ("tuning.submit", "launch.resources"):
        monkeypatch.setattr(f"raytrain.{module}.cores", lambda: 4)
    assert [at_once(vet("", workers=n), "cpu", 0) for n in (1, 2, 3, 8)] == [4, 2, 1, 1]
    assert at_once(vet("train.threads=2"), "cpu", 0) == 2
    assert at_once(vet("", trials=3), "cpu", 0) == 3
    assert at_once(vet("", workers=2), "cuda", 3) == 1
    assert [at_once(vet("", parallel=n), "cuda", 2) for n in (None, 5)] == [2, 5]
    with pytest.raises(UsageError, match="a GPU takes at most 32 trials"):
        at_once(vet("", parallel=33), "cuda", 1)
    with pytest.raises(UsageError, match="3 GPUs fit 1"):
        at_once(vet("", workers=2, parallel=2), "cuda", 3)
