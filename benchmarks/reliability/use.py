"""From training to a served model, by the installed command.

Each task is trained briefly on its sample, and `mine` is what `raytrain new` writes. Eleven inputs
are answered on one worker and on two. Then the model is exported, the runs and the cache are
deleted, and `mlflow models serve` must give the same answers, in an environment that has only the
export's requirements and no raytrain.
"""

import argparse
import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import requests
from common import add_parts, output, raytrain, scratch_home
from packaging.requirements import Requirement
from PIL import Image

from raytrain.tasks.translation.sample import pairs

JOBS = {
    "vqa": "task=vqa data.sample_videos=32 train.steps=8",
    "translation": "task=translation data.sample_pairs=1000 data.held_out=20 train.steps=60",
    "recommendation": "task=recommendation model.name=sasrec data.sample_users=100 train.steps=10",
    "federated": "task=federated train.steps=8",
    "mine": "task=mine.py --workers 2",
}
Records = list[dict[str, Any]]


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def inputs(task: str, run: Path) -> tuple[str, Records]:
    """Write eleven inputs. Returns their place, and the same as requests."""
    if task == "federated":
        Path("images").mkdir()
        for number in range(11):
            Image.linear_gradient("L").rotate(33 * number).save(f"images/{number:02}.png")
        return "images", [{"image": _encoded(file)} for file in sorted(Path("images").iterdir())]
    if task == "vqa":
        clips = sorted((run.parents[1] / "cache").rglob("*.gif"))[:11]
        rows = [{"video": str(clip), "question": "What colour is the shape?"} for clip in clips]
    elif task == "translation":
        rows = [{"text": source} for source, _ in pairs(11, 1)]
    elif task == "recommendation":
        users, items = (
            json.loads((run / f"assets/{n}.json").read_text()) for n in ("users", "items")
        )
        rows = [{"history": items[n : n + 3]} if n % 2 else {"user": users[n]} for n in range(11)]
    else:
        rows = [{"x": number / 5, "y": 0.25} for number in range(11)]
    Path("inputs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    media = [{"video": _encoded(Path(row["video"]))} if "video" in row else {} for row in rows]
    return "inputs.jsonl", [row | own for row, own in zip(rows, media, strict=True)]


def predict(task: str, source: str, workers: int) -> Records:
    line = f"predict {task} {source} train.threads=1 --format jsonl --workers {workers}"
    return [json.loads(each) for each in output(*line.split()).removesuffix("\n").split("\n")]


def environment_of(pins: list[str], folder: Path) -> Path:
    """Link the pinned packages, and all that they require, into a new environment. Returns bin."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    wanted, seen = list(map(Requirement, pins)), set()
    while wanted:
        need = wanted.pop()
        package = metadata.distribution(need.name)
        assert need.specifier.contains(package.version, prereleases=True), need
        if (key := (package.name, frozenset(need.extras))) in seen:
            continue
        seen.add(key)
        for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            with suppress(FileExistsError):
                (site / top).symlink_to(str(package.locate_file(top)))
        for other in map(Requirement, package.requires or ()):
            extras = need.extras or {""}
            if not other.marker or any(other.marker.evaluate({"extra": e}) for e in extras):
                wanted.append(other)
    (script := folder / "bin/uvicorn").write_text('#!/bin/sh\nexec python -m uvicorn "$@"\n')
    script.chmod(0o755)
    return folder / "bin"


@contextmanager
def served(model: Path) -> Iterator[str]:
    binaries = environment_of(
        (model / "requirements.txt").read_text().split(), model.parent / "env"
    )
    lacking = subprocess.run([binaries / "python", "-Pc", "import raytrain"], capture_output=True)
    assert lacking.returncode, "the environment has raytrain"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"-m mlflow models serve -m {model} --env-manager local -h 127.0.0.1 -p {port}"
    own = {"PATH": f"{binaries}:{os.defpath}", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with (log := model.parent / "server.log").open("w") as file:
        server = subprocess.Popen(
            [binaries / "python", *line.split()],
            env=os.environ | own | {"OMP_NUM_THREADS": "1"},
            cwd=model.parent,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        while True:
            assert server.poll() is None, log.read_text()
            with suppress(requests.ConnectionError):
                if requests.get(f"http://127.0.0.1:{port}/ping").ok:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def check(task: str, elsewhere: Path) -> None:
    with scratch_home() as home:
        (home / "work").mkdir()
        os.chdir(home / "work")
        if task == "mine":
            output("new", "mine")
        run = raytrain("submit", *JOBS[task].split(), "train.eval_batch_size=2", "--name", task)
        if task == "mine":
            search = raytrain("tune", "task=mine.py", "--trials", "3")
            print(f"mine: {run['metrics']} on {run['workers']} workers; tuned {search['best']}")
        source, records = inputs(task, Path(run["path"]))
        answers = predict(task, source, 1)
        assert len(answers) == 11 and not any("error" in each for each in answers), answers
        assert predict(task, source, 2) == answers
        model = Path(shutil.move(raytrain("export", task)["path"], elsewhere / "model"))
        os.chdir(elsewhere)
    with served(model) as url:
        reply = requests.post(url, json={"dataframe_records": records}).json()
    expected = [{k: v for k, v in each.items() if k not in ("input", "video")} for each in answers]
    assert reply == {"predictions": expected}, (reply, expected)
    different = len({json.dumps(each) for each in expected})
    print(f"{task}: the same 11 answers ({different} distinct) on 1 and 2 workers, and served")


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, JOBS, "task")


def run(args: argparse.Namespace) -> None:
    for name in args.parts or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            check(name, Path(scratch))
