"""Starting or resuming a search, and seeing it through from the command."""

import math
import re
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace

import psutil

from raytrain.driver import submit
from raytrain.driver.resume import await_end, check_same_data
from raytrain.driver.supervisor import Reporter, Supervisor
from raytrain.driver.watchdog import RunResult
from raytrain.errors import UsageError, listing
from raytrain.launch.base import Launcher, LaunchResult, fit_to_gpus
from raytrain.launch.cluster import log_stream
from raytrain.launch.ray.launcher import LocalRay
from raytrain.launch.ray.on_cluster import Cluster
from raytrain.launch.resources import WORKER_BYTES, cores, count
from raytrain.launch.signals import Signals
from raytrain.runs import home
from raytrain.runs.attempt import Attempt, AttemptStatus
from raytrain.runs.journal import note
from raytrain.runs.logs import LOG
from raytrain.runs.run import RunDir, code_files
from raytrain.search.ranking import Ranking
from raytrain.search.record import SPEC, Search, Spec, Trial
from raytrain.search.report.reporter import SearchReporter
from raytrain.search.request import Request
from raytrain.settings import registry
from raytrain.system import optional
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri
from raytrain.tracking.sync import target
from raytrain.tracking.writer import Writer
from raytrain.tuning.validate import Options, count_points, validate_search

METHODS = {"optuna": "chosen by Optuna", "random": "drawn at random", "grid": "of a grid"}
SCHEDULERS = {
    "asha": " ASHA first stops weak ones after {}.",
    "pbt": " PBT replaces the weakest after every {}.",
    "none": "",
}
MOST_ON_A_GPU = 32


class TuneRay(LocalRay):
    host = "raytrain.tuning.tuner"


