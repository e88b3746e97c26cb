"""Resuming a run, after checking that the changes leave its past as it was."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain.config import Auto, resumable, values
from raytrain.data import corrections
from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.plan import RunPlan, plan_run
from raytrain.driver.reporter import Reporter
from raytrain.driver.supervisor import Supervisor, record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.engine.checkpoint.checkpointer import resume_point
from raytrain.engine.checkpoint.init import model_outline
from raytrain.engine.optim.optimizer import trained_names
from raytrain.engine.plan import Plan
from raytrain.engine.state import TrainState
from raytrain.errors import UsageError, listing
from raytrain.launch.base import Launcher
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, SILENCE_S, Attempt, AttemptStatus
from raytrain.runs.checkpoints import FROZEN, Checkpoint
from raytrain.runs.journal import METRICS, Tail
from raytrain.runs.run import INSTALLED, PARAMETER_ORDER, RunDir
from raytrain.settings import project, registry
from raytrain.storage.local import to_json
from raytrain.task import AnyTask
from raytrain.tracking.provenance import imported_versions, provenance
from raytrain.tracking.sync import target


def _counted(run: RunDir, task: AnyTask) -> Plan:
    """A plan that counts the run's steps, without its data."""
    identity = run.identity
    return Plan(task.config, identity.examples["train"], per_epoch=identity.steps_per_epoch)


def changed_task(run: RunDir, changes: Mapping[str, Any]) -> AnyTask:
    before = run.task()
    if "train.epochs" in changes:  # a recorded train.steps would win over it
        changes = {"train.steps": None, **changes}
    if str(changes.get("train.micro_batches")).lower() == "auto":  # from the number that it has
        changes = {**changes, "train.micro_batches": Auto(before.config.train.micro_batches or 0)}
    named = str(changes.get("task", run.identity.task))
    if registry.short_name(named) != run.identity.task:
        raise UsageError(f"task cannot change: {run.name} is a {run.identity.task} run.")
    if registry.is_file(named) and run.code():  # as the file is now, perhaps with a bug fixed
        after = registry.configure(values(before.config) | dict(changes))
    else:
        after = registry.amend(before, changes)
    old, new, free = values(before.config), values(after.config), resumable(before.settings)
    fixed = [key for key in new if key not in [*free, "task"] and new[key] != old.get(key)]
    if fixed:
        told = ", ".join(f"{key} (from {old.get(key)} to {new[key]})" for key in fixed)
        raise UsageError(
            f"Changing {told} would change the steps already taken. To start from these weights "
            f"with other settings, submit a new run with train.init_from={run.name}. "
            f"A resume may change: {', '.join(free)}."
        )
    return after


def _other_code(run: RunDir, task: AnyTask) -> list[str]:
    file, code = task.config.task, registry.code_of(task)
    if code != run.code():
        return [f"The run resumes with {file} as it is now, and not as it began."]
    if changed := project.changed(code, Path(file)):
        others = f" (and {len(changed) - 1:,} more)" if changed[1:] else ""
        return [
            f"{changed[0]}{others} has changed, and the run resumes with its own copy. "
            "To use the new one: "
            f"raytrain resume {run.name} task={shlex.quote(file)}"
        ]
    return []


def _check_new_code(run: RunDir, task: AnyTask, checkpoint: Checkpoint) -> None:
    """Refuse it before the run's own code is replaced."""
    model, stored = model_outline(task, run.assets()), checkpoint.stored_weights()
    own, buffers = model.state_dict(), dict(model.named_buffers())
    differences = [
        *(f"{name} is gone" for name in stored if name not in own),
        *(f"{name} is new" for name in own if name not in stored),
        *(
            f"{name} is {list(own[name].shape)}, and was {list(each.shape)}"
            for name, each in stored.items()
            if name in own and name not in buffers and own[name].shape != each.shape
        ),
    ]
    if differences:
        raise UsageError(
            f"The model of {task.config.task} does not fit the checkpoint:{listing(differences)}\n"
            f"To start from the weights that fit, submit a new run with train.init_from={run.name}."
        )


def _old_order(run: RunDir, before: AnyTask, checkpoint: Checkpoint) -> list[str] | None:
    """Format 1 has the optimizer's state by position, which only the old code can explain."""
    if FROZEN in checkpoint.manifest() or run.folder.exists(PARAMETER_ORDER):
        return None
    return trained_names(model_outline(before, run.assets()), before.config.optim)


