"""The accuracy of video question answering with default settings, and its ablations."""

import argparse
import statistics

from common import raytrain, scratch_home


def row(label: str, settings: list[str], seeds: int) -> None:
    runs = [raytrain("submit", "task=vqa", *settings, f"seed={seed}") for seed in range(seeds)]
    cells = [f"validation {statistics.mean(run['metrics']['val/accuracy'] for run in runs):.3f}"]
    for key in runs[0]["metrics"]:
        if key.startswith("test/") and key != "test/loss":
            scores = [run["metrics"][key] for run in runs]
            spread = f" ({', '.join(f'{score:.3f}' for score in scores)})" * (
                key == "test/accuracy"
            )
            cells.append(f"{key.rpartition('/')[2]} {statistics.mean(scores):.3f}{spread}")
    cells.append(f"first run {runs[0]['seconds']}")
    print(f"{label}: {'; '.join(cells)}", flush=True)


def frozen(vqa_rad: str | None, msvd: str | None, seeds: int) -> None:
    config = ["--config", "vqa/frozen-small", "train.threads=1"]
    for frames in ("normal", "blank") if vqa_rad else ():
        row(f"VQA-RAD, {frames}", [*config, f"data.path={vqa_rad}", f"data.frames={frames}"], seeds)
    if msvd:
        row(
            "MSVD-QA",
            [
                *config,
                f"data.path={msvd}",
                "data.on_bad=skip",
                "train.epochs=6",
                "train.eval_every=1ep",
            ],
            1,
        )


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vqa-rad", metavar="FOLDER")
    parser.add_argument("--frozen", action="store_true", help="use the frozen small encoders")
    parser.add_argument("--msvd", metavar="FOLDER", help="with --frozen")
    parser.add_argument("--seeds", type=int, default=3)


def run(args: argparse.Namespace) -> None:
    with scratch_home():
        if args.frozen:
            frozen(args.vqa_rad, args.msvd, args.seeds)
            return
        for frames in ("normal", "blank") if args.vqa_rad else ():
            row(
                f"VQA-RAD, {frames}",
                [f"data.path={args.vqa_rad}", f"data.frames={frames}"],
                args.seeds,
            )
        for frames in ("normal", "blank", "shuffled"):
            row(
                f"Sample, {frames}",
                [f"data.frames={frames}"],
                args.seeds if frames == "normal" else 1,
            )
