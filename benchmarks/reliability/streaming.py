"""`Shards` of five times the cache's size, from a real S3 server to two nodes. It needs root.

One run takes an epoch on two workers. Another takes 60% of it on one, and resumes on two. Every
command starts with empty caches. `plan` times the batches of a billion rows, without any data.
"""

import argparse
import io
import os
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import ROOT, add_parts, curve

SUPPORT = str(ROOT / "tests/support")
sys.path.insert(0, SUPPORT)

from lab import ADDRESS, HEAD, SERVICES, Lab, Machine  # noqa: E402

FILES, GROUPS, ROWS, WIDTH, BATCH = 20, 25, 500, 2048, 500
TOTAL = FILES * GROUPS * ROWS
TASK = """
import os, time
import numpy as np
import torch
import torch.nn.functional as F
from raytrain.simple import Shards, TorchTask


def example(row):
    x = np.frombuffer(row["pixels"], np.uint8)[:16] / np.float32(255)
    return row["id"], x, int(x[0] > x[1])


class Streaming(TorchTask):
    first = True

    def dataset(self, split):
        if split == "train":
            self.opened = time.monotonic()
        return Shards(self.config.data.path / split, transform=example)

    def network(self):
        return torch.nn.Linear(16, 2)

    def step(self, model, batch):
        ids, x, y = batch
        if model.training:
            with open(f"{LOGS}/ids-{{os.uname().nodename}}-{{os.getpid()}}", "ab") as file:
                file.write(ids.numpy().tobytes())
            if self.first:
                self.first = False
                with open("{LOGS}/first", "a") as file:
                    print(time.monotonic() - self.opened, file=file)
        return F.cross_entropy(model(x), y)
"""
UPLOAD = """
import os, pathlib
from raytrain.storage import s3
for file in pathlib.Path(os.environ["FOLDER"]).iterdir():
    s3.copy(file, s3.parse(f"s3://lab/set/data/{file.name}"))
    file.unlink()
print(1)
"""


def shard(first: int, count: int) -> bytes:
    random = np.random.default_rng(first)
    pixels = [random.bytes(WIDTH) for _ in range(count)]
    table = pa.table({"id": np.arange(first, first + count), "pixels": pixels})
    pq.write_table(table, file := io.BytesIO(), ROWS, use_dictionary=False, write_statistics=["id"])
    return file.getvalue()


def upload(lab: Lab) -> int:
    """Return the bytes of the training files."""
    (folder := lab.folder / "upload").mkdir()
    (folder / "validation-00000-of-00001.parquet").write_bytes(shard(TOTAL, 2 * ROWS))
    size = sum(
        (folder / f"train-{number:05}-of-{FILES:05}.parquet").write_bytes(
            shard(number * GROUPS * ROWS, GROUPS * ROWS)
        )
        for number in range(FILES)
    )
    lab.client.python(UPLOAD, FOLDER=folder, **SERVICES)
    return size


def received(node: Machine) -> int:
    return int(Path(f"/proc/{node.init.pid}/net/dev").read_text().split("eth0:")[1].split()[0])


