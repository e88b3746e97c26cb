"""The Python API: what `import raytrain` offers. The commands are callers of it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from raytrain.config import flatten, values
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.runs import home, run
from raytrain.runs.journal import METRICS, Feed, Level, Tail, all_metrics_of, record_text
from raytrain.search import ranking
from raytrain.settings import registry
from raytrain.settings.files import read_configs
from raytrain.system import optional

if TYPE_CHECKING:
    from torch import nn

    from raytrain.driver.submit import Labels, RunPlan, Workers
    from raytrain.driver.supervisor import Reporter
    from raytrain.driver.watchdog import RunResult
    from raytrain.inference.predict import InferenceModel
    from raytrain.launch.base import Launcher
    from raytrain.task import AnyTask

File: TypeAlias = "str | os.PathLike[str]"


class Model:
    """A trained model, from `Run.load_model`. It needs neither the training data nor the cache."""

    def __init__(self, trained: InferenceModel) -> None:
        self._trained = trained

    @property
    def module(self) -> nn.Module:
        """The torch module, in eval mode."""
        return self._trained.module

    def predict(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """Answer dicts, bare values or a DataFrame's rows, in order, as `raytrain predict` does.

        A bad input gets an `error` in its place.
        """
        return [dict(answer) for answer in self._trained.predict(inputs)]


class Run:
    """A run or a search. Each call reads its folder as it is now."""

    def __init__(self, stored: run.RunDir, result: RunResult | None = None) -> None:
        self._stored, self._result = stored, result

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


class RunFailedError(RaytrainError):
    """A run began and then failed. It can be looked at as `run`, and resumed."""

    def __init__(self, failed: Run, reason: str | None) -> None:
        super().__init__(f"{failed.name} failed: {reason}")
        self.run = failed


class _Printer:
    """A `Reporter` for a notebook or a script: messages and scores, as lines on stderr."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._synthetic = quiet, False
        self._feed: Feed | None = None

    def say(self, text: str, level: Level = "info") -> None:
        self._show({"text": text, "level": level})

    def _show(self, record: dict[str, Any]) -> None:
        wanted = record.get("level", "info") != "info" or not self._quiet
        if wanted and "train/loss" not in record and (text := record_text(record, self._synthetic)):
            print(text, file=sys.stderr)

    def progress(self, label: str, done: int, total: int) -> None:
        """There is no bar."""

    def follow(self, run: run.RunDir) -> None:
        self._feed, self._synthetic = Feed(run.folder), run.identity.synthetic
        self._feed.read()

    def refresh(self, heartbeat: object) -> None:
        for record in self._feed.read() if self._feed else []:
            self._show(record)


@dataclass(frozen=True)
class _Watch:
    """Who watches, and since when. A command brings its own."""

    reporter: Reporter
    started: float


def _dotted(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    flat = flatten(settings or {})
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flat.items()}


def _files(config: File | Sequence[File]) -> dict[str, Any]:
    files = [config] if isinstance(config, str | os.PathLike) else config
    return read_configs([os.fspath(file) for file in files])


