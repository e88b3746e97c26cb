"""`LightningTask`: against Lightning's own Trainer, the promises, and what it refuses."""

import importlib
import json
import os
import re
import signal
import sys
import textwrap
from multiprocessing import forkserver
from pathlib import Path

import pytest
import torch
from harness import curve, raytrain, results, weights
from torch.utils.data import DataLoader
from torch_kit import configured, prepared

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.plan import Plan
from raytrain.errors import UsageError
from raytrain.inference.model import IN_EXPORT, SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.simple.lightning.logs import short_name
from raytrain.simple.lightning.optim import parsed
from raytrain.testing.commands import PRELOAD

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
JOB = "submit task=own.py"
SOURCE = """
import {package} as L
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data
from torch.utils.data import DataLoader

from raytrain.simple import LightningTask


class Loaders:
    def setup(self, stage):
        x = torch.randn(88, 4)
        points = data.TensorDataset(x, (x[:, 0] + x[:, 3] * x[:, 2] > 0).long())
        self.parts = data.random_split(points, [53, 22, 13])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 12, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 5)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 5)


class Base(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head, self.drop = nn.Linear(4, 6), nn.Linear(6, 2), nn.Dropout(0)
        self.accuracy, self.mean = tm.Accuracy("multiclass", num_classes=2), tm.MeanMetric()
        scores = dict(f1=tm.F1Score("binary"), auroc=tm.AUROC("binary"), hits=tm.Recall("binary"))
        self.scores, self.r = tm.MetricCollection(scores, prefix="val_"), tm.PearsonCorrCoef()

    def forward(self, x):
        return self.head(self.drop(self.body(x).tanh()))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(logits := self(x), y)
        self.accuracy(logits, y), self.mean(loss)
        self.log_dict(dict(train_loss=self.mean, train_acc=self.accuracy), prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.scores.update(logits.softmax(1)[:, 1], y)
        self.r.update(logits[:, 0].float(), x[:, 0].float())
        self.log_dict(self.scores)
        self.log("val_r", self.r)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("val_weighted", x.mean(), batch_size=int(y.sum()) + 1)
        self.log("val_last", batch_idx + 10.0 * self.current_epoch, reduce_fx="max")

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), self.hparams.lr)


class Model(Base):
    pass
{module}

class Data(Loaders, L.LightningDataModule):
    pass
{data}

class Own(LightningTask):
    defaults = {{"train.log_every": 1, "train.threads": 1, "train.epochs": 3}}

    def module(self):
        return Model()

    def data(self):
        return Data()
{task}
"""


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    """Importing Lightning takes seconds, so these commands fork from a server that has it."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*PRELOAD, "lightning.pytorch", "pytorch_lightning"])
    server.ensure_running()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        yield
    os.kill(server._forkserver_pid, signal.SIGKILL)  # its own exit takes a second
    server._stop()


def write(module="", data="", task="", package="lightning.pytorch"):
    parts = {"module": module, "data": data, "task": task}
    bodies = {key: textwrap.indent(textwrap.dedent(text), "    ") for key, text in parts.items()}
    Path("own.py").write_text(SOURCE.format(package=package, **bodies))


def fitted_by_lightning(package, line):
    """Return the module, losses and validations of Lightning's Trainer, on the run's batches."""
    lightning, found = importlib.import_module(package), prepared(line)
    task = configured(f"{line} train.batch_size=12")
    train, val = (task.open(found.folder, split).source for split in ("train", "val"))
    model, plan = task.module(), Plan(task.config, len(train))
    model.load_state_dict(new_model(task, found.assets).state_dict(), strict=False)
    losses, scores = {}, {}

    class Batches:
        def __len__(self):
            return plan.per_epoch

        def __iter__(self):
            return (plan.batch(len(losses) + 1)[0].tolist() for _ in range(len(self)))

    class Record(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *rest):
            losses[len(losses) + 1] = outputs["loss"].item()

        def on_validation_end(self, trainer, module):
            for name, value in trainer.callback_metrics.items():
                if name.startswith("val_"):
                    scores.setdefault(name.replace("_", "/"), {})[len(losses)] = value.item()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_epochs=int(task.config.train.epochs), callbacks=Record(), **quiet
    )
    trainer.fit(model, DataLoader(train, batch_sampler=Batches()), DataLoader(val, 5))
    return model, losses, scores


SCHEDULED = """
def training_step(self, batch, batch_idx):
    weight = 1 + self.current_epoch + 0.1 * batch_idx + 0.01 * self.global_step
    self.log("lr", self.optimizers().param_groups[0]["lr"])
    return {"loss": super().training_step(batch, batch_idx) * weight}

