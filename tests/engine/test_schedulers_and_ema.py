"""A task's schedulers, Muon and Adafactor, `after_step`, `train.ema` and `train.drop_last`."""

import numpy as np
import pytest
import torch
from harness import assert_same_bits, curve, raytrain, refused, weights
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_kit import UNTESTED, configured, plain_loop, write

from raytrain.config import OptimConfig
from raytrain.engine.ema import WeightAverage
from raytrain.engine.optim.optimizer import Optimizers, build_optimizer, hidden_matrices
from raytrain.engine.optim.torch_schedulers import Schedulers
from raytrain.engine.plan import Plan
from raytrain.task import Scheduled

LINE = "train.steps=12 train.eval_every=2 train.precision=fp64"
JOB = f"submit task=own.py {LINE}"
TWO = """
def optimizers(self, model):
    first, rest = optim.SGD(model[0].parameters(), 0.1, 0.9), optim.AdamW(model[1:].parameters())
    cycle = optim.lr_scheduler.OneCycleLR(rest, 0.05, 12)
    return [first, rest], [optim.lr_scheduler.MultiStepLR(first, [3, 8]), cycle]
"""


def assert_resumes(line):
    raytrain(f"{line} --name whole")
    raytrain(f"{line} train.steps=6 --name run")
    raytrain("resume run train.steps=12")
    assert_same_bits("whole", "run")


def test_schedulers_step_as_in_a_plain_loop_and_resume_exactly():
    write(UNTESTED, TWO)
    assert_resumes(JOB)
    task = configured(LINE)
    model, losses = plain_loop(LINE, lambda model: [e for k in task.optimizers(model) for e in k])
    assert curve("run") == pytest.approx(losses, abs=1e-10)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))
    assert list(curve("run", "train/lr").values()) == pytest.approx(
        [0.1] * 3 + [0.01] * 5 + [0.001] * 4
    )
    assert max(curve("run", "train/lr_2").values()) == pytest.approx(0.05, rel=0.01)


def test_schedulers_follow_epochs_and_validations_under_the_settings_warm_up():
    write(
        UNTESTED,
        """
        def optimizers(self, model):
            assert self.run_length.steps_per_epoch == 7
            one, other = (optim.SGD(part.parameters(), 1e-3) for part in (model[0], model[1:]))
            plateau = optim.lr_scheduler.ReduceLROnPlateau(other, "min", 0.5, 1, threshold=0.9)
            return one, Scheduled(optim.lr_scheduler.StepLR(one, 1), "1ep"), other, plateau
        """,
    )
    assert_resumes(f"{JOB} optim.warmup=2")
    first, second = (
        [1e3 * x for x in curve("run", k).values()] for k in ("train/lr", "train/lr_2")
    )
    assert first == pytest.approx([0.5] + [1] * 6 + [0.1] * 5)
    assert second == pytest.approx([0.5] + [1] * 5 + [0.5] * 4 + [0.25] * 2)
    assert "give it mode='max'" in raytrain(f"{JOB} train.monitor=accuracy", status=2).err


def test_a_scheduler_follows_a_first_rate_that_a_search_has_changed():
    model, rates = nn.Linear(1, 1), []
    state = None
    for lr in (0.1, 0.4, 0.4):
        sgd = optim.SGD(model.parameters(), lr)
        schedulers = Schedulers([Scheduled(optim.lr_scheduler.ExponentialLR(sgd, 0.5))])
        both = Optimizers(model, [sgd], schedulers)
        both.own_rates = True
        if state:
            both.load_state_dict(state)
        rates.append(both.curves(1.0)["lr"])
        both.step(1.0)
        schedulers.after_step(1)
        state = both.state_dict()
    assert rates == pytest.approx([0.1, 0.2, 0.1])


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("optim.LBFGS(model.parameters())", "LBFGS needs a closure"),
        ("optim.lr_scheduler.StepLR(optim.SGD(model.parameters()), 1)", "without its optimizer"),
        ("optim.SGD", "returned a type"),
    ],
)
def test_what_cannot_be_stepped_is_refused(returned, words):
    write(f"def optimizers(self, model):\n    return {returned}")
    assert words in raytrain(JOB, status=2).err


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_muon_and_adafactor_with_an_ema_learn_and_resume_exactly(name):
    write(UNTESTED)
    assert_resumes(f"{JOB} train.precision=fp32 optim.name={name} optim.lr=0.05 train.ema=0.7")
    losses = curve("run", "val/loss")
    assert losses[12] < losses[2]


