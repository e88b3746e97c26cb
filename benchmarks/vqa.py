"""The accuracy of video question answering with default settings, and its ablations.

python benchmarks/vqa.py [--vqa-rad FOLDER] [--seeds 3]
"""

import argparse
import statistics

from common import raytrain, scratch_home


def row(label: str, settings: list[str], seeds: int) -> None:
    runs = [raytrain("submit", "task=vqa", *settings, f"seed={seed}") for seed in range(seeds)]
    cells = []
    for key in runs[0]["metrics"]:
        if key.startswith("test/") and key != "test/loss":
            scores = [run["metrics"][key] for run in runs]
            spread = f" ({', '.join(f'{score:.3f}' for score in scores)})" * (
                key == "test/accuracy"
            )
            cells.append(f"{key.rpartition('/')[2]} {statistics.mean(scores):.3f}{spread}")
    print(f"{label}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vqa-rad", metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with scratch_home():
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


if __name__ == "__main__":
    main()
