"""The processor time of a step with dropout seeded by example, and by micro-batch, in turns."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from common import add_parts, scratch_home

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.engine.step import GradientStep
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides
from raytrain.system import memory
from raytrain.task import AnyTask, Prepared

RECOMMENDERS = ("neumf", "multivae", "gru4rec", "narm", "stamp", "sasrec")
MODELS = {
    "vqa": "task=vqa data.sample_videos=100",
    "transformer": "task=translation model.layers=4 model.width=128 model.feedforward=256",
    "hybrid": "task=translation model.name=hybrid train.batch_tokens=512",
    **{name: f"task=recommendation model.name={name}" for name in RECOMMENDERS},
    "mlp": "task=federated model.name=mlp",
    "cnn": "task=federated model.name=cnn federated.sampled=2",
}
WARM_UP = 2


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, MODELS, "model")
    parser.add_argument("--seconds", type=float, default=6, help="of processor time, for a model")


def _timer(task: AnyTask, prepared: Prepared, scheme: str) -> Callable[[int], float]:
    task = registry.amend(task, {**prepared.settings, "train.dropout_seed": scheme})
    data, model = task.open(prepared.folder, "train"), new_model(task, prepared.assets)
    group = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
    update: Any = task.update(model, group) or GradientStep(task, model, group)
    plan = Plan(task.config, len(data), data.lengths())

    def seconds(step: int) -> float:
        start = time.process_time()
        update.apply(step, update.load(data, plan, step), 0.1, ())
        return time.process_time() - start

    return seconds


def run(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    memory.tune_for_training()
    print("| Model | Steps | `micro_batch` | `example` | Ratio |\n|---|---|---|---|---|")
    with scratch_home():
        for name in args.parts or MODELS:
            task = registry.configure(parse_overrides([*MODELS[name].split(), "model.dropout=0.1"]))
            prepared = prepare(task, lambda *progress: None)
            timers = [_timer(task, prepared, scheme) for scheme in ("micro_batch", "example")]
            pairs: list[list[float]] = []
            while len(pairs) < WARM_UP + 10 or sum(map(sum, pairs)) < args.seconds:
                way = (-1) ** (step := len(pairs) + 1)  # each goes first in every other step
                pairs.append([each(step) for each in timers[::way]][::way])
            del pairs[:WARM_UP]
            old, new = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
            ratio = statistics.median(new / old for old, new in pairs)
            print(f"| {name} | {len(pairs)} | {old:.3g} ms | {new:.3g} ms | {ratio:.2f} |")
