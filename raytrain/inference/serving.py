"""Serving an export: MLflow's pyfunc loader module, which itself imports no MLflow."""

import base64
import os
import queue
import sys
import threading
import traceback
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.records import plain
from raytrain.engine.devices import choose
from raytrain.errors import RaytrainError
from raytrain.inference.model import SavedModel
from raytrain.inference.predict import Answer, InferenceModel
from raytrain.system import memory
from raytrain.system.subprocess import ManagedProcess, attach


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


def _rows(request: Any) -> list[dict[str, Any]]:
    """MLflow makes a DataFrame of a request only where the model has a signature."""
    if isinstance(request, dict):
        columns = all(isinstance(each, list) or np.ndim(each) for each in request.values())
        rows = zip(*request.values(), strict=True) if columns else [request.values()]
        return [dict(zip(request, map(plain, row), strict=True)) for row in rows]
    return list(request.to_dict("records") if hasattr(request, "columns") else map(dict, request))


class Served:
    def __init__(self, model: InferenceModel) -> None:
        self.model = model

    def predict(self, model_input: Any, params: Any = None) -> list[Answer]:
        return self.answer(_rows(model_input))

    def answer(self, rows: list[dict[str, Any]]) -> list[Answer]:
        for field in self.model.predictor.takes:
            for row in rows if field.kind == "bytes" else ():
                row[field.name] = _decoded(row.get(field.name))
        return list(self.model.answer(map(self.model.request, rows)))


class OnGpu:
    """Keeps the model in a process of its own, which is replaced after a CUDA fault.

    That process first answers the request on the CPU, where only the bad rows fail.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path.absolute(), threading.Lock()
        self._start()
        self.answer([])  # a model that cannot load fails here, and not at the first request

    def _start(self) -> None:
        # An export's own copy of raytrain is on this path.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = ManagedProcess(__name__, [str(self.path)], environment, None, Path.cwd())
        self._close = weakref.finalize(self, self._process.close)

    def _replace(self) -> None:
        self._close()
        self._start()

    def predict(self, model_input: Any, params: Any = None) -> list[Answer]:
        return self.answer(_rows(model_input))

    def answer(self, rows: list[dict[str, Any]]) -> list[Answer]:
        with self._lock:
            if not self._process.alive:
                self._replace()
            healthy = False
            try:
                self._process.send(rows)
                if (reply := self._process.await_reply()) is None:
                    raise RaytrainError("The model's process has ended. Its output says why.")
                answers, healthy = reply
            finally:  # also after an interrupt, or its reply would answer the next request
                if not healthy:
                    self._replace()
        if isinstance(answers, str):
            raise RaytrainError(answers)
        return list(answers)


def _load_pyfunc(path: str) -> Served | OnGpu:
    saved = SavedModel.read(Path(path))
    if choose(saved.task.config.train.device).type == "cuda":
        return OnGpu(Path(path))
    return Served(InferenceModel(saved))


def main() -> None:
    requests: queue.SimpleQueue[list[dict[str, Any]]] = queue.SimpleQueue()
    reply = attach(requests.put)
    served = Served(InferenceModel(SavedModel.read(Path(sys.argv[1]))))
    device = served.model.device
    memory.tune_for_training()
    while True:
        rows = requests.get()
        try:
            answers: list[Answer] | str = served.answer(rows)
        except Exception as error:  # noqa: BLE001 (the process boundary: the server reports it)
            traceback.print_exc()
            answers = f"{type(error).__name__}: {error}"
        reply((answers, served.model.device == device))


if __name__ == "__main__":
    main()
