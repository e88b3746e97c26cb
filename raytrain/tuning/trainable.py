"""What Ray Tune's actors run. The host loads this too, so torch is imported late."""

import gc
import os
import queue
import threading
import time
import traceback
from contextlib import closing
from typing import Any

from ray.tune import Trainable

from raytrain.launch.ray.env import act_as_user
from raytrain.launch.request import LaunchRequest
from raytrain.runs.journal import curve
from raytrain.runs.run import RunDir
from raytrain.search.record import Ending, Search
from raytrain.search.scheduler import TrialJob
from raytrain.system import memory

TIME, COST = "validations", "cost"


def rung_result(search: Search, run: RunDir, count: int) -> dict[str, Any]:
    """Return what ASHA judges: the best of a trial's first validations."""
    scores = list(curve(run.folder, search.spec.objective).values())[:count]
    return {TIME: count, COST: min(map(search.spec.cost, scores))}


class TrialActor(Trainable):
    """Runs one trial's job after another. A step lasts until ASHA has to decide, or to the end.

    With no job it idles. That keeps it alive while the search waits for other trials, where
    Tune would end it, and a new one would take seconds to import torch.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self.request: LaunchRequest = config["request"]
        self.results: queue.Queue[dict[str, Any]] = queue.Queue()
        self.thread: threading.Thread | None = None
        self.trial_run: Any = None

    def step(self) -> dict[str, Any]:
        if self.config["job"] is None:
            time.sleep(0.1)
            return {"idle": True}
        if self.thread:
            self.trial_run.resume()
        else:
            self.thread = threading.Thread(target=self._run_job, daemon=True)
            self.thread.start()
        return self.results.get()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self.thread:
            self.thread.join()  # a trial that ASHA has stopped is saving

    def _run_job(self) -> None:
        try:
            act_as_user(self.request)
            os.environ.update(self.config["environment"])
            assert self.request.attempt
            search, job = Search(RunDir(self.request.attempt.run.path)), self.config["job"]
            try:
                self._train(search, job)
            except Exception:  # noqa: BLE001 (a task's bug fails its trial, and not the search)
                search.end(job.trial.name, Ending("failed", traceback.format_exc().rstrip()))
        except BaseException:  # noqa: BLE001 (not even that could be recorded, so Tune is to know)
            traceback.print_exc()
            os._exit(1)
        finally:
            for thread in threading.enumerate():
                if thread.name == "worker":
                    thread.join(5)
                    if thread.is_alive():  # it hangs, so the next trial needs a new actor
                        os._exit(1)
            if self._gpu_is_lost():  # Tune then starts a new actor, which finds the trial's end
                os._exit(1)
            self.results.put({"done": True, "over": True})

    def _gpu_is_lost(self) -> bool:
        """Free the trial's memory, and say whether a CUDA fault would fail the next trial too."""
        import torch

        from raytrain.engine.devices import fault_of

        own = self.request.device == "cuda" and self.request.workers == 1
        failed = self.trial_run and self.trial_run.hardware_failed
        if own and (failed or fault_of(torch.device("cuda"))):
            return True
        gc.collect()
        if own:
            torch.cuda.empty_cache()  # other trials may share the GPU
        return False

    def _train(self, search: Search, job: TrialJob) -> None:
        from raytrain.tuning.trial import TrialRun, trial_launcher

        def on_pause(count: int) -> None:
            if search.spec.scheduler == "asha":
                self.results.put(rung_result(search, self.trial_run.run, count))

        memory.tune_for_training()  # before the first model exists, or that could never be freed
        self.trial_run = TrialRun(search, job, on_pause)
        with closing(trial_launcher(self.request, self.config["gpus"])) as launcher:
            launcher.resources.asked = search.spec.workers
            self.trial_run.train(launcher)
