"""Starting or resuming a search, and supervising it from the command."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil

from raytrain.driver.launchers import ray_launcher
from raytrain.driver.past import check_same_data
from raytrain.driver.plan import Labels, new_metadata, plan_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.resume import await_end
from raytrain.driver.supervisor import Supervisor, record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.errors import UsageError, listing
from raytrain.launch.base import Launcher
from raytrain.launch.request import Call, LaunchRequest, LaunchResult
from raytrain.launch.resources import WORKER_BYTES, cores, count, under_torchrun
from raytrain.launch.signals import Signals
from raytrain.runs import home
from raytrain.runs.logs import LOG
from raytrain.runs.run import RunDir
from raytrain.search.ranking import Ranking
from raytrain.search.record import MAX_TRIALS, SPEC, Search, Spec
from raytrain.search.report.reporter import SearchReporter
from raytrain.search.request import Request
from raytrain.system import optional
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri
from raytrain.tracking.sync import target
from raytrain.tracking.writer import Writer
from raytrain.tuning.tuner import Concurrency
from raytrain.tuning.validate import Options, count_points, validate_search

METHODS = {"optuna": "chosen by Optuna", "random": "drawn at random", "grid": "of a grid"}
SCHEDULERS = {
    "asha": " ASHA first stops weak ones after {}.",
    "pbt": " PBT replaces the weakest after every {}.",
    "none": "",
}
MOST_ON_A_GPU = 32


@contextmanager
def _launcher(workers: int, device: str, parallel: int | None, trials: int) -> Iterator[Launcher]:
    """Without --parallel, a search takes the GPUs that are free, as far as it has `trials`."""
    if under_torchrun():
        raise UsageError("A search starts its own workers. Run it without torchrun.")
    optional.require("ray", "A search")
    launcher = ray_launcher(workers, device, ["raytrain.tuning.trainable", "raytrain.tuning.trial"])
    launcher.resources.trials = min(parallel or 1, trials), min(parallel or trials, trials)
    try:
        with closing(launcher):
            yield launcher
    finally:
        launcher.resources.release()


def at_once(spec: Spec, device: str, gpus: int, cluster_cpus: int | None = None) -> int:
    """Return how many trials run side by side: as many as the machine or cluster has room for.

    A GPU takes one, unless --parallel asks for more.
    """
    if device == "cuda":
        fitting = gpus // spec.workers
        if (spec.parallel or 0) > fitting and spec.workers > 1:
            raise UsageError(
                f"--parallel {spec.parallel}: {count(gpus, 'GPU')} fit {fitting}. Only trials of "
                "one worker can share a GPU."
            )
        if (spec.parallel or 0) > gpus * MOST_ON_A_GPU:
            raise UsageError(
                f"--parallel {spec.parallel}: a GPU takes at most {MOST_ON_A_GPU} trials, and "
                f"there {'is' if gpus == 1 else 'are'} {gpus}."
            )
        fitting = max(fitting, spec.parallel or 0)
    else:
        fitting = (cluster_cpus or cores()) // (spec.workers * spec.fixed["train.threads"])
    if cluster_cpus is not None:
        fitting = max(1, fitting)
        if (spec.parallel or 0) > fitting:
            raise UsageError(f"--parallel {spec.parallel}: the cluster has room for {fitting}.")
        return min(spec.parallel or fitting, spec.points * len(spec.seeds))
    # A trial with several workers also has Ray Train's four other actors.
    processes = 1 if spec.workers == 1 else spec.workers + 4
    room = max(1, psutil.virtual_memory().total // (2 * processes * WORKER_BYTES))
    wanted = min(spec.parallel or max(1, min(fitting, room)), spec.points * len(spec.seeds))
    if wanted > 2 * room:
        raise UsageError(f"--parallel {wanted}: this machine's memory has room for {2 * room}.")
    return wanted


class SearchSupervisor(Supervisor):
    """Watches the host in which Tune runs. Each trial has a supervisor of its own there."""

    def fit(self, spec: Spec) -> None:
        """Decide how many trials run at a time, before anything is written."""
        resources, device = self.resources, self.state.device
        cpus = resources.cores() if resources.on_cluster else None
        gpus = resources.gpus() if device == "cuda" else 0
        trials = at_once(replace(spec, workers=resources.workers), device, gpus, cpus)
        on_each_gpu = math.ceil(trials / gpus) if gpus else 1
        self._concurrency = Concurrency(trials, on_each_gpu, self.config.train.restarts)
        self.state = replace(self.state, threads=spec.fixed["train.threads"])

    def _request(self) -> LaunchRequest:
        call = Call("raytrain.tuning.tuner:run_search", (self._concurrency,))
        return replace(super()._request(), call=call, on_host=True)

    def _introduction(self) -> list[str]:
        spec, (trials, on_each, _) = Search(self.run).spec, self._concurrency
        shared = f" Up to {on_each} share a GPU, and its memory." if on_each > 1 else ""
        seeds = f", each with {len(spec.seeds)} seeds" if len(spec.seeds) > 1 else ""
        points = count(spec.points, "point") if spec.total else "points"
        limit = f", for at most {spec.seconds:g} s" if spec.seconds else ""
        space = listing([f"{key}: {each}" for key, each in spec.space.items()], 99)
        return [
            f"Search {self.run.name}, in {self.run.folder.path}",
            *self.plan.stored(),
            *self.plan.prepared.notes,
            f"Space: {spec.source}{space}",
            f"Plan: {points} {METHODS[spec.method]}{seeds}{limit}, for the "
            f"{'lowest' if spec.mode == 'min' else 'highest'} {spec.objective}. "
            f"{count(trials, 'trial')} at a time, on {count(self.state.workers, 'worker')} each."
            + shared
            + SCHEDULERS[spec.scheduler].format(count(spec.interval, "validation")),
            *self.plan.notes,
        ]

    def _attempts(self, writer: Writer | None) -> RunResult:
        search = Search(self.run)
        report = SearchReporter(search, self.attempt)
        # Ray gives up if its start takes over 30 s, as a first start from a network disk can.
        restarts = 0 if self.resources.on_cluster else self.config.train.restarts
        for left in reversed(range(restarts + 1)):
            ended = self._run_tuner(search, report, writer)
            if not (left and ended and ended.error and not ended.complete) or self._stop_reason:
                break
            self._note(f"{ended.error}. Starting it again.", "warning")
        report.conclude()
        if ended and ended.error:
            log = self.run.folder.path / LOG
            return RunResult("failed", f"{ended.error}. Its output is in {log}.", 1)
        if self._stop_reason:
            return self._stopped(", at once and without saving" if self.signals.insisted else "")
        return search_result(search)

    def _run_tuner(
        self, search: Search, report: SearchReporter, writer: Writer | None
    ) -> LaunchResult | None:
        self.launcher.start(self._request())
        while (ended := self.launcher.poll()) is None and not self.signals.insisted:
            self._tick(writer, None)
            report.update()
            if self._stop_reason and not search.points():
                break
            time.sleep(2 * self.run.folder.poll_interval_s)
        self.launcher.close()
        self._pass_on_stop()
        return ended


def search_result(search: Search) -> RunResult:
    ranked, chosen = Ranking(search).ranked(), search.winner() is not None
    rows = [row for point in (ranked[:1] if chosen else ranked) for row in point.rows]
    reasons = Counter(row.reason for row in rows if row.status == "failed")
    told = listing([f"{count(n, 'trial')}: {why}" for why, n in reasons.most_common()], 5)
    more = f"Give it more, like: raytrain resume {search.run.name} --time 2h"
    if chosen and any(row.status != "finished" for row in rows):
        return RunResult("failed", f"The winner's test did not end.{told}", 1)
    if chosen:
        return RunResult("finished")
    if ranked and ranked[0].score:
        return RunResult(
            "finished", f"The leader did not finish in time, and is not tested. {more}"
        )
    if reasons:
        every = "Every trial" if reasons.total() == len(rows) else "No point has a score: some"
        return RunResult("failed", f"{every} failed.{told}", 1)
    if rows and all(row.settled for row in rows):
        return RunResult("failed", "Every point was dropped from the search.", 1)
    return RunResult("failed", f"No trial was validated in time. {more}", 1)


def tune(
    request: Request, options: Options, labels: Labels, reporter: Reporter, started: float
) -> tuple[RunDir, RunResult]:
    device = str(request.fixed.get("train.device", "auto"))
    trials = (options.trials or MAX_TRIALS) * options.seeds
    with _launcher(options.workers, device, options.parallel, trials) as launcher:
        record_killed_runs(reporter)
        spec, plan = validate_search(request, options, labels, launcher.resources, reporter)
        metadata = replace(new_metadata(plan, labels, provenance(plan.task)), kind="search")
        path = home.new_path(labels.name, f"tune-{metadata.task}")
        for name in home.runs_folder().names():
            if re.fullmatch(rf"{re.escape(path.name)}-\d{{3,}}(-s\d+)?", name):
                raise UsageError(
                    f"A trial would be named {name}, as a run is. Choose another --name."
                )
        with Signals() as signals:
            supervisor = SearchSupervisor(plan, launcher, reporter, signals, started)
            supervisor.fit(spec)
            for line in request.notes:
                reporter.say(line)
            run = supervisor.create(path, metadata, {SPEC: spec.encoded()})
            return run, supervisor.supervise(named_uri())


def resume_search(
    run: RunDir, trials: int | None, seconds: float | None, reporter: Reporter, started: float
) -> RunResult:
    """Resume a search, or extend it. Failed trials are retried: a disk may have been full."""
    record_killed_runs(reporter, run)
    old = (search := Search(run)).spec
    last = await_end(run, reporter)
    if trials and old.scheduler == "pbt":
        raise UsageError("--trials cannot change: PBT's trials all start together.")
    if trials and trials < len(search.points()):
        raise UsageError(f"--trials is {trials}, and {len(search.points())} have been started.")
    points = count_points(old, trials, reporter) if trials else old.points
    spec = search.spec = replace(old, points=points, seconds=seconds or old.seconds)
    failed = [row.trial for row in Ranking(search).rows() if row.status == "failed"]
    if last.state().status == "finished" and spec == old and not failed:
        reporter.say(f"{run.name} has finished. To extend it, give a higher --trials or --time.")
        return RunResult("finished")
    if spec != old and (left := search.seconds_left()) is not None and left <= 0:
        used = (spec.seconds or 0) - left
        raise UsageError(f"{run.name} has run for {used:,.0f} s. Give a --time above that.")
    device, most = (task := run.task()).config.train.device, spec.points * len(spec.seeds)
    with _launcher(spec.workers, device, spec.parallel, most) as launcher:
        plan = plan_run(task, launcher.resources, reporter)
        check_same_data(run, plan, "Restore it, or start a new search.")
        with Signals() as signals:
            supervisor = SearchSupervisor(plan, launcher, reporter, signals, started)
            supervisor.fit(spec)
            supervisor.take_over(run, last)
            if spec != old or failed:
                search.choose(None)
                run.folder.write(SPEC, spec.encoded())
            for trial in failed:
                search.reopen(trial.name)
            return supervisor.supervise(target(run))
