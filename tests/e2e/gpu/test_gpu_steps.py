"""Every task and model on GPUs: the CPU's results, with the host's waits counted."""

from pathlib import Path

import pytest
import torch
from harness import assert_same_bits, curve, predictions, raytrain, reach, results, weights
from model_zoo import MODELS, STEPS, line_of

from raytrain.settings import registry

FITS = ("als", "itemknn", "ease", "pop")
ON_TWO = [
    *("vqa", "vqa-finetuned", "transformer", "hybrid", "bpr", "sasrec", "ease", "als"),
    *("episode_mem", "episode", "table"),
]


def test_every_task_and_recommender_is_here():
    from raytrain.tasks.recommendation import models

    assert set(models.names()) <= set(MODELS)
    for names in (MODELS, ON_TWO):
        assert {MODELS[name].split()[0] for name in names} >= set(registry.built_in())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 1) for name in MODELS), *((name, 2) for name in ON_TWO)]
)
def test_a_step_and_a_checkpoint_wait_once_and_the_results_are_the_cpu_s(
    name, ranks, machine, tiny_hub
):
    line = f"{line_of(name, tiny_hub)} train.precision=fp64 train.micro_batches=3"
    gpus = machine(ranks)
    on_gpu = gpus.start(f"{line} --name gpu", ranks=ranks)
    raytrain(f"{line} --name cpu")
    assert "with a GPU" in on_gpu.wait().expect(0).out
    # A frozen encoder's features are float32, and so is DINOv2's resizing. Other kernels show in
    # T5's float32 norms too, and in which of two equally good items ranks first.
    close = {"abs": 1e-5 if "vqa-" in name else 1e-8, "rel": 1e-6 * gpus.real}
    for key, points in results("cpu").items():
        if not (gpus.real and name in FITS and "_at_" in key):
            assert results("gpu")[key] == pytest.approx(points, **close), key
    if name in FITS:
        torch.testing.assert_close(weights("gpu"), weights("cpu"), atol=1e-8, rtol=0)

    if gpus.real and ranks > 1:
        return
    if name not in FITS:  # which read as they go
        in_steps = gpus.events("wait", "Trainer._step")
        assert in_steps.total() == STEPS * ranks, in_steps
    assert not gpus.events("wait", "_in_thread"), "the loader never waits"
    saves = gpus.events("wait", "Writer.save")
    assert len(saves) == 1
    assert saves.total() == 2, "steps 0 and the last"
    assert gpus.events("wait", "Checkpointer.save").total() <= 2 * ranks
    assert not [each for each in gpus.events("hazard") if "bmm" not in each]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "bf16") for name in ("vqa", "transformer", "narm", "neumf", "rnn", "t5")),
        *((name, "fp16") for name in ("hybrid", "sasrec")),
    ],
)
def test_mixed_precision_waits_no_more_and_follows_fp32(name, precision, machine, tiny_hub):
    line, gpu = line_of(name, tiny_hub), machine(1)
    mixed = gpu.start(f"{line} train.precision={precision} --name mixed")
    raytrain(f"{line} --name full")
    mixed.wait().expect(0)
    assert curve("mixed")[1] != curve("full")[1]
    assert curve("mixed")[1] == pytest.approx(curve("full")[1], rel=0.02)
    overflows = sum(curve("mixed", "train/skipped").values())
    assert gpu.events("wait", "Trainer._step").total() == STEPS + overflows


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "more"), [("bpr", ""), ("sasrec", "model.loss=sampled_softmax")])
def test_sparse_updates_on_two_gpus_are_the_cpu_s(name, more, machine):
    line = f"{line_of(name)} {more} model.sparse=true train.precision=fp64"
    on_gpu = machine(2).start(f"{line} --name gpu", ranks=2)
    raytrain(f"{line} --name cpu")
    assert "with a GPU" in on_gpu.wait().expect(0).out
    torch.testing.assert_close(weights("gpu"), weights("cpu"), atol=1e-8, rtol=0)