def cached(node: Machine) -> int:
    total, cache = 0, Path(f"/proc/{node.init.pid}/root{node.lab.private}/home/cache")
    for file in cache.glob("row-groups-*/*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def train(lab: Lab, nodes: list[Machine], what: str, line: str, size: int) -> list[np.ndarray]:
    """Run a command, print its figures, and return the rows that each worker has trained on."""
    for node in nodes:
        node.shell(f"rm -rf {lab.private}/home/cache")
    before, peak = [received(node) for node in nodes], 0
    there = f"--address {ADDRESS} --storage {lab.shared}"
    command = lab.client.start(f"{line} {there} --json", **SERVICES)
    while not command.ended():
        peak = max(peak, *map(cached, nodes))
        time.sleep(0.5)
    summary, logs = command.wait().expect(0).json, lab.shared / "logs"
    fetched = [received(node) - start for node, start in zip(nodes, before, strict=True)]
    rows = {file.name: np.fromfile(file, np.int64) for file in sorted(logs.glob("ids-*"))}
    print(
        f"{what}: rows by worker { {name: len(ids) for name, ids in rows.items()} }",
        f"received by node: {', '.join(f'{b / 1e6:.1f} MB ({b / size:.1%})' for b in fetched)}",
        f"largest cache: {peak / 1e6:.1f} MB",
        f"first step: {summary['seconds']['first_step']:.1f} s after the command's start, and "
        f"{max(map(float, (logs / 'first').read_text().split())):.2f} s after opening the data",
        f"rows a second: {summary['throughput']['examples_per_s']:.0f}",
        sep="\n  ",
        flush=True,
    )
    for file in logs.iterdir():
        file.unlink()
    return list(rows.values())


def two_nodes(lab: Lab, loaders: int) -> bool:
    lab.start_s3()
    size, nodes = upload(lab), [lab.add("head"), lab.add("node")]
    nodes[0].raytrain(f"cluster start --host {HEAD} --cpus 1")
    nodes[1].raytrain(f"cluster join {HEAD}:6379 --cpus 1")
    (logs := lab.shared / "logs").mkdir()
    Path("streaming.py").write_text(TASK.format(LOGS=logs))
    print(f"{TOTAL:,} rows, {size / 1e6:.1f} MB; each node's cache is {size / 5e6:.1f} MB")
    job = f"submit task=streaming.py data.path=s3://lab/set train.shard_cache_gb={size / 5e9} "
    job += f"train.batch_size={BATCH} train.micro_batches=2 train.loaders={loaders} train.epochs=1 "
    job += "train.precision=fp64 train.log_every=1"

    whole = train(lab, nodes, "An epoch", f"{job} --workers 2 --name whole", size)
    part = f"{job} train.steps={TOTAL // BATCH * 3 // 5} --workers 1 --name parts"
    parts = train(lab, nodes, "60% of it", part, size)
    parts += train(lab, nodes, "Resumed", "resume parts train.epochs=1 --workers 2", size)
    once = [np.array_equal(np.sort(np.concatenate(e)), np.arange(TOTAL)) for e in (whole, parts)]
    one, other = (dict(curve(lab.shared / "runs" / name)) for name in ("whole", "parts"))
    gap = max(abs(one[step] - other[step]) for step in one)
    print(f"Each row once, unbroken and resumed: {once}. Their losses differ by {gap:.1e}.")
    return all(once) and gap < 1e-9


def cluster(args: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TEST_OUTPUT=folder, PYTHONPATH=SUPPORT)
        os.chdir(folder)
        lab = Lab(Path(folder))
        try:
            return two_nodes(lab, args.loaders)
        finally:
            lab.close()


def plan(args: argparse.Namespace) -> bool:
    from raytrain.config import Config
    from raytrain.engine.streaming import StreamedPlan

    class Billion(SimpleNamespace):
        def __len__(self) -> int:
            return 10**9

    config = Config.model_validate({"train": {"batch_size": 1024}})
    for rows in (100_000, 1000):
        tracemalloc.start()
        data: Any = Billion(group_sizes=np.full(10**9 // rows, rows), mix=64)
        since = time.process_time()
        (batches := StreamedPlan(config, data)).batch(900_000)
        first, peak = time.process_time() - since, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        since = time.process_time()
        for step in range(1, 1001):
            batches.batch(step)
        print(
            f"Row groups of {rows:,}: {peak / 1e6:.1f} MB, {first * 1000:.0f} ms to step 900,000, "
            f"and then {time.process_time() - since:.2f} ms a step"
        )
    return True


PARTS = {each.__name__: each for each in (cluster, plan)}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    parser.add_argument("--loaders", type=int, default=2, help="processes of each worker")


def run(args: argparse.Namespace) -> bool:
    results = [PARTS[name](args) for name in args.parts or PARTS]
    return all(results)
