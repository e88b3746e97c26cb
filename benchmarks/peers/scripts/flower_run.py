"""Simulate FedAvg with Flower, and time the rounds: `python flower_run.py DATA ROUNDS`.

It runs in Flower's environment, on what flower_data.py wrote. Clients read mapped arrays and use no
DataLoader, so that the time is Flower's own.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn import Linear, functional

DATA, ROUNDS = Path(sys.argv[1]), int(sys.argv[2])
CLIENTS, SAMPLED, STEPS, BATCH, RATE = 100, 20, 8, 32, 0.05
client, server = ClientApp(), ServerApp()


def examples(split: str, rows: np.ndarray | slice) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, labels = (
        torch.tensor(np.load(DATA / f"{split}.{name}.npy", mmap_mode="r")[rows])
        for name in ("inputs", "labels")
    )
    mean, spread = np.load(DATA / "scale.npy").tolist()
    return (inputs.float() - mean) / spread, labels


def model_of(arrays: ArrayRecord) -> Linear:
    model = Linear(784, 10)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    own = np.flatnonzero(np.load(DATA / "owners.npy") == int(context.node_config["partition-id"]))
    inputs, labels = examples("train", np.random.permutation(own)[: STEPS * BATCH])
    model = model_of(message.content["arrays"])
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch, truth in zip(inputs.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        functional.cross_entropy(model(batch), truth).backward()
        optimizer.step()
    counted = MetricRecord({"num-examples": len(labels)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": counted})
    return Message(reply, reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    times: list[float] = []
    strategy = FedAvg(SAMPLED / CLIENTS, 0, SAMPLED, min_available_nodes=CLIENTS)
    first = ArrayRecord(Linear(784, 10).state_dict())
    result = strategy.start(grid, first, ROUNDS, evaluate_fn=lambda *_: times.append(time.time()))
    inputs, labels = examples("val", slice(None))
    accuracy = (model_of(result.arrays)(inputs).argmax(1) == labels).double().mean().item()
    Path("result.json").write_text(json.dumps({"times": times, "accuracy": accuracy}))


if __name__ == "__main__":
    one_core_each = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, CLIENTS, backend_config=one_core_each)
