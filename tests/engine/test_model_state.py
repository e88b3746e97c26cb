"""What a user's model keeps beside its trained weights: buffers, modes, ties and frozen parts."""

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
    results,
    saved_steps,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from record_kit import evaluated, in_mlflow, own_network
from safetensors.torch import load_file

import raytrain as api
from raytrain.config import Config
from raytrain.engine.state import TrainState, Validation

STATISTICS = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        self.body, self.head = nn.Linear(2, width), head
        for name in ("centre", "bound", "hidden", "late"):
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("unsaved", torch.zeros(2), persistent=False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        mean = x.detach().mean(0)
        self.centre.lerp_(mean, 0.3)  # in evaluation too
        if self.training:
            self.bound = 0.5 * self.bound + 0.5 * mean
            self.hidden.data.lerp_(mean, 0.2)
            self.unsaved.lerp_(mean, 0.1)
            self.calls += 1
            if self.calls > 3 and mean[0] > 0:  # in some micro-batches only
                self.late.data.lerp_(mean, 0.4)
            x = x - self.unsaved
        shift = self.centre + self.bound + self.hidden + self.late + self.mask.exp()
        return self.head(self.body(x - shift).tanh())
"""
QUEUES = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        self.body, self.head = nn.Linear(2, width), head
        self.register_buffer("queue", torch.zeros(7, 2))
        self.register_buffer("pointer", torch.tensor(0))
        self.register_buffer("history", torch.zeros(0, 2))
        self.votes = nn.Module()
        self.votes.register_buffer("signs", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.queue[self.pointer % 7] = x[0].detach()
            self.pointer += 1
            self.history = torch.cat([self.history, x[:1].detach()])
            self.votes.signs += (x > 0).sum()
        shift = self.queue.mean(0) + self.history.sum(0) / 50 + self.votes.signs / 1000
        return self.head(self.body(x - shift).tanh())
"""


def resumed_and_unbroken(line, ranks):
    result = raytrain(f"{line} --name unbroken --json", ranks=ranks)
    raytrain(f"{line} train.steps=8 --name run", ranks=ranks)
    raytrain("resume run train.steps=12", ranks=ranks)
    assert curve("run") == curve("unbroken")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert evaluated("unbroken", "val").items() <= result.json["metrics"].items()
    return result.err


def test_buffers_that_change_are_averaged_and_resume_exactly():
    line = f"{own_network(STATISTICS)} train.precision=fp64 train.micro_batches=3"
    err = resumed_and_unbroken(line, 2)
    assert "averaged over the micro-batches: centre, bound, hidden, unsaved." in err
    assert "Warning" not in err
    assert "mask" not in err
    raytrain(f"{line} --name alone")
    for key, points in results("alone").items():
        assert results("unbroken")[key] == pytest.approx(points, abs=1e-9), key
    assert weights("alone")["calls"] == 12
    assert weights("alone")["late"].any()


@pytest.mark.gpu
def test_and_so_on_a_gpu_with_one_wait_a_step(machine):
    source = STATISTICS.replace("if self.calls > 3 and mean[0] > 0:", "if False:")
    line, gpu = f"{own_network(source)} train.precision=fp64 train.micro_batches=3", machine(1)
    raytrain(f"{line} --name cpu")
    gpu.raytrain(f"{line} --name gpu")
    for key, points in results("cpu").items():
        assert results("gpu")[key] == pytest.approx(points, abs=1e-9), key
    waits = gpu.events("wait", "Trainer._step").total()
    assert waits - gpu.events("wait", "BufferSync.learn").total() == 12
    assert waits < 24, "only the step that finds them waits for each"

    late = f"{own_network(STATISTICS)} train.micro_batches=3"
    assert "micro-batches: late." in gpu.raytrain(late).out


LAZY = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        self.body, self.head, self.ready, self.length = nn.Linear(2, width), head, False, 0
        self.register_buffer("table", torch.zeros(2))
        self.rows, self.extremes = nn.Module(), nn.Module()
        self.rows.length = 0
        self.rows.register_buffer("ones", torch.ones(0, 1))
        self.extremes.register_buffer("least", torch.tensor(torch.finfo().max))
        self.extremes.register_buffer("pull", torch.zeros(()))

    def forward(self, x):
        if not self.ready:
            self.ready = self.table.fill_(1) is not None
        if len(x) > self.rows.length:
            self.rows.ones, self.rows.length = torch.ones(len(x), 1), len(x)
        assert self.table.eq(1).all()
        out = self.head(self.body(x * self.rows.ones[: len(x)]).tanh())
        if self.training:
            self.extremes.least.clamp_(max=0.5)
            out.register_hook(lambda pull: self.extremes.pull.lerp_(pull.norm(), 0.5) and None)
        return out + self.extremes.pull
"""


def test_tables_that_are_filled_or_grown_on_demand_stay_as_the_model_made_them():
    err = resumed_and_unbroken(f"{own_network(LAZY)} train.micro_batches=2", 2)
    assert "Warning" not in err
    assert weights("run")["extremes.least"] == 0.5
    raytrain(f"{own_network(LAZY)} train.micro_batches=4")


def test_queues_are_named_and_resume_exactly():
    err = resumed_and_unbroken(f"{own_network(QUEUES)} train.micro_batches=4", 2)
    [warning] = [line for line in err.splitlines() if "Warning" in line]
    assert "cannot be averaged: queue, pointer, history, votes.signs." in warning
    assert (weights("run")["pointer"], len(weights("run")["history"])) == (24, 24)


TEACHER = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(2, width), nn.Dropout(0.5)).eval()
        self.teacher.requires_grad_(False)
        self.student, self.head = nn.Dropout(0.1), head

    def forward(self, x):
        assert not any(each.training for each in self.teacher.modules())
        assert self.student.training == torch.is_grad_enabled()
        return self.head(self.student(self.teacher(x)))
"""


def test_a_part_that_was_left_in_eval_mode_stays_so():
    assert "eval mode" not in raytrain(f"{own_network(TEACHER)} --name run").out
    raytrain("resume run train.steps=16")
    learning = own_network(TEACHER.replace("requires_grad_(False)", "requires_grad_(True)"))
    assert "stay in eval mode, as the task left them: teacher." in raytrain(learning).out


ORDERED = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        layers = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "c": nn.Linear(2, width), "d": head}
        for name in "ORDER":
            self.add_module(name, layers[name])

    def forward(self, x):
        return self.d(self.c(self.b(self.a(x).tanh())).tanh())
