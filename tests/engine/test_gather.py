"""`Task.gather`: a loss over the whole batch, however it is cut."""

import pytest
import torch
from harness import curve, raytrain, weights
from torch_kit import plain_loop, write

LINE = "train.precision=fp64 train.steps=6 train.batch_size=13 optim.weight_decay=0"
"""An epoch's last batch has one example."""
SYMMETRIC = """
def step(self, model, batch):
    x, y = batch
    a, b, same = self.gather(model(x)), self.gather(model(x.flip(1))), self.gather(y > 0)
    logits = a @ b.T + 0.1 * (same[:, None] == same)
    return {"loss": F.cross_entropy(logits, torch.arange(len(a)))}
"""
LOCAL = """
def step(self, model, batch):
    queries, keys = model(batch[0]), model(batch[0].flip(1))
    negatives = self.gather(torch.stack([keys, -keys], 1).flatten(0, 1))
    return {"loss": ((queries @ negatives.T).logsumexp(1) - (queries * keys).sum(1)).mean()}
"""
NESTED = """
def step(self, model, batch):
    hidden = model[:2](batch[0])
    out = self.gather(model[2:](hidden - self.gather(hidden).mean(0)))
    return {"loss": (out @ out.T).square().mean()}
"""


@pytest.mark.parametrize(
    ("method", "ranks", "micro_batches"),
    [(SYMMETRIC, 3, 3), (SYMMETRIC, 3, 5), (LOCAL, 1, 4), (LOCAL, 3, 2), (NESTED, 2, 2)],
    ids=["ranks", "both", "micro-batches", "an idle rank", "nested"],
)
def test_it_trains_as_a_plain_loop_on_whole_batches(method, ranks, micro_batches):
    write(method)
    line = f"submit task=own.py {LINE} train.micro_batches={micro_batches} --name run"
    raytrain(line, ranks=ranks)
    model, losses = plain_loop(LINE, lambda model: [torch.optim.Adam(model.parameters(), 0.02)])
    assert curve("run") == pytest.approx(losses, abs=1e-10)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()), atol=1e-8, rtol=0)


def test_repeated_passes_have_the_same_dropout_and_leave_batch_norm_as_one_pass_does():
    layers = "nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), Dropout(0.3), nn.Linear(6, 2)"
    start = "def network(self):\n    from raytrain.nn import Dropout\n"
    write(SYMMETRIC, f"{start}    return nn.Sequential({layers})")
    line = f"submit task=own.py {LINE} train.steps=4 train.micro_batches=2"
    raytrain(f"{line} --name one")
    raytrain(f"{line} --name two", ranks=2)
    assert curve("one") == pytest.approx(curve("two"), abs=1e-10)
    torch.testing.assert_close(weights("one"), weights("two"), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (NESTED, "depends on an earlier self.gather"),
        (
            LOCAL.replace("torch.stack([keys, -keys], 1).flatten(0, 1)", "keys[:1]"),
            "a row for each",
        ),
        (LOCAL.replace("self.gather(", "self.gather(keys @ keys.T).sum() + ("), "fixed length"),
    ],
    ids=["nested", "rows", "shapes"],
)
def test_what_cannot_be_gathered_is_refused(method, words):
    write(method)
    assert words in raytrain(f"submit task=own.py {LINE} train.micro_batches=2", status=2).err
