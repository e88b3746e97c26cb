"""What a bad MLflow server, MLflow's record and a large checkpoint cost a run."""

import argparse
import socket
import statistics
import time
from itertools import pairwise
from pathlib import Path

from common import add_parts, cpu_seconds, curve, raytrain, scratch_home, timed

from raytrain.tracking.store import connect

JOB = ["submit", "task=vqa", "data.sample_videos=200", "train.steps=100", "train.threads=1"]
LARGE = [
    *("submit", "task=vqa", "data.sample_videos=40", "train.batch_size=4", "train.steps=30"),
    *("model.width=768", "model.feedforward=3072", "model.layers=6", "data.val=none"),
    *("train.log_every=1", "checkpoint.every=10", "train.threads=1", "optim.lr=1e-5"),
]


def servers() -> None:
    raytrain(*JOB, "train.steps=1")  # makes the cache and the store
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        for label, server in (("SQLite", None), ("no server", closed), ("silent server", silent)):
            uri = f"http://127.0.0.1:{server.getsockname()[1]}" if server else ""
            summary, seconds = timed(*JOB, MLFLOW_TRACKING_URI=uri)
            print(f"{label}: training {summary['seconds']['train']:.1f} s, command {seconds:.1f} s")


def records() -> None:
    """In CPU time, since both are far below the noise of a whole run."""
    import torch

    from raytrain.engine.monitor.system import SystemSampler
    from raytrain.runs.attempt import Heartbeat

    (sampler := SystemSampler(Heartbeat(0, 0), torch.device("cpu"), Path.cwd())).start()
    since = time.process_time()
    time.sleep(20)
    print(f"A worker's system metrics: {(time.process_time() - since) / 20:.3%} of a core.")
    sampler.close()

    run = Path(raytrain(*JOB, "train.steps=1")["path"])
    for label in ("a logged model", "plain files"):
        before = cpu_seconds()
        raytrain("sync", run.name, MLFLOW_TRACKING_URI=new_store(run, label))
        print(f"sync with {label}: {cpu_seconds() - before:.1f} s of CPU")
        (run / "attempts/0001/model.json").unlink(missing_ok=True)


def new_store(run: Path, name: str) -> str:
    """A store that has its tables, and none of the run."""
    (file := run.parents[1] / name.replace(" ", "-") / "mlflow.db").parent.mkdir()
    connect(uri := f"sqlite:///{file}")
    return uri


def saving() -> None:
    run = Path(raytrain(*LARGE)["path"])
    size = sum(file.stat().st_size for file in run.glob("checkpoints/step-00000020/*"))
    ends = dict(curve(run, "time"))
    gaps = {step: ends[step] - ends[before] for before, step in pairwise(sorted(ends)[:-1])}
    written = (run / "checkpoints/step-00000020/manifest.json").stat().st_mtime - ends[20]
    print(
        f"A checkpoint of {size / 1e6:.0f} MB is written in {written:.1f} s. The step that "
        f"starts it takes {gaps[21]:.2f} s, and "
        f"the median step {statistics.median(gaps.values()):.2f} s."
    )


PARTS = {each.__name__: each for each in (servers, records, saving)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(args: argparse.Namespace) -> None:
    with scratch_home():
        for name in args.parts or PARTS:
            PARTS[name]()