def _given(task: File | None, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return _dotted({**(settings or {}), **({"task": task} if task else {})})


def _labels(name: str | None, experiment: str | None, tags: Mapping[str, str] | None) -> Labels:
    from raytrain.driver.submit import Labels

    return Labels(name, experiment, {str(key): str(value) for key, value in (tags or {}).items()})


def _whole(name: str, *numbers: object) -> None:
    for number in numbers:
        if number is not None and not (type(number) is int and number > 0):
            raise UsageError(f"{name}={quote(number)}: expected a whole number above 0.")


@contextmanager
def _launcher(
    configure: Callable[[], AnyTask], workers: Workers | None, default: Workers = 1
) -> Iterator[tuple[AnyTask, Launcher]]:
    """Under torchrun, only rank 0 comes back from here. The caller's torch is left as it was."""
    import torch

    from raytrain.driver.submit import choose_launcher
    from raytrain.launch.ray import connection
    from raytrain.launch.resources import under_torchrun
    from raytrain.launch.torchrun import Torchrun

    _whole("workers", *(workers if isinstance(workers, tuple | list) else [workers]))
    if isinstance(workers, tuple | list) and (len(workers) != 2 or workers[0] > workers[1]):
        raise UsageError(f"workers={quote(workers)}: expected the least and the most, like (2, 8).")
    # Under torchrun the ranks meet first, so that a mistake in the settings is told once.
    task = None if under_torchrun() else configure()
    launcher = choose_launcher(workers, default, task.config.train.device if task else "auto")
    if not launcher.separate:
        connection.cancel()
    if isinstance(launcher, Torchrun) and launcher.rank:
        raise SystemExit(launcher.follow())
    with ExitStack() as afterwards, closing(launcher):
        afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        afterwards.callback(
            torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode()
        )
        if isinstance(launcher, Torchrun) and workers and workers != launcher.workers:
            raise UsageError(f"--workers is {workers}, and torchrun started {launcher.workers}.")
        yield task or configure(), launcher


def _head_start(workers: Workers | None) -> AbstractContextManager[None]:
    from raytrain.launch.cluster import log_stream
    from raytrain.launch.ray import connection
    from raytrain.launch.resources import cores, under_torchrun

    if type(workers) is not int or workers < 2 or log_stream.inside() or under_torchrun():
        return nullcontext()
    if not optional.installed("ray"):
        return nullcontext()
    return connection.starting(max(1, cores() // workers))


def _correct_record(reporter: Reporter, spare: run.RunDir | None = None) -> None:
    from raytrain.tracking.sync import correct_killed

    for warning in correct_killed(spare, [spare] if spare else []):
        reporter.say(warning, "warning")


def _outcome(stored: run.RunDir, result: RunResult) -> Run:
    if result.status == "failed":
        raise RunFailedError(Run(stored, result), result.reason)
    return Run(stored, result)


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
    _watch: _Watch | None = None,
) -> Run:
    """Train, then test the best checkpoint, as `raytrain submit` does.

    `settings` has dotted or nested keys, and wins over the `config` files. An interrupt saves and
    returns the run as stopped. A mistake raises UsageError, and a failed run RunFailedError.
    """
    watch = _watch or _Watch(_Printer(quiet), time.time())
    given = _files(config) | _given(task, settings)
    with (
        _head_start(workers),
        _launcher(lambda: registry.configure(given), workers) as (chosen, launcher),
    ):
        from raytrain.driver import submit as driver

        labels = _labels(name, experiment, tags)
        _correct_record(watch.reporter)
        run_plan = driver.check_new(chosen, labels, launcher, watch.reporter)
        ended = driver.submit(run_plan, labels, launcher, watch.reporter, watch.started)
    return _outcome(*ended)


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
    _watch: _Watch | None = None,
) -> Run:
    """Search, then test the winner, as `raytrain tune` does.

    A value of `settings` like "loguniform:1e-4,1e-2" is searched, and any other is fixed.
    """
    from raytrain.search.request import gather

    watch = _watch or _Watch(_Printer(quiet), time.time())
    counts = {"trials": trials, "interval": interval, "seeds": seeds, "parallel": parallel}
    for key, number in {**counts, "workers": workers}.items():
        _whole(key, number)
    if seconds is not None and not seconds > 0:
        raise UsageError(f"seconds={quote(seconds)}: expected more than 0.")
    _one_of("search", search or "optuna", ["optuna", "random", "grid"])
    _one_of("scheduler", scheduler, ["none", "asha", "pbt"])
    request = gather(
        _files(config), None if space is None else os.fspath(space), _given(task, settings)
    )
    from raytrain.launch import resources
    from raytrain.tuning import submit as tuning
    from raytrain.tuning import validate

    if resources.under_torchrun():
        raise UsageError("A search starts its own workers. Run it without torchrun.")
    _correct_record(watch.reporter)
    labels = _labels(name, experiment, tags)
    options = validate.Options(
        search, scheduler, trials, seconds, seeds, interval, parallel, test_all
    )
    device = str(request.fixed.get("train.device", "auto"))
    with closing(tuning.search_launcher(workers, device)) as launcher:
        return _outcome(
            *tuning.tune(request, options, labels, launcher, watch.reporter, watch.started)
        )


def _one_of(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        hint = suggest(str(value), known)
        raise UsageError(f"{name}={quote(value)}: expected one of {', '.join(known)}.{hint}")


def open_run(reference: File) -> Run:
    """Open a run or a search by its name, the start of its name, its path or its s3:// URL."""
    return Run(home.find(os.fspath(reference)))


def _plan(
    given: Mapping[str, Any], workers: Workers | None, labels: tuple[Any, ...], reporter: Reporter
) -> RunPlan:
    """Make all the checks of `submit`, and start nothing."""
    from raytrain.driver import submit as driver

    with _launcher(lambda: registry.configure(given), workers) as (task, launcher):
        _correct_record(reporter)
        return driver.check_new(task, _labels(*labels), launcher, reporter)


def _resume(
    found: run.RunDir, changes: Mapping[str, Any], workers: Workers | None, watch: _Watch
) -> Run:
    last = found.state()
    usual = last.elastic or last.workers
    with _head_start(workers or usual), ExitStack() as stack:
        from raytrain.driver.resume import changed_task, resume

        configure = partial(changed_task, found, changes)
        _, launcher = stack.enter_context(_launcher(configure, workers, usual))
        _correct_record(watch.reporter, found)
        result = resume(found, changes, launcher, watch.reporter, watch.started)
    return _outcome(found, result)
