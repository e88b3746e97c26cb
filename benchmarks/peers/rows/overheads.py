"""What the framework itself costs: in a step, before the first one, and for its help."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import RAYTRAIN, environment, measure, output, submit

from peers.environments import python_of, script
from peers.record import Bench, Comparison, Side, median_side, points, times_of
from peers.rows.translation import MULTI30K

WORKERS = 2
LAP = 10
"""Steps between two points of a curve, which is raytrain's default."""


def torchrun(workers: int) -> list[str]:
    launcher = str(Path(sys.executable).with_name("torchrun"))
    return [launcher, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]


def step(bench: Bench, task: str, steps: int, ray: bool, repeats: int = 1) -> Comparison:
    """The sides take turns, since the machine's own speed drifts. Each has its median."""
    turns = [_step(bench, task, steps, ray) for _ in range(bench.size(repeats, 1))]
    peers = [each.peer for each in turns if each.peer]
    return Comparison(
        median_side(peers), median_side([each.raytrain for each in turns]), turns[0].quality
    )


def _step(bench: Bench, task: str, steps: int, ray: bool) -> Comparison:
    """The mean step after the first two laps, on two workers."""
    steps, first = bench.size(steps, 2 * LAP), bench.size(2 * LAP, LAP)
    job = ["task=vqa"]
    if task == "translation":
        job = [*MULTI30K.split(), f"data.path={bench.data / 'multi30k'}", "decode.max_ratio=0.1"]
    once = f"train.steps={steps} train.eval_every={steps} checkpoint.every={steps}"
    small = "train.batch_size=4" if bench.smoke else ""
    job += f"{once} {small} data.test=none --json".split()
    if ray:
        command = [RAYTRAIN, "submit", *job, "--workers", str(WORKERS)]
    else:
        command = [*torchrun(WORKERS), "--no-python", RAYTRAIN, "submit", *job]
    ours = measure(bench.work, "raytrain", *command)
    peer = measure(bench.work, "ddp", *torchrun(WORKERS), script("bare_ddp"), ours.result["path"])
    theirs, own = dict(enumerate(peer.result["times"], 1)), times_of(ours, "train/loss")
    seconds = [(times[steps] - times[first]) / (steps - first) for times in (theirs, own)]
    return Comparison(
        Side(seconds[0], peer.megabytes, f"{statistics.mean(peer.result['losses'][-LAP:]):.2f}"),
        Side(seconds[1], ours.megabytes, f"{points(ours, 'train/loss')[steps]:.2f}"),
        f"training loss at step {steps}",
    )


def tiny_step(bench: Bench) -> Comparison:
    """The model has 162 weights, so a step is almost all overhead. Neither side validates."""
    steps, task = bench.size(3000, 40), bench.work / "circle"
    output("new", task)
    once = f"train.steps={steps} train.eval_every={steps} checkpoint.every={steps}"
    command, theirs, own = (python_of("lightning"), script("lightning_run"), steps), [], []
    for _ in range(bench.size(3, 1)):
        peer = measure(bench.work, "lightning", *command, OMP_NUM_THREADS="1")
        ours = submit(bench.work, f"{once} --workers {WORKERS}", f"task={task}.py")
        for sides, run, times, accuracy in (
            (theirs, peer, dict(enumerate(peer.result["times"], 1)), peer.result["accuracy"]),
            (own, ours, times_of(ours, "train/loss"), ours.result["metrics"]["test/accuracy"]),
        ):
            seconds = (times[steps] - times[2 * LAP]) / (steps - 2 * LAP)
            sides.append(Side(seconds, run.megabytes, f"{accuracy:.2f}"))
    return Comparison(median_side(theirs), median_side(own), "held-out accuracy")


def start(bench: Bench, workers: int, repeats: int) -> Comparison:
    """raytrain starts its default VQA job, and the peer a model of nine weights."""
    job = "task=vqa train.steps=1 data.test=none"
    submit(bench.work, f"{job} --dry-run")  # fills the cache
    if workers == 1:
        command = [*torchrun(1), script("first_step")]
    else:
        command = [sys.executable, script("first_step"), workers]
    theirs, own = [], []
    for _ in range(bench.size(repeats, 1)):
        peer = measure(bench.work, "launcher", *command)
        theirs.append(Side(peer.result["time"] - peer.started, peer.megabytes))
        ours = submit(bench.work, f"{job} --workers {workers}")
        own.append(Side(times_of(ours, "train/loss")[1] - ours.started, ours.megabytes))
    return Comparison(median_side(theirs), median_side(own))


def help_text(bench: Bench) -> Comparison:
    megabytes, seconds = measure(bench.work, "help", RAYTRAIN, "--help").megabytes, []
    for _ in range(bench.size(11, 1)):
        began = time.perf_counter()
        subprocess.run([RAYTRAIN, "--help"], env=environment(), check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    return Comparison(None, Side(statistics.median(seconds), megabytes))
