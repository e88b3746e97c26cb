"""Planning from a stored run, for resume, rerun and fork: its task, and what has changed since."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain.config import DECAYS, Auto, resumable, values
from raytrain.data import corrections
from raytrain.driver.plan import RunPlan, plan_run
from raytrain.driver.reporter import Reporter
from raytrain.engine.checkpoint.init import model_outline
from raytrain.engine.optim.optimizer import trained_names
from raytrain.engine.plan import Plan
from raytrain.errors import UsageError, listing
from raytrain.launch.resources import Resources
from raytrain.runs.checkpoints import FROZEN, Checkpoint
from raytrain.runs.home import reference_to
from raytrain.runs.run import INSTALLED, PARAMETER_ORDER, RunDir
from raytrain.settings import project, registry
from raytrain.task import AnyTask
from raytrain.tracking.provenance import imported_versions, provenance


def counted(run: RunDir, task: AnyTask) -> Plan:
    """A plan that counts the run's steps, without its data."""
    identity = run.identity
    return Plan(task.config, identity.examples["train"], per_epoch=identity.steps_per_epoch)


def with_changes(run: RunDir, before: AnyTask, changes: Mapping[str, Any]) -> AnyTask:
    """Return the run's task as a user has changed it. Naming its file takes that as it is now."""
    if "train.epochs" in changes:  # a recorded train.steps would win over it
        changes = {"train.steps": None, **changes}
    if str(changes.get("train.micro_batches")).lower() == "auto":  # from the number that it has
        changes = {**changes, "train.micro_batches": Auto(before.config.train.micro_batches or 0)}
    named = str(changes.get("task", run.identity.task))
    if registry.short_name(named) != run.identity.task:
        raise UsageError(f"task cannot change: {run.name} is a {run.identity.task} run.")
    if registry.is_file(named) and run.code():
        return registry.configure(values(before.config) | dict(changes))
    return registry.amend(before, changes)


def training_changes(before: AnyTask, after: AnyTask) -> dict[str, Any]:
    """Return the new values that would have changed the steps already taken."""
    old, free = values(before.config), [*resumable(before.settings), "task"]
    return {k: x for k, x in values(after.config).items() if k not in free and x != old.get(k)}


def plan_on_same_data(
    run: RunDir, before: AnyTask, task: AnyTask, resources: Resources, reporter: Reporter
) -> RunPlan:
    try:
        plan = plan_run(task, resources, reporter, run)
    except corrections.CorrectedError as error:
        told = corrections.since(run.identity.provenance, run.identity.task)
        raise UsageError(f"{error}{told}") from None
    check_same_data(run, plan)
    # A run that recorded no hub revision, say, must not be given today's.
    past, free = values(before.config), resumable(before.settings)
    unknown = [k for k in plan.prepared.settings if k not in free and past.get(k, "") is None]
    return replace(plan, task=registry.amend(plan.task, dict.fromkeys(unknown)))


def check_same_data(run: RunDir, plan: RunPlan, remedy: str | None = None) -> None:
    remedy = remedy or (
        "Restore it, give its new place as data.path, or submit a new run with "
        f"train.init_from={run.name}."
    )
    if told := other_data(run, plan, f" {remedy}"):
        raise UsageError(told)


def other_data(run: RunDir, plan: RunPlan, remedy: str = "") -> str | None:
    if (now := plan.prepared.fingerprint) == run.identity.fingerprint:
        return None
    path = plan.task.config.data.path or "(the built-in sample)"
    return (
        f"The data at data.path={path} has changed since {run.name} began: its fingerprint "
        f"was {run.identity.fingerprint}, and is {now}.{remedy}"
        + corrections.since(run.identity.provenance, run.identity.task)
    )


def check_fits(run: RunDir, task: AnyTask, checkpoint: Checkpoint) -> None:
    """Refuse a model with other names or shapes than the checkpoint's."""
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


def parameter_order(run: RunDir, before: AnyTask, checkpoint: Checkpoint) -> list[str] | None:
    """Format 1 has the optimizer's state by position, which only the old task can explain."""
    if FROZEN in checkpoint.manifest():
        return None
    known: list[str] | None = run.folder.read_json(PARAMETER_ORDER)
    return known or trained_names(model_outline(before, run.assets()), before.config.optim)


def with_old_horizon(run: RunDir, before: AnyTask, plan: RunPlan) -> RunPlan:
    """A decay keeps its end when the run's length changes, or the rate would jump."""
    optim, old = plan.task.config.optim, counted(run, before)
    if optim.schedule not in DECAYS or old.steps in (0, plan.batches.steps):
        return plan
    task = registry.amend(plan.task, {"optim.horizon": optim.horizon or old.horizon})
    plan = replace(plan, task=task, batches=counted(run, task))
    told = (
        f"The {optim.schedule} schedule ends at step {old.horizon:,}, as recorded. "
        f"After it the rate stays at {optim.lr * optim.floor:.3g}."
    )
    return plan.warning(told) if plan.batches.steps > old.horizon else plan


def as_before(run: RunDir, before: AnyTask, plan: RunPlan, command: str) -> RunPlan:
    """Keep the threads, and warn of what can still make the results differ."""
    last, placement = run.state(), plan.placement
    same = plan.task.config.train.threads == before.config.train.threads
    if same and placement.workers == last.workers:
        plan = replace(plan, placement=replace(placement, threads=last.threads))
    return plan.warning(*_other_versions(run, plan.task), *_other_code(run, plan.task, command))


def _other_versions(run: RunDir, task: AnyTask) -> list[str]:
    past, now, warnings = run.identity.provenance, provenance(task), []
    for key in ("version.raytrain", "version.torch"):
        if past.get(key) != now.get(key):
            warnings.append(
                f"The run began with {key.removeprefix('version.')} {past.get(key)}, and this is "
                f"{now.get(key)}: the results may differ in their last bits."
            )
    for key, version in imported_versions(task).items():
        if key != "version.torch" and (then := past.get(key, version)) != version:
            warnings.append(
                f"The run began with {key.removeprefix('version.')} {then}, which the task uses, "
                f"and this is {version}."
            )
    if past.get(INSTALLED, now.get(INSTALLED)) != now.get(INSTALLED):
        warnings.append("The task's installed code has changed since the run began.")
    return warnings


def _other_code(run: RunDir, task: AnyTask, command: str) -> list[str]:
    file, code = task.config.task, registry.code_of(task)
    who = "the run resumes with" if command == "resume" else f"the {command} has"
    if code != run.code():
        return [f"{who.capitalize()} {file} as it is now, and not as it began."]
    if changed := project.changed(code, Path(file)):
        others = f" (and {len(changed) - 1:,} more)" if changed[1:] else ""
        whose = "its own" if command == "resume" else f"{run.name}'s"
        again = shlex.join(["raytrain", command, reference_to(run), f"task={file}"])
        return [
            f"{changed[0]}{others} has changed, and {who} {whose} copy. To use the new one: {again}"
        ]
    return []


def code_changed_since(run: RunDir, task: AnyTask) -> str | None:
    """For a new run that has this one's config, and the code as it is now."""
    if registry.short_name(task.config.task) != run.identity.task:
        return None
    if (code := run.code()) and project.digest(code) != project.digest(registry.code_of(task)):
        return (
            f"The code of {task.config.task} has changed since {run.name} ran. To train with its "
            f"stored code: raytrain rerun {shlex.quote(reference_to(run))}"
        )
    now = provenance(task).get(INSTALLED)
    if run.identity.provenance.get(INSTALLED, now) != now:
        return f"The task's installed code has changed since {run.name} ran."
    return None
