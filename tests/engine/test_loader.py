"""What the trainer asks of any loader: its length, and its state at a checkpoint."""

from pathlib import Path

from harness import assert_same_bits, curve, raytrain

STREAM = """
import numpy as np
from toy_task import Toy

from raytrain.engine import trainer
from raytrain.engine.loader import Loader
from raytrain.engine.step import Pass, Work


class Stream(Loader):
    steps, position = STEPS, 1

    def __init__(self, update, data, plan, device):
        self.data = data

    def batches(self, from_step):
        while True:
            self.position = self.position * 7 % 47
            yield Work([Pass(self.data.batch(self.position + np.arange(3), None), 0, 1.0)], 3)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, stored):
        self.position = stored["position"]


class Streamed(Toy):
    def update(self, model, group):
        trainer.PlanLoader = Stream
"""
LINE = "submit task=stream.py train.eval_every=3 data.sizes=50,11,0"


def test_a_loader_without_a_length_resumes_from_its_state():
    Path("stream.py").write_text(STREAM.replace("STEPS", "None"))
    raytrain(f"{LINE} train.steps=6 --name unbroken")
    raytrain(f"{LINE} train.steps=3 --name run")
    raytrain("resume run train.steps=6")
    assert_same_bits("unbroken", "run")


def test_a_run_ends_with_its_loader_and_is_validated_there():
    Path("stream.py").write_text(STREAM.replace("STEPS", "4"))
    raytrain(f"{LINE} train.steps=9 --name run")
    assert list(curve("run", "val/loss")) == [3, 4]
