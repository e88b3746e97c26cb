"""Run the script of `raytrain cluster init slurm` under a real Slurm of two nodes.

The job gets the notice of its time limit, saves, is requeued and resumes. Its losses must be those
of an uninterrupted run. It needs root, and Debian's iproute2, munge, slurm-client, slurmctld and
slurmd.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def options(parser: argparse.ArgumentParser) -> None:
    told = "for the logs and the runs; a temporary one by default"
    parser.add_argument("folder", nargs="?", default="", metavar="FOLDER", help=told)


def run(args: argparse.Namespace) -> bool:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", Path(__file__).with_suffix(".sh"), args.folder]
    return not subprocess.run(command, env=os.environ | {"PATH": path}).returncode
