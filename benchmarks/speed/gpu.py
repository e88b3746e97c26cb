"""One GPU: steps beside a bare loop, and whole runs on real data. It needs no Ray or MLflow."""

import argparse
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import astuple
from pathlib import Path

from common import add_data, add_parts, raytrain, scratch_home

from raytrain.selftest import cases
from raytrain.selftest.speed import Speed, time_step
from raytrain.testing.commands import Commands, start_server

WINDOW_S = 3.0
DECODER = f"task={shlex.quote(str(Path(__file__).with_name('gpu_decoder.py')))} train.batch_size=16"
GOWALLA = "task=recommendation data.path={data}/gowalla eval.k=10,20"
BPR = f"--config recommendation/gowalla-bpr {GOWALLA}"
JOBS = {
    "als": (f"{GOWALLA} model.name=als", "test/recall_at_20"),
    "bpr": (BPR, "test/recall_at_20"),
    "bpr, 4 loaders": (f"{BPR} train.loaders=4", "test/recall_at_20"),
    "lightgcn": (f"--config recommendation/gowalla-lightgcn {GOWALLA}", "test/recall_at_20"),
    "sasrec": (
        "--config recommendation/beauty-sasrec data.path={data}/amazon-beauty/Beauty.txt",
        "test/ndcg_at_10",
    ),
    "translation": ("--config translation/multi30k data.path={data}/multi30k", "test/bleu"),
    "vqa": ("task=vqa", "test/accuracy"),
}


def steps(args: argparse.Namespace, home: Path) -> bool:
    """Those of `selftest`, and a model that keeps the GPU busy."""
    timed = [
        (Speed("decoder", "eager"), DECODER),
        (Speed("decoder", "compiled"), f"{DECODER} train.compile=true"),
        *((Speed(e.task, t.name), t.cuda) for e in cases.built_in().values() for t in e.timed),
    ]
    start_server()
    print(*Speed.__annotations__, sep=" | ")
    for speed, settings in timed:
        time_step(speed, f"{settings} train.device=cuda", WINDOW_S, Commands(home / "steps", home))
        print(*(f"{x:.5g}" if isinstance(x, float) else x for x in astuple(speed)), sep=" | ")
    return all(speed.ok for speed, _ in timed)


def runs(args: argparse.Namespace, home: Path) -> bool:
    """Side by side, since none of these models keeps the GPU busy."""

    def one(name: str) -> None:
        line, key = JOBS[name]
        words = [each.format(data=args.data) for each in line.split()]
        ended = raytrain(
            "submit", *words, "train.device=cuda", "train.threads=2", RAYTRAIN_SHARE_GPUS="1"
        )
        times = [ended["seconds"][each] for each in ("train", "evaluate", "total")]
        figures = (f"{each:.1f}" for each in (1000 * times[0] / ended["steps"], *times))
        print(" | ".join([name, *figures, f"{key} {ended['metrics'][key]:.4f}"]))

    print("job | a step, ms | training, s | scoring, s | in all, s | score")
    with ThreadPoolExecutor(len(JOBS)) as pool:
        list(pool.map(one, JOBS))
    return True


PARTS = {"steps": steps, "runs": runs}


def options(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)
    add_data(parser, "gowalla, amazon-beauty and multi30k")


def run(args: argparse.Namespace) -> bool:
    args.data = args.data.absolute()
    with scratch_home() as home, chdir(home):
        passed = [PARTS[name](args, home) for name in args.parts or PARTS]
    return all(passed)
