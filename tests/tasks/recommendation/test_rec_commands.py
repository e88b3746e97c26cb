"""Whole runs, and predictions."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import curve, predictions, raytrain, refused, results
from rec_kit import SMALL, Job, write, write_histories

from raytrain.errors import UsageError

SUBMIT = "submit task=recommendation train.threads=1"
HISTORIES = {"007": "abc", "7": "ad", "Zoë K": "abe", "8": "abfg"}
WHOLE = "data.val=none data.test=none data.split=temporal train.steps=2"


def trained(name, settings=""):
    path = write_histories(HISTORIES)
    return Job(f"model.name={name} data.path={path} {WHOLE} {settings}").train()


def test_the_sample_is_learned_and_mlflow_has_the_baseline_and_the_protocol(store):
    summary = raytrain(f"{SUBMIT} --json", tracked=True).json
    assert (
        summary["metrics"]["test/ndcg_at_10"] > 5 * summary["metrics"]["test/baseline/ndcg_at_10"]
    )
    run = store.get_run(summary["mlflow_run_id"]).data
    for key in ("val/baseline/ndcg_at_10", "test/baseline/gini_at_10", "test/ndcg_at_10"):
        assert run.metrics[key] == summary["metrics"][key]
    assert "full ranking of 400 items" in (run.tags | run.params)["protocol.evaluation"]


@pytest.mark.parametrize(
    "settings",
    [
        "model.name=ease eval.k=5,20",
        f"model.name=sasrec {SMALL} eval.mode=pop20 train.batch_tokens=200",
    ],
)
def test_every_metric_is_equal_on_one_and_three_workers(settings):
    line = f"{SUBMIT} {settings} data.sample_users=50 train.eval_batch_size=7 train.steps=5"
    for ranks in (1, 3):
        raytrain(f"{line} train.micro_batches=3 train.precision=fp64 --name on{ranks}", ranks=ranks)
    one, three = results("on1"), results("on3")
    ranked = [key for key in one if "_at_" in key]
    assert len(ranked) > 30
    assert [three[key] for key in ranked] == [one[key] for key in ranked]
    assert predictions("on3") == predictions("on1")


def test_predict_needs_neither_the_data_nor_the_cache(home):
    write_histories(HISTORIES, "data/t.csv")
    raytrain(f"{SUBMIT} data.path=data train.steps=3 --name run")
    shutil.rmtree("data"), shutil.rmtree(home / "cache")
    write("users.txt", "7\nnew\n007\n7\n")
    done = raytrain("predict run users.txt")
    answers = [json.loads(line) for line in done.out.splitlines()]
    assert [each["user"] for each in answers] == ["7", "new", "007", "7"]
    assert list(answers[0]) == ["user", "items", "scores"]
    assert [sorted(answers[n]["items"]) for n in (0, 2)] == [list("bcefg"), list("defg")]
    assert answers[0]["scores"] == sorted(answers[0]["scores"], reverse=True)
    assert answers[1]["fallback"] is True
    assert "input 2" in done.err and "'new'" in done.err


def test_validation_may_be_rare_or_absent_and_times_stay_apart_from_scores():
    line = f"{SUBMIT} data.sample_users=50 train.epochs=4 --json"
    raytrain(f"{line} train.eval_every=2ep --name rare")
    assert list(results("rare")["val/ndcg_at_10"]) == [20, 40]
    summary = raytrain(f"{line} data.val=none --name absent").json
    assert summary["steps"] == 40 and "evaluate" in summary["seconds"]
    assert {key.partition("/")[0] for key in summary["metrics"]} == {"train", "test"}
    assert len(curve("absent", "perf/peak_memory_mb")) == 4


def test_a_mistake_in_the_data_starts_no_run():
    write("t.csv", "a,b,c,d,e\n1,2,3,4,5\n")
    refused(f"{SUBMIT} data.path=t.csv", "data.user")


ASKED = {
    "lines": "7\n007\nZoë K\n",
    "windows": "7\r\n\r\n 007 \r\nZoë K".encode("utf-8-sig"),
    "utf-16": "7\n007\nZoë K\n".encode("utf-16"),
    "one column": 'User ID\n"7"\n007\nZoë K\n',
    "no header": '"7",\n007;;\n# a note\n"Zoë K"\n',
    "table": "Our users\nage;userId\n1;7\n2;007\n;\n3;Zoë K\n",
    "atomic": "user_id:token\tage:float\n7\t1\n007\t2\nZoë K\t3\n",
    "json lines": '{"user": 7}\n{"user": "007"}\n{"user": "Zoë K"}\n',
    "json list": '[7, "007", "Zoë K"]',
}


@pytest.mark.parametrize("form", ASKED)
def test_users_are_read_as_people_save_them(form):
    answers = trained("pop", "predict.k=2").answers(ASKED[form])
    assert answers == [
        {"user": "7", "items": ["b", "c"], "scores": [3, 1]},
        {"user": "007", "items": ["d", "e"], "scores": [1, 1]},
        {"user": "Zoë K", "items": ["c", "d"], "scores": [1, 1]},
    ]


@pytest.mark.parametrize("name", ["sasrec", "gru4rec", "multivae", "ease", "itemknn"])
def test_a_history_gets_what_its_user_gets(name):
    job = trained(name, "model.history=2")
    [expected] = job.answers("007")
    pq.write_table(pa.table({"history": [list("abc")]}), "p")
    forms = ['{"history": ["a", "b", "c"]}', "history\na b c", "history\na|b|c"]
    forms.append(Path("p").read_bytes())
    for form in forms:
        assert job.answers(form) == [expected | {"user": None}]
    [mixed] = job.answers('{"user": "8", "history": ["a", "b", "?", "c"]}')
    assert mixed["scores"] == expected["scores"] and "'?'" in mixed["warning"]
    assert "fallback" not in mixed
    for form in ('{"user": "8", "history": []}', '{"history": ["?"]}', "nobody"):
        [answer] = job.answers(form)
        assert answer["fallback"] and answer["items"][:2] == ["a", "b"]


def test_popularity_falls_back_for_a_strangers_history():
    [answer] = trained("pop").answers('{"user": "new", "history": ["a"]}')
    assert answer["fallback"] and answer["items"] == list("bcdefg")
    assert "reads no history" in answer["warning"]


def test_seen_items_can_be_listed():
    assert len(trained("bpr", "predict.exclude_seen=false").answers("8")[0]["items"]) == 7


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        ("", "is empty"),
        ('{"name": "7"}', "no 'user' column"),
        ('// a note\n{"user": "7"}', "line 2 is JSON"),
        ('["7", ', "not valid JSON"),
        ("7" * 2**21, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_requests_name_the_cause(content, fragment):
    with pytest.raises(UsageError, match=fragment):
        trained("pop").answers(content)


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        ('{"user": "7"}\n{"user": \n{"user": "8"}', "line 2: not valid JSON"),
        ('{"user": "7"}\n{"user": ["7"]}\n{"user": "8"}', "line 2: a user is text"),
        ("user,age\n7,1\n,3\n8,1\n", "line 3: there is neither"),
    ],
)
def test_a_bad_request_is_answered_in_its_place(content, fragment):
    first, bad, last = trained("pop").answers(content)
    assert (first["user"], last["user"]) == ("7", "8")
    assert fragment in bad["error"]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("neumf", {"model.negatives": 1, "model.dropout": 0.1, "optim.weight_decay": 0}),
        ("multivae", {"model.noise": 0.01, "model.anneal": 200_000, "model.dropout": 0.5}),
    ],
)
def test_recbole_s_config_undoes_the_defaults_that_differ(name, theirs):
    line = f"submit --config recommendation/recbole model.name={name} --dry-run --json"
    config = raytrain(line).json["config"]
    assert {key: config[key.split(".")[0]][key.split(".")[1]] for key in theirs} == theirs


def test_neumf_s_weight_decay_is_for_adamw_alone():
    decays = [
        Job(f"model.name=neumf {more}").task.config.optim.weight_decay
        for more in ("", "optim.name=sgd")
    ]
    assert decays == [0.5, 0]