def search_launcher(workers: int, device: str = "auto") -> Launcher:
    if log_stream.inside():
        return Cluster(workers, workers)
    optional.require("ray", "A search")
    launcher = TuneRay(fit_to_gpus(workers, device))
    launcher.asked = workers
    return launcher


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
    # A trial with several workers also has Ray Train's four helpers.
    processes = 1 if spec.workers == 1 else spec.workers + 4
    room = max(1, psutil.virtual_memory().total // (2 * processes * WORKER_BYTES))
    wanted = min(spec.parallel or max(1, min(fitting, room)), spec.points * len(spec.seeds))
    if wanted > 2 * room:
        raise UsageError(f"--parallel {wanted}: this machine's memory has room for {2 * room}.")
    return wanted


@dataclass
class SearchSupervisor(Supervisor):
    """Watches the host in which Tune runs. Each trial has a supervisor of its own there."""

    def _attempts(self, writer: Writer | None) -> RunResult:
        search = Search(self.run)
        search_reporter = SearchReporter(search, self.attempt)
        # Ray gives up if its start takes over 30 s, as a first start from a network disk can.
        for left in reversed(
            range(1 if self.launcher.on_cluster else self.config.train.restarts + 1)
        ):
            ending = self._host(search, search_reporter, writer)
            if not (left and ending and ending.error and not ending.complete) or self._stop_reason:
                break
            self._note(f"{ending.error}. Starting it again.", "warning")
        search_reporter.conclude()
        if ending and ending.error:
            log = self.run.folder.path / LOG
            return RunResult("failed", f"{ending.error}. Its output is in {log}.", 1)
        if self._stop_reason:
            return self._stopped(", at once and without saving" if self.signals.insisted else "")
        return _judge(search)

    def _host(
        self, search: Search, search_reporter: SearchReporter, writer: Writer | None
    ) -> LaunchResult | None:
        self.launcher.start(self._job())
        while (ending := self.launcher.poll()) is None and not self.signals.insisted:
            self._attend(writer, None)
            search_reporter.update()
            if self._stop_reason and not search.points():
                break
            time.sleep(2 * self.run.folder.pace)
        self.launcher.close()
        self._pass_on_stop()
        return ending


def _judge(search: Search) -> RunResult:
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


def _announce(search: Search, run_plan: submit.RunPlan, launcher: Launcher) -> list[str]:
    spec, side_by_side, on_each = (
        search.spec,
        launcher.extras["at_once"],
        launcher.extras["on_each_gpu"],
    )
    shared = f" Up to {on_each} share a GPU, and its memory." if on_each > 1 else ""
    seeds = f", each with {len(spec.seeds)} seeds" if len(spec.seeds) > 1 else ""
    points = count(spec.points, "point") if spec.total else "points"
    limit = f", for at most {spec.seconds:g} s" if spec.seconds else ""
    return [
        f"Search {search.run.name}, in {search.folder.path}",
        *run_plan.prepared.notes,
        f"Space: {spec.source}{listing([f'{k}: {each}' for k, each in spec.space.items()], 99)}",
        f"Plan: {points} {METHODS[spec.method]}{seeds}{limit}, for the "
        f"{'lowest' if spec.mode == 'min' else 'highest'} {spec.objective}. "
        f"{count(side_by_side, 'trial')} at a time, on {count(launcher.workers, 'worker')} each."
        + shared
        + SCHEDULERS[spec.scheduler].format(count(spec.interval, "validation")),
        *run_plan.notes,
    ]


def _fit(launcher: Launcher, spec: Spec, run_plan: submit.RunPlan, started: float) -> AttemptStatus:
    cpus = launcher.cores() if launcher.on_cluster else None
    device = run_plan.placement.device
    gpus = launcher.gpus() if device == "cuda" else 0
    side_by_side = at_once(replace(spec, workers=launcher.workers), device, gpus, cpus)
    launcher.extras = {
        "at_once": side_by_side,
        "on_each_gpu": math.ceil(side_by_side / gpus) if gpus else 1,
        "restarts": run_plan.task.config.train.restarts,
    }
    return replace(run_plan.state(started), threads=spec.fixed["train.threads"])


def _oversee(
    run: RunDir,
    attempt: Attempt,
    state: AttemptStatus,
    run_plan: submit.RunPlan,
    launcher: Launcher,
    reporter: Reporter,
    signals: Signals,
    store: str | None,
) -> RunResult:
    reporter.follow(run)
    for line in _announce(Search(run), run_plan, launcher):
        note(run.folder, line)
    for line in run_plan.warnings():
        note(run.folder, line, "warning")
    config, prepared = run_plan.task.config, run_plan.prepared.folder
    return SearchSupervisor(
        run, attempt, state, config, prepared, launcher, reporter, signals, store
    ).supervise()


def tune(
    request: Request,
    options: Options,
    labels: submit.Labels,
    launcher: Launcher,
    reporter: Reporter,
    started: float,
) -> tuple[RunDir, RunResult]:
    spec, run_plan = validate_search(request, options, labels, launcher, reporter)
    state, task = _fit(launcher, spec, run_plan, started), run_plan.task
    identity = replace(submit.identify(run_plan, labels, provenance(task)), kind="search")
    path = home.new_path(labels.name, f"tune-{identity.task}")
    for name in home.runs_folder().names():
        if re.fullmatch(rf"{re.escape(path.name)}-\d{{3,}}(-s\d+)?", name):
            raise UsageError(f"A trial would be named {name}, as a run is. Choose another --name.")
    for line in request.notes:
        reporter.say(line)
    with Signals() as signals:
        files = {SPEC: spec.encoded(), **code_files(registry.code_of(task))}
        run = RunDir.create(path, identity, task.config, {}, state, files)
        attempt = run.attempts()[-1]
        return run, _oversee(
            run, attempt, state, run_plan, launcher, reporter, signals, named_uri()
        )


def resume_search(
    search: Search, trials: int | None, seconds: float | None, reporter: Reporter, started: float
) -> RunResult:
    """Go on with a search, or extend it. Failed trials are retried: a disk may have been full."""
    run, old = search.run, search.spec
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
    with closing(search_launcher(spec.workers, run.task().config.train.device)) as launcher:
        return _resume_with(search, last, spec != old, failed, launcher, reporter, started)


def _resume_with(
    search: Search,
    last: Attempt,
    extended: bool,
    failed: list[Trial],
    launcher: Launcher,
    reporter: Reporter,
    started: float,
) -> RunResult:
    run, spec = search.run, search.spec
    run_plan = submit.plan_run(run.task(), launcher, reporter)
    check_same_data(run, run_plan, "Restore it, or start a new search.")
    state = _fit(launcher, spec, run_plan, started)
    with Signals() as signals:
        attempt = run.take_over(last, state)
        if extended or failed:
            search.choose(None)
            run.folder.write(SPEC, spec.encoded())
        for trial in failed:
            search.reopen(trial.name)
        return _oversee(run, attempt, state, run_plan, launcher, reporter, signals, target(run))