def _fit_to_past(run: RunDir, before: AnyTask, last: AttemptStatus, plan: RunPlan) -> RunPlan:
    """Keep the horizon and the threads, and warn of what can still differ."""
    # A run that recorded no hub revision, say, must not be given today's.
    past, free = values(before.config), resumable(before.settings)
    unknown = [k for k in plan.prepared.settings if k not in free and past.get(k, "") is None]
    plan = replace(plan, task=registry.amend(plan.task, dict.fromkeys(unknown)))
    config, steps, placement = plan.task.config, plan.batches.steps, plan.placement
    old = _counted(run, before)
    warnings = list(placement.warnings)
    if config.optim.schedule in ("linear", "cosine") and steps != old.steps:
        task = registry.amend(plan.task, {"optim.horizon": config.optim.horizon or old.horizon})
        plan = replace(plan, task=task, batches=_counted(run, task))
        if steps > old.horizon:
            warnings.append(
                f"The {config.optim.schedule} schedule ends at step {old.horizon:,}, as recorded. "
                f"After it the rate stays at {config.optim.lr * config.optim.floor:.3g}."
            )
    threads = placement.threads
    if placement.workers == last.workers and config.train.threads == before.config.train.threads:
        threads = last.threads
    now = provenance(plan.task)
    for key in ("version.raytrain", "version.torch"):
        if (then := run.identity.provenance.get(key)) != now.get(key):
            warnings.append(
                f"The run began with {key.removeprefix('version.')} {then}, and this is "
                f"{now.get(key)}: the results may differ in their last bits."
            )
    for key, version in imported_versions(plan.task).items():
        if (
            key != "version.torch"
            and (then := run.identity.provenance.get(key, version)) != version
        ):
            warnings.append(
                f"The run began with {key.removeprefix('version.')} {then}, which the task uses, "
                f"and this is {version}."
            )
    if run.identity.provenance.get(INSTALLED, now.get(INSTALLED)) != now.get(INSTALLED):
        warnings.append("The task's installed code has changed since the run began.")
    warnings += _other_code(run, plan.task)
    placement = replace(placement, threads=threads, warnings=tuple(warnings))
    return replace(plan, placement=placement)


def check_same_data(run: RunDir, plan: RunPlan, remedy: str | None = None) -> None:
    if (now := plan.prepared.fingerprint) != run.identity.fingerprint:
        remedy = remedy or (
            "Restore it, give its new place as data.path, or submit a new run with "
            f"train.init_from={run.name}."
        )
        path = plan.task.config.data.path or "(the built-in sample)"
        raise UsageError(
            f"The data at data.path={path} has changed since {run.name} began: its fingerprint "
            f"was {run.identity.fingerprint}, and is {now}. {remedy}"
            + corrections.since(run.identity.provenance, run.identity.task)
        )


def await_end(run: RunDir, reporter: Reporter) -> Attempt:
    """Return the last attempt. An owner elsewhere that has fallen silent is given its time."""
    told = False
    while not (state := run.state()).ended and state.elsewhere:
        if (silence := time.time() - state.heartbeat) < HEARTBEAT_S * 3:
            time.sleep(HEARTBEAT_S * 3 - max(0, silence))
            if run.state().heartbeat != state.heartbeat:
                break
        if not told:
            left = SILENCE_S - (time.time() - state.heartbeat)
            reporter.say(f"{run.name} has fallen silent. In {left:.0f} s it counts as ended.")
        told = True
        time.sleep(1.0)
    return run.require_ended()


def resume(
    run: RunDir,
    changes: Mapping[str, Any],
    workers: Workers | None,
    reporter: Reporter,
    started: float,
) -> RunResult:
    usual = (state := run.state()).elastic or state.workers
    with training_launcher(lambda: changed_task(run, changes), workers, usual) as (_, launcher):
        record_killed_runs(reporter, run)
        return _resume(run, changes, launcher, reporter, started)


def _resume(
    run: RunDir, changes: Mapping[str, Any], launcher: Launcher, reporter: Reporter, started: float
) -> RunResult:
    last = await_end(run, reporter)
    before = run.task()
    task = changed_task(run, changes)
    steps = _counted(run, task).steps
    taken = max((record["step"] for record in Tail(run.folder, METRICS).read()), default=0)
    checkpoint, damage = resume_point(run)
    saved = TrainState.from_json(checkpoint.manifest()["progress"]) if checkpoint else TrainState()
    if steps < (taken := max(taken, saved.step)):
        key = "train.steps" if task.config.train.steps else "train.epochs"
        raise UsageError(f"{key} asks for {steps:,} steps, and {taken:,} have been taken.")
    if last.state().status == "finished" and not damage:
        if saved.step >= steps:
            reporter.say(
                f"{run.name} has finished. To extend it, raise train.steps or train.epochs."
            )
            return RunResult("finished")
        if saved.out_of_patience(task.config):
            reporter.say(
                f"{run.name} stopped early. To resume, raise train.patience or set it to 0."
            )
            return RunResult("finished")

    try:
        plan = plan_run(task, launcher.resources, reporter, run)
    except corrections.CorrectedError as error:
        told = corrections.since(run.identity.provenance, run.identity.task)
        raise UsageError(f"{error}{told}") from None
    check_same_data(run, plan)
    plan = _fit_to_past(run, before, last.state(), plan)
    order = None
    if checkpoint and registry.code_of(task) != run.code():
        _check_new_code(run, task, checkpoint)
        order = _old_order(run, before, checkpoint)
    with Signals() as signals:
        supervisor = Supervisor(plan, launcher, reporter, signals, started)
        supervisor.take_over(run, last)
        if order:
            run.folder.write(PARAMETER_ORDER, to_json(order))
        run.record_code(registry.code_of(task))
        run.record_config(plan.task.config)
        return supervisor.supervise(target(run))
