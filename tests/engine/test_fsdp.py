"""`train.strategy=fsdp` and `hsdp`: the training of a whole model, and sharded checkpoints."""

import re

import pytest
import torch
from harness import curve, folder, raytrain, refused, results, weights
from torch_kit import UNTESTED, write

from raytrain.engine.strategy.layout import Layout
from raytrain.runs.checkpoints import Checkpoint, adopt, checkpoints
from raytrain.selftest import cases
from raytrain.storage.local import Folder

JOB = "submit task=own.py train.precision=fp64 train.steps=9 train.eval_every=3"
MODEL = """
def network(self):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.rare = nn.Linear(7, 7), nn.Linear(7, 1)
            self.norm, self.frozen = nn.BatchNorm1d(1), nn.Linear(7, 7).requires_grad_(False)
            self.scale = nn.Parameter(torch.tensor(0.5))

        def forward(self, x):
            out = self.norm(self.inner(x)[:, None])[:, 0] + self.scale * self.frozen(x)
            rare = x[:, :1] > 1.0
            return F.dropout(out, 0.2, self.training) + (rare * self.rare(x) if rare.any() else 0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 7), nn.Linear(4, 7)
            self.last.weight = self.first.weight
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            hidden = self.first(x)
            for block in [*self.blocks, self.blocks[0]]:
                hidden = block(hidden).tanh()
            if not self.training:  # as a search does, for a number of turns that follows the input
                for _ in range(int(3 * x[0, 0].abs())):
                    hidden = self.blocks[1](hidden).tanh()
            return (hidden + self.last(x))[:, :2]

    return Net()

def penalty(self, model):
    return 1e-3 * torch.stack([p.norm() for p in model.parameters() if p.requires_grad]).sum()

def after_step(self, model, step):
    weight = model.blocks[2].inner.weight
    weight.div_(weight.norm().clamp(min=1))
"""
ALL = "train.micro_batches=4 train.clip_norm=0.5 train.ema=0.5 train.eval_batch_size=3"
NODES = """
import os
from raytrain.engine.strategy.layout import Layout

within = Layout.within_nodes
Layout.within_nodes = lambda nodes, rank: within(["a", "b", "a", "b"], rank)
"""


def assert_same_training(one, other):
    ours, theirs = results(one), results(other)
    assert ours.keys() == theirs.keys()
    for key, points in ours.items():
        assert theirs[key] == pytest.approx(points, abs=1e-9), key
    torch.testing.assert_close(weights(one), weights(other), atol=1e-7, rtol=0)


def test_it_trains_evaluates_and_averages_as_one_worker_does():
    write(MODEL)
    line = f"{JOB} {ALL} checkpoint.average=2"
    raytrain(f"{line} --name whole")
    out = raytrain(
        f"{line} train.strategy=fsdp train.activation_checkpointing=true --name fsdp", ranks=3
    )
    assert "cut into 3 shards. A pass gathers 3 blocks" in out.out
    assert "whole model once" not in out.out
    assert_same_training("whole", "fsdp")
    scores = [raytrain(f"evaluate {name} --json").json["metrics"] for name in ("whole", "fsdp")]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)
    kept = checkpoints(Folder(folder("fsdp")))
    assert len(list(folder("fsdp").glob("checkpoints/shards-*"))) == 3 * (len(kept) + 1)


def test_a_run_moves_between_worker_counts_and_strategies():
    write(MODEL, UNTESTED)
    raytrain(f"{JOB} {ALL} train.steps=12 --name whole")
    raytrain(f"{JOB} {ALL} train.steps=3 train.strategy=fsdp --name run", ranks=4)
    raytrain("resume run train.steps=6", ranks=3)
    raytrain("resume run train.steps=9 train.strategy=ddp")
    raytrain("resume run train.steps=12 train.strategy=fsdp", ranks=2)
    assert_same_training("whole", "run")
    for name, ranks in (("whole", 1), ("run", 3)):
        strategy = "fsdp" if ranks > 1 else "ddp"
        line = f"{JOB} {ALL} train.steps=1 train.init_from={name} train.strategy={strategy}"
        raytrain(f"{line} --name from-{name}", ranks=ranks)
    assert_same_training("from-whole", "from-run")


def test_hsdp_shards_within_a_node_and_sums_between_them():
    write(MODEL)
    raytrain(f"{JOB} {ALL} train.micro_batches=6 --name whole")
    with open("own.py", "a") as file:  # noqa: PTH123
        file.write(NODES)
    out = raytrain(f"{JOB} {ALL} train.micro_batches=6 train.strategy=hsdp --name run", ranks=4).out
    assert "2 shards, in 2 replicas" in out
    assert_same_training("whole", "run")


def test_nodes_of_other_sizes_get_replicas_of_one_size():
    layout = Layout.within_nodes(["a"] * 4 + ["b"] * 2, 5)
    assert (layout.ranks, layout.replica, layout.index) == ([[0, 1], [2, 3], [4, 5]], 2, 1)


