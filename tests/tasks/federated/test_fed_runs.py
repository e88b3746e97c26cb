"""Every algorithm on several workers and through a crash, and whole runs as a user makes them."""

import io
import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fed_kit import Training, group
from harness import (
    FORKS,
    checkpoint,
    curve,
    folder,
    needs,
    predictions,
    raytrain,
    reach,
    saved_steps,
    start,
    weights,
)
from PIL import Image
from safetensors.torch import load_file, save_file

from raytrain.tasks.federated.training.algorithms import ALGORITHMS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SUBMIT = "submit task=federated train.threads=1"
SMALL = (
    "data.sample_examples=100 model.width=8 federated.clients=7 federated.alpha=3 "
    "federated.sampled=4 federated.local_steps=2 train.batch_size=3"
)
JOBS = [
    *(f"federated.algorithm={name} train.precision=fp64" for name in ALGORITHMS),
    # With two sampled, a worker is idle. With dropout, clients take turns.
    *(
        f"federated.algorithm={name} federated.sampled=2 model.dropout=0.2"
        for name in ("episode", "episode_mem", "naive_parallel_clip", "fedyogi")
    ),
    "train.precision=fp64 federated.memory_mb=0 train.micro_batches=4 federated.weighting=examples",
    "train.precision=fp64 federated.algorithm=fedadam model.name=resnet32 federated.local_steps=1 "
    "federated.sampled=2",
]
ROUNDS = 3


def _work(rank, environment, place):
    os.environ.update(environment)
    dist.init_process_group("gloo", f"file://{place}/store", rank=rank, world_size=3)
    for number, job in enumerate(JOBS):
        training = Training(f"{SMALL} {job}", group(rank, 3))
        flags = training.round.group.deferred_all_gather([rank, 7])
        training.run(ROUNDS)
        assert flags() == [[0, 7], [1, 7], [2, 7]]
        save_file(_results(training), f"{place}/{number}-{rank}")
    dist.destroy_process_group()


def _results(training):
    figures = [(each.loss_total, *each.means["clipped"]) for each in training.outcomes]
    found = {"figures": torch.tensor(figures, dtype=torch.float64), **training.model.state_dict()}
    kept = training.round.state_dict()
    return found | {key: torch.asarray(value, copy=True) for key, value in kept.items()}


def test_every_algorithm_gives_the_same_model_on_one_and_three_workers():
    arguments = dict(os.environ), Path.cwd()
    workers = [FORKS.Process(target=_work, args=(rank, *arguments)) for rank in range(3)]
    for worker in workers:
        worker.start()
    alone = [_results(Training(f"{SMALL} {job}").run(ROUNDS)) for job in JOBS]
    for worker in workers:
        worker.join(600)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    for number, job in enumerate(JOBS):
        first, *others = (load_file(f"{number}-{rank}") for rank in range(3))
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        tolerance = 1e-9 if "fp64" in job else 1e-6
        torch.testing.assert_close(first, alone[number], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_kill_and_a_resume_change_no_bit(name):
    job = f"{SMALL} federated.algorithm={name} model.dropout=0.2"
    # These two move their control variates between memory and disk as they resume.
    before, after = {"episode_mem": (0, 100), "scaffold": (100, 0)}.get(name, (100, 100))
    pace = "train.steps=1e6 train.log_every=1 checkpoint.every=4 checkpoint.keep=1"
    command = start(f"{SUBMIT} {job} {pace} federated.memory_mb={before} --name run")
    reach(command, "run", 10)
    os.kill(command.pid, signal.SIGKILL)
    command.wait().expect(-signal.SIGKILL)
    assert saved_steps("run")[-1] > 0
    assert bool(list(checkpoint("run").glob("*.npy"))) == (before == 0)

    steps = max(curve("run")) + 3
    raytrain(f"resume run train.steps={steps} federated.memory_mb={after}")
    unbroken = Training(job).run(steps)
    torch.testing.assert_close(weights("run"), unbroken.model.state_dict(), rtol=0, atol=0)
    losses = [each.loss_total / each.loss_items for each in unbroken.outcomes]
    assert list(curve("run").values()) == losses


@pytest.mark.slow
def test_the_default_run_learns_reports_and_predicts():
    summary = raytrain(f"{SUBMIT} train.steps=40 --name run --json").json
    assert summary["metrics"]["test/accuracy"] > 0.9
    assert 0.8 < summary["metrics"]["test/client_accuracy/min"] <= 1
    for key in ("accuracy", "global_loss", "global_accuracy", "clipped", "bytes_sent"):
        assert list(curve("run", f"train/{key}")) == [10, 20, 30, 40]
    right = [row["label"] == row["prediction"] for row in predictions("run")]
    assert sum(right) / len(right) == summary["metrics"]["test/accuracy"]
    picture = Image.open(io.BytesIO((folder("run") / "reports/clients.png").read_bytes()))
    bars = {picture.getpixel((170 + 125 * client, 230)) for client in range(8)}
    assert len(bars) == 8, "each client has another commonest label"

    one = Image.new("L", (12, 12), 40)
    for top in (2, 6):
        one.paste(200, (8, top, 9, top + 3))
    one.save("one.png")
    assert json.loads(raytrain("predict run one.png").out)["label"] == "1"


def test_fedavg_reaches_its_mark_on_fashion_mnist():
    needs(FASHION_MNIST.exists(), "Debian's dataset-fashion-mnist")
    summary = raytrain(
        f"{SUBMIT} data.path={FASHION_MNIST} model.name=logreg federated.algorithm=fedavg "
        "federated.loss=cross_entropy federated.clients=100 federated.sampled=20 "
        "federated.local_steps=8 federated.heterogeneity=0.7 train.batch_size=32 optim.lr=0.05 "
        "optim.weight_decay=0 train.steps=200 --json"
    ).json
    assert summary["examples"]["test"] == 10_000
    assert summary["metrics"]["test/accuracy"] >= 0.825
