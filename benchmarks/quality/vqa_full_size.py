"""One training step of the full-size LRCE (Video Swin-B and BERT-base) on MSVD's clips.

It needs the transformers and torchvision extras, and 10 GB of memory and 6 GB of disk. Without
--weights, Video Swin starts at random.
"""

import argparse
import json
import resource
from collections import Counter
from pathlib import Path

from common import output, raytrain, scratch_home

from raytrain.runs.checkpoints import checkpoints
from raytrain.storage.local import Folder

ONE_STEP = (
    "data.on_bad=skip data.val=none data.test=none train.steps=1 train.batch_size=2 "
    "train.micro_batches=2 train.precision=fp32 optim.warmup=0"
)


def describe_step(run: Path) -> None:
    """The penalty and the decay only shrink weights, so one that grew was moved by the loss."""
    before, after = (each.load() for each in reversed(checkpoints(Folder(run))))
    sizes: Counter[str] = Counter()
    grown: Counter[str] = Counter()
    for name, old in before.items():
        if old.is_floating_point() and (part := name.partition(".")[0]) != "standardiser":
            sizes[part] += old.numel()
            grown[part] += int((after[name].abs() > old.abs()).sum())
    for part, size in sizes.items():
        print(f"{part}: {size / 1e6:.1f} M weights, of which {grown[part] / size:.0%} grew")


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("msvd", type=Path, metavar="MSVD_FOLDER")
    parser.add_argument("--weights", default="random", metavar="FILE")


def run(args: argparse.Namespace) -> None:
    with scratch_home() as home:
        given = (f"data.path={args.msvd}", f"model.video_weights={args.weights}")
        job = raytrain("submit", "--config", "vqa/msvd-qa", *given, *ONE_STEP.split())
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"{json.dumps(job['metrics'])}, {json.dumps(job['seconds'])}, {peak:.1f} GB at most")
        describe_step(Path(job["path"]))
        clip = min(args.msvd.glob("video/*.avi")).resolve()
        (asked := home / "asked.json").write_text(
            json.dumps([{"video": str(clip), "question": "Who is there?"}])
        )
        print(output("predict", job["run"], asked), end="")
