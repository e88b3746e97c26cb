"""Export RecBole 1.2.1's own split of MovieLens-100k, and score RecBole on it.

RecBole goes into an environment of its own. `--install-only` stops there, so that the rest
can run without a network. WORK/ml-100k then holds the data set as RecBole ships it, and
WORK/split its three parts.
"""

import argparse
import os
import subprocess
from pathlib import Path

from peers.environments import python_of, script


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--install-only", action="store_true")


def run(args: argparse.Namespace) -> None:
    args.work.mkdir(parents=True, exist_ok=True)
    python = python_of("recbole")
    if not args.install_only:
        quiet = os.environ | {"PYTHONWARNINGS": "ignore"}
        subprocess.run([python, script("recbole_split")], cwd=args.work, env=quiet, check=True)
