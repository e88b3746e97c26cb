"""Dropout does not depend on the micro-batches, and a run names what does."""

import os

import pytest
import torch
from harness import curve, raytrain
from model_zoo import MODELS, STACKED, line_of
from torch_kit import write

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.engine.step import GradientStep
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides

WITHOUT = ("bpr", "lightgcn", "als", "itemknn", "ease", "pop", "resnet18", "table", *STACKED)
WITH_DROPOUT = [
    name for name, line in MODELS.items() if "{hub}" not in line and name not in WITHOUT
]
SEEDED = """
def network(self):
    from raytrain.nn import Dropout
    return nn.Sequential(nn.Linear(4, 6), Dropout(0.3), nn.Linear(6, 2))
"""
GATHERED = """
def step(self, model, batch):
    from torch.utils.checkpoint import checkpoint
    a, b = (self.gather(checkpoint(model, batch[0], use_reentrant=False)) for _ in "ab")
    return {"loss": F.cross_entropy(a @ b.T, torch.arange(len(a)))}
"""
LAYER = "def network(self):\n    return nn.Sequential(nn.Linear(4, 6), nn.{}, nn.Linear(6, 2))"


def trained(line, *changes):
    """Return the losses of three steps for each change, with what the update says of them."""
    task = registry.configure(parse_overrides([*line.split()[1:], "train.precision=fp64"]))
    prepared = prepare(task, lambda *progress: None)
    for change in changes:
        own = registry.amend(task, {**prepared.settings, **parse_overrides(change.split())})
        data, model = own.open(prepared.folder, "train"), new_model(own, prepared.assets)
        group = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
        update = own.update(model, group) or GradientStep(own, model, group)
        plan = Plan(own.config, len(data), data.lengths())
        steps = (update.apply(n, update.load(data, plan, n), 1.0, ()) for n in (1, 2, 3))
        yield [each.loss_total for each in steps], update.micro_batch_note()
    with torch.device("meta"):
        assert all(each.is_meta for each in own.build_model(prepared.assets).parameters())


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_a_built_in_model_trains_the_same_however_its_batches_are_cut(name):
    cuts = [f"train.micro_batches={count}" for count in (1, 2, 3)]
    (one, told), *others, (without, _) = trained(line_of(name), *cuts, "model.dropout=0")
    assert told is None
    assert others == [(pytest.approx(one, rel=1e-9), None)] * 2
    assert without != pytest.approx(one, rel=1e-9)


def test_passes_that_are_repeated_for_gather_and_for_checkpointing_draw_the_same():
    write(SEEDED, GATHERED)
    cuts = "train.micro_batches=1", "train.micro_batches=5"
    (one, _), five = trained("submit task=own.py train.batch_size=13", *cuts)
    assert five == (pytest.approx(one, rel=1e-9), None)


@pytest.mark.parametrize(
    ("methods", "settings", "words"),
    [
        ([LAYER.format("Dropout()")], "", "draws from torch's generator, so"),
        ([LAYER.format("BatchNorm1d(6)")], "", "The model has BatchNorm (1), so"),
        ([LAYER.format("BatchNorm1d(6, track_running_stats=False).eval()")], "", "BatchNorm (1)"),
        ([SEEDED.replace("(0.3)", "(0.3), nn.RReLU()")], "", "raytrain.nn's Dropout"),
        ([SEEDED], "train.dropout_seed=micro_batch", "With train.dropout_seed=example"),
        ([LAYER.format("BatchNorm1d(6).eval()")], "", None),
        ([LAYER.format("Dropout(0)")], "", None),
        ([SEEDED], "", None),
    ],
)
def test_what_depends_on_the_micro_batches_is_noticed(methods, settings, words):
    write(*methods)
    cuts = "train.micro_batches=1", "train.micro_batches=2"
    (one, _), (two, told) = trained(f"submit task=own.py {settings}", *cuts)
    assert (two == pytest.approx(one, rel=1e-9)) == (told is None) == (words is None)
    assert words is None or (words in told and "train.micro_batches=2 pins" in told)


def test_the_command_names_the_setting_once_and_that_setting_pins_the_training():
    line = "submit task=toy model.batch_norm=true train.steps=5 train.log_every=1"
    said = " ".join(raytrain(f"{line} --name two", ranks=2).out.split())
    assert said.count("draws from torch's generator and has BatchNorm") == 1
    assert "train.micro_batches=2 pins this training" in said
    raytrain(f"{line} train.micro_batches=2 --name one")
    assert curve("one") == pytest.approx(curve("two"), abs=1e-5)


def test_the_command_refuses_rows_that_are_not_the_examples():
    write(SEEDED.replace("Dropout(0.3)", "nn.Flatten(0), Dropout(0.3)"))
    said = raytrain("submit task=own.py", status=2).err
    assert "Dropout 2" in said and "[48] for 8 examples" in said and "Traceback" not in said
