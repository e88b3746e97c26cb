"""Time and peak memory of preparing Multi30k, and of preparing it many times over.

    python benchmarks/translation.py MULTI30K [--times 1 10 30]

Each copy of a sentence gets a number of its own, so that no two are equal.
"""

import argparse
import gzip
import os
import subprocess
import sys
from pathlib import Path

from common import RAYTRAIN, scratch_home


def lay_out(data: Path, folder: Path, times: int) -> None:
    folder.mkdir()
    for file in data.glob("*.gz"):
        lines = gzip.decompress(file.read_bytes()).removesuffix(b"\n").split(b"\n")
        with (folder / file.stem).open("wb") as out:
            for copy in range(times if file.name.startswith("train") else 1):
                out.writelines(b"%s %d\n" % (line, copy) for line in lines)


def cost(folder: Path) -> tuple[float, float]:
    """Return the CPU-seconds and the peak megabytes of a dry run."""
    settings = ["task=translation", f"data.path={folder}", "data.source=en", "data.target=de"]
    process = subprocess.Popen(
        [RAYTRAIN, "submit", *settings, "--dry-run"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The dry run failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10, 30])
    args = parser.parse_args()
    for times in args.times:
        with scratch_home() as home:
            lay_out(args.data, home / "text", times)
            seconds, peak = cost(home / "text")
        print(f"{times}×: {seconds:.1f} CPU-s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
