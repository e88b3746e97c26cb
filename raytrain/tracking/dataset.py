"""A run's data as an MLflow data set: its name, digest, source and sizes."""

import hashlib
import json
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from raytrain.runs.run import RunDir
from raytrain.tracking.client import legal_text

DIGEST_SIZE = 36
"""The most that MLflow takes."""


def dataset_of(run: RunDir) -> Any:
    """Its digest is the fingerprint, so the data stays one data set wherever it is moved."""
    from mlflow.entities import Dataset

    identity = run.identity
    digest = identity.fingerprint
    if not (digest.isascii() and digest.isprintable() and 0 < len(digest) <= DIGEST_SIZE):
        digest = hashlib.sha256(ascii(digest).encode()).hexdigest()[:16]
    if path := (run.first_settings() or run.settings()).get("data.path"):
        name, kind = PurePosixPath(str(path)).name, "s3" if "://" in str(path) else "local"
        source: dict[str, Any] = {"uri": str(path)}
    else:
        name, kind = identity.task + "-sample" * identity.synthetic, "code"
        source = {"tags": {"mlflow.source.name": "raytrain", "task": identity.task}}
    sizes = {f"{split}_rows": count for split, count in identity.examples.items()}
    profile = {"num_rows": sum(sizes.values()), **sizes, "synthetic": identity.synthetic}
    name = legal_text(name or "data")[:500]
    return Dataset(name, digest, kind, json.dumps(source), profile=json.dumps(profile))


def log_dataset(client: Any, found: Any, run: RunDir) -> None:
    from mlflow.entities import DatasetInput, InputTag
    from mlflow.exceptions import MlflowException

    dataset = dataset_of(run)
    logged = (found.inputs and found.inputs.dataset_inputs) or ()
    if dataset.digest not in [each.dataset.digest for each in logged]:
        context = InputTag("mlflow.data.context", "training")
        log = partial(client.log_inputs, found.info.run_id, [DatasetInput(dataset, [context])])
        try:
            log()
        except MlflowException:
            log()  # an SQL store looks and then inserts, and another run may have come between
