"""`raytrain check` explains planted faults, and passes what is sound."""

import textwrap
from pathlib import Path

import pytest
import torch
from harness import raytrain

from raytrain.cli import main
from raytrain.selftest import cases
from raytrain.selftest.diagnosis import compare, examine
from raytrain.selftest.findings import Diagnosis
from raytrain.settings.resolve import parse_overrides

TORCH = """
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain.nn import Dropout
from raytrain.simple import TorchTask

RNG, SEEN = np.random.default_rng(0), {{"passes": 0}}


class Points(torch.utils.data.Dataset):
    def __init__(self, size, noise=lambda data: random.random() / 10):
        self.x, self.noise, self.loads = torch.randn(size, 4), noise, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise(self), int(self.x[index].argmax())


def loaded(data):
    data.loads += 1
    return data.loads / 1000


class Warming(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 if self.calls < 5000 else 2)


def tokens(model, batch):
    x, y = batch
    labels = y[:, None].repeat(1, 4).where(torch.arange(4) <= y[:, None], -100)
    return F.cross_entropy(model(x)[:, :, None].repeat(1, 1, 4), labels), (labels >= 0).sum()


class Sound(TorchTask):
    def dataset(self, split):
        return Points({{"train": 53, "val": 70, "test": 0}}[split])

    def network(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def step(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class Tried(Sound):
{}
"""
PLAIN = """
import numpy as np
import torch
from toy_task import Points, Toy

from raytrain.task import Loss


class Shaken(Points):
    def batch(self, indices, seeds):
        batch = super().batch(indices, seeds)
        return batch | {{"x": batch["x"] + self.noise(seeds)}}


class Tried(Toy):
    def errors(self, model, batch):
        return (model(batch["x"]) - batch["y"]).square()

    def shaken(self, noise):
        data = Shaken(50, 0)
        data.noise = noise
        return data

{}
"""
STEP, SOUND = "def step(self, model, batch):\n    ", "super().step(model, batch)"
NETWORK, DATASET = "def network(self):\n    ", "def dataset(self, split):\n    "
COLLATE = "def collate(self, examples):\n    x, y = super().collate(examples)\n    "
LOSS = "def loss(self, model, batch):\n    e = self.errors(model, batch)\n    "
OPEN = "def open(self, folder, split):\n    "
PAIRS = STEP + "a, b = model(batch[0]), model(batch[0].flip(1))\n    "
IN_BATCH = "return F.cross_entropy(a @ b.T, torch.arange(len(a)))"

FAULTS = {
    "construction": (
        DATASET + "shift = np.random.default_rng().random()\n    return Points(9, lambda _: shift)",
        *("generator", "construction gives other train examples"),
    ),
    "example": (
        DATASET + "return Points(53, lambda data: RNG.random())",
        *("generator", "An example of dataset('train')", "the global tried.RNG"),
    ),
    "collate": (
        COLLATE + "return x + np.random.default_rng().random(), y",
        *("generator", "`collate`"),
    ),
    "step": (STEP + f"return {SOUND} * RNG.random()", "generator", "The step", "tried.RNG"),
    "network": (
        NETWORK + "net = nn.Linear(4, 4)\n    net.bias.data += RNG.random()\n    return net",
        *("generator", "The network's bias"),
    ),
    "counting data": (DATASET + "return Points(53, loaded)", "state", "dataset.loads"),
    "task's attribute": (
        "mean = 0.0\n" + STEP + f"loss = {SOUND}\n    "
        "self.mean = 0.9 * self.mean + 0.1 * loss.item()\n    return loss / (1 + self.mean)",
        *("state", "not checkpointed: self.mean."),
    ),
    "module's late attribute": (NETWORK + "return Warming(4, 4)", "state", "model.calls."),
    "global": (
        STEP + f"SEEN['passes'] += 1\n    return {SOUND} / SEEN['passes']",
        *("state", "the global tried.SEEN['passes']"),
    ),
    "in-batch negatives": (PAIRS + IN_BATCH, "neighbours", "in-batch negatives", "self.gather"),
    "in-batch negatives with noise": (
        PAIRS + "a = a + torch.randn_like(a) / 10\n    " + IN_BATCH,
        *("neighbours", "in-batch negatives"),
    ),
    "tokens": (STEP + "return tokens(model, batch)[0]", "neighbours", "over tokens", '"count"'),
    "sum": (STEP + f"return {SOUND} * len(batch[1])", "neighbours", "a sum passed off as a mean"),
    "needs an attribute": (
        DATASET + "self.classes = 4\n    return super().dataset(split)\n"
        f"{NETWORK}return nn.Linear(4, self.classes)",
        *("network", "self.classes", "learn(train)"),
    ),
    "needs a default changed": (
        f"classes = 9\n{DATASET}self.classes = 4\n    return super().dataset(split)\n"
        f"{NETWORK}return nn.Linear(4, self.classes)",
        *("network", "its weight is another"),
    ),
    "plain mean": (LOSS + "return Loss(e.mean(), len(e))", "neighbours", "a mean passed off"),
    "plain mean of one": (LOSS + "return Loss(e.mean(), 1)", "neighbours", "Loss(mean * n, n)"),
    "plain NumPy": (
        LOSS + "return Loss(e.sum() * np.random.rand(), len(e))",
        *("generator", "torch's global generator"),
    ),
    "plain batch": (
        OPEN + "return self.shaken(lambda seeds: torch.rand(()))",
        *("generator", "Draw only from `seeds`"),
    ),
}
SEEDED = NETWORK + "return nn.Sequential(Dropout(), nn.Linear(4, 4))"
NO_FAULTS = {
    "plain": ("pass", None),
    "dropout": (NETWORK + "return nn.Sequential(nn.Dropout(), nn.Linear(4, 4))", "Dropout draws"),
    "raytrain's dropout": (SEEDED, None),
    "reordered rows": (f"{SEEDED}\n{COLLATE}return x.flip(0), y.flip(0)", "The layers of"),
    "BatchNorm": (
        NETWORK + "return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))",
        "BatchNorm normalizes",
    ),
    "mixup": (
        COLLATE + "return x.lerp(x[torch.randperm(len(x))], np.random.beta(1, 4)), y",
        "`collate` draws",
    ),
    "noise": (STEP + f"return {SOUND} * random.uniform(0.5, 1)", "The step draws"),
    "gather": (PAIRS + "a, b = self.gather(a), self.gather(b)\n    " + IN_BATCH, None),
    "pinned": ("defaults = {'train.micro_batches': 4}\n" + PAIRS + IN_BATCH, "An example's loss"),
    "count": (STEP + "return dict(zip(('loss', 'count'), tokens(model, batch)))", None),
    "checkpointed": (
        "done = 0\ndef after_step(self, model, step): self.done += 1\n"
        "def state_dict(self): return {'done': self.done}\n"
        "def load_state_dict(self, state): self.done = state['done']\n"
        f"{STEP}return {SOUND} / (1 + self.done)",
        None,
    ),
}


