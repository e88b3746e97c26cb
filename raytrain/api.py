"""The Python API: what `import raytrain` offers. Like the commands, it calls the driver."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from raytrain.config import flatten, values
from raytrain.driver.reporter import Printer
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.runs import home, run
from raytrain.runs.journal import METRICS, Tail, all_metrics_of
from raytrain.search import ranking
from raytrain.settings.files import read_configs

if TYPE_CHECKING:
    from torch import nn

    from raytrain.driver.plan import Labels
    from raytrain.driver.watchdog import RunResult
    from raytrain.inference.predict import InferenceModel

File: TypeAlias = "str | os.PathLike[str]"


class Model:
    """A trained model, from `Run.load_model`. It needs neither the training data nor the cache."""

    def __init__(self, model: InferenceModel) -> None:
        self._model = model

    @property
    def module(self) -> nn.Module:
        """The torch module, in eval mode."""
        return self._model.module

    def predict(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """Answer dicts, bare values or a DataFrame's rows, in order, as `raytrain predict` does.

        A bad input gets an `error` in its place.
        """
        return [dict(answer) for answer in self._model.predict(inputs)]


class Run:
    """A run or a search. Each call reads its folder as it is now."""

    def __init__(self, stored: run.RunDir) -> None:
        self._stored = stored

    def __repr__(self) -> str:
        return f"<raytrain.Run {self.name}: {self.status}>"

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def status(self) -> str:
        """One of queued, running, finished, stopped and failed."""
        return self._stored.state().status

    def settings(self) -> dict[str, Any]:
        """Return every setting by its dotted key. A search gives its winner's.

        It runs the stored code of a task from a file.
        """
        return values(ranking.best_run_of(self._stored).task().config)

    def summary(self) -> dict[str, Any]:
        """Return what `raytrain submit --json` prints, with the final scores under `metrics`."""
        return ranking.describe(self._stored)

    def metrics(self) -> dict[str, dict[int, float]]:
        """Return each metric's values by step. `pandas.DataFrame` takes the result."""
        curves: dict[str, dict[int, float]] = {}
        for record in sorted(Tail(self._stored.folder, METRICS).read(), key=lambda r: r["step"]):
            for key, value in all_metrics_of(record).items():
                curves.setdefault(key, {})[record["step"]] = value
        return curves

    def load_model(self, settings: Mapping[str, Any] | None = None) -> Model:
        """Return the best model, or a search's winner's, with settings such as `predict.beam`."""
        from raytrain.inference.predict import InferenceModel

        return Model(InferenceModel(self._stored, _dotted(settings)))

    def export(
        self,
        folder: File,
        settings: Mapping[str, Any] | None = None,
        *,
        format: Literal["mlflow", "huggingface", "ctranslate2"] = "mlflow",
        checkpoint: str | int = "best",
        quantization: str | None = None,
    ) -> Path:
        """Write the model as `raytrain export` does, and return the folder's full path."""
        from raytrain.driver.export import export

        if "://" in os.fspath(folder):
            raise UsageError("An export is written to a folder on this machine.")
        target = Path(os.path.realpath(os.path.expanduser(folder)))
        for note in export(
            self._stored, target, format, _dotted(settings), checkpoint, quantization
        ):
            Printer(quiet=False).say(note)
        return target


class RunFailedError(RaytrainError):
    """A run began and then failed. It can be looked at as `run`, and resumed."""

    def __init__(self, failed: Run, reason: str | None) -> None:
        super().__init__(f"{failed.name} failed: {reason}")
        self.run = failed


def _dotted(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    flat = flatten(settings or {})
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flat.items()}


def _names(config: File | Sequence[File]) -> list[str]:
    files = [config] if isinstance(config, str | os.PathLike) else config
    return [os.fspath(file) for file in files]


def _files(config: File | Sequence[File]) -> dict[str, Any]:
    return read_configs(_names(config))


