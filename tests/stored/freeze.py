"""Store a home and an export with the installed release, for all later releases to open.

    python tests/stored/freeze.py NEW_FOLDER tests/stored/format-N-home.tar.xz

Run it once for each format that is released. The archive also has `expected.json`: what that
release reported of each run, and the losses with which it resumed.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml

COMMON = "train.steps=6 train.log_every=1 train.eval_every=3 train.threads=1 checkpoint.keep=1"
RUNS = {
    "vqa": "task=vqa",
    "translation": "task=translation",
    "recommendation": "task=recommendation",
    "federated": "task=federated",
    "own-update": "task=own_update.py",
    "mine": "task=mine.py checkpoint.average=2",
}
TASKS = Path(__file__).parents[2] / "tasks"


def raytrain(line, home="home"):
    command = [sys.executable, "-m", "raytrain", *shlex.split(line)]
    environment = {**os.environ, "RAYTRAIN_HOME": home}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def small(name):
    """The settings with which the promises are tested."""
    file = TASKS / name / "selftest.yaml"
    return yaml.safe_load(file.read_text())["settings"] if file.exists() else ""


def main(folder, archive):
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("own_update.py"), folder)
    os.chdir(folder)
    raytrain("new mine")
    summaries = {
        name: json.loads(raytrain(f"submit {small(name)} {line} {COMMON} --name {name} --json"))
        for name, line in RUNS.items()
    }
    line = f"tune task=mine.py {COMMON} --trials 2 --name search --json"
    summaries["search"] = json.loads(raytrain(line))
    raytrain("export mine -o export --register mine")
    answer = json.loads(raytrain("predict export --x 0.3 --y -0.5"))
    shutil.rmtree("home/cache")
    shutil.copytree("home/runs", "later/runs")
    losses = {}
    for name in RUNS:
        raytrain(f"resume {name} train.steps=9", home="later")
        lines = Path(f"later/runs/{name}/metrics.jsonl").read_text().splitlines()
        losses[name] = [each["train/loss"] for each in map(json.loads, lines) if "train/lr" in each]
    expected = {"summaries": summaries, "losses": losses, "answer": answer}
    Path("expected.json").write_text(json.dumps(expected, indent=1))

    def wanted(entry):
        return None if {"logs", "locks", "__pycache__"} & set(Path(entry.name).parts) else entry

    with tarfile.open(archive, "w:xz") as packed:
        for name in ("home", "export", "expected.json"):
            packed.add(name, filter=wanted)


if __name__ == "__main__":
    main(*(Path(each).absolute() for each in sys.argv[1:]))
