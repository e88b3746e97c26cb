"""Kill a run at random moments, and check that it ends with the bits of an uninterrupted one.

Each kill is SIGKILL, of a worker, of the command, or of a worker while a checkpoint is written.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import RAYTRAIN, curve, raytrain, scratch_home

from raytrain.runs.checkpoints import STATE, WEIGHTS, checkpoints
from raytrain.storage.local import Folder
from raytrain.tracking.store import connect, full_uri

EVERY = 10
JOB = [
    *("submit", "task=vqa", "data.sample_videos=200", "train.batch_size=24", "train.log_every=1"),
    *(f"checkpoint.every={EVERY}", "train.eval_every=25", "train.restarts=99"),
]
KINDS = ("worker", "command", "mid-save")


class Victim:
    def __init__(self, folder: Path, arguments: list[str]) -> None:
        self.folder = folder
        self.start(arguments)

    def start(self, arguments: list[str]) -> None:
        self.command = subprocess.Popen([RAYTRAIN, *arguments], stdout=subprocess.DEVNULL)

    def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.command.poll() is not None:
                sys.exit(f"The run ended early, with status {self.command.returncode}.")
            time.sleep(0.002)

    def attempts(self) -> int:
        return len(list(self.folder.glob("attempts/[0-9]*")))

    def heartbeat(self, rank: int = 0) -> dict[str, Any]:
        file = self.folder / f"attempts/{self.attempts():04d}/rank-{rank}.json"
        return json.loads(file.read_text()) if file.exists() else {}

    def saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.partial-*"))

    def saved(self) -> int:
        return max(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    def kill(self, kind: str, rank: int) -> tuple[int, float, bool]:
        """Returns the steps lost, the seconds to the next step, and whether a save was cut."""
        attempt = self.attempts()
        pid = self.command.pid if kind == "command" else self.heartbeat(rank)["pid"]
        if kind == "mid-save":
            self.until(self.saving)
        os.kill(pid, signal.SIGKILL)
        killed = time.time()
        if kind == "command":
            self.command.wait()
            self.start(["resume", self.folder.name])
        self.until(lambda: self.attempts() > attempt)
        cut = self.saving()
        lost = curve(self.folder)[-1][0] - self.saved()  # recorded, and to be done again
        self.until(lambda: self.heartbeat().get("first_step_at"))
        return lost, self.heartbeat()["first_step_at"] - killed, cut


def last_files(run: Path) -> list[bytes]:
    last = checkpoints(Folder(run))[0]
    return [each.folder.read(name) for each in (last, *last.shards()) for name in (WEIGHTS, STATE)]


def options(parser: argparse.ArgumentParser) -> None:
    for name, default in (("--kills", 30), ("--workers", 3), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--strategy", choices=("ddp", "fsdp"), default="ddp")


def run(args: argparse.Namespace) -> bool:
    draw = random.Random(args.seed)
    steps = 25 * args.kills + 50
    job = [
        *JOB,
        f"train.steps={steps}",
        f"train.strategy={args.strategy}",
        "--workers",
        str(args.workers),
    ]
    with scratch_home() as home:
        unbroken = Path(raytrain(*job, "--name", "unbroken")["path"])
        victim = Victim(home / "runs/victim", [*job, "--name", "victim"])
        outcomes: dict[str, list[tuple[int, float, bool]]] = {kind: [] for kind in KINDS}
        kinds = [KINDS[number % len(KINDS)] for number in range(args.kills)]
        draw.shuffle(kinds)
        for kind in kinds:
            victim.until(lambda: victim.heartbeat().get("first_step_at") and curve(victim.folder))
            time.sleep(draw.uniform(0, 1.5))
            only_writer = kind == "mid-save" and args.strategy == "ddp"
            rank = 0 if only_writer else draw.randrange(args.workers)
            outcomes[kind].append(victim.kill(kind, rank))
            print(kind, *outcomes[kind][-1], file=sys.stderr)
        if victim.command.wait():
            sys.exit("The run failed.")

        run_id = raytrain("show", "victim")["mlflow_run_id"]
        points = connect(full_uri(None)).get_metric_history(run_id, "train/loss")
        checks = {
            "Same weights and optimizer state": last_files(unbroken) == last_files(victim.folder),
            "Same losses and scores": all(
                curve(unbroken, key) == curve(victim.folder, key)
                for key in ("train/loss", "val/loss", "test/loss")
            ),
            "One MLflow point a step": sorted((p.step, p.value) for p in points) == curve(unbroken),
        }
    print(
        "| Killed | Kills | Saves cut short | Steps lost (mean, most) "
        "| Seconds to the next step (median, most) |"
    )
    print("|---|---|---|---|---|")
    for kind, rows in outcomes.items():
        lost, seconds, cut = zip(*rows, strict=True)
        print(
            f"| {kind} | {len(rows)} | {sum(cut)} | {statistics.mean(lost):.1f}, {max(lost)} "
            f"| {statistics.median(seconds):.1f}, {max(seconds):.1f} |"
        )
    for name, passed in checks.items():
        print(f"{name}: {passed}")
    return all(checks.values())