def written(methods):
    template = PLAIN if methods.startswith((LOSS, OPEN)) else TORCH
    Path("tried.py").write_text(template.format(textwrap.indent(methods, "    ")))
    return "task=tried.py"


def diagnosed(line):
    given, threads = parse_overrides(line.split()), torch.get_num_threads()
    examine(found := Diagnosis(given, list(given)))
    if found.digests:
        compare(found)
    torch.set_num_threads(threads)
    return found


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_explained(name):
    methods, kind, *words = FAULTS[name]
    [finding] = diagnosed(written(methods)).findings
    assert finding.kind == kind
    for each in words:
        assert each in f"{finding.why} {finding.remedy}"


@pytest.mark.parametrize("name", NO_FAULTS)
def test_what_is_no_fault_has_at_most_a_note(name):
    methods, note = NO_FAULTS[name]
    found = diagnosed(written(methods))
    assert (found.findings, found.suspects) == ([], "")
    assert [each[: len(note or "")] for each in found.notes] == [note] * bool(note)
    assert all("train.micro_batches" in each for each in found.notes)


def test_what_is_written_and_never_read_is_no_fault():
    found = diagnosed(written(f"{STEP}self.last = {SOUND}\n    return self.last"))
    assert (found.findings, found.unsaved) == ([], "self.last")


def test_a_data_set_may_draw_for_a_whole_batch_from_its_seeds():
    noise = "lambda seeds: 0 if seeds is None else np.random.default_rng(seeds).random()"
    found = diagnosed(written(f"{OPEN}return self.shaken({noise})"))
    assert found.findings == []
    assert any("batch draws for each micro-batch" in each for each in found.notes)


@pytest.mark.parametrize("task", ["table", *cases.built_in()])
def test_the_table_template_and_the_built_in_tasks_have_no_fault(task):
    main.run(["new", "table"])
    small = cases.built_in().get(task)
    line = f"task={task} {small.settings}" if small else "task=table.py"
    found = diagnosed(line + " data.test=0.3" * (task == "federated"))
    assert found.findings == []
    assert not any("not tested" in each for each in found.notes)
    assert found.most_scored


def test_a_task_that_scores_only_whole_splits_gets_them():
    whole = "def score(self, data, table): return {'loss': (table['output'] - data.y).mean()}"
    line = written(f"{LOSS}return Loss(e.sum(), len(e))\n{whole}")
    assert diagnosed(f"{line} data.sizes=50,60,7").most_scored is None


@pytest.mark.slow
def test_the_torch_template_passes_and_nothing_is_left(home, tmp_path):
    main.run(["new", "shapes", "--kind", "torch"])
    (temporary := tmp_path / "tmp").mkdir()
    report = raytrain("check task=shapes.py --json", TMPDIR=temporary).json
    assert report["promises"] == dict.fromkeys(("workers", "crash", "scoring", "record"), "ok")
    assert (report["ok"], report["findings"]) == (True, [])
    assert [each.name for each in Path().iterdir()] == ["shapes.py"]
    assert not home.exists() and not list(temporary.glob("raytrain*"))


@pytest.mark.slow
def test_state_that_only_a_resume_loses_is_named():
    frozen = "def after_step(self, model, step): model[0].bias.requires_grad_(step < 3)"
    out = raytrain(f"check {written(frozen)}", status=1).out
    assert "FAILED   2. A crash" in out and out.count("  ok  ") == 3
    assert "model.0.bias.requires_grad" in out and "After a kill and a resume" in out


@pytest.mark.slow
def test_the_order_of_a_set_shows_in_a_new_process(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    learn = "def learn(self, train): return {'classes': list(set('abcdefghijklmnop'))}"
    report = raytrain(f"check {written(learn)} --json", status=1).json
    [finding] = report["findings"]
    assert "facts.json" in finding["why"] and "order of a set" in finding["why"]
    assert list(report["promises"].values()) == ["failed", "failed", "not run", "not run"]


@pytest.mark.slow
def test_a_fit_in_one_step_is_killed_before_it():
    raytrain("check task=recommendation model.name=ease data.sample_users=20")


@pytest.mark.slow
def test_a_mistake_in_the_call_is_no_failed_promise():
    assert "Did you mean train.steps?" in raytrain("check task=toy train.step=3", status=2).err
