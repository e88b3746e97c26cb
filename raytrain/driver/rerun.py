"""A new run with a stored run's settings and code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrain.config import values
from raytrain.driver import past
from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.plan import Labels, RunPlan, new_metadata, plan_new_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.submit import start
from raytrain.driver.supervisor import record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.errors import UsageError
from raytrain.runs.run import RunDir, RunMetadata, Source
from raytrain.search.pbt import settings_through
from raytrain.search.ranking import best_run_of
from raytrain.settings import registry
from raytrain.task import AnyTask
from raytrain.tracking.provenance import COMMIT, provenance

NOT_IN_DATA = ("task", "seed", "train", "optim", "checkpoint", "tracking")
"""With changes only to these, another fingerprint is not what the user asked for."""


def trained_run(named: RunDir) -> RunDir:
    """Return a run itself, or a search's winner."""
    if (run := best_run_of(named)).identity.kind == "search":
        raise UsageError(
            f"{run.name} is a search without a winner. Name one of its trials, or finish it: "
            f"raytrain resume {run.name}"
        )
    return run


def inherited(run: RunDir, labels: Labels) -> Labels:
    """The experiment and tags are the run's, unless others are given."""
    identity = run.identity
    tags = {k: text for k, text in identity.tags.items() if not (identity.parent and k == "search")}
    return Labels(labels.name, labels.experiment or identity.experiment, tags | dict(labels.tags))


def derived_metadata(run: RunDir, plan: RunPlan, labels: Labels, step: int | None) -> RunMetadata:
    origin = provenance(plan.task)
    if (code := run.code()) and code == registry.code_of(plan.task):  # the checkout has moved on
        origin = {key: text for key, text in origin.items() if key not in COMMIT}
        origin |= {key: text for key, text in run.identity.provenance.items() if key in COMMIT}
    source = Source(run=run.name, id=run.identity.id, step=step)
    return replace(new_metadata(plan, labels, origin), source=source)


def _stale_defaults(before: AnyTask, task: AnyTask, changes: Mapping[str, Any]) -> list[str]:
    """Another model, say, may have other defaults, which the recorded values win over."""
    old, now = (each.defaults_for(values(each.config)) for each in (before, task))
    moved = {k: x for k, x in now.items() if x != old.get(k) and k not in changes}
    told = " ".join(f"{key}={value}" for key, value in moved.items())
    return [f"All other settings stay, though a new run like this defaults to {told}."] * bool(told)


def _warnings(run: RunDir, before: AnyTask, plan: RunPlan, changes: Mapping[str, Any]) -> list[str]:
    warnings = _stale_defaults(before, plan.task, changes)
    if all(key.partition(".")[0] in NOT_IN_DATA for key in changes):
        warnings += filter(None, [past.other_data(run, plan)])
    if run.code_digests()[1:]:
        warnings.append(f"{run.name} changed its code as it trained, and only the last is stored.")
    return warnings


def rerun(
    named: RunDir,
    changes: Mapping[str, Any],
    workers: Workers | None,
    labels: Labels,
    reporter: Reporter,
    started: float,
) -> tuple[RunDir, RunResult]:
    run = trained_run(named)
    progress, state, labels = run.run_progress(), run.state(), inherited(run, labels)
    history = settings_through(run, progress.step if progress else 0)
    with training_launcher(
        lambda: past.with_changes(run, run.task(history), changes),
        workers,
        state.elastic or state.workers,
    ) as (task, launcher):
        record_killed_runs(reporter)
        before, plan = run.task(history), plan_new_run(task, labels, launcher.resources, reporter)
        plan = past.as_before(run, before, plan, "rerun")
        plan = plan.warning(*_warnings(run, before, plan, changes))
        plan = replace(plan, notes=[f"A rerun of {run.name}.", *plan.notes])
        return start(
            plan, derived_metadata(run, plan, labels, None), labels, launcher, reporter, started
        )
