"""All twelve algorithms on Fashion-MNIST, with skewed clients of which a tenth take part.

Each algorithm's rates climb a grid on validation accuracy, with seed 0 and without the test split,
until no neighbour is better. Then three new seeds are tested. Runs in --results are not repeated.
"""

import argparse
import json
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

from common import add_fashion_mnist, curve, scratch_home

import raytrain
from raytrain.driver import supervisor
from raytrain.tasks.federated.training.algorithms import ALGORITHMS
from raytrain.tasks.federated.training.server import RATES

JOB = {
    "model.name": "mlp",
    "model.width": 32,
    "federated.loss": "cross_entropy",
    "federated.clients": 100,
    "federated.sampled": 10,
    "federated.local_steps": 8,
    "federated.heterogeneity": 0.95,
    "train.batch_size": 16,
    "train.steps": 200,
    "train.eval_every": 20,
    "train.eval_batch_size": 1000,
    "optim.schedule": "milestones",
    "optim.milestones": "100,150",
}
SEEDS = (1, 2, 3)
Point = tuple[int, ...]


def rates(algorithm: str, point: Point) -> dict[str, float]:
    """The clients' rate moves by factors of 2, and the threshold or the server's rate by 3."""
    rules, lr = ALGORITHMS[algorithm], 0.05 * 2.0 ** point[0]
    if rules.clips:
        return {"optim.lr": lr, "federated.clip": float(f"{lr * 3.0 ** point[1]:.3g}")}
    if rules.server:
        server_lr = RATES[rules.server] * 3.0 ** point[1]
        return {"optim.lr": lr, "federated.server_lr": float(f"{server_lr:.3g}")}
    return {"optim.lr": lr}


class NoWriter:
    """Takes the place of the MLflow writer."""

    busy = False

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    warning = finish = close = __init__


@contextmanager
def trained(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a run's summary, and then remove the run. In this process, torch is imported once."""
    with mock.patch.object(supervisor, "Writer", NoWriter):
        try:
            ended = raytrain.submit("federated", {"train.threads": 1, **settings}, quiet=True)
        except raytrain.RunFailedError as error:
            ended = error.run
    summary = ended.summary()
    try:
        yield summary
    finally:
        shutil.rmtree(summary["path"])


class Runs:
    def __init__(self, data: Path, file: Path | None) -> None:
        self.data, self.file = data, file
        self.known = json.loads(file.read_text()) if file and file.exists() else {}

    def __call__(self, algorithm: str, point: Point, **more: Any) -> dict[str, Any]:
        own = {"federated.algorithm": algorithm, **rates(algorithm, point), **more}
        if (key := json.dumps(JOB | own)) not in self.known:
            with trained(JOB | own | {"data.path": self.data}) as run:
                keys = ("val/accuracy", "train/clipped", "train/bytes_sent")
                curves = {name: curve(Path(run["path"]), name) for name in keys}
            if run["status"] != "finished" and "not finite" not in run["reason"]:
                sys.exit(run["reason"])
            self.known[key] = {"status": run["status"], "metrics": run["metrics"], **curves}
            print(own, run["status"], run["metrics"].get("val/accuracy"), file=sys.stderr)
            if self.file:
                self.file.write_text(json.dumps(self.known))
        return self.known[key]


def climb(runs: Runs, algorithm: str) -> tuple[Point, int]:
    """Return a point that no neighbour beats, even diagonally, and how many were tried."""
    tried: dict[Point, float] = {}
    best: Point = (0,) * len(rates(algorithm, (0, 0)))
    while True:
        for point in product(*((at, at - 1, at + 1) for at in best)):
            run = runs(algorithm, point, **{"data.test": "none"})
            [tried[point]] = scores([run], "val/accuracy")
        if (top := max(tried, key=tried.__getitem__)) == best:
            return best, len(tried)
        best = top


def scores(runs: list[dict[str, Any]], key: str) -> list[float]:
    """A run that diverged has no score, and counts as 0."""
    return [run["metrics"][key] if run["status"] == "finished" else 0.0 for run in runs]


def plot(results: dict[str, list[dict[str, Any]]], file: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure((11, 4.6), layout="constrained")
    rounds, finals = figure.subplots(1, 2, width_ratios=(3, 2))
    colours = [*colormaps["tab10"].colors, "#17506b", "#e0b000"]
    colours.insert(list(results).index("episode_mem"), "black")
    for row, ((name, runs), colour) in enumerate(zip(results.items(), colours, strict=False)):
        points = list(zip(*(run["val/accuracy"] for run in runs), strict=False))
        means = [statistics.mean(value for _, value in each) for each in points]
        width = 2.5 if name == "episode_mem" else 1.2
        rounds.plot([each[0][0] for each in points], means, color=colour, linewidth=width)
        finals.plot(scores(runs, "test/accuracy"), [row] * len(runs), "o", color=colour)
    rounds.set(xlabel="Round", ylabel="Accuracy", title="Validation, mean of three seeds")
    finals.set(xlabel="Accuracy", title="Test, each seed")
    names = [name.replace("episode_mem", "episode_mem (EPISODE++)") for name in results]
    finals.set_yticks(range(len(names)), names)
    finals.invert_yaxis()
    for axes in (rounds, finals):
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=100)


def options(parser: argparse.ArgumentParser) -> None:
    add_fashion_mnist(parser)
    parser.add_argument("--results", type=Path, metavar="FILE", help="keeps each run's result")
    parser.add_argument("--plot", type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> None:
    runs = Runs(args.fashion_mnist, args.results)
    with scratch_home():
        chosen = {
            name: climb(runs, name) for name, rules in ALGORITHMS.items() if not rules.baseline
        }
        results = {name: [runs(name, chosen[name][0], seed=s) for s in SEEDS] for name in chosen}
    order = sorted(results, key=lambda name: -sum(scores(results[name], "test/accuracy")))
    print("| Algorithm | Rates | Tried | Test accuracy | Worst client | Clipped | MB sent |")
    print("|---|---|---|---|---|---|---|")
    for name in order:
        own, (point, tried) = results[name], chosen[name]
        accuracy = scores(own, "test/accuracy")
        clipped = statistics.mean(share for run in own for _, share in run["train/clipped"])
        print(
            f"| `{name}` | {', '.join(f'{rate:g}' for rate in rates(name, point).values())} "
            f"| {tried} | {statistics.mean(accuracy):.3f} ± {statistics.stdev(accuracy):.3f} "
            f"| {statistics.mean(scores(own, 'test/client_accuracy/min')):.3f} "
            f"| {clipped:.0%} | {own[0]['train/bytes_sent'][-1][1] / 1e6:,.0f} |"
        )
    if args.plot:
        plot({name: results[name] for name in order}, args.plot)
