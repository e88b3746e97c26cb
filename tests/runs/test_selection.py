"""Filtering, sorting and choosing the columns of `raytrain runs`."""

import pytest
from harness import raytrain, refused

from raytrain.errors import UsageError
from raytrain.runs.selection import Selection, value_of
from raytrain.runs.summary import outline


def run(name, task, status, created, score, tags, **settings):
    finite = not isinstance(score, str)
    scores = {} if score is None else {"val/accuracy": score}
    return outline(name, task, status, None, created) | {
        "metrics" if finite else "not_finite": scores,
        "tags": tags,
        "settings": {key.replace("_", "."): value for key, value in settings.items()},
    }


RUNS = [
    run("a", "vqa", "finished", 1e9, 0.5, {"who": "me"}, optim_lr="0.001", model_name="lrce"),
    run("b", "vqa", "failed", 1.1e9, "nan", {"who": "you"}, optim_lr="0.01", model_name="mlp"),
    run("c", "mt", "finished", 1.2e9, 0.9, {"who": "a=b"}, optim_lr="1.0e-05", train_ema="true"),
    run("d", "vqa", "queued", 1.3e9, None, {}, optim_lr=0.001, train_ema=False),
]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "abcd"),
        ({"tasks": ["vqa"], "statuses": ["finished", "queued"]}, "ad"),
        ({"tags": ["who"]}, "abc"),
        ({"tags": ["who=a=b"]}, "c"),
        ({"tags": ["nobody"]}, ""),
        ({"where": ["optim.lr=1e-3"]}, "ad"),
        ({"where": ["optim.lr <= 1e-3", "val/accuracy>0.5"]}, "c"),
        ({"where": ["val/accuracy<1"]}, "ac"),
        ({"where": ["val/accuracy=nan"]}, "b"),
        ({"where": ["model.name=l*"]}, "a"),
        ({"where": ["model.name!=mlp"]}, "acd"),
        ({"where": ["train.ema=false"]}, "d"),
        ({"where": ["started>2005-01-01"]}, "cd"),
        ({"sort": ["val/accuracy"]}, "acbd"),
        ({"sort": ["-score"]}, "cabd"),
        ({"sort": ["optim.lr"]}, "cadb"),
        ({"sort": ["-task,-optim.lr"]}, "badc"),
        ({"sort": ["-started"], "limit": 2}, "dc"),
        ({"sort": ["tag.who"]}, "cabd"),
    ],
)
def test_runs_are_chosen_and_ordered(options, names):
    assert "".join(each["run"] for each in Selection(**options).apply(RUNS[::-1])) == names


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": ["val/accuracy"]}, "The shell needs the quotes"),
        ({"where": ["optim.lr>high"]}, "> needs a number"),
        ({"where": ["started<soon"]}, "a date like"),
        ({"sort": ["-val/acuracy"]}, "--sort: no run has 'val/acuracy'. Did you mean val/accuracy"),
        ({"columns": ["status,optim.lrr"]}, "Did you mean optim.lr"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        Selection(**options).apply(RUNS)


def test_a_search_has_the_settings_of_its_best_point():
    search = RUNS[0] | {"space": {"optim.lr": "choice:0.001,0.5"}, "best": None}
    assert value_of(search, "optim.lr") is None
    assert value_of(search | {"best": {"params": {"optim.lr": 0.5}}}, "optim.lr") == 0.5
    assert value_of(search, "model.name") == "lrce"


def test_the_command_reads_settings_scores_and_tags_from_the_folders():
    job = "submit task=toy train.steps=2 --json"
    slow = raytrain(f"{job} optim.lr=1e-5 --name slow --tag 'note=two\nlines'").json
    fast = raytrain(f"{job} optim.lr=0.05 --name fast").json
    assert fast["metrics"]["val/loss"] < slow["metrics"]["val/loss"]
    assert raytrain("runs --where 'optim.lr<0.01' --json").json == [slow]
    chosen = "runs --sort val/loss --columns optim.lr,data.sizes,tag.note"
    assert raytrain(f"{chosen} --json").json == [
        {"run": "fast", "optim.lr": 0.05, "data.sizes": [50, 11, 7], "tag.note": None},
        {"run": "slow", "optim.lr": 1e-5, "data.sizes": [50, 11, 7], "tag.note": "two\nlines"},
    ]
    assert raytrain(chosen).out.splitlines() == [
        "RUN   optim.lr  data.sizes  tag.note",
        "fast  0.05      50,11,7",
        "slow  1e-05     50,11,7     two lines",
    ]
    assert raytrain("runs --sort -optim.lr").out.split()[7:10] == ["SCORE", "optim.lr", "fast"]
    assert raytrain("runs --task vqa").out == "No run matches, of 2.\n"
    refused("runs --sort nonsense", "no run has 'nonsense'")
