"""Starting or resuming a search, and seeing it through from the command."""

import math
import re
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace

import psutil

from raytrain import optional, registry
from raytrain.errors import UsageError, listing
from raytrain.launch import driver, frames
from raytrain.launch.cluster import Cluster
from raytrain.launch.crew import Crew, Ending, fit_to_gpus
from raytrain.launch.diagnosis import Verdict
from raytrain.launch.local_ray import LocalRay
from raytrain.launch.resources import WORKER_BYTES, cores, count
from raytrain.launch.resume import await_end, check_same_data
from raytrain.launch.signals import Signals
from raytrain.launch.supervisor import Supervisor, View
from raytrain.launch.vetting import Options, count_points, vet
from raytrain.runs import home
from raytrain.runs.attempt import Attempt, State
from raytrain.runs.journal import note
from raytrain.runs.logs import LOG
from raytrain.runs.run import Run, code_files
from raytrain.search.chronicle import Chronicle
from raytrain.search.ranking import Ranking
from raytrain.search.record import SPEC, Search, Spec, Trial
from raytrain.search.request import Request
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri
from raytrain.tracking.sync import target
from raytrain.tracking.writer import Writer

METHODS = {"optuna": "chosen by Optuna", "random": "drawn at random", "grid": "of a grid"}
SCHEDULERS = {
    "asha": " ASHA first stops weak ones after {}.",
    "pbt": " PBT replaces the weakest after every {}.",
    "none": "",
}
MOST_ON_A_GPU = 32


class TuneRay(LocalRay):
    host = "raytrain.launch.tune_host"


def search_crew(workers: int, device: str = "auto") -> Crew:
    if frames.inside():
        return Cluster(workers, workers)
    optional.require("ray", "A search")
    crew = TuneRay(fit_to_gpus(workers, device))
    crew.asked = workers
    return crew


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

    def _attempts(self, writer: Writer | None) -> Verdict:
        search = Search(self.run)
        chronicle = Chronicle(search, self.attempt)
        # Ray gives up if its start takes over 30 s, as a first start from a network disk can.
        for left in reversed(range(1 if self.crew.on_cluster else self.config.train.restarts + 1)):
            ending = self._host(search, chronicle, writer)
            if not (left and ending and ending.error and not ending.complete) or self._stop_reason:
                break
            self._note(f"{ending.error}. Starting it again.", "warning")
        chronicle.conclude()
        if ending and ending.error:
            log = self.run.folder.path / LOG
            return Verdict("failed", f"{ending.error}. Its output is in {log}.", 1)
        if self._stop_reason:
            return self._stopped(", at once and without saving" if self.signals.insisted else "")
        return _judge(search)

    def _host(self, search: Search, chronicle: Chronicle, writer: Writer | None) -> Ending | None:
        self.crew.start(self._job())
        while (ending := self.crew.poll()) is None and not self.signals.insisted:
            self._attend(writer, None)
            chronicle.update()
            if self._stop_reason and not search.points():
                break
            time.sleep(2 * self.run.folder.pace)
        self.crew.close()
        self._pass_on_stop()
        return ending


def _judge(search: Search) -> Verdict:
    ranked, chosen = Ranking(search).ranked(), search.winner() is not None
    rows = [row for point in (ranked[:1] if chosen else ranked) for row in point.rows]
    reasons = Counter(row.reason for row in rows if row.status == "failed")
    told = listing([f"{count(n, 'trial')}: {why}" for why, n in reasons.most_common()], 5)
    more = f"Give it more, like: raytrain resume {search.run.name} --time 2h"
    if chosen and any(row.status != "finished" for row in rows):
        return Verdict("failed", f"The winner's test did not end.{told}", 1)
    if chosen:
        return Verdict("finished")
    if ranked and ranked[0].score:
        return Verdict("finished", f"The leader did not finish in time, and is not tested. {more}")
    if reasons:
        every = "Every trial" if reasons.total() == len(rows) else "No point has a score: some"
        return Verdict("failed", f"{every} failed.{told}", 1)
    if rows and all(row.settled for row in rows):
        return Verdict("failed", "Every point was dropped from the search.", 1)
    return Verdict("failed", f"No trial was validated in time. {more}", 1)


def _announce(search: Search, blueprint: driver.Blueprint, crew: Crew) -> list[str]:
    spec, side_by_side, on_each = search.spec, crew.extras["at_once"], crew.extras["on_each_gpu"]
    shared = f" Up to {on_each} share a GPU, and its memory." if on_each > 1 else ""
    seeds = f", each with {len(spec.seeds)} seeds" if len(spec.seeds) > 1 else ""
    points = count(spec.points, "point") if spec.total else "points"
    limit = f", for at most {spec.seconds:g} s" if spec.seconds else ""
    return [
        f"Search {search.run.name}, in {search.folder.path}",
        *blueprint.prepared.notes,
        f"Space: {spec.source}{listing([f'{k}: {each}' for k, each in spec.space.items()], 99)}",
        f"Plan: {points} {METHODS[spec.method]}{seeds}{limit}, for the "
        f"{'lowest' if spec.mode == 'min' else 'highest'} {spec.objective}. "
        f"{count(side_by_side, 'trial')} at a time, on {count(crew.workers, 'worker')} each."
        + shared
        + SCHEDULERS[spec.scheduler].format(count(spec.interval, "validation")),
        *blueprint.notes,
    ]


