"""The helper process that holds a private Ray, in which Tune carries out a search's agenda.

Tune's own snapshots are seconds old after a crash, so they are not used: the folders are.
"""

import os
import traceback
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raytrain.launch.ray import host
from raytrain.runs.journal import curve
from raytrain.runs.run import RunDir
from raytrain.search.record import CUT, Ending, Search, Trial
from raytrain.search.scheduler import HALVING, TrialJob, TrialScheduler
from raytrain.storage import s3

SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only results at a rung have a cost
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_WARN_THRESHOLD_S": "60",
}
JOB_VARIABLES = ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR")
DIED = (
    "Its process died again and again. The system may be killing it for lack of memory, or its "
    "GPU may be failing."
)


class Dispatcher:
    """Hands Tune the agenda's orders, and an idle one while the agenda waits."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        self.scheduler, self._orders = scheduler, scheduler.orders()
        self._next: TrialJob | None = None
        self._given: dict[str, Trial] = {}
        self.exhausted = False

    def __getstate__(self) -> None:
        """Tune pickles whatever it is given, for snapshots that are never read."""

    def ready(self) -> bool:
        """Whether an idle actor has something better to do, or can go."""
        try:
            self._next = self._next or next(self._orders)
        except StopIteration:
            self.exhausted = True
        return self.exhausted or self._next is not None

    def take(self, ticket: str) -> TrialJob | None:
        order, self._next = self._next, None
        if order:
            self._given[ticket] = order.trial
        return order

    def complete(self, ticket: str, result: dict[str, Any] | None, died: bool) -> None:
        if trial := self._given.pop(ticket, None):
            cut = None if (result or {}).get("over") else CUT
            self.scheduler.done(trial, Ending("failed", DIED) if died else cut)


def _searcher(dispatcher: Dispatcher, idling: bool) -> Any:
    """On a cluster no actor idles: it would hold what a trial that lost its node needs."""
    from ray.tune.search import Searcher

    class FromAgenda(Searcher):
        def suggest(self, trial_id: str) -> Any:
            if dispatcher.ready() and dispatcher.exhausted:
                return Searcher.FINISHED
            order = dispatcher.take(trial_id)
            return {"order": order and asdict(order)} if order or idling else None

        def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
            dispatcher.complete(trial_id, result, error)

        def save(self, checkpoint_path: str) -> None:
            """The search's folder has it all."""

    return FromAgenda()


def _scheduler(scheduler: TrialScheduler) -> Any:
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


def _resources(order: dict[str, Any]) -> dict[str, float]:
    """Return what a trial's actor holds. With several workers, those ask for their own."""
    job = order["job"]
    if job["workers"] > 1:
        return {"memory": 1.0}
    # On one machine the command has fitted `at_once`, so no trial is to wait for a CPU.
    whole = host.worker_resources(job["device"], order.get("cpus", 0.001))
    # Ray counts in ten-thousandths, and rounding up would leave the last trial out.
    return {name: max(1, int(1e4 * n) // order["on_each_gpu"]) / 1e4 for name, n in whole.items()}


def _run(order: dict[str, Any], scratch: Path) -> None:
    import ray
    from ray import tune

    from raytrain.tuning.trainable import TrialActor

    job = order["job"]
    scheduler = TrialScheduler(Search(RunDir(s3.parse(job["run"]))))
    dispatcher, at_once = Dispatcher(scheduler), order["at_once"]
    os.environ.update(SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(at_once))
    shared = {
        **{"search": job["run"], "home": order["home"], "cwd": order["cwd"]},
        **{"workers": job["workers"], "device": job["device"]},
        **{"scratch": str(scratch), "gpus": int(ray.cluster_resources().get("GPU", 0))},
    }
    if "cluster" in order:  # with which a trial of several workers connects as this process did
        shared["cluster"] = {name: os.environ[name] for name in JOB_VARIABLES}
    tune.Tuner(
        tune.with_resources(TrialActor, _resources(order)),
        param_space=shared,
        tune_config=tune.TuneConfig(
            search_alg=_searcher(dispatcher, "cluster" not in order),
            scheduler=_scheduler(scheduler),
            num_samples=-1,
            max_concurrent_trials=at_once,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            storage_path=str(scratch / "tune"),
            stop=lambda ticket, result: "idle" in result and dispatcher.ready(),
            failure_config=tune.FailureConfig(max_failures=order["restarts"]),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    if not dispatcher.exhausted:
        raise RuntimeError("Tune ended before the search did")


def search(order: dict[str, Any], scratch: Path) -> dict[str, Any]:
    ending: dict[str, Any] = {"pulses": [], "deaths": {}, "error": None}
    try:
        _run(order, scratch)
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        traceback.print_exc()
        ending["error"] = f"Ray Tune failed: {type(error).__name__}: {error}"
    return ending


if __name__ == "__main__":
    host.main(search, ["raytrain.tuning.trainable", "raytrain.tuning.trial"])
