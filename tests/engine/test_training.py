"""What the loop does with its settings."""

import math

import pytest
import torch
from harness import (
    BIN,
    checkpoint,
    curve,
    folder,
    predictions,
    raytrain,
    refused,
    results,
    saved_steps,
    start_installed,
    weights,
)
from safetensors.torch import save_file
from toy_task import Net, Points, ToyModel

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.plan import Plan
from raytrain.settings import registry

TOY = "submit task=toy"


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_the_step_is_that_of_a_plain_torch_loop(name):
    given = {"task": "toy", "model.dropout": "0", "train.precision": "fp64", "train.steps": "9"}
    given |= {"optim.name": name, "optim.weight_decay": "0.1", "optim.group_lr.head": "0.005"}
    given |= {"train.clip_norm": "2", "train.micro_batches": "3"}
    raytrain(f"submit {' '.join(f'{k}={v}' for k, v in given.items())} --name run", ranks=2)

    task = registry.configure(given)
    model, data, plan = new_model(task, {}), task.open(None, "train"), Plan(task.config, 50)
    groups = [
        {"params": [p], "lr": 0.005 if "head" in key else 0.02, "weight_decay": 0.1 * (p.ndim > 1)}
        for key, p in model.named_parameters()
    ]
    kinds = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
    optimizer = kinds[name](groups) if name in kinds else torch.optim.SGD(groups, momentum=0.9)
    for step in range(1, 10):
        batch = data.batch(*plan.batch(step))
        total, items = task.loss(
            model, batch | {"x": batch["x"].double(), "y": batch["y"].double()}
        )
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        (total / items + task.penalty(model)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
        assert curve("run")[step] == pytest.approx((total / items).item(), abs=1e-10)
        assert curve("run", "train/grad_norm")[step] == pytest.approx(norm.item(), abs=1e-10)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()), atol=1e-10, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision):
    line = f"{TOY} model.dropout=0 train.steps=40"
    raytrain(f"{line} --name full")
    raytrain(f"{line} train.precision={precision} --name mixed", ranks=2)
    assert curve("mixed") != curve("full")
    assert curve("mixed")[1] == pytest.approx(curve("full")[1], rel=0.02)
    assert curve("mixed", "val/loss")[40] < curve("mixed", "val/loss")[7] / 3


def test_an_overflow_in_fp16_skips_the_update_and_lowers_the_scale():
    raytrain(f"{TOY} train.precision=fp16 train.batch_size=400 data.sizes=400,4,4 --name run")
    norms = curve("run", "train/grad_norm")
    assert 1 not in norms
    assert 10 in norms
    assert curve("run", "val/loss")[1] > curve("run", "val/loss")[10]


def test_the_best_checkpoints_and_the_last_are_kept_and_the_best_is_tested():
    line = f"{TOY} optim.lr=0.3 train.steps=31 train.eval_every=3 checkpoint.keep=3"
    summary = raytrain(f"{line} --name run --json").json
    losses = curve("run", "val/loss")
    assert list(losses) == [*range(3, 31, 3), 31]
    ranking = sorted(losses, key=losses.get)
    assert 31 not in ranking[:3], "the case should have a last checkpoint that is not the best"
    assert saved_steps("run") == sorted([*ranking[:3], 31])
    assert summary["best_step"] == ranking[0]
    assert summary["metrics"]["val/loss"] == losses[ranking[0]]

    task = registry.configure({"task": "toy"})
    model = new_model(task, {}).eval()
    model.load_state_dict(weights("run", ranking[0]))
    expected = model(torch.from_numpy(task.open(None, "test").x)).tolist()
    assert [row["output"] for row in predictions("run")] == pytest.approx(expected)


def test_the_test_split_influences_nothing():
    line = f"{TOY} optim.lr=0.3 train.steps=40 train.eval_every=2 train.patience=4"
    one = raytrain(f"{line} optim.schedule=plateau --name one --json").json
    other = raytrain(f"{line} optim.schedule=plateau --name other --json", TOY_TEST_SEED=5).json
    assert one["metrics"]["test/loss"] != other["metrics"]["test/loss"]
    assert one["best_step"] == other["best_step"]
    for key, points in results("one").items():
        assert key.startswith("test/") or results("other")[key] == points


def test_seven_test_examples_on_three_workers():
    raytrain(f"{TOY} train.steps=2 train.eval_batch_size=4 --name run", ranks=3)
    assert [row["index"] for row in predictions("run")] == list(range(7))


def test_early_stopping_and_plateaus_agree_on_all_ranks():
    line = (
        f"{TOY} optim.lr=0.5 train.steps=500 train.eval_every=2 train.patience=4 train.monitor=fit"
    )
    result = raytrain(f"{line} optim.schedule=plateau optim.plateau_patience=2 --name run", ranks=2)
    fits, rates = curve("run", "val/fit"), curve("run", "train/lr")
    best = max(fits, key=fits.get)
    assert max(rates) == best + 4 * 2
    assert "Stopping early: no better val/fit in 4 validations" in result.out
    assert rates[best + 5] == rates[best + 4] / 2