@pytest.mark.gpu
def test_beam_search_waits_once_for_a_token(machine):
    gpu = machine(1)
    gpu.raytrain(f"{line_of('transformer')} data.val=none train.eval_batch_size=99 --name run")
    waits = gpu.events("wait", "beam_search ")
    (_, tokens), *others = waits.most_common()
    assert 1 < tokens <= 41
    assert [count for _, count in others] == [1, 1], "the limits before, and the result after"
    assert predictions("run")


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_step_that_overflows_is_skipped_on_the_device_as_on_the_host(optimizer, machine):
    line = "submit task=toy train.precision=fp16 train.batch_size=400 data.sizes=400,4,4 "
    line += f"model.dropout=0 optim.name={optimizer} checkpoint.keep=20"
    out = machine(1).raytrain(f"{line} --name gpu").out
    raytrain(f"{line} --name cpu")
    assert out.count("Warning: Step 1 made no update: its gradient overflowed in fp16") == 1
    assert curve("gpu", "train/skipped") == curve("cpu", "train/skipped")
    assert list(curve("gpu", "train/skipped").values())[::9] == [1, 0]
    torch.testing.assert_close(weights("gpu", 1), weights("gpu", 2), atol=0, rtol=0)
    torch.testing.assert_close(weights("gpu"), weights("cpu"), atol=2e-3, rtol=0)


@pytest.mark.gpu
def test_a_loss_that_is_not_finite_changes_no_weight(machine):
    line = "submit task=toy checkpoint.every=1 --name run"
    assert "not finite at step 3" in machine(1).raytrain(line, status=1, TOY_FAULT="nan:0:3").err
    assert all(each.isfinite().all() for each in weights("run").values())
    line = "submit task=toy optim.name=sgd optim.lr=3e38 checkpoint.every=1"
    assert "model is not finite at step 1" in machine(1).raytrain(line, status=1).err


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["toy", "episode_mem"])
def test_a_kill_on_two_gpus_changes_no_bit(name, machine):
    line = "submit task=toy model.batch_norm=true" if name == "toy" else line_of(name)
    line += " train.steps=12 checkpoint.every=4 train.deterministic=true"
    gpus = machine(2)
    gpus.raytrain(f"{line} --name unbroken", ranks=2)
    command = gpus.start(f"{line} --name run", ranks=2, TOY_FAULT="hang:0:11")
    reach(command, "run", 6)
    for process in command.processes:
        process.kill()
    command.wait()
    gpus.raytrain("resume run", ranks=2)
    assert_same_bits("unbroken", "run")


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["", "federated.memory_mb=0"])
def test_control_variates_go_from_a_gpu_to_a_cpu_and_back(memory, machine):
    line, gpu = f"{line_of('episode_mem')} train.precision=fp64", machine(1)
    raytrain(f"{line} train.steps=6 --name cpu")
    gpu.raytrain(f"{line} train.steps=2 --name run")
    raytrain(f"resume run train.steps=4 {memory}")
    gpu.raytrain("resume run train.steps=6 federated.memory_mb=100")
    assert curve("run") == pytest.approx(curve("cpu"), abs=1e-9)


OWN_OPTIMIZERS = """
from torch import optim
from toy_task import Toy


class Own(Toy):
    def optimizers(self, model):
        first, *rest = model.parameters()
        return [optim.SGD([first], 0.1, momentum=0.5), optim.Adam(rest, 0.1)]
"""


@pytest.mark.gpu
def test_a_task_s_own_optimizers_go_from_a_cpu_to_a_gpu(machine):
    Path("own.py").write_text(OWN_OPTIMIZERS)
    line = "submit task=own.py train.precision=fp64 model.dropout=0"
    raytrain(f"{line} train.steps=5 --name cpu")
    raytrain(f"{line} train.steps=2 --name run")
    machine(1).raytrain("resume run train.steps=5")
    assert curve("run") == pytest.approx(curve("cpu"), abs=1e-9)


