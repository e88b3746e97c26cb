"""A cluster's longer trials, on the machines of tests/support/lab.py. It needs root.

An elastic run of the default VQA model loses a node that dies, takes one that joins, lets one leave
with notice, and must finish with a local run's losses. Then come the time of each refusal, a search
whose trials span both nodes, runs that queue, and `doctor`.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from common import ROOT, add_parts, curve

SUPPORT = str(ROOT / "tests/support")
sys.path.insert(0, SUPPORT)

from lab import ADDRESS, HEAD, Lab, Machine  # noqa: E402

RAY = Path(sys.executable).with_name("ray")
JOB = "task=vqa data.sample_videos=200 train.batch_size=8 train.log_every=1 train.threads=1"
JOB += " train.steps=400 train.precision=fp64 train.micro_batches=2 checkpoint.every=20"
WAIT = """
import time
from pathlib import Path
from raytrain.tasks.vqa.task import VideoQA

class Paced(VideoQA):
    def loss(self, model, batch):
        time.sleep(0 if Path({hurry!r}).exists() else 0.5)
        return super().loss(model, batch)
"""


def join(lab: Lab) -> Machine:
    (node := lab.add("node")).raytrain(f"cluster join {HEAD}:6379 --cpus 1")
    return node


def elastic(lab: Lab, there: str) -> None:
    node, hurry = join(lab), Path("hurry").absolute()
    Path("paced.py").write_text(WAIT.format(hurry=str(hurry)))
    since = time.monotonic()
    lab.client.raytrain(f"submit {JOB} task=paced.py --workers 1:2 --name run {there} --detach")
    print(f"--detach returns after {time.monotonic() - since:.0f} s")
    logs = lab.client.start(f"logs -f run {there}")

    def change(what: str, words: str, count: int) -> None:
        def after() -> str:
            return words.join(logs.text("out").split(words)[count:])

        since = time.monotonic()
        logs.wait_for(lambda: after().count("  loss ") > 1)
        print(f"{what}: the next new step after {time.monotonic() - since:.0f} s")

    change("Submitted", "on 2 workers", 1)
    node.crash()
    change("A node dies", "Going from 2 to 1", 1)
    node = join(lab)
    change("A node has joined", "Going from 1 to 2", 1)
    leaving = node.start("cluster stop")
    change("A node gives notice", "Going from 2 to 1", 2)
    leaving.wait().expect(0)
    hurry.touch()
    told = logs.wait().expect(0).out
    print("\n".join(line for line in told.splitlines() if not re.search(r"  step \d", line)))

    lab.client.raytrain(f"submit {JOB} --name local --storage {lab.shared}")
    ours, local = (dict(curve(lab.shared / "runs" / name)) for name in ("run", "local"))
    ends = [when for _, when in curve(lab.shared / "runs/run", of="time")]
    pauses = sorted(sorted(pairwise(ends), key=lambda each: each[0] - each[1])[:3])
    print("The three longest pauses, in order:", *(f"{to - since:.1f} s" for since, to in pauses))
    assert ours.keys() == local.keys()
    gap = max(abs(ours[step] - local[step]) for step in local)
    print(f"{len(ours)} steps; the largest difference from a local run's losses is {gap:.1e}")


def refusals(lab: Lab, there: str) -> None:
    for what, options, environment in [
        ("No cluster", f"--address {HEAD}:1", {}),
        ("A wrong token", there, {"RAY_AUTH_TOKEN": "wrong"}),
        ("Unshared storage", f"--address {ADDRESS}", {}),
        ("Too many workers", f"{there} --workers 8", {}),
    ]:
        since = time.monotonic()
        told = lab.client.raytrain(f"submit task=vqa {options}", status=2, **environment).err
        print(f"{what}, after {time.monotonic() - since:.1f} s: {told}")


def search(lab: Lab, there: str) -> None:
    settings = "task=recommendation train.epochs=1 optim.lr=grid:0.001,0.01 --workers 2"
    print(lab.client.raytrain(f"tune {settings} {there}").out)


def queue(lab: Lab, there: str) -> None:
    """Two runs want the same room, a third has bad data, and a node that cannot work joins."""
    client, job = lab.client, f"task=toy train.steps=99999 {there} --detach"
    (lab.shared / "bad.csv").write_text("a")
    client.raytrain(f"submit {job} --workers 2:3 --name one")
    logs = client.start(f"logs -f one {there}")
    logs.wait_for(lambda: "  loss " in logs.text("out"))
    client.raytrain(f"submit {job} --workers 2 --name two")
    client.raytrain(f"submit task=recommendation data.path={lab.shared}/bad.csv {there} --detach")
    (bad := lab.add("other")).shell(f"mount -t tmpfs none {lab.shared}")
    bad.raytrain(f"cluster join {HEAD}:6379 --cpus 1")
    logs.wait_for(lambda: "will not use" in logs.text("out"))
    bad.crash()
    print(client.raytrain(f"runs {there}").out)
    [one] = re.findall(r"raytrain-one-\w+", client.shell(f"{RAY} job list --address {ADDRESS}"))[:1]
    client.shell(f"{RAY} job stop {one} --address {ADDRESS}")
    told = logs.wait().expect(0).out
    print("\n".join(line for line in told.splitlines() if not re.search(r"  step \d", line)))
    logs = client.start(f"logs -f two {there}")
    logs.wait_for(lambda: "  loss " in logs.text("out"))
    for line in ("stop two", "compare one two", "sync one", "clean one two --yes"):
        print(client.raytrain(f"{line} {there}").out)
    logs.wait()


def doctor(lab: Lab, there: str) -> None:
    print(lab.client.raytrain(f"doctor {there}").out)


PARTS = {each.__name__: each for each in (elastic, refusals, search, queue, doctor)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TEST_OUTPUT=folder, PYTHONPATH=SUPPORT, TOY_SLEEP="0.3")
        os.chdir(folder)
        lab = Lab(Path(folder), notices=True)
        try:
            lab.add("head").raytrain(f"cluster start --host {HEAD} --cpus 1")
            for name in args.parts or PARTS:
                joined = any(machine.processes("raylet") for machine in lab.machines[2:])
                if name != "elastic" and not joined:
                    join(lab)
                PARTS[name](lab, f"--address {ADDRESS} --storage {lab.shared}")
        finally:
            lab.close()
