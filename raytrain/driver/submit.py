"""Starting a new run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.past import code_changed_since
from raytrain.driver.plan import Labels, RunPlan, new_metadata, plan_new_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.supervisor import Supervisor, record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.errors import RaytrainError
from raytrain.launch.base import Launcher
from raytrain.launch.signals import Signals
from raytrain.runs import home
from raytrain.runs.run import RunDir, RunMetadata
from raytrain.search.record import BEST
from raytrain.settings import registry
from raytrain.storage import s3
from raytrain.task import AnyTask
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri


def stale_configs(task: AnyTask, configs: Sequence[str]) -> Iterator[str]:
    """Warn of each config file that is a run's or a search's, whose code was another."""
    for file in configs:
        path = (
            s3.location(file, "--config")
            if "://" in file
            else Path(os.path.realpath(os.path.expanduser(file)))
        )
        with suppress(RaytrainError, OSError):  # most configs lie in no run
            run = RunDir(path.parent.parent if path.match(BEST) else path.parent)
            yield from filter(None, [code_changed_since(run, task)])


def dry_run(
    settings: Mapping[str, Any],
    workers: Workers | None,
    labels: Labels,
    reporter: Reporter,
    configs: Sequence[str] = (),
) -> RunPlan:
    """Make all the checks of `submit`, and start nothing."""
    with training_launcher(lambda: registry.configure(settings), workers) as (task, launcher):
        record_killed_runs(reporter)
        launcher.resources.sharing = True  # a check does not wait for a run to end
        plan = plan_new_run(task, labels, launcher.resources, reporter)
        return plan.warning(*stale_configs(plan.task, configs))


def submit(
    settings: Mapping[str, Any],
    workers: Workers | None,
    labels: Labels,
    reporter: Reporter,
    started: float,
    configs: Sequence[str] = (),
) -> tuple[RunDir, RunResult]:
    """`configs` names the files that some of the settings came from."""
    with training_launcher(lambda: registry.configure(settings), workers) as (task, launcher):
        record_killed_runs(reporter)
        plan = plan_new_run(task, labels, launcher.resources, reporter)
        plan = plan.warning(*stale_configs(plan.task, configs))
        metadata = new_metadata(plan, labels, provenance(plan.task))
        return start(plan, metadata, labels, launcher, reporter, started)


def start(
    plan: RunPlan,
    metadata: RunMetadata,
    labels: Labels,
    launcher: Launcher,
    reporter: Reporter,
    started: float,
    files: Mapping[str, bytes] = {},
    fill: Callable[[RunDir], None] = lambda run: None,
) -> tuple[RunDir, RunResult]:
    """Create a run with these further files, let `fill` add large ones, and train it."""
    with Signals() as signals:
        supervisor = Supervisor(plan, launcher, reporter, signals, started)
        run = supervisor.create(home.new_path(labels.name, metadata.task), metadata, files)
        try:
            fill(run)
        except BaseException:
            run.folder.remove()
            raise
        return run, supervisor.supervise(named_uri())
