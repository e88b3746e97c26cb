"""What the benchmarks share: running the installed command in a home of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RAYTRAIN = str(Path(sys.executable).with_name("raytrain"))


@contextmanager
def scratch_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAIN_HOME"] = folder
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield Path(folder)


def raytrain(*arguments: str, **environment: str) -> Any:
    """Run a command to its end and return its JSON."""
    done = subprocess.run(
        [RAYTRAIN, *arguments, "--json"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"raytrain {' '.join(arguments)} exited {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def curve(run: Path, key: str = "train/loss") -> list[tuple[int, float]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[key]) for record in records if key in record]