def configure_optimizers(self):
    sgd = optim.SGD([*self.head.parameters(), self.body.weight], 0.2, 0.9, weight_decay=0.1)
    cosine = lr_scheduler.CosineAnnealingLR(sgd, 2 * self.trainer.estimated_stepping_batches)
    third = dict(scheduler=lr_scheduler.ExponentialLR(sgd, 0.8), interval="step", frequency=3)
    second = dict(scheduler=lr_scheduler.ExponentialLR(sgd, 0.5), frequency=2)
    return [sgd], [dict(scheduler=cosine, interval="step"), third, second]
"""
PLATEAU = """
def configure_optimizers(self):
    adam = optim.AdamW(self.parameters(), self.hparams.lr)
    plateau = lr_scheduler.ReduceLROnPlateau(adam, "max", 0.3, patience=0, threshold=0.5)
    return dict(optimizer=adam, lr_scheduler=dict(scheduler=plateau, monitor="val_auroc"))
"""


@pytest.mark.parametrize(
    ("package", "module"), [("lightning.pytorch", SCHEDULED), ("pytorch_lightning", PLATEAU)]
)
def test_losses_scores_and_weights_are_those_of_lightnings_trainer(package, module):
    write(module, package=package)
    summary = raytrain(f"{JOB} train.epochs=4 --name run --json").json
    model, losses, scores = fitted_by_lightning(package, "train.epochs=4")
    assert curve("run") == pytest.approx(losses, abs=1e-5)
    assert len(scores) == 7
    for name, points in scores.items():
        assert curve("run", name) == pytest.approx(points, abs=1e-5), name
    stored = weights("run")
    assert stored.pop("raytrain_progress").tolist() == [20, 3]
    torch.testing.assert_close(stored, dict(model.state_dict()))
    assert curve("run", "train/lr")[20] < curve("run", "train/lr")[1] / 2
    assert summary["examples"] == {"train": 53, "val": 22, "test": 13, "skipped": 0}
    assert results("run").keys() > {"train/acc", "train/logged_loss", "test/auroc"}


CONTRASTIVE = """
def training_step(self, batch, batch_idx):
    x, _ = batch
    keys, queries = self(x), self(x.flip(1))
    centre = self.all_gather(keys.mean(), sync_grads=True).mean()
    if self.trainer.world_size > 1:
        keys = self.all_gather(keys, sync_grads=True).flatten(0, 1)
    own = torch.arange(len(x), device=self.device) + self.global_rank * len(x)
    losses = F.cross_entropy(queries @ keys.T, own, reduction="none") + centre**2
    counted = x[:, 1] > 0  # some micro-batches have none
    loss = (losses * counted).sum() / counted.sum().clamp(min=1)
    self.log("train_loss", loss, batch_size=counted.sum())
    return loss
"""


def test_three_ranks_gather_count_and_score_as_one():
    write(CONTRASTIVE)
    line = f"{JOB} train.drop_last=true train.precision=fp64 train.epochs=2"
    raytrain(f"{line} --name one")
    raytrain(f"{line} train.micro_batches=4 --name many", ranks=3)
    one, many = results("one"), results("many")
    assert one.keys() == many.keys() > {"val/auroc", "test/f1", "val/r"}
    for name, points in one.items():
        assert many[name] == pytest.approx(points, abs=1e-9), name


def test_a_resume_is_bit_for_bit_and_evaluate_repeats_the_test():
    write(
        SCHEDULED.replace("self.trainer.estimated_stepping_batches", "20")
        + "def setup(self, stage): self.drop.p = 0.3",
        "def on_after_batch_transfer(self, batch, index):\n"
        "    return batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]",
    )
    tested = raytrain(f"{JOB} train.steps=14 --name whole --json").json["metrics"]
    raytrain(f"{JOB} train.steps=7 --name run")
    raytrain("resume run train.steps=14")
    assert curve("run") == curve("whole")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    again = raytrain("evaluate whole --split test --json").json["metrics"]
    assert again == {name: value for name, value in tested.items() if name.startswith("test/")}


OWN_DATA = """
def prepare_data(self):
    self.ready = True

def setup(self, stage):
    self.ready
    Loaders.setup(self, stage)

train_dataloader = Loaders.train_dataloader

def predict_step(self, batch, batch_idx):
    x, y = batch
    return {"label": self(x).argmax(1), "truth": y, "logits": self(x)}

