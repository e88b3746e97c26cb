"""`evaluate` and `predict` on a cluster's head: checks, workers, and what they send.

The head loads neither the weights nor the data, so it needs no GPU and little memory.
"""

import io
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from raytrain.config import locations
from raytrain.driver import cluster_ranks
from raytrain.driver.evaluate import Choice
from raytrain.driver.launchers import ray_launcher
from raytrain.driver.predict import Query
from raytrain.driver.reporter import Reporter
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.model import Changes, SavedModel
from raytrain.launch.base import Launcher
from raytrain.launch.cluster import mailbox, uploads
from raytrain.launch.cluster.resources import ClusterResources
from raytrain.launch.cluster.uploads import UserFile
from raytrain.launch.request import Call, LaunchRequest, LaunchResult
from raytrain.launch.resources import count
from raytrain.runs import home
from raytrain.runs.exports import is_export
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.settings import registry
from raytrain.task import AnyTask

QUEUED_AFTER_S = 5.0
LATE_S = 60.0
"""How long the last of rank 0's files may take to show on the head's mount of a network disk."""


def _failure(ended: LaunchResult, nodes: Sequence[str]) -> RaytrainError:
    if ended.deaths:
        rank, cause = min(ended.deaths.items())
        reason = "It may have run out of memory, or its machine may have gone."
        if "OutOfMemoryError" in cause:
            reason = "It ran out of memory. Lower train.eval_batch_size."
        where = f", on {nodes[rank]}," if nodes else ""
        return RaytrainError(f"Rank {rank}{where} died. {reason} Run the command again.")
    for failed in sorted(ended.heartbeats, key=lambda each: each.rank):
        usage = failed.exit_status == UsageError.exit_status
        return (UsageError if usage else RaytrainError)(failed.reason)
    return RaytrainError(
        ended.error or "The workers ended, and their result is not in the storage."
    )


@dataclass
class _Workers:
    """The workers of one command, on a cluster that has passed its checks."""

    launcher: Launcher
    task: AnyTask
    reporter: Reporter
    places: Mapping[str, str]
    """Where the nodes have each file that the user has named."""
    nodes: list[str] = field(default_factory=list)
    result: list[Any] = field(default_factory=list)
    """Rank 0's value, once it has come."""

    def run(self, work: cluster_ranks.Work, output: IO[bytes]) -> Any:
        where = self.launcher.resources.place(self.task.config.train)
        where = replace(where, workers=self.launcher.resources.workers)
        # The workers end first, so that none writes to a mailbox that has gone.
        with mailbox.temporary() as folder, closing(self.launcher):
            call = Call(f"{cluster_ranks.__name__}:run", (work, where, str(folder.path)))
            request = LaunchRequest(call, where.workers, where.threads, where.device)
            receiver = mailbox.Receiver(folder)
            while not self.result:
                self._start(request)
                if (ended := self._watch(receiver, output)) and not ended.no_room:
                    error = _failure(ended, self.nodes)
                    raise type(error)(uploads.as_named(str(error), self.places))
        return self.result[0]

    def _start(self, request: LaunchRequest) -> None:
        since, told = time.monotonic(), False
        while self.launcher.reserve(request) is None:
            if not told and (told := time.monotonic() - since > QUEUED_AFTER_S):
                wanted = count(request.workers, "worker")
                self.reporter.say(f"Waiting until the cluster has room for {wanted}.")
            time.sleep(0.1)
        while self.launcher.resources.warnings:
            self.reporter.say(self.launcher.resources.warnings.pop(0), "warning")
        self.launcher.start(request)

    def _watch(self, receiver: mailbox.Receiver, output: IO[bytes]) -> LaunchResult | None:
        """Pass on what rank 0 sends. Returns None at its result, or else how the workers ended."""
        ended, deadline = None, 0.0
        while True:
            if not ended and (ended := self.launcher.poll()):
                well = not (ended.error or ended.deaths or ended.failed)
                deadline = time.monotonic() + LATE_S * well
            for data, events in receiver.take():
                output.write(data)
                for event in events:
                    self._show(*event)
            if self.result:
                return None
            if ended and time.monotonic() >= deadline:
                return ended
            self.launcher.wait(receiver.folder.poll_interval_s)

    def _show(self, kind: str, value: Any, *more: Any) -> None:
        if kind == "say":
            self.reporter.say(uploads.as_named(value, self.places), *more)
        elif kind == "progress":
            self.reporter.progress(value, *more)
        elif kind == "printed":
            sys.stderr.write(value)
        elif kind == "nodes":
            self.nodes = value
        else:
            self.result.append(value)


@contextmanager
def _checked(
    task: AnyTask,
    workers: int,
    needed: Mapping[str, str],
    named: Sequence[str],
    users: Mapping[str, UserFile],
    reporter: Reporter,
) -> Iterator[_Workers]:
    """Every node must have the `needed` paths. Of the `named` files, a copy will also do."""
    with closing(ray_launcher(workers, task.config.train.device)) as launcher:
        resources = launcher.resources
        assert isinstance(resources, ClusterResources)
        reporter.progress("Checking the cluster", 0, 0)
        paths = [path for name in named if (path := uploads.path_of(name, users))]
        resources.check(registry.amend(task, {"train.compile": False}), needed, paths)
        places = {name: uploads.locate(name, users, resources.sights) for name in named}
        reporter.progress("Starting workers", 0, 0)
        yield _Workers(launcher, task, reporter, places)


def _model(reference: str) -> str:
    """Return the full path of an export or a run. A search stands for its winner."""
    if is_export(reference):
        return str(Path(os.path.expanduser(reference)).absolute())
    return str(best_run_of(home.find(reference)).folder.path)


def _with_full_paths(changes: Changes, task: AnyTask) -> Changes:
    """A node may lack the folder in which the command was typed."""
    paths = locations(task.config)
    return {key: str(paths[key]) if key in paths else x for key, x in (changes or {}).items()}


def evaluate(
    run: RunDir,
    choice: Choice,
    workers: int,
    users: Mapping[str, UserFile],
    reporter: Reporter,
    started: float,
) -> dict[str, Any]:
    run, data = best_run_of(run), choice.data
    task = SavedModel.of(run, choice.changes, choice.checkpoint, weights=False).task
    own = {} if data else {key: str(path) for key, path in locations(task.config).items()}
    needed, named = {"RUN": str(run.folder.path), **own}, [data] if data else []
    with _checked(task, workers, needed, named, users, reporter) as cluster:
        changes, place = _with_full_paths(choice.changes, task), data and cluster.places[data]
        work = cluster_ranks.Evaluation(needed["RUN"], replace(choice, data=place, changes=changes))
        summary: dict[str, Any] = cluster.run(work, io.BytesIO())
    summary["seconds"]["total"] = round(time.time() - started, 3)
    return summary | ({"data": uploads.path_of(data, users) or data} if data else {})


def predict(
    query: Query,
    source: str | None,
    workers: int,
    users: Mapping[str, UserFile],
    reporter: Reporter,
    output: IO[bytes],
) -> None:
    model = _model(query.model)
    task = SavedModel.find(model, query.changes, query.checkpoint, weights=False).task
    query = replace(query, model=model, changes=_with_full_paths(query.changes, task))
    named = list(dict.fromkeys([*filter(None, [source]), *users]))
    with _checked(task, workers, {"RUN": model}, named, users, reporter) as cluster:
        cluster.run(cluster_ranks.Prediction(query, source, cluster.places), output)