def _fit(crew: Crew, spec: Spec, blueprint: driver.Blueprint, started: float) -> State:
    cpus = crew.cores() if crew.on_cluster else None
    device = blueprint.placement.device
    gpus = crew.gpus() if device == "cuda" else 0
    side_by_side = at_once(replace(spec, workers=crew.workers), device, gpus, cpus)
    crew.extras = {
        "at_once": side_by_side,
        "on_each_gpu": math.ceil(side_by_side / gpus) if gpus else 1,
        "restarts": blueprint.task.config.train.restarts,
    }
    return replace(blueprint.state(started), threads=spec.fixed["train.threads"])


def _oversee(
    run: Run,
    attempt: Attempt,
    state: State,
    blueprint: driver.Blueprint,
    crew: Crew,
    view: View,
    signals: Signals,
    store: str | None,
) -> Verdict:
    view.follow(run)
    for line in _announce(Search(run), blueprint, crew):
        note(run.folder, line)
    for line in blueprint.warnings():
        note(run.folder, line, "warning")
    config, prepared = blueprint.task.config, blueprint.prepared.folder
    return SearchSupervisor(
        run, attempt, state, config, prepared, crew, view, signals, store
    ).supervise()


def tune(
    request: Request,
    options: Options,
    labels: driver.Labels,
    crew: Crew,
    view: View,
    started: float,
) -> tuple[Run, Verdict]:
    spec, blueprint = vet(request, options, labels, crew, view)
    state, task = _fit(crew, spec, blueprint, started), blueprint.task
    identity = replace(driver.identify(blueprint, labels, provenance(task)), kind="search")
    path = home.new_path(labels.name, f"tune-{identity.task}")
    for name in home.runs_folder().names():
        if re.fullmatch(rf"{re.escape(path.name)}-\d{{3,}}(-s\d+)?", name):
            raise UsageError(f"A trial would be named {name}, as a run is. Choose another --name.")
    for line in request.notes:
        view.say(line)
    with Signals() as signals:
        files = {SPEC: spec.encoded(), **code_files(registry.code_of(task))}
        run = Run.create(path, identity, task.config, {}, state, files)
        attempt = run.attempts()[-1]
        return run, _oversee(run, attempt, state, blueprint, crew, view, signals, named_uri())


def resume_search(
    search: Search, trials: int | None, seconds: float | None, view: View, started: float
) -> Verdict:
    """Go on with a search, or extend it. Failed trials are retried: a disk may have been full."""
    run, old = search.run, search.spec
    last = await_end(run, view)
    if trials and old.scheduler == "pbt":
        raise UsageError("--trials cannot change: PBT's trials all start together.")
    if trials and trials < len(search.points()):
        raise UsageError(f"--trials is {trials}, and {len(search.points())} have been started.")
    points = count_points(old, trials, view) if trials else old.points
    spec = search.spec = replace(old, points=points, seconds=seconds or old.seconds)
    failed = [row.trial for row in Ranking(search).rows() if row.status == "failed"]
    if last.state().status == "finished" and spec == old and not failed:
        view.say(f"{run.name} has finished. To extend it, give a higher --trials or --time.")
        return Verdict("finished")
    if spec != old and (left := search.seconds_left()) is not None and left <= 0:
        used = (spec.seconds or 0) - left
        raise UsageError(f"{run.name} has run for {used:,.0f} s. Give a --time above that.")
    with closing(search_crew(spec.workers, run.task().config.train.device)) as crew:
        return _go_on(search, last, spec != old, failed, crew, view, started)


def _go_on(
    search: Search,
    last: Attempt,
    extended: bool,
    failed: list[Trial],
    crew: Crew,
    view: View,
    started: float,
) -> Verdict:
    run, spec = search.run, search.spec
    blueprint = driver.draw_up(run.task(), crew, view)
    check_same_data(run, blueprint, "Restore it, or start a new search.")
    state = _fit(crew, spec, blueprint, started)
    with Signals() as signals:
        attempt = run.take_over(last, state)
        if extended or failed:
            search.choose(None)
            run.folder.write(SPEC, spec.encoded())
        for trial in failed:
            search.reopen(trial.name)
        return _oversee(run, attempt, state, blueprint, crew, view, signals, target(run))