AWKWARD = """
from dataclasses import dataclass, field
from collections import Counter
from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import register_pytree_node
from toy_task import Points, Toy


@dataclass(frozen=True, slots=True)
class Batch:
    columns: dict
    more: object
    tally: Counter = field(default_factory=Counter)


class Movable:
    device = None

    def to(self, device):
        self.device = device
        return self


class Pair:
    def __init__(self, *both):
        self.both = both


register_pytree_node(Pair, lambda pair: (list(pair.both), None), lambda both, _: Pair(*both))


class Wrapped(Points):
    def batch(self, indices, seeds):
        packed = pack_sequence([torch.ones(2), torch.ones(1)])
        more = SimpleNamespace(wide=torch.ones(1).expand(3, 4), packed=packed, own=Movable())
        more.pair = Pair(torch.ones(1), torch.ones(2))
        return Batch(super().batch(indices, seeds), more)


class Awkward(Toy):
    late = None

    def open(self, folder, split):
        return Wrapped(20, 0)

    def update(self, model, group):
        self.early = torch.zeros((), device=group.device)
        self.host = torch.zeros(2)

    def loss(self, model, batch):
        more, device = batch.more, batch.columns["x"].device
        assert more.wide.device == more.packed.data.device == self.early.device == device
        assert more.pair.both[1].device == device
        assert more.packed.batch_sizes.is_cpu and self.host.is_cpu and batch.tally["absent"] == 0
        assert more.own.device == (device if device.type == "cuda" else None)
        if device.type == "cuda":
            self.late = batch.columns["x"][0] + (0 if self.late is None else self.late)
        return super().loss(model, batch.columns)

    def predict(self, model, batch):
        return super().predict(model, batch.columns)

    def state_dict(self):
        return super().state_dict() | {"own": [self.early, self.host, self.late]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.early, self.host, self.late = state["own"]
"""


@pytest.mark.gpu
def test_any_batch_reaches_the_gpu_and_a_task_s_state_comes_back_where_it_was(machine):
    Path("awkward.py").write_text(AWKWARD)
    raytrain("submit task=awkward.py train.steps=2 data.sizes=20,20,20 --name run")
    for steps in (4, 6):
        machine(1).raytrain(f"resume run train.steps={steps}")
    assert raytrain("resume run train.steps=8 --json").json["steps"] == 8


FLAGS = """
import torch
from toy_task import Toy


class Flags(Toy):
    def predict(self, model, batch):
        allowed = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        assert allowed == (self.config.train.precision == "tf32",) * 2
        return super().predict(model, batch)

    def loss(self, model, batch):
        self.predict(model, batch)
        return super().loss(model, batch)
"""


def _submit_and_look(precision):
    from forked import NoWriter

    import raytrain as api
    from raytrain.driver import supervisor

    supervisor.Writer = NoWriter
    api.submit("flags.py", {"train.steps": 2, "train.precision": precision}, name=precision)
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_only_tf32_allows_tf32_and_the_caller_s_torch_stays_as_it_was(precision, machine):
    Path("flags.py").write_text(FLAGS)
    machine(1).call(_submit_and_look, precision)
    machine(1).raytrain(f"evaluate {precision}")


def _blocks():
    import numpy as np

    from raytrain.tasks.recommendation.evaluation import ranking

    costs = np.full(1024, 1_000_000)
    assert len(ranking.chunks(costs)) == 256
    assert len(ranking.chunks(costs, torch.device("cuda"))) == 32


def test_blocks_follow_the_gpu_s_memory(machine):
    machine(1, memory=8 << 30).call(_blocks)


def test_ease_is_held_to_the_gpu_s_memory(machine):
    line = "submit task=recommendation model.name=ease --dry-run"
    small = machine(1, memory=20 * 399**2)
    assert "and its GPU has 0.0 GB, enough for 399" in small.raytrain(line, status=2).err
    small.raytrain(f"{line} train.device=cpu")