@pytest.mark.parametrize("micro_batches", [2, 3])
def test_gather_works(micro_batches):
    write(
        """
        def step(self, model, batch):
            a, b = self.gather(model(batch[0])), self.gather(model(batch[0].flip(1)))
            return F.cross_entropy(a @ b.T, torch.arange(len(a)))
        """
    )
    raytrain(f"{JOB} --name whole")
    raytrain(f"{JOB} train.micro_batches={micro_batches} train.strategy=fsdp --name run", ranks=2)
    assert_same_training("whole", "run")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_the_whole_models_even_through_an_overflow_in_one_shard(precision):
    write(
        """
        def step(self, model, batch):
            if self.config.train.precision == "fp16" and not hasattr(self, "passes"):
                self.passes = iter(range(99))
                model[0].register_forward_hook(self.overflow_in_the_last_row, prepend=True)
            return super().step(model, batch)

        def overflow_in_the_last_row(self, layer, given, output):
            if layer.training and next(self.passes) == 0:
                infinite = torch.tensor([0] * 5 + [torch.inf])[:, None]
                self.hook = layer.weight.register_hook(lambda grad: (grad + infinite).to(grad))
            elif layer.training:
                self.hook.remove()
        """
    )
    line = f"{JOB} train.precision={precision} train.micro_batches=2"
    raytrain(f"{line} --name whole")
    raytrain(f"{line} train.strategy=fsdp --name run", ranks=2)
    assert curve("run") == pytest.approx(curve("whole"), abs=5e-3)
    assert curve("run", "train/skipped") == curve("whole", "train/skipped")
    assert any(curve("run", "train/skipped").values()) == (precision == "fp16")


def test_frozen_shards_are_stored_once_and_a_damaged_shard_is_named_and_passed_over():
    frozen = "nn.Linear(4, 300), nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 2)"
    write(UNTESTED, f"def network(self):\n    return nn.Sequential({frozen})")
    line = f"{JOB} train.strategy=fsdp checkpoint.every=3 train.steps=6"
    raytrain(f"{line} --name run", ranks=2)
    expected, run = weights("run"), Folder(folder("run"))
    last = checkpoints(run)[0]
    assert len(list(run.path.glob("checkpoints/frozen-*"))) == 2
    assert max(each.folder.size() for each in last.shards()) < 300 * 150 * 8

    adopt(other := Folder(folder("other")), last)
    torch.testing.assert_close(Checkpoint(other / "adopted/step-00000006").load(), expected)
    other.remove()

    (last.shards()[1].folder.path / "state.safetensors").write_bytes(b"torn")
    done = raytrain("resume run", ranks=2)
    assert re.search(r"shards-00000006\S+ is damaged.* Using the one before", done.out + done.err)
    torch.testing.assert_close(weights("run"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "status", "words"),
    [
        ("def optimizers(self, model): return optim.Muon([model[0].weight]), "
         "optim.SGD([*model.parameters()][1:])", 2, "gives Muon only some rows"),
        ("def step(self, model, batch): return (batch[0] @ model[2].weight.T[:4]).sum()", 1,
         "only within its own `forward`"),
        ("def step(self, net, batch): return net[:1 + 2 * int(os.getenv('RANK'))](batch[0]).sum()",
         2, "One worker calls 2, and another none"),
    ],
    ids=["optimizer", "weight", "calls"],
)  # fmt: skip
def test_what_cannot_be_sharded_is_named(method, status, words):
    write(method)
    assert words in raytrain(f"{JOB} train.strategy=fsdp", ranks=2, status=status).err


def test_what_is_known_not_to_shard_is_refused_before_a_run():
    refused("submit task=federated train.strategy=fsdp", "makes an update of its own")
    refused("submit task=toy train.strategy=hsdp optim.name=muon", "needs whole matrices")


@pytest.mark.parametrize(
    "job",
    [
        "task=vqa {vqa} model.text_layers=1",
        "task=translation {translation} model.name=hybrid",
        "task=translation data.sample_pairs=70 data.max_length=40 decode.max_ratio=0.1 "
        "train.batch_size=6 model.name={hub}/t5",
    ],
    ids=["vqa", "hybrid", "t5"],
)
def test_built_in_and_hugging_face_models_shard_and_recompute(job, tiny_hub):
    small = {name: each.settings for name, each in cases.built_in().items()}
    line = f"submit {job.format(hub=tiny_hub, **small)} train.steps=3 train.log_every=1"
    line += " train.precision=fp64 train.micro_batches=3 train.eval_batch_size=3"
    raytrain(f"{line} --name whole")
    both = "train.strategy=fsdp train.activation_checkpointing=true"
    assert "whole model once" not in raytrain(f"{line} {both} --name run", ranks=2).out
    assert_same_training("whole", "run")
