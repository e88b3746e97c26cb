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
DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
"""Where the tests look for real data too."""
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
"""Where Debian's dataset-fashion-mnist puts it."""
FEDAVG = (
    "model.name=logreg federated.algorithm=fedavg federated.clients=100 federated.sampled=20 "
    "federated.local_steps=8 optim.lr=0.05 optim.weight_decay=0"
)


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


def curve(run: Path, key: str = "train/loss", of: str = "") -> list[tuple[int, float]]:
    """Return the steps that have `key`, with its value or with that of another key."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[of or key]) for record in records if key in record]
