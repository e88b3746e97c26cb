"""The FedAvg job of flower_run.py in Apple's pfl, on the clients that flower_data.py wrote.

    python pfl_run.py FOLDER ROUNDS THREADS

The clients' data is in memory, and no round evaluates.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

CLIENTS, SAMPLED, STEPS, BATCH, RATE = 100, 20, 8, 32, 0.05


class Logistic(torch.nn.Linear):
    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self(x), y)

    def metrics(self, x, y):
        return {}


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.times = [time.time()]

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.times.append(time.time())
        return False, Metrics()


def examples(folder, split):
    inputs, labels = (np.load(folder / f"{split}.{name}.npy") for name in ("inputs", "labels"))
    mean, spread = np.load(folder / "scale.npy").tolist()
    return (torch.tensor(inputs).float() - mean) / spread, torch.tensor(labels)


def cohorts(draws):
    """pfl's own samplers draw with replacement, or in a fixed cycle."""
    while True:
        yield from draws.permutation(CLIENTS)[:SAMPLED].tolist()


def main(folder, rounds, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    (x, y), owners = examples(folder, "train"), np.load(folder / "owners.npy")
    shards, draws = [np.flatnonzero(owners == n) for n in range(CLIENTS)], np.random.default_rng(0)

    def client(number):
        rows = torch.from_numpy(draws.permutation(shards[number])[: STEPS * BATCH])
        return Dataset((x.index_select(0, rows), y[rows]), user_id=str(number))

    net, clock = Logistic(784, 10), Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, 10**9, train_cohort_size=SAMPLED, val_cohort_size=0),
        SimulatedBackend(FederatedDataset(client, cohorts(draws).__next__), None),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        [clock],
        send_metrics_to_platform=False,
    )
    x, y = examples(folder, "val")
    accuracy = (net(x).argmax(1) == y).double().mean().item()
    Path("result.json").write_text(json.dumps({"times": clock.times, "accuracy": accuracy}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
