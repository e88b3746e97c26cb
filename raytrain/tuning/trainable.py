"""What Ray Tune's actors run. The host loads this too, so torch is imported late."""

import gc
import os
import queue
import threading
import time
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from ray.tune import Trainable

from raytrain.launch.ray.env import act_as_user
from raytrain.runs.journal import curve
from raytrain.runs.run import RunDir
from raytrain.search.record import Ending, Search, Trial
from raytrain.search.scheduler import TrialJob
from raytrain.storage import s3
from raytrain.system import memory

TIME, COST = "validations", "cost"


def rung_result(search: Search, run: RunDir, count: int) -> dict[str, Any]:
    """Return what ASHA judges: the best of a trial's first validations."""
    scores = list(curve(run.folder, search.spec.objective).values())[:count]
    return {TIME: count, COST: min(map(search.spec.cost, scores))}


class TrialActor(Trainable):
    """Carries out one order after another. A step lasts until ASHA has to decide, or to the end.

    With no order it idles. That keeps it alive while the search waits for other trials, where
    Tune would end it, and a new one would take seconds to import torch.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self.results: queue.Queue[dict[str, Any]] = queue.Queue()
        self.thread: threading.Thread | None = None
        self.trial_run: Any = None

    def step(self) -> dict[str, Any]:
        if self.config["order"] is None:
            time.sleep(0.1)
            return {"idle": True}
        if self.thread:
            self.trial_run.resume()
        else:
            self.thread = threading.Thread(target=self._carry_out, daemon=True)
            self.thread.start()
        return self.results.get()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        if self.thread:
            self.thread.join()  # a trial that ASHA has stopped is saving

    def _carry_out(self) -> None:
        config, order = self.config, self.config["order"]
        try:
            act_as_user(config)
            os.environ.update(config.get("cluster", {}))
            search, trial = Search(RunDir(s3.parse(config["search"]))), Trial(*order["trial"])
            pause_points = tuple(order["pause_points"])
            try:
                self._train(search, TrialJob(trial, order["test"], pause_points, order["deadline"]))
            except Exception:  # noqa: BLE001 (a task's bug fails its trial, and not the search)
                search.end(trial.name, Ending("failed", traceback.format_exc().rstrip()))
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

        own = self.config["device"] == "cuda" and self.config["workers"] == 1
        failed = self.trial_run and self.trial_run.hardware_failed
        if own and (failed or fault_of(torch.device("cuda"))):
            return True
        gc.collect()
        if own:
            torch.cuda.empty_cache()  # other trials may share the GPU
        return False

    def _train(self, search: Search, order: TrialJob) -> None:
        from raytrain.launch.base import InProcess, Launcher
        from raytrain.launch.ray.nested import Nested
        from raytrain.launch.ray.on_cluster import Cluster
        from raytrain.tuning.trial import TrialRun

        def on_pause(count: int) -> None:
            if search.spec.scheduler == "asha":
                self.results.put(rung_result(search, self.trial_run.run, count))

        memory.tune_for_training()  # before the first model exists, or that could never be freed
        self.trial_run = TrialRun(search, order, on_pause)
        workers, scratch = self.config["workers"], Path(self.config["scratch"])
        launcher: Launcher = InProcess()
        if workers > 1 and "cluster" in self.config:
            launcher = Cluster(workers, workers, checked=True)
        elif workers > 1:
            launcher = Nested(workers, self.config["gpus"], scratch)
        launcher.asked = search.spec.workers
        with closing(launcher):
            self.trial_run.carry_out(launcher)