def test_muon_leaves_embeddings_vectors_and_the_output_layer_to_adamw():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 5))
    assert hidden_matrices(model) == {model[1].weight}
    muon, adamw = build_optimizer(model, OptimConfig(name="muon"))
    assert isinstance(muon, optim.Muon)
    assert len(adamw.parameters) == 6


def test_eps_is_adams():
    write()
    line = f"{LINE} optim.eps=0.1 optim.weight_decay=0"
    raytrain(f"submit task=own.py {line} --name run")
    _, losses = plain_loop(line, lambda model: [optim.Adam(model.parameters(), 0.02, eps=0.1)])
    assert curve("run") == pytest.approx(losses, abs=1e-10)


def test_the_ema_is_torchs_and_is_what_is_validated_kept_and_evaluated():
    write()
    line, averaged = f"{LINE} train.ema=0.8 optim.weight_decay=0", []

    def average(model, step):
        averaged.append(averaged[0] if averaged else AveragedModel(model, None, None, ema))
        averaged[0].update_parameters(model)

    ema = get_ema_multi_avg_fn(0.8)
    raytrain(f"submit task=own.py {line} --name run")
    _, losses = plain_loop(line, lambda model: [optim.Adam(model.parameters(), 0.02)], average)
    assert curve("run") == pytest.approx(losses, abs=1e-10)
    torch.testing.assert_close(weights("run"), dict(averaged[0].module.state_dict()))
    again = raytrain("evaluate run --split val --checkpoint last --json").json["metrics"]
    assert again["val/loss"] == curve("run", "val/loss")[12]
    assert "step 1 still has 89%" in raytrain(f"{JOB} train.ema=0.99 --dry-run").out


def test_the_ema_of_half_precision_weights_keeps_small_changes_through_a_checkpoint():
    model = nn.Linear(1, 1).bfloat16()
    nn.init.ones_(model.weight)
    first, second = WeightAverage(model, 0.999), WeightAverage(model, 0.999)
    first.update(1)
    nn.init.constant_(model.weight, 2)
    first.update(2)
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["exact"]["weight"].item() == pytest.approx(1.001)


def test_after_step_runs_once_an_update_and_may_change_weights_and_buffers():
    write(
        UNTESTED,
        """
        def network(self):
            model = super().network()
            model.register_buffer("steps", torch.zeros(2))
            return model

        def after_step(self, model, step):
            model.steps += torch.tensor([1, step])
            model[0].weight.clamp_(-0.1, 0.1).add_(1e-3 * random.random() * torch.rand(1))
        """,
    )
    assert_resumes(f"{JOB} train.micro_batches=3")
    assert weights("run")["steps"].tolist() == [12, 78]
    assert weights("run")["0.weight"].abs().max() < 0.102


@pytest.mark.parametrize("lengths", [None, np.arange(53)])
def test_drop_last_leaves_out_other_examples_in_each_epoch(lengths):
    write()
    plan = Plan(configured("train.drop_last=true").config, 53, lengths)
    epochs = [np.concatenate([plan.batch(6 * e + n + 1)[0] for n in range(6)]) for e in range(9)]
    assert plan.per_epoch == 6
    assert {len(set(each)) for each in epochs} == {48}
    assert len(set(np.concatenate(epochs))) == 53


def test_drop_last_is_told_and_needs_a_whole_batch():
    write()
    done = raytrain(f"{JOB} train.drop_last=true --dry-run")
    assert "Each epoch leaves out 5 examples" in done.out + done.err
    refused(f"{JOB} train.drop_last=true train.batch_size=54", "leaves no batch")
