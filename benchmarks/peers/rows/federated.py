"""A FedAvg round beside pfl and Flower, on Fashion-MNIST."""

import sys

from common import FEDAVG, measure, submit

from peers.environments import python_of, script
from peers.record import Bench, Comparison, Side, median_lap, points, times_of

LAP = 10
"""Rounds that are timed together. Flower polls, so its single rounds take whole ticks."""


def _peer(bench: Bench, name: str, *given: object) -> Side:
    peer = measure(bench.work, name, python_of(name), script(f"{name}_run"), *given)
    seconds = median_lap(peer.result["times"][LAP::LAP]) / LAP
    return Side(seconds, peer.megabytes, f"{peer.result['accuracy']:.3f}")


def fedavg(bench: Bench, peer: str) -> Comparison:
    """pfl has the better of one thread and all."""
    rounds = bench.size(60, 2 * LAP)
    settings = f"task=federated federated.loss=cross_entropy {FEDAVG} train.log_every={LAP}"
    length = f"train.steps={rounds * bench.size(10, 1)} train.eval_every={rounds}"
    ours = submit(bench.work, f"{settings} {length}", f"data.path={bench.fashion_mnist}")
    data = measure(bench.work, "data", sys.executable, script("flower_data"), ours.result["path"])
    threads = [[1], [bench.cores]] if peer == "pfl" else [[]]
    theirs = [_peer(bench, peer, data.folder, rounds, *more) for more in threads]
    own = list(times_of(ours, "train/loss").values())
    return Comparison(
        min(theirs, key=lambda side: side.figure),
        Side(median_lap(own) / LAP, ours.megabytes, f"{points(ours, 'val/accuracy')[rounds]:.3f}"),
        f"validation accuracy after {rounds} rounds",
    )