"""


def test_optimizer_state_follows_its_parameter_through_reordered_code():
    line = f"{own_network(ORDERED.replace('ORDER', 'abcd'))} train.precision=fp64"
    raytrain(f"{line} --name unbroken")
    raytrain(f"{line} train.steps=4 --name run")
    code = (folder("run") / "code/mine.py").read_text()
    own_network(ORDERED.replace("ORDER", "abd"))
    refused("resume run task=mine.py train.steps=12", "c.weight is gone")
    assert (folder("run") / "code/mine.py").read_text() == code
    own_network(ORDERED.replace("ORDER", "bacd"))
    raytrain("resume run task=mine.py train.steps=12")
    assert curve("run") == pytest.approx(curve("unbroken"), abs=1e-12)


ADAPTER = """
class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        self.base = nn.Linear(2, 100_000).requires_grad_(False)
        self.follower = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.again, self.head, self.width = self.base, head, width

    def forward(self, x):
        if self.training:
            self.follower.data += 0.01
        return self.head(self.again(self.second(self.first(x)) + self.follower)[:, : self.width])
"""


def test_tied_and_frozen_weights_are_stored_once(store, home):
    line = f"{own_network(ADAPTER)} checkpoint.every=1 checkpoint.keep=5 checkpoint.average=2"
    summary = raytrain(f"{line} --name run --json", tracked=True).json
    files = list(folder("run").rglob("*.safetensors"))
    assert len(saved_steps("run")) == 6
    assert sum(file.stat().st_size for file in files) < 1.1 * 1_200_000
    assert "second.weight" not in load_file(checkpoint("run") / "model.safetensors")
    full = weights("run")
    assert full["follower"].tolist() == pytest.approx([0.12, 0.12])
    assert full["second.weight"].equal(full["first.weight"])
    assert evaluated("run", "test").items() <= summary["metrics"].items()

    sent = home / "artifacts" / in_mlflow(store).info.run_id / "artifacts/best_checkpoint"
    model = api.open_run("run").load_model()
    torch.testing.assert_close(load_file(sent / "model.safetensors"), model.module.state_dict())
    assert "from 11 of 11 tensors" in raytrain(f"{line} train.init_from=run").out
    raytrain("export run -o model")
    assert Path("model/data/model/model.safetensors").stat().st_size < 1.1 * 1_200_000

    shutil.copytree(folder("run"), folder("again"))
    shutil.rmtree(checkpoint("again"))
    (folder("again") / "attempts/0001/status.json").unlink()
    raytrain("resume again")
    assert_same_bits("run", "again")
    own_network(ADAPTER.replace(".requires_grad_(False)", ""))
    raytrain(f"{line} train.steps=2 --name thawed")
    own_network(ADAPTER)
    raytrain("resume thawed task=mine.py train.steps=4")
    assert (checkpoint("thawed") / "model.safetensors").stat().st_size < 10_000
    next(folder("run").glob("checkpoints/frozen-*/model.safetensors")).write_bytes(b"")
    assert "is damaged" in raytrain("evaluate run", status=1).err


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=150), st.integers(1, 4))
def test_what_a_run_remembers_of_its_validations_is_bounded_and_enough(scores, patience):
    optim = {"schedule": "plateau", "plateau_patience": patience}
    config = Config(task="toy", optim=optim, train={"patience": patience})
    progress, best, drought, plateaus = TrainState(), float("inf"), 0, 0
    costs = {step: cost - step // 9 for step, (cost, _) in enumerate(scores, 1)}
    for (step, cost), (_, scheduled) in zip(costs.items(), scores, strict=True):
        progress.add_validation(Validation(step, cost, scheduled), 3)
        if scheduled:
            best, drought = min(best, cost), 0 if cost < best else drought + 1
            plateaus += drought > 0 and drought % patience == 0
    assert progress.ranking()[:3] == sorted(costs, key=costs.get)[:3]
    assert progress.plateaus(config) == plateaus
    assert progress.out_of_patience(config) == (drought >= patience)
    assert len(progress.validations) < 40