validation_step = L.LightningModule.validation_step
"""


def test_a_module_with_its_own_loader_trains_and_its_saved_model_answers():
    write(OWN_DATA, task="data = LightningTask.data")
    done = raytrain(f"{JOB} train.epochs=1 --name run")
    assert "`training_step` scores the val split" in done.out + done.err
    assert results("run").keys() > {"val/loss", "val/acc"}
    model, x = configured().module(), torch.randn(2, 4)
    model.load_state_dict(weights("run"))
    SavedModel.find("run").write(Path("model", IN_EXPORT))
    answers = InferenceModel.load("model").predict(x.tolist())
    torch.testing.assert_close(torch.tensor([each.pop("logits") for each in answers]), model(x))
    assert answers == [{"label": each} for each in model(x).argmax(1).tolist()]


def test_the_template_learns():
    raytrain("new own --kind lightning")
    assert raytrain(f"{JOB} train.epochs=3 --json").json["metrics"]["test/accuracy"] > 0.9


def test_loaders_give_settings_that_nobody_chose_and_each_split_its_collate():
    write(
        data="""
        def train_dataloader(self):
            subset = data.SubsetRandomSampler(range(0, 53, 2))
            return DataLoader(self.parts[0], 4, sampler=subset, drop_last=True, num_workers=1)

        def val_dataloader(self):
            collate = lambda examples: [each[:1] for each in data.default_collate(examples)]
            return [DataLoader(self.parts[1], 9, collate_fn=collate, drop_last=True)]
        """
    )
    found = prepared()
    sizes = {"train.batch_size": 4, "train.drop_last": True, "train.eval_batch_size": 9}
    assert (found.settings, found.examples["train"]) == (sizes, 27)
    assert found.warnings == ["The val loader has drop_last, and the run scores every example."]
    assert "Hyperparameters of Model: lr=0.05." in found.notes
    splits = (configured().open(found.folder, name) for name in ("train", "val"))
    assert [len(each.batch(torch.arange(3).numpy(), None)[0][0][0]) for each in splits] == [3, 1]
    chosen = prepared("train.batch_size=32 train.drop_last=false train.monitor=val_f1 optim.lr=3")
    assert chosen.settings == {"train.eval_batch_size": 9, "train.monitor": "val/f1"}
    assert next(iter(chosen.metrics.items())) == ("f1", "max")
    assert "optim.lr=3 is not the optimizer's rate" in chosen.warnings[-1]


def test_an_export_calls_setup_if_it_must_and_a_need_for_the_data_is_named():
    def findings(setup):
        write(f"def setup(self, stage): {setup}")
        found = prepared()
        stored = json.loads(found.assets["lightning.json"])
        return stored["needs_setup"], any("cannot predict" in each for each in found.warnings)

    assert findings("self.sizes = len(self.trainer.datamodule.parts)") == (False, False)
    assert findings("self.head = nn.Linear(6, 2, bias=False)") == (True, False)
    assert findings("self.drop = nn.Threshold(len(self.trainer.datamodule.parts), 1)")[1]


def test_hooks_are_refused_together_unless_they_are_empty_or_ignored():
    hooks = """
    automatic_optimization = False
    def on_validation_epoch_end(self): print("done")
    def training_epoch_end(self, outputs): print("done")
    def optimizer_step(self, *arguments): pass
    def on_train_epoch_end(self): "Nothing to do."
    def on_a_whim(self): print("no hook")
    """
    write(hooks)
    with pytest.raises(UsageError) as refusal:
        prepared()
    assert re.findall(r"Model\.(\w+)", str(refusal.value)) == [
        *("automatic_optimization", "on_validation_epoch_end"),
        *("optimizer_step", "training_epoch_end"),
    ]
    write("def on_fit_end(self): print(1)", task="ignored_hooks = ['on_fit_end']")
    assert "These hooks are not called: on_fit_end." in prepared().notes


def loader(arguments):
    return {"data": f"def train_dataloader(self): p = self.parts[0]; return {arguments}"}


def validation(body, metric="tm.MeanMetric()"):
    step = f"def validation_step(self, batch): x, y = batch; self.m.update(y); {body}"
    return {"module": f"def configure_model(self): self.m = {metric}\n{step}"}


AVERAGED = """type("Mean", (tm.MeanMetric,), dict(__init__=lambda m: (
    tm.MeanMetric.__init__(m), m.add_state("weight", torch.tensor(0.0), "mean"))[0]))()"""
REFUSED = {
    "has a WeightedRandomSampler": loader(
        "DataLoader(p, sampler=data.WeightedRandomSampler([1] * 53, 53))"
    ),
    "with replacement": loader("DataLoader(p, sampler=data.RandomSampler(p, True))"),
    "a list of batches": loader("DataLoader(p, batch_sampler=[[0, 1]])"),
    "a collection of loaders": loader("[DataLoader(p), DataLoader(p)]"),
    "makes its own batches": loader("iter(DataLoader(p))"),
    "Data.state_dict": {"data": "def state_dict(self): return {'at': self.parts}"},
    "`data` returned a list": {"task": "def data(self): return [1]"},
    "not a LightningModule": {"task": "def module(self): return nn.Linear(1, 1)"},
    "training_step(dataloader_iter)": {"module": "def training_step(self, dataloader_iter): 1"},
    "returned None as its loss": {"module": "def training_step(self, batch): pass"},
    "several optimizers": {
        "module": "def configure_optimizers(self): return [super().configure_optimizers()] * 2"
    },
    "can only follow a metric of a val": {"module": PLATEAU.replace("val_auroc", "train_loss")},
    "Did you mean auroc": {"module": PLATEAU.replace("val_auroc", "val_aurocc")},
    "It logs: nothing": validation("pass"),
    "a higher odd is better": validation("self.log('val_odd', 1)"),
    "both would be the curve acc": validation("self.log_dict(dict(acc=1, val_acc=1))"),
    "Log a single number": validation("self.log('val_loss', x)"),
    "has a reduce_fx": validation("self.log('val_loss', 1, reduce_fx=torch.median)"),
    "cannot be joined exactly": validation("self.log('loss', self.m)", AVERAGED),
    "depends on earlier": validation("self.log('loss', self.m)", "tm.MinMaxMetric(tm.SumMetric())"),
    "gives one number": validation("self.log('loss', self.m)", "tm.CatMetric()"),
    "no self.trainer.callback_metrics": validation("self.trainer.callback_metrics"),
    "Use train.patience": validation("self.trainer.should_stop = True"),
    "uses self.logger": validation("self.logger.experiment"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_it_would_not_honour_is_refused_by_name(words):
    write(**REFUSED[words])
    with pytest.raises(UsageError, match=re.escape(words)):
        prepared()


def test_a_plateau_and_the_settings_must_agree():
    write(PLATEAU)
    with pytest.raises(UsageError, match=r"needs train\.monitor=val/auroc"):
        prepared("train.monitor=val_loss")
    with pytest.raises(UsageError, match=r"needs train\.eval_every=1ep"):
        prepared("train.eval_every=2")


def test_a_constant_batch_size_gives_way_to_the_examples():
    write(**validation("self.log('loss', x.mean(), batch_size=5); self.log('n', 1, batch_size=1)"))
    assert "constant batch_size, and weighted by examples: loss." in prepared().notes[-1]


def test_a_step_that_fails_on_the_cpu_is_only_a_warning():
    write(**validation("raise RuntimeError('needs CUDA')"))
    assert "`validation_step` could not be checked" in prepared().warnings[0]


def test_every_form_of_configure_optimizers_is_read():
    sgd = torch.optim.SGD([torch.zeros(1)], 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd)
    decay = torch.optim.lr_scheduler.StepLR(sgd, 1)
    for form in (sgd, [sgd], (sgd,), {"optimizer": sgd}, ([sgd], [])):
        assert parsed(form) == (sgd, [])
    both = {"optimizer": sgd, "lr_scheduler": decay}
    for form in (both, [both], ([sgd], decay), [[sgd], [{"scheduler": decay, "name": "rate"}]]):
        assert parsed(form) == (sgd, [(decay, "epoch", 1, None)])
    assert parsed(both | {"lr_scheduler": plateau, "monitor": "a"})[1][0].monitor == "a"
    for form in (None, both | {"interval": "step"}, ([sgd], [plateau]), ([sgd], [print])):
        with pytest.raises(UsageError, match="`configure_optimizers` returned"):
            parsed(form)


def test_names_lose_their_stage():
    names = "val_acc val/acc acc/val valid_acc value val/mAP@50 train/loss/kl lr"
    assert [*map(short_name, names.split())] == [
        *["acc"] * 4,
        *("value", "mAP_at_50", "loss_kl", "logged_lr"),
    ]


def test_raytrain_does_not_import_lightning(monkeypatch):
    for name in list(sys.modules):
        if re.match(r"raytrain\.simple($|\.lightning)", name):
            monkeypatch.delitem(sys.modules, name)
        elif re.match(r"(pytorch_)?lightning|torchmetrics", name):
            monkeypatch.setitem(sys.modules, name, None)
    for name in ("lightning", "pytorch_lightning", "torchmetrics"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("raytrain.simple")
    assert importlib.import_module("raytrain.simple").LightningTask.__name__ == "LightningTask"
