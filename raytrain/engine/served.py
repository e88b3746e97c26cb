"""What MLflow loads from an export. It imports no MLflow: only the names here are MLflow's."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.engine.inference import Answer, Trained
from raytrain.engine.saved import Saved


def _decoded(value: Any) -> Any:
    """MLflow undoes base64 only in a dataframe's binary column, and else hands on the text.

    That may come as bytes too. No media file is valid base64 by chance.
    """
    if isinstance(value, list | np.ndarray):
        return list(map(_decoded, value))
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            return base64.b64decode(value, validate=True)
    return value


class Served:
    def __init__(self, trained: Trained) -> None:
        self.trained = trained

    def predict(self, model_input: Any, params: Any = None) -> list[Answer]:
        """MLflow has checked the signature, and made a DataFrame of the request."""
        rows = model_input.to_dict("records")
        for field in self.trained.predictor.takes:
            for row in rows if field.kind == "bytes" else ():
                row[field.name] = _decoded(row.get(field.name))
        return list(self.trained.answer(map(self.trained.request, rows)))


def _load_pyfunc(path: str) -> Served:
    return Served(Trained(Saved.read(Path(path))))
