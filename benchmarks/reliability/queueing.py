"""Five detached runs on two cores, one with two workers, beside a run in the foreground.

Each worker has one thread. The foreground run is stopped once the run of two workers waits for it
alone. It fails if a detached run does not finish, if more workers train at once than there are
cores, if `runs` takes over three seconds, or if a process outlives the idle time.
"""

import argparse
import atexit
import json
import os
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import RAYTRAIN, scratch_home, timed

from raytrain.launch.queue.control import IDLE_S

JOB = ("submit", "task=recommendation", "train.threads=1")
WORKERS = (1, 1, 2, 1, 1)
CORES = 2
IN_THE_WAY = "Waiting for 2 cores: 1 of 2 in use by foreground."
ANSWER_S = 3.0
SHUTDOWN_S = 5.0
"""For the daemon to notice that the last run has gone, and to end Ray."""


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=300, help="of a detached run")


def processes_of(home: Path) -> list[psutil.Process]:
    """Ray renames its processes, which hides their environment. Their folder still tells."""
    scratch = [json.loads(each.read_bytes())["scratch"] for each in home.glob("cluster/*.json")]
    found = []
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            own = each.environ().get("RAYTRAIN_HOME") == str(home) or each.cwd() in scratch
            if own and each.pid != os.getpid():
                found.append(each)
    return found


def spans(home: Path) -> dict[str, tuple[float, float, int]]:
    """Return each run's time with its folder until its recorded end, and its workers."""
    found = {}
    for folder in (home / "runs").iterdir():
        state = json.loads((folder / "attempts/0001/status.json").read_bytes())
        created = json.loads((folder / "run.json").read_bytes())["created"]
        found[folder.name] = created, state["heartbeat"], state["workers"]
    return found


def run(args: argparse.Namespace) -> bool:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with scratch_home() as home:
        since = time.monotonic()
        line = [RAYTRAIN, *JOB, "train.steps=10000000", "train.patience=0"]
        foreground = subprocess.Popen([*line, "--name", "foreground"], stdout=subprocess.DEVNULL)
        atexit.register(foreground.terminate)
        while not (home / "runs/foreground").exists() and foreground.poll() is None:
            time.sleep(0.1)
        detached = (*JOB, f"train.steps={args.steps}", "--detach")
        returns = [
            timed(*detached, "--workers", workers, "--name", f"queued-{number}")[1]
            for number, workers in enumerate(WORKERS, 1)
        ]
        answers, known, megabytes = [], set[psutil.Process](), 0.0
        while True:
            listed, seconds = timed("runs")
            answers.append(seconds)
            with suppress(FileNotFoundError):
                known |= set(processes_of(home))
            if not {each["status"] for each in listed} & {"queued", "running"}:
                break
            if any(each["reason"] == IN_THE_WAY for each in listed):
                foreground.terminate()
            time.sleep(1.0)
        foreground.wait()
        total = time.monotonic() - since
        commands = [each for each in processes_of(home) if "raytrain.cli.queue_job" in words(each)]
        while any(map(alive, commands)):
            time.sleep(0.1)
        idle_since = time.monotonic()
        for each in (left := processes_of(home)):
            with suppress(psutil.Error):
                megabytes += each.memory_full_info().pss / 2**20
        known |= set(left)
        while any(map(alive, known)) and time.monotonic() - idle_since < 4 * IDLE_S:
            time.sleep(0.1)
        gone_s, ran = time.monotonic() - idle_since, spans(home)
        outlived = {*filter(alive, known), *processes_of(home)}

    finished = [each["run"] for each in listed if each["status"] == "finished"]
    most = max(sum(n for a, b, n in ran.values() if a <= start < b) for start, _, _ in ran.values())
    order = sorted(ran, key=lambda name: ran[name][0])
    beside = [name for name in order[1:] if ran[name][0] < ran["foreground"][1]]
    print(f"finished: {len(finished)} of {len(WORKERS)} in {total:.0f} s")
    print(f"order: {', '.join(order)}; beside the foreground run: {', '.join(beside) or 'none'}")
    print(f"most workers at once: {most}, on {CORES} cores")
    print(f"--detach returns after {statistics.median(returns):.1f} s, at most {max(returns):.1f}")
    print(
        f"runs answers in {statistics.median(answers):.2f} s, at most {max(answers):.2f}, "
        f"of {len(answers)} calls"
    )
    print(f"the idle queue: {len(left)} processes, {megabytes:.0f} MB")
    print(f"{gone_s:.1f} s after the last run, {len(outlived)} processes are left")
    return (
        len(finished) == len(WORKERS)
        and bool(beside)
        and most <= CORES
        and max(answers) <= ANSWER_S
        and not outlived
        and gone_s <= IDLE_S + SHUTDOWN_S
    )


def words(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
