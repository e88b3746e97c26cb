"""A task that says where it runs, and trains for as long as a test wants."""

import json
import os
from pathlib import Path

from harness import raytrain

TASK = """
import json, os, time
from pathlib import Path

import torch
from toy_task import Toy

VERSION = "first"


class Witness(Toy):
    def loss(self, model, batch):
        name, device = os.environ["WITNESS"], batch["x"].device
        gpu = device.type == "cuda" and torch.cuda.get_device_properties(device).uuid[-1]
        seen = {"gpu": gpu, "version": VERSION, "cwd": os.getcwd(), "home": os.environ["HOME"]}
        folder = Path(os.environ["TEST_OUTPUT"])
        (folder / f".{os.getpid()}").write_text(json.dumps(seen))
        (folder / f".{os.getpid()}").rename(folder / f"{name}.{os.getpid()}.seen")
        print(name, "has a batch", flush=True)
        while (folder / f"{name}.hold").exists():
            time.sleep(0.05)
        return super().loss(model, batch)
"""
JOB = "task=witness.py train.steps=2"


def write_task(version="first"):
    Path("witness.py").write_text(TASK.replace('"first"', json.dumps(version)))


def hold(name):
    """The run with WITNESS=name stays in its first step until this file is removed."""
    (file := Path(os.environ["TEST_OUTPUT"], f"{name}.hold")).touch()
    return file


def seen(name):
    files = Path(os.environ["TEST_OUTPUT"]).glob(f"{name}.*.seen")
    return [json.loads(file.read_text()) for file in files]


def gpus_of(name):
    return sorted(each["gpu"] for each in seen(name))


def statuses():
    return {each["run"]: each["status"] for each in raytrain("runs --json").json}