def _given(task: File | None, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return _dotted({**(settings or {}), **({"task": task} if task else {})})


def _labels(name: str | None, experiment: str | None, tags: Mapping[str, str] | None) -> Labels:
    from raytrain.driver.plan import Labels

    return Labels(name, experiment, {str(key): str(value) for key, value in (tags or {}).items()})


def _positive(name: str, *numbers: object) -> None:
    for number in numbers:
        if number is not None and not (type(number) is int and number > 0):
            raise UsageError(f"{name}={quote(number)}: expected a whole number above 0.")


def _outcome(stored: run.RunDir, result: RunResult) -> Run:
    if result.status == "failed":
        raise RunFailedError(Run(stored), result.reason)
    return Run(stored)


def submit(
    task: File | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    config: File | Sequence[File] = (),
    workers: int | tuple[int, int] | None = None,
    name: str | None = None,
    experiment: str | None = None,
    tags: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Run:
    """Train, then test the best checkpoint, as `raytrain submit` does.

    `settings` has dotted or nested keys, and wins over the `config` files. An interrupt saves and
    returns the run as stopped. A mistake raises UsageError, and a failed run RunFailedError.
    """
    from raytrain.launch.ray.connection import head_start
    from raytrain.settings.importer import borrowed

    started, given = time.time(), _files(config) | _given(task, settings)
    _positive("workers", *(workers if isinstance(workers, tuple | list) else [workers]))
    if isinstance(workers, tuple | list) and (len(workers) != 2 or workers[0] > workers[1]):
        raise UsageError(f"workers={quote(workers)}: expected the least and the most, like (2, 8).")
    with head_start(workers), borrowed():
        from raytrain.driver import submit as driver

        labels = _labels(name, experiment, tags)
        return _outcome(
            *driver.submit(given, workers, labels, Printer(quiet), started, _names(config))
        )


def tune(
    task: File | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    space: File | None = None,
    config: File | Sequence[File] = (),
    trials: int | None = None,
    seconds: float | None = None,
    search: Literal["optuna", "random", "grid"] | None = None,
    scheduler: Literal["none", "asha", "pbt"] = "none",
    interval: int | None = None,
    seeds: int = 1,
    test_all: bool = False,
    workers: int = 1,
    parallel: int | None = None,
    name: str | None = None,
    experiment: str | None = None,
    tags: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Run:
    """Search, then test the winner, as `raytrain tune` does.

    A value of `settings` like "loguniform:1e-4,1e-2" is searched, and any other is fixed.
    """
    from raytrain.search.request import gather
    from raytrain.settings.importer import borrowed

    started = time.time()
    counts = {"trials": trials, "interval": interval, "seeds": seeds, "parallel": parallel}
    for key, number in {**counts, "workers": workers}.items():
        _positive(key, number)
    if seconds is not None and not seconds > 0:
        raise UsageError(f"seconds={quote(seconds)}: expected more than 0.")
    _one_of("search", search or "optuna", ["optuna", "random", "grid"])
    _one_of("scheduler", scheduler, ["none", "asha", "pbt"])
    named = None if space is None else os.fspath(space)
    with borrowed():
        request = gather(_files(config), named, _given(task, settings))
    from raytrain.tuning import submit as tuning
    from raytrain.tuning.validate import Options

    options = Options(
        search, scheduler, trials, seconds, seeds, interval, parallel, test_all, workers
    )
    labels = _labels(name, experiment, tags)
    with borrowed():
        return _outcome(*tuning.tune(request, options, labels, Printer(quiet), started))


def _one_of(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        hint = suggest(str(value), known)
        raise UsageError(f"{name}={quote(value)}: expected one of {', '.join(known)}.{hint}")


def open_run(reference: File) -> Run:
    """Open a run or a search by its name, the start of its name, its path or its s3:// URL."""
    return Run(home.find(os.fspath(reference)))
