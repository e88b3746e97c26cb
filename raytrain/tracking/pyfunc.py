"""Writing MLflow's own files of a model: its signature, example and environment."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raytrain import __version__
from raytrain.runs.run import RunDir
from raytrain.task import Field
from raytrain.tracking.store import QUIET

TYPES = {
    "text": "string",
    "number": "double",
    "integer": "long",
    "boolean": "boolean",
    "bytes": "binary",
}


def _enforceable(field: Field) -> bool:
    """MLflow would refuse sound requests for the others: one that leaves an optional value out of
    some records, or has whole numbers in a list of numbers. The model checks those itself. See
    https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/models/utils.py"""
    if field.many:
        return field.required and field.kind not in ("number", "bytes")
    return field.required or field.kind in ("text", "number")


def _schema(fields: Sequence[Field], *, enforced: bool) -> Any:
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

    def kind(field: Field) -> Any:
        if enforced and not _enforceable(field):
            return AnyType()
        one = DataType[TYPES[field.kind]]
        return Array(one) if field.many else one

    return Schema([ColSpec(kind(each), each.name, each.required) for each in fields])


class Interface(NamedTuple):
    """Each part is left out of the model if it is empty."""

    takes: Sequence[Field]
    gives: Sequence[Field]
    example: Mapping[str, Any] | None


def save(
    target: Path,
    run: RunDir,
    steps: Sequence[int],
    data: Path,
    loader: str,
    code: Sequence[Path],
    interface: Interface,
    pins: list[str],
    model: Any = None,
) -> None:
    """Copy `data` and `code` into a new model. Neither is loaded."""
    # Or MLflow would copy the pyproject.toml and uv.lock of the current folder:
    # https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/pyfunc/__init__.py
    os.environ.update(QUIET, MLFLOW_UV_AUTO_DETECT="false")
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import ModelSignature

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    takes, gives, example = interface
    outputs = _schema(gives, enforced=False) if gives else None
    mlflow.pyfunc.save_model(
        target,
        loader_module=loader,
        data_path=str(data),
        code_paths=list(map(str, code)),
        mlflow_model=model,
        signature=ModelSignature(_schema(takes, enforced=True), outputs) if takes else None,
        input_example=pd.DataFrame([example]) if takes and example else None,
        pip_requirements=pins,
        metadata={
            **{"raytrain": __version__, "run": run.name, "task": run.identity.task},
            **{"steps": list(steps), "synthetic_data": run.identity.synthetic},
        },
    )
