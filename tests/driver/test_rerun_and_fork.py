"""New runs from stored ones."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import (
    assert_same_bits,
    checkpoint,
    curve,
    folder,
    raytrain,
    refused,
    saved_steps,
    weights,
)
from record_kit import in_mlflow
from safetensors.torch import load_file

from raytrain.runs.checkpoints import STATE, WEIGHTS

JOB = "submit task=toy train.steps=20 checkpoint.every=4 checkpoint.keep=9 train.eval_every=4"


def contents(name):
    return {path: path.read_bytes() for path in folder(name).rglob("*") if path.is_file()}


def test_a_rerun_has_the_stored_code_and_a_config_says_that_the_file_has_changed():
    raytrain("new mine")
    raytrain("submit task=mine.py train.steps=6 train.log_every=1 --tag a=b --name first")
    again = f"submit --config {folder('first')}/config.yaml --dry-run"
    assert "has changed" not in raytrain(again).out
    file = Path("mine.py")
    file.write_text(file.read_text() + "\ntorch.nn.Linear.reset_parameters = lambda self: [\n")
    file.write_text(file.read_text() + "    each.data.fill_(0.1) for each in self.parameters()]\n")
    assert "has changed since first ran. To train with its stored code" in raytrain(again).out

    result = raytrain("rerun first --name second --json")
    assert (
        "the rerun has first's copy. To use the new one: raytrain rerun first task=" in result.err
    )
    assert (result.json["source"]["run"], result.json["tags"]) == ("first", {"a": "b"})
    assert_same_bits("first", "second")
    raytrain("rerun first task=mine.py --name new")
    assert curve("new")[1] != curve("first")[1]
    raytrain("rerun first optim.lr=0.5 --name fast")
    assert curve("fast")[1] == curve("first")[1]
    assert curve("fast")[2] != curve("first")[2]


@pytest.mark.parametrize(
    "more", ["optim.schedule=cosine optim.warmup=3 train.ema=0.5", "optim.schedule=plateau"]
)
def test_a_fork_with_no_change_is_its_parent_and_outlives_it(more):
    raytrain(f"{JOB} {more} optim.plateau_patience=1 optim.lr=0.3 --name parent")
    before = contents("parent")
    summary = raytrain("fork parent --step 8 --name child --json").json
    assert contents("parent") == before
    assert_same_bits("parent", "child")
    assert (summary["source"]["run"], summary["source"]["step"]) == ("parent", 8)
    assert "child, a fork after step 8" in raytrain("show parent").out
    assert "A fork after step 8 of parent." in raytrain("show child").out

    raytrain("clean parent --yes")
    raytrain("resume child train.steps=24")
    assert list(curve("child")) == list(range(1, 25))


@pytest.mark.parametrize("schedule", ["constant", "cosine", "inverse_sqrt"])
def test_a_cooldown_goes_on_from_the_parent_s_rate_and_can_be_rerun_without_it(schedule):
    raytrain(f"{JOB} optim.schedule={schedule} optim.warmup=2 --name parent")
    raytrain("fork parent --step 8 train.steps=12 optim.schedule=linear optim.floor=0 --name cool")
    theirs, ours = (curve(name, "train/lr") for name in ("parent", "cool"))
    wanted = {8 + n: theirs[9] * (5 - n) / 4 for n in range(1, 5)}
    assert ours == pytest.approx({step: theirs[step] for step in range(1, 9)} | wanted)
    # The update of step 9 is the parent's only if Adam's moments are.
    assert curve("cool")[10] == pytest.approx(curve("parent")[10], rel=1e-6)
    assert curve("cool")[11] != curve("parent")[11]
    shutil.rmtree(folder("parent"))
    raytrain("rerun cool --name again")
    assert_same_bits("cool", "again")


def test_a_fork_of_a_fork_keeps_the_changes_that_it_does_not_replace():
    raytrain(f"{JOB} until.4.optim.lr=0.1 until.12.optim.lr=0.2 until.12.model.dropout=0 --name a")
    assert [*curve("a", "train/lr").values()] == [0.1] * 4 + [0.2] * 8 + [0.02] * 8
    raytrain("fork a --step 8 --name same")
    assert_same_bits("a", "same")
    raytrain("fork a --step 8 optim.lr=0.02 seed=1 --name b")
    assert [*curve("b", "train/lr").values()] == [0.1] * 4 + [0.2] * 4 + [0.02] * 12
    raytrain("fork b --step 16 train.clip_norm=0.01 --name c")
    raytrain("rerun c --name again")
    assert_same_bits("c", "again")


def test_a_sharded_run_changes_settings_and_is_forked_on_one_worker():
    line = f"{JOB} train.micro_batches=2 until.6.optim.lr=0.1 train.strategy=fsdp --name parent"
    raytrain(line, ranks=2)
    raytrain("fork parent --step 4 train.strategy=ddp --workers 1 --name child")
    assert curve("child") == pytest.approx(curve("parent"), abs=1e-5)
    torch.testing.assert_close(weights("child"), weights("parent"), atol=1e-5, rtol=0)


def test_mlflow_has_a_fork_s_whole_curve_and_the_link_on_both_runs(store):
    raytrain(f"{JOB} --name parent", tracked=True)
    raytrain("fork parent --step 8 optim.lr=0.1 --name child", tracked=True)
    parent, child = in_mlflow(store, "parent"), in_mlflow(store, "child")
    assert parent.data.tags["raytrain.derived.child"] == "fork after step 8"
    assert child.data.tags["raytrain.source"] == "fork after step 8 of parent"
    assert (child.data.params["optim.lr"], child.data.params["until.8.optim.lr"]) == ("0.1", "0.02")
    history = store.get_metric_history(child.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == list(curve("child").items())


def test_only_a_checkpoint_that_the_fork_has_is_its_best():
    raytrain(f"{JOB} train.mode=max --name parent")  # the earliest validation is the best
    shutil.rmtree(checkpoint("parent", 4))
    result = raytrain("fork parent --step 12 --name child --json")
    assert result.json["best_step"] == 8
    assert "is gone" not in result.err
    moments = (load_file(checkpoint(name, 12) / STATE) for name in ("parent", "child"))
    torch.testing.assert_close(*moments, atol=0, rtol=0)


def test_what_a_fork_cannot_do_is_refused():
    raytrain(f"{JOB} --name parent")
    kept = ", ".join(map(str, saved_steps("parent")))
    refused("fork parent --step 5", f"no checkpoint of step 5. It has kept: {kept}.")
    refused("fork parent", "begin after step 20, and end at step 20")
    refused("fork parent --step 4 --name parent", "A run named parent exists")
    for change, why in {
        "train.batch_size=4": "train.batch_size, which shapes the data or the steps",
        "optim.name=sgd": "optim.name, which has a state of its own",
        "model.width=8": "model.width cannot change after step 4",
        "optim.schedule=milestones": "optim.milestones go together",
    }.items():
        refused(f"fork parent --step 4 {change}", why)
    (checkpoint("parent", 4) / WEIGHTS).write_bytes(b"")
    assert "Choose another with --step" in raytrain("fork parent --step 4", status=1).err
    for setting, why in {
        "until.x.optim.lr=1": "needs a step and a key",
        "until.3.optim.lrr=1": "Unknown setting",
        "until.3.optim.lr=-1": "optim.lr",
        "until.3.train.steps=2": "cannot change after step 3",
        "optim.decay_from=3": "needs optim.schedule",
    }.items():
        refused(f"{JOB} {setting}", why)
