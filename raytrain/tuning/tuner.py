"""Running a search's trials with Ray Tune, in the Ray host.

Tune's own snapshots are seconds old after a crash, so they are not used: the folders are.
"""

import os
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from raytrain.launch.ray import env
from raytrain.launch.request import RAY_OUT_OF_MEMORY, LaunchRequest, LaunchResult
from raytrain.runs.journal import curve
from raytrain.runs.run import RunDir
from raytrain.search.record import CUT, Ending, Search, Trial
from raytrain.search.scheduler import HALVING, TrialJob, TrialScheduler

DIED = (
    "Its process died again and again. The system may be killing it for lack of memory, or its "
    "GPU may be failing."
)


class Concurrency(NamedTuple):
    trials: int
    """How many run at a time."""
    on_each_gpu: int
    restarts: int
    """How often a trial's actor is replaced."""


class Dispatcher:
    """Hands Tune the scheduler's jobs, and an idle one while the scheduler waits."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        self.scheduler, self._jobs = scheduler, scheduler.jobs()
        self._next: TrialJob | None = None
        self._given: dict[str, Trial] = {}
        self.exhausted = False

    def __getstate__(self) -> None:
        """Tune pickles whatever it is given, for snapshots that are never read."""

    def ready(self) -> bool:
        """Whether an idle actor has something better to do, or can go."""
        try:
            self._next = self._next or next(self._jobs)
        except StopIteration:
            self.exhausted = True
        return self.exhausted or self._next is not None

    def take(self, trial_id: str) -> TrialJob | None:
        job, self._next = self._next, None
        if job:
            self._given[trial_id] = job.trial
        return job

    def complete(self, trial_id: str, result: dict[str, Any] | None, died: bool) -> None:
        if trial := self._given.pop(trial_id, None):
            cut = None if (result or {}).get("over") else CUT
            self.scheduler.done(trial, Ending("failed", DIED) if died else cut)


def _searcher(dispatcher: Dispatcher, idling: bool) -> Any:
    """On a cluster no actor idles: it would hold what a trial that lost its node needs."""
    from ray.tune.search import Searcher

    class FromAgenda(Searcher):
        def suggest(self, trial_id: str) -> Any:
            if dispatcher.ready() and dispatcher.exhausted:
                return Searcher.FINISHED
            job = dispatcher.take(trial_id)
            return {"job": job} if job or idling else None

        def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
            dispatcher.complete(trial_id, result, error)

        def save(self, checkpoint_path: str) -> None:
            """The search's folder has it all."""

    return FromAgenda()


def _asha(scheduler: TrialScheduler) -> Any:
    """Return ASHA, told what the trials of earlier commands reached."""
    from ray.tune.schedulers import ASHAScheduler

    from raytrain.tuning.trainable import COST, TIME, rung_result

    if not (rungs := scheduler.rungs()):
        return None
    search = scheduler.search
    asha: Any = ASHAScheduler(TIME, COST, "min", 2 * rungs[-1], rungs[0], HALVING)
    for run in search.runs():
        stand_in = SimpleNamespace(trial_id=run.name)
        asha.on_trial_add(None, stand_in)
        judged = len(curve(run.folder, search.spec.objective)) + (search.ending(run.name) == CUT)
        for rung in rungs:
            if rung < judged:
                asha.on_trial_result(None, stand_in, rung_result(search, run, rung))
    return asha


def _survive_memory_kills() -> None:
    """Tune would end the whole search when Ray's memory monitor kills one actor:

    https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/air/execution/_internal/actor_manager.py#L290
    """
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import OutOfMemoryError, RayActorError

    manager: Any = RayActorManager
    failed = manager._actor_task_failed

    def as_a_death(self: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, OutOfMemoryError):
            exception = RayActorError(error_msg=f"OutOfMemoryError: {exception}")
        failed(self, tracked_actor_task, exception)

    manager._actor_task_failed = as_a_death


def _memory_watch(search: Search) -> Any:
    """Only Tune learns that Ray killed an actor for memory. The trial's next one needs to know."""
    from ray.tune import Callback

    class MemoryWatch(Callback):
        def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            latest = Path(trial.error_file).read_text().rpartition("Failure #")[2]
            job, killed = trial.config["job"], RAY_OUT_OF_MEMORY.search(latest)
            if job and killed and (run := search.open(job.trial.name)):
                run.attempts()[-1].mark_killed_for_memory()

    return MemoryWatch()


def _resources(request: LaunchRequest, on_each_gpu: int) -> dict[str, float]:
    """Return what a trial's actor holds. With several workers, those ask for their own."""
    if request.workers > 1:
        return {"memory": 1.0}
    # Ray counts in ten-thousandths, and rounding up would leave the last trial out.
    return {k: max(1, int(1e4 * n) // on_each_gpu) / 1e4 for k, n in request.bundle().items()}


def _run(concurrency: Concurrency, request: LaunchRequest) -> None:
    import ray
    from ray import tune

    from raytrain.tuning.trainable import TrialActor

    assert request.attempt
    scheduler = TrialScheduler(Search(RunDir(request.attempt.run.path)))
    dispatcher = Dispatcher(scheduler)
    _survive_memory_kills()
    os.environ.update(env.TUNE_SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(concurrency.trials))
    # With these, a trial of several workers connects to the cluster as this process did.
    names = ("RAY_ADDRESS", env.JOB_CONFIG) if request.on_cluster else ()
    tune.Tuner(
        tune.with_resources(TrialActor, _resources(request, concurrency.on_each_gpu)),
        param_space={
            "request": request,
            "gpus": int(ray.cluster_resources().get("GPU", 0)),
            "environment": {name: os.environ[name] for name in names},
        },
        tune_config=tune.TuneConfig(
            search_alg=_searcher(dispatcher, not request.on_cluster),
            scheduler=_asha(scheduler),
            num_samples=-1,
            max_concurrent_trials=concurrency.trials,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            storage_path=str(request.scratch / "tune"),
            stop=lambda trial_id, result: "idle" in result and dispatcher.ready(),
            failure_config=tune.FailureConfig(max_failures=concurrency.restarts),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[_memory_watch(scheduler.search)],
            verbose=0,
        ),
    ).fit()
    if not dispatcher.exhausted:
        raise RuntimeError("Tune ended before the search did")


def run_search(concurrency: Concurrency, request: LaunchRequest) -> LaunchResult:
    try:
        _run(concurrency, request)
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        traceback.print_exc()
        return LaunchResult(
            error=f"Ray Tune failed: {type(error).__name__}: {error}", complete=True
        )
    return LaunchResult(complete=True)
