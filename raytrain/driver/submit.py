"""Starting a new run."""

from collections.abc import Mapping
from typing import Any

from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.plan import Labels, RunPlan, new_metadata, plan_new_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.supervisor import Supervisor, record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.launch.signals import Signals
from raytrain.runs import home
from raytrain.runs.run import RunDir
from raytrain.settings import registry
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri


def dry_run(
    settings: Mapping[str, Any], workers: Workers | None, labels: Labels, reporter: Reporter
) -> RunPlan:
    """Make all the checks of `submit`, and start nothing."""
    with training_launcher(lambda: registry.configure(settings), workers) as (task, launcher):
        record_killed_runs(reporter)
        return plan_new_run(task, labels, launcher.resources, reporter)


def submit(
    settings: Mapping[str, Any],
    workers: Workers | None,
    labels: Labels,
    reporter: Reporter,
    started: float,
) -> tuple[RunDir, RunResult]:
    with training_launcher(lambda: registry.configure(settings), workers) as (task, launcher):
        record_killed_runs(reporter)
        plan = plan_new_run(task, labels, launcher.resources, reporter)
        metadata = new_metadata(plan, labels, provenance(plan.task))
        with Signals() as signals:
            supervisor = Supervisor(plan, launcher, reporter, signals, started)
            run = supervisor.create(home.new_path(labels.name, metadata.task), metadata)
            return run, supervisor.supervise(named_uri())
