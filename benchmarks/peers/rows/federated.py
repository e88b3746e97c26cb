"""A FedAvg round beside Flower, on Fashion-MNIST."""

import sys

from common import FEDAVG, measure, submit

from peers.environments import python_of, script
from peers.record import Bench, Comparison, Side, median_lap, points, times_of

LAP = 10
"""Rounds that are timed together. Flower polls, so its single rounds take whole ticks."""


def fedavg(bench: Bench) -> Comparison:
    rounds = bench.size(60, 2 * LAP)
    settings = f"task=federated federated.loss=cross_entropy {FEDAVG} train.log_every={LAP}"
    length = f"train.steps={rounds * bench.size(10, 1)} train.eval_every={rounds}"
    ours = submit(bench.work, f"{settings} {length}", f"data.path={bench.fashion_mnist}")
    data = measure(bench.work, "data", sys.executable, script("flower_data"), ours.result["path"])
    command = python_of("flower"), script("flower_run"), data.folder, rounds
    peer = measure(bench.work, "flower", *command)
    theirs, own = peer.result["times"][LAP::LAP], list(times_of(ours, "train/loss").values())
    return Comparison(
        Side(median_lap(theirs) / LAP, peer.megabytes, f"{peer.result['accuracy']:.3f}"),
        Side(median_lap(own) / LAP, ours.megabytes, f"{points(ours, 'val/accuracy')[rounds]:.3f}"),
        f"validation accuracy after {rounds} rounds",
    )
