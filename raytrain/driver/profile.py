"""`raytrain profile`: a short run that is timed, traced and then removed."""

import gzip
from collections.abc import Mapping
from contextlib import nullcontext
from typing import IO, Any

from raytrain.driver.bottleneck import Profile
from raytrain.driver.launchers import training_launcher
from raytrain.driver.plan import Labels, new_metadata, plan_new_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.supervisor import Supervisor, TrialOptions
from raytrain.driver.watchdog import RunResult
from raytrain.engine.profiling import trace
from raytrain.engine.profiling.trainer import RESULT, TRACE, RankProfile
from raytrain.errors import RaytrainError
from raytrain.launch.signals import Signals
from raytrain.runs import profiles
from raytrain.runs.logs import LOG
from raytrain.runs.run import RunDir
from raytrain.settings import registry, until


class _ProfileSupervisor(Supervisor):
    def _introduction(self) -> list[str]:
        return [*self.plan.describe(), "Profiling the first of those steps. No run is kept."]


def _error(run: RunDir, result: RunResult, signals: Signals) -> RaytrainError:
    """The reason was written for a run whose folder stays."""
    reason = (result.reason or "").replace("Resume with ", "Try ")
    reason = reason.replace(" The last good checkpoint stays.", "")
    if (pointer := f"Their output is in {run.folder.path / LOG}.") in reason:
        end = run.folder.read(LOG)[-2000:].decode(errors="replace").strip()
        reason = reason.replace(pointer, end and f"The end of their output:\n{end}")
    error = RaytrainError(reason.strip())
    error.exit_status = result.exit_status or signals.exit_status or 1
    return error


def profile(
    settings: Mapping[str, Any],
    workers: int | None,
    steps: int,
    output: IO[bytes],
    compressed: bool,
    reporter: Reporter,
    started: float,
) -> Profile:
    """Time so many `steps`, and write the trace of a few more to `output`."""
    last = {key: value for key, value in settings.items() if not key.startswith(until.PREFIX)}
    settings = last | {"train.patience": 0}
    with training_launcher(lambda: registry.configure(settings), workers) as (task, launcher):
        plan = plan_new_run(task, Labels(), launcher.resources, reporter)
        options = TrialOptions(test=False, own_writer=False, timed_steps=steps)
        resources = launcher.resources
        gpus = max(1, resources.all_gpus()) if plan.placement.device == "cuda" else 0
        cores = resources.cores() if resources.local_workers == resources.workers else None
        with profiles.temporary() as folder:
            with Signals() as signals:
                supervisor = _ProfileSupervisor(plan, launcher, reporter, signals, started, options)
                run = supervisor.create(folder.path, new_metadata(plan, Labels(), {}))
                if (result := supervisor.supervise(None)).status != "finished":
                    raise _error(run, result, signals)
            files, ranks = supervisor.attempt.folder, range(supervisor.state.workers)
            reporter.progress("Writing the trace", 0, 0)
            with gzip.GzipFile("", "wb", 6, output) if compressed else nullcontext(output) as file:
                trace.join((files.read(TRACE.format(rank)) for rank in ranks), file)
            found = [RankProfile(**files.read_json(RESULT.format(rank))) for rank in ranks]
    return Profile(supervisor.plan, found, gpus, cores)
