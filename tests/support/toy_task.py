"""A tiny task with all that is awkward for the engine, offered by entry point as anybody's is.

It has dropout, BatchNorm, seeded augmentation, uneven loss counts, a branch that few examples use,
and state of its own. The environment can make it slow or faulty:

    TOY_SLEEP   seconds that a pass takes (TOY_EVAL_SLEEP: a batch of an evaluation)
    TOY_FAULT   KIND:RANK:STEP
    TOY_FREEZE  a folder, in which a file "RATE-STEP" suspends such a run after that step, once
    TOY_SEEN    a file that gets a line "STEP INDEX..." for each pass
"""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from raytrain.config import Config, DataConfig, Listed, ModelConfig, setting
from raytrain.storage import cache
from raytrain.task import Dataset, Loss, Prepared, Task


class ToyData(DataConfig):
    sizes: Annotated[tuple[int, int, int], Listed] = setting((50, 11, 7), "Examples in each split.")


class ToyModel(ModelConfig):
    width: int = setting(24, "Hidden width.")
    dropout: float = setting(0.2, "Dropout.")
    batch_norm: bool = setting(False, "Whether there is a BatchNorm.")
    penalty: float = setting(1e-3, "Weight of the penalty.")


class ToyConfig(Config):
    data: ToyData = ToyData()
    model: ToyModel = ToyModel()


class Points(Dataset):
    def __init__(self, size, seed):
        self.x = np.random.default_rng(seed).normal(size=(size, 4)).astype(np.float32)
        self.y = self.x @ np.array([1, -2, 0.5, 0], np.float32)

    def __len__(self):
        return len(self.y)

    def batch(self, indices, seeds):
        noise = 0 if seeds is None else (seeds % 1000).astype(np.float32)[:, None] / 1e4
        arrays = {"x": self.x[indices] + noise, "y": self.y[indices], "index": indices}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


class Net(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body = nn.Linear(4, model.width)
        self.norm = nn.BatchNorm1d(2) if model.batch_norm else nn.Identity()
        self.dropout = nn.Dropout(model.dropout)
        self.head = nn.Linear(model.width, 1)
        self.rare = nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.norm(self.body(x).unflatten(1, (2, -1))).flatten(1)
        out = self.head(self.dropout(hidden.tanh()))[:, 0]
        rare = x[:, 3] > 1.2
        return out + rare * self.rare(x)[:, 0] if rare.any() else out


class _HangInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(3600)


class Toy(Task):
    """A line through noise."""

    settings = ToyConfig
    defaults: ClassVar = {
        "train.batch_size": 8,
        "train.log_every": 1,
        "train.threads": 1,
        "optim.lr": 0.02,
    }
    updates = 0

    def prepare(self, root, progress):
        path = self.config.data.path
        sizes = dict(zip(("train", "val", "test"), self.config.data.sizes, strict=True))
        return Prepared(
            folder=cache.entry(root, "toy", sizes, lambda folder: (folder / "x").write_text("x")),
            fingerprint=cache.file_digest(path) if path else "toy",
            examples=sizes | ({"val": 0} if self.config.data.val == "none" else {}),
            metrics={"loss": "min", "fit": "max"},
            assets={"note.txt": b"toy"},
        )

    def open(self, folder, split):
        number = ("train", "val", "test").index(split)
        shift = int(os.environ.get("TOY_TEST_SEED", 0)) if split == "test" else 0
        return Points(self.config.data.sizes[number], number + shift)

    def build_model(self, assets):
        return Net(self.config.model)

    def loss(self, model, batch):
        time.sleep(float(os.environ.get("TOY_SLEEP", 0)))
        if seen := os.environ.get("TOY_SEEN"):
            with Path(seen).open("a") as file:
                file.write(f"{self.updates + 1} {' '.join(map(str, batch['index'].tolist()))}\n")
        if marks := os.environ.get("TOY_FREEZE"):
            with suppress(FileNotFoundError):
                Path(marks, f"{self.config.optim.lr}-{self.updates}").unlink()
                os.kill(os.getpid(), signal.SIGSTOP)
        weights = 1 + batch["index"] % 3
        total = ((model(batch["x"]) - batch["y"]).square() * weights).sum()
        return Loss(self._fault(total), weights.sum())

    def _fault(self, total):
        kind, rank, step = os.environ.get("TOY_FAULT", "none:0:0").split(":")
        if (int(rank), int(step)) != (
            dist.get_rank() if dist.is_initialized() else 0,
            self.updates + 1,
        ):
            return total
        if kind == "bug":
            raise KeyError("the toy's own bug")
        if kind == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if kind == "hang":
            time.sleep(3600)
        if kind in ("die", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if kind == "die" else signal.SIGSTOP)
        if kind == "await_stop":
            next(each for each in threading.enumerate() if each.name == "heartbeat").stop.wait()
        if kind == "chatter":
            print("the toy is chatty", flush=True)
        if kind == "hang_backward":
            return _HangInBackward.apply(total)
        return total * torch.nan if kind == "nan" else total

    def penalty(self, model):
        self.updates += 1  # it shapes the loss, so a resume that lost it would show
        return self.config.model.penalty * (1 + self.updates % 5) * model.head.weight.norm()

    def predict(self, model, batch):
        time.sleep(float(os.environ.get("TOY_EVAL_SLEEP", 0)))
        return {"index": batch["index"], "output": model(batch["x"])}

    def score(self, data, predictions):
        outputs = np.array(predictions["output"].to_pylist())
        loss = np.square(outputs - data.y[: len(outputs)]).mean()
        return {"loss": loss, "fit": -loss}

    def report(self, data, predictions):
        return {"predictions": predictions}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]
