"""A task's own update: it carries no flags, and one written for release 0.1.0 still runs."""

import shutil
from pathlib import Path

import pytest
from harness import assert_same_bits, curve, raytrain, saved_steps

EARLIER = """
import torch
from toy_task import Toy

from raytrain.engine.group import Group
from raytrain.engine.step import GradientStep
from raytrain.engine.update import Outcome


class Earlier(GradientStep):
    def __init__(self, task, model, group):
        super().__init__(task, model, group)
        groups = [{"params": each["params"], "peak": 0.01} for each in self.optimiser.param_groups]
        self.optimiser = torch.optim.RMSprop(groups)
        alone = Group(0, 1, group.device, pulse=group.pulse)
        assert alone.leader and alone.share(alone.pulse) is group.pulse

    def load(self, data, plan, step):
        own = plan.slices(step)[self.group.rank :: self.group.size]
        return super().load(data, plan, step), len(own)

    def apply(self, step, work, rate, message):
        sums = torch.zeros(SIZE + self.group.size * len(message), dtype=torch.float64)
        sums[0], messages = work[1], sums[SIZE:].view(self.group.size, len(message))
        messages[self.group.rank] = torch.tensor(message, dtype=torch.float64)
        with self.group.waiting():
            self.group.start_sum(sums)()
        assert sums[0] == 2
        self.group.pulse.moves += 1
        done = super().apply(step, work[0], rate, message)
        assert self.optimiser.param_groups[0]["lr"] == 0.01 * rate
        return Outcome(done.examples, done.loss_total, done.loss_items, messages.tolist(), {})


class Mine(Toy):
    def update(self, model, group):
        return Earlier(self, model, group)
"""


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_subclass_of_the_earlier_gradient_step_trains_and_resumes(size):
    Path("mine.py").write_text(EARLIER.replace("SIZE", str(size)))
    line = "submit task=mine.py train.micro_batches=2 train.eval_every=3 data.sizes=50,11,0"
    raytrain(f"{line} train.steps=6 --name unbroken", ranks=2)
    raytrain(f"{line} train.steps=3 --name run", ranks=2)
    raytrain("resume run train.steps=6", ranks=2)
    assert_same_bits("unbroken", "run")


def test_the_ranks_agree_on_flags_in_an_update_that_sums_nothing():
    shutil.copy(Path(__file__).parents[1] / "stored/own_update.py", ".")
    line = "submit task=own_update.py train.steps=3 train.log_every=1 data.val=none"
    line += " checkpoint.every=99 checkpoint.keep=9 train.micro_batches=2"
    raytrain(f"{line} --name one")
    raytrain(f"{line} checkpoint.minutes=1e-9 --name two", ranks=2)
    assert curve("two") == curve("one")
    assert (saved_steps("one"), saved_steps("two")) == ([0, 3], [0, 1, 2, 3])


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_each_local_step_of_a_federated_round_counts_as_progress(dropout):
    from fed_kit import Training

    line = f"data.sample_examples=120 model.width=8 federated.clients=4 model.dropout={dropout}"
    training = Training(f"{line} federated.sampled=2 federated.local_steps=30").run(1)
    assert training.round.group.heartbeat.moves >= 30