def test_without_validation_the_last_checkpoint_is_tested():
    summary = raytrain(f"{TOY} data.val=none train.epochs=3 --name run --json").json
    assert (summary["steps"], summary["best_step"], summary["examples"]["val"]) == (21, 21, 0)
    assert set(summary["metrics"]) == {"train/loss", "test/loss", "test/fit"}
    refused(f"{TOY} data.val=none train.patience=2", "train.patience", "validation")
    refused(f"{TOY} data.val=none optim.schedule=plateau", "plateau", "validation")


@pytest.mark.slow
def test_overfit_trains_and_validates_on_the_same_few(tmp_path):
    line = f"{TOY} train.overfit=3 model.dropout=0 train.steps=150 train.eval_every=50 --name run"
    summary = raytrain(f"{line} --json", TOY_SEEN=tmp_path / "seen").json
    seen = {
        index for row in (tmp_path / "seen").read_text().splitlines() for index in row.split()[1:]
    }
    assert seen == {"0", "1", "2"}
    assert summary["metrics"]["val/loss"] < 0.05 < summary["metrics"]["test/loss"]


def test_a_logged_loss_covers_its_whole_interval():
    raytrain(f"{TOY} train.steps=10 data.sizes=1,1,1 --name each")
    raytrain(f"{TOY} train.steps=10 data.sizes=1,1,1 train.log_every=4 --name some")
    each = curve("each")
    spans = {4: (1, 2, 3, 4), 8: (5, 6, 7, 8), 10: (9, 10)}
    means = {end: sum(each[step] for step in span) / len(span) for end, span in spans.items()}
    assert curve("some") == pytest.approx(means)


def test_init_from_a_run_a_checkpoint_or_a_file(tmp_path):
    first = raytrain(f"{TOY} train.steps=30 --name first --json").json
    still = f"{TOY} seed=4 optim.lr=1e-12 train.steps=1 --json"
    for source in ("fir", checkpoint("first", first["best_step"])):
        metrics = raytrain(f"{still} train.init_from={source}").json["metrics"]
        assert metrics["val/loss"] == pytest.approx(first["metrics"]["val/loss"])
    err = raytrain(f"{still} train.init_from=first model.width=6").err
    assert "These start anew" in err
    assert "body.weight" in err
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    refused(f"{still} train.init_from={tmp_path}/other.safetensors", "no tensor")
    refused(f"{still} train.init_from={folder('first')}/config.yaml", "not a safetensors file")
    refused(f"{still} train.init_from=nothing", "train.init_from", "nothing")


def test_a_loss_that_is_not_finite_stops_all_ranks_and_keeps_the_last_checkpoint():
    result = raytrain(
        f"{TOY} checkpoint.every=4 --name run", ranks=3, status=1, TOY_FAULT="nan:2:9"
    )
    assert result.err.count("The loss is not finite at step 9") == 1
    assert "Traceback" not in result.err
    assert saved_steps("run")[-1] == max(curve("run")) == 8
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_weights_that_overflow_are_never_saved():
    line = f"{TOY} optim.name=sgd optim.lr=3e38 checkpoint.every=1 --name run"
    assert "not finite at step 1" in raytrain(line, status=1).err
    assert saved_steps("run") == [0]


def test_the_clock_asks_for_checkpoints_too():
    line = f"{TOY} checkpoint.every=999 checkpoint.minutes=0.001 data.val=none train.steps=12"
    raytrain(f"{line} --name run", ranks=2, TOY_SLEEP=0.03)
    assert len(saved_steps("run")) == 3
    assert saved_steps("run")[0] > 0


def test_torchrun_itself(store):
    line = f"{TOY} train.steps=12 train.micro_batches=2"
    raytrain(f"{line} --name one", tracked=True)  # or the next command would send it, slowly
    program = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    program += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "raytrain"]
    summary = start_installed(f"{line} --name two --json", program=program).wait().expect(0).json
    assert (summary["workers"], summary["status"]) == (2, "finished")
    assert curve("two") == pytest.approx(curve("one"), abs=1e-4)
    assert math.isfinite(summary["seconds"]["first_step"])


def test_the_mean_of_the_best_checkpoints_is_what_is_tested_and_used():
    line = "submit task=toy train.steps=20 train.eval_every=4 checkpoint.average=3 --name run"
    summary = raytrain(f"{line} --json").json
    losses = curve("run", "val/loss")
    assert summary["averaged_steps"] == sorted(sorted(losses, key=losses.get)[:3])
    members = [weights("run", step) for step in summary["averaged_steps"]]
    mean = {key: sum(each[key] for each in members) / 3 for key in members[0]}
    model = Net(ToyModel()).eval()
    model.load_state_dict(mean)
    expected = model(torch.from_numpy(Points(7, 2).x)).tolist()
    assert [row["output"] for row in predictions("run")] == pytest.approx(expected, abs=1e-5)
    assert summary["metrics"]["val_averaged/loss"] not in losses.values()

    raytrain("submit task=toy train.steps=1 data.val=none train.init_from=run --name next")
    torch.testing.assert_close(weights("next", 0), mean)
