"""A task's own optimizers, and sparse gradients."""

from pathlib import Path

import pytest
import torch
from harness import assert_same_bits, curve, raytrain, weights
from torch import nn

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.optim.optimizer import Optimizers
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.plan import Plan
from raytrain.settings import registry

TASK = """
import torch
from torch import nn, optim
from toy_task import Toy

from raytrain.task import Loss


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 3, sparse=True)
        self.rare = nn.Embedding(40, 1, sparse=True)
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        rows = (x[:, 0].abs() * 9).long()
        out = self.head(torch.cat([x, self.table(rows)], 1))[:, 0]
        if (rare := x[:, 3] > 1.2).any():  # in some micro-batches, and not in every step
            out = out.index_put((rare,), self.rare(rows[rare])[:, 0], accumulate=True)
        return out


class Own(Toy):
    def build_model(self, assets):
        return Net()

    def optimizers(self, model):
        tables, head = [model.table.weight, model.rare.weight], model.head.parameters()
        return OPTIMIZERS
"""
ADAMS = "[optim.SparseAdam(tables, 0.1), optim.NAdam(head, self.config.optim.lr)]"
LINE = (
    "task=own.py train.precision=fp64 train.micro_batches=3 train.clip_norm=2 optim.warmup=4 "
    "train.steps=12 train.eval_every=4 data.sizes=50,11,0"
)


def write(optimizers):
    Path("own.py").write_text(TASK.replace("OPTIMIZERS", optimizers))


def plain_loop():
    task = registry.configure(dict(each.split("=") for each in LINE.split()))
    model, data, plan = new_model(task, {}), task.open(None, "train"), Plan(task.config, 50)
    optimizers = task.optimizers(model)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda done: lr_scale(plan, done + 1))
        for each in optimizers
    ]
    for step in range(1, 13):
        batch = data.batch(*plan.batch(step))
        total, items = task.loss(model, batch | {"x": batch["x"].double()})
        model.zero_grad()
        nothing = model.rare(torch.arange(0)).sum()  # an unused table takes a step with no rows
        (total / items + task.penalty(model) + nothing).backward()
        norm = nn.utils.get_total_norm([each.grad.to_dense() for each in model.parameters()])
        nn.utils.clip_grads_with_norm_(model.parameters(), 2, norm)
        for each in (*optimizers, *schedules):
            each.step()
    return dict(model.state_dict())


@pytest.mark.parametrize(
    "optimizers", [ADAMS, "[optim.SGD(tables, 0.1, momentum=0.5), optim.Adagrad(head)]"]
)
def test_two_optimizers_follow_a_plain_loop_on_any_ranks_and_resume_exactly(optimizers):
    write(optimizers)
    raytrain(f"submit {LINE} --name one")
    raytrain(f"submit {LINE} --name two", ranks=2)
    for name in ("one", "two"):
        torch.testing.assert_close(weights(name), plain_loop(), atol=1e-10, rtol=0)
    assert curve("two") == pytest.approx(curve("one"), abs=1e-10)
    raytrain(f"submit {LINE} train.steps=4 --name run", ranks=2)
    raytrain("resume run train.steps=12", ranks=2)
    assert_same_bits("two", "run")


@pytest.mark.parametrize(
    ("optimizers", "words"),
    [
        ("optim.SparseAdam(tables)", "head.weight is in none of them"),
        ("[optim.SGD(model.parameters()), optim.SGD(head)]", "head.bias is in 2 of them"),
        ("optim.SGD([*tables, *head, torch.ones(1)])", "a tensor that is not the model's"),
    ],
)
def test_optimizers_that_do_not_fit_the_model_are_named(optimizers, words):
    write(optimizers)
    err = raytrain(f"submit {LINE}", status=2).err
    assert words in err
    assert "Traceback" not in err


def test_the_default_adam_updates_sparse_rows_as_sparse_adam_does():
    write("[optim.SparseAdam(tables, 0.05, eps=1e-30), optim.Adam(head, 0.05, eps=1e-30)]")
    raytrain(f"submit {LINE} --name theirs")
    write("None")
    settings = "optim.name=adam optim.lr=0.05 optim.eps=1e-30 optim.weight_decay=0"
    raytrain(f"submit {LINE} {settings} --name ours", ranks=2)
    torch.testing.assert_close(weights("ours"), weights("theirs"), atol=1e-7, rtol=0)


def test_optimizers_are_made_after_the_weights_are_loaded():
    write(f"{ADAMS} if model.head.bias.item() == 7 else None")
    with Path("own.py").open("a") as file:
        file.write("\n    def load_pretrained(self, model, folder):\n")
        file.write("        model.head.bias.data.fill_(7)\n")
    raytrain(f"submit {LINE} train.steps=1")


class Counting(torch.optim.SGD):
    """Keeps state in its groups and under a key of its own, as Prodigy and MADGRAD do."""

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1


def test_a_resume_restores_what_training_changed_in_a_group_and_keeps_new_settings():
    model = nn.Linear(1, 1)
    first = Optimizers(model, [Counting(model.parameters(), lr=0.1, weight_decay=0.2)])
    first.step(0.5)
    groups = [{"params": [model.bias]}, {"params": [model.weight]}]
    second = Optimizers(model, [Counting(groups, lr=0.4, weight_decay=0.3)])
    second.load_state_dict(first.state_dict())
    second.step(0.5)
    found = [(each["lr"], each["weight_decay"], each["steps"]) for each in second.param_groups]
    assert found == [(0.2, 0.3, 2)] * 2
    assert second.members[0].state["calls"] == 2
