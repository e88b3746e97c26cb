"""Sharded training: each rank's peak memory beside DDP's, GPT-2, and HSDP on two nodes (root)."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import RAYTRAIN, ROOT, add_parts, curve, output, scratch_home

SHORT = "train.steps=3 checkpoint.every=2 train.log_every=1 --workers 4"
TRANSLATION = (
    "task=translation data.sample_pairs=200 data.val=0.02 data.test=0.02 train.batch_size=8 "
    "decode.beam=1 decode.max_ratio=0.1"
)
LARGE = "model.width=1024 model.feedforward=4096 model.heads=16 model.layers=5"


def peaks(home: Path, name: str, line: str) -> list[float]:
    """Run to the end, and return each rank's highest resident size in MB."""
    command = subprocess.Popen([RAYTRAIN, "submit", *line.split(), "--name", name], stdout=2)
    found: dict[int, float] = {}
    while command.poll() is None:
        for file in home.glob(f"runs/{name}/attempts/*/rank-*.json"):
            with suppress(OSError, ValueError, TypeError):
                beat = json.loads(file.read_text())
                status = Path(f"/proc/{beat['pid']}/status").read_text()
                found[beat["rank"]] = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
        time.sleep(0.1)
    if command.returncode:
        sys.exit(f"The run {name} failed.")
    return [found[rank] for rank in sorted(found)]


def memory() -> None:
    """Fails if FSDP needs over 40% of DDP's memory."""
    print("| Strategy | Peak of each rank, MB | Imports, MB | Highest, net |\n|---|---|---|---|")
    with scratch_home() as home:
        losses, net = [], []
        for strategy in ("fsdp", "ddp"):
            line = f"{TRANSLATION} {SHORT} train.strategy={strategy}"
            least = max(peaks(home, f"tiny-{strategy}", f"{line} model.width=16 model.layers=1"))
            own = peaks(home, strategy, f"{line} {LARGE}")
            shown = ", ".join(f"{each:,.0f}" for each in own)
            print(f"| {strategy} | {shown} | {least:,.0f} | {max(own) - least:,.0f} |", flush=True)
            net.append(max(own) - least)
            losses.append(dict(curve(home / "runs" / strategy)))
        print(
            f"The losses differ by {max(abs(losses[0][k] - losses[1][k]) for k in losses[0]):.1e}"
        )
    if net[0] > 0.4 * net[1]:
        sys.exit(f"FSDP needs {net[0] / net[1]:.0%} of DDP's memory.")


GENERATE = """
import sys
from transformers import pipeline
print(pipeline("text-generation", sys.argv[1])("The", max_new_tokens=12)[0]["generated_text"])
"""


def gpt2() -> None:
    with scratch_home() as home:
        output("new", home / "lm", "--kind", "huggingface")
        line = f"task={home}/lm.py model.name=openai-community/gpt2 model.rank=0 optim.lr=1e-4"
        own = peaks(home, "gpt2", f"{line} {SHORT} train.steps=6 train.strategy=fsdp")
        print("Peak of each rank, MB:", ", ".join(f"{each:,.0f}" for each in own))
        print("Losses:", ", ".join(f"{loss:.3f}" for _, loss in curve(home / "runs/gpt2")))
        output("export", "gpt2", "--format", "huggingface", "-o", home / "model")
        subprocess.run([sys.executable, "-c", GENERATE, home / "model"], check=True)


def hsdp() -> None:
    sys.path.insert(0, str(ROOT / "tests/support"))
    from lab import ADDRESS, HEAD, Lab

    job = f"submit {TRANSLATION} train.steps=20 train.log_every=1 train.precision=fp64"
    job += " train.micro_batches=4 train.threads=1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TEST_OUTPUT=folder)
        os.chdir(folder)
        lab = Lab(Path(folder))
        try:
            lab.add("head").raytrain(f"cluster start --host {HEAD} --cpus 2")
            lab.add("node").raytrain(f"cluster join {HEAD}:6379 --cpus 2")
            there = f"--address {ADDRESS} --workers 4 train.strategy=hsdp"
            print(lab.client.raytrain(f"{job} {there} --storage {lab.shared} --name hsdp").out)
            lab.client.raytrain(f"{job} --storage {lab.shared} --name local")
            ours, local = (dict(curve(lab.shared / "runs" / name)) for name in ("hsdp", "local"))
            print(f"The losses differ by {max(abs(ours[k] - local[k]) for k in local):.1e}")
        finally:
            lab.close()


PARTS = {each.__name__: each for each in (memory, gpt2, hsdp)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(args: argparse.Namespace) -> None:
    for name in args.parts or PARTS:
        PARTS[name]()
