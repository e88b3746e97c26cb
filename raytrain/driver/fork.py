"""A new run that goes on from another's checkpoint, optimizer state and position in the data."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from raytrain.config import DECAYS, values
from raytrain.driver import past
from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.plan import Labels, RunPlan, check_optimizer, check_until
from raytrain.driver.reporter import Reporter
from raytrain.driver.rerun import derived_metadata, inherited, trained_run
from raytrain.driver.submit import start
from raytrain.driver.supervisor import record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.engine.optim.scheduler import lr_scale
from raytrain.engine.state import TrainState
from raytrain.errors import RaytrainError, UsageError
from raytrain.runs import home
from raytrain.runs.checkpoints import MANIFEST, Checkpoint, checkpoints, copy_into, manifest_bytes
from raytrain.runs.journal import METRICS, lines_through
from raytrain.runs.run import EARLIER_CODE, PARAMETER_ORDER, RunDir, RunProgress
from raytrain.search.pbt import settings_through
from raytrain.settings import registry, until
from raytrain.storage.local import to_json
from raytrain.task import AnyTask


def _checkpoint(run: RunDir, step: int | None) -> Checkpoint:
    kept = {each.step: each for each in reversed(checkpoints(run.folder))}
    if not kept:
        raise UsageError(f"{run.name} has no checkpoint yet.")
    if step is not None and step not in kept:
        raise UsageError(
            f"{run.name} has no checkpoint of step {step}. It has kept: "
            f"{', '.join(map(str, kept))}. A run with a larger checkpoint.keep keeps more."
        )
    checkpoint = kept[max(kept) if step is None else step]
    if damage := checkpoint.damage():
        raise RaytrainError(f"{damage} Choose another with --step.")
    return checkpoint


def _rate(run: RunDir, task: AnyTask, state: TrainState, step: int) -> float:
    """Return a step's share of the peak rate."""
    task = until.at_step(task, step)
    return lr_scale(past.counted(run, task), step, state.plateaus(task.config))


def _cooldown(run: RunDir, before: AnyTask, state: TrainState) -> dict[str, Any]:
    """A decay that is asked for runs from the parent's rate at the fork to the fork's end."""
    rate = _rate(run, before, state, state.step + 1)
    optim = until.at_step(before, state.step + 1).config.optim
    peaks = {"lr": optim.lr, **{f"group_lr.{part}": lr for part, lr in optim.group_lr.items()}}
    scaled = {f"optim.{key}": peak * rate for key, peak in peaks.items() if rate not in (0, 1)}
    warming = past.counted(run, before).in_steps(optim.warmup) > state.step
    warmup = 0 if warming else optim.warmup
    return {"optim.decay_from": state.step, "optim.horizon": None, "optim.warmup": warmup, **scaled}


def _changed_task(
    run: RunDir, before: AnyTask, state: TrainState, changes: Mapping[str, Any]
) -> AnyTask:
    if changes.get("optim.schedule") in DECAYS:
        changes = _cooldown(run, before, state) | dict(changes)
    elif "optim.schedule" in changes:
        changes = {"optim.decay_from": 0, **changes}
    task = past.with_changes(run, before, changes)
    for key, value in past.training_changes(before, task).items():
        if reason := until.why_fixed(key, value):
            raise UsageError(
                f"A fork cannot change {key}, which {reason}. To start from these weights with "
                f"any settings, submit a new run with train.init_from={run.name}."
            )
    steps = past.counted(run, task).steps
    if steps <= state.step:
        raise UsageError(
            f"The fork would begin after step {state.step:,}, and end at step {steps:,}. Raise "
            "train.steps or train.epochs, or choose an earlier --step."
        )
    if state.out_of_patience(task.config):
        raise UsageError(
            f"{run.name} stopped early at step {state.step:,}. Raise train.patience or set it to 0."
        )
    return task


def _with_history(
    run: RunDir, before: AnyTask, plan: RunPlan, step: int, given: Mapping[str, Any]
) -> RunPlan:
    """Record the parent's values as those until the fork, so the config describes all steps."""
    task, then = plan.task, past.counted(run, until.at_step(before, step))
    now, changing = values(task.config), until.stages(before.config).values()
    changed = past.training_changes(before, task)
    changed |= {key: now[key] for key in given if any(key in each for each in changing)}
    if then.config.optim.schedule in DECAYS:  # no setting has the parent's length
        if plan.batches.horizon != then.horizon or "optim.schedule" in changed:
            before = registry.amend(before, {f"{until.PREFIX}{step}.optim.horizon": then.horizon})
        else:
            changed.pop("optim.horizon", None)
    history = until.changed_after(before, step, changed)
    task = registry.amend(task, history, without=until.PREFIX)
    return replace(plan, task=task, batches=past.counted(run, task))


def _introduction(run: RunDir, before: AnyTask, plan: RunPlan, state: TrainState) -> str:
    told, step, last = (
        f"A fork of {run.name} after step {state.step:,}.",
        state.step,
        plan.batches.steps,
    )
    if before.config.optim == plan.task.config.optim:
        return told
    then, first, final = (
        _rate(run, task, state, at) * until.at_step(task, at).config.optim.lr
        for task, at in ((before, max(1, step)), (plan.task, step + 1), (plan.task, last))
    )
    return f"{told} Its rate was {then:.3g}, and goes on from {first:.3g} to {final:.3g}."


def _own_state(state: TrainState, kept: set[int]) -> TrainState:
    """Only a checkpoint that the fork has can be its best. Its times and throughput are its own."""
    return replace(
        state,
        folded=state.streaks(),
        validations=[each for each in state.validations if each.step in kept],
        examples=0,
        items=0,
        train_s=0.0,
        evaluate_s=0.0,
    )


def _copy_checkpoints(run: RunDir, fork: RunDir, step: int) -> None:
    """The parent may be running, and pruning them. On one disk they are hard links."""
    kept = set()
    for each in reversed(checkpoints(run.folder)):
        if each.step > step:
            break
        try:
            copy = copy_into(fork.folder / "checkpoints", each)
            contents = copy.manifest()
        except (OSError, ValueError) as error:
            if each.step == step:
                raise RaytrainError(
                    f"Cannot copy the checkpoint of step {step}: {error}."
                ) from None
            Checkpoint.at(fork.folder, each.step).folder.remove()
            continue
        kept.add(each.step)
        state = _own_state(TrainState.from_json(contents["progress"]), kept)
        copy.folder.write(MANIFEST, manifest_bytes(contents | {"progress": asdict(state)}))
    fork.record_progress(RunProgress(step, next(iter(state.ranking()), None), concluded=False))


def _files(run: RunDir, before: AnyTask, task: AnyTask, checkpoint: Checkpoint) -> dict[str, bytes]:
    """With progress.json, a fork that is killed before it has its checkpoint never starts anew."""
    digests = run.code_digests()
    earlier = digests if registry.code_of(task) != run.code() else digests[:-1]
    records = {
        EARLIER_CODE: earlier,
        PARAMETER_ORDER: past.parameter_order(run, before, checkpoint),
        "progress.json": asdict(RunProgress(concluded=False)),
    }
    return {
        METRICS: lines_through(run.folder, checkpoint.step),
        **{f"assets/{name}": data for name, data in run.assets().items()},
        **{name: to_json(record) for name, record in records.items() if record},
    }


def fork(
    step: int | None,
    named: RunDir,
    changes: Mapping[str, Any],
    workers: Workers | None,
    labels: Labels,
    reporter: Reporter,
    started: float,
) -> tuple[RunDir, RunResult]:
    run = trained_run(named)
    labels, last, checkpoint = inherited(run, labels), run.state(), _checkpoint(run, step)
    labels.check()
    home.new_path(labels.name, run.identity.task)
    state = TrainState.from_json(checkpoint.manifest()["progress"])
    history = settings_through(run, state.step)
    with training_launcher(
        lambda: _changed_task(run, run.task(history), state, changes),
        workers,
        last.elastic or last.workers,
    ) as (task, launcher):
        record_killed_runs(reporter)
        before = run.task(history)
        plan = past.plan_on_same_data(run, before, task, launcher.resources, reporter)
        if not changes.keys() & {"optim.schedule", "optim.horizon"}:
            plan = past.with_old_horizon(run, before, plan)
        if registry.code_of(task) != run.code():
            past.check_fits(run, task, checkpoint)
        plan = _with_history(run, before, plan, state.step, changes)
        check_optimizer(plan)
        check_until(plan, launcher.resources, reporter, run)
        plan = past.as_before(run, before, plan, "fork")
        plan = replace(plan, notes=[_introduction(run, before, plan, state), *plan.notes])
        return start(
            *(plan, derived_metadata(run, plan, labels, state.step), labels),
            *(launcher, reporter, started),
            files=_files(run, before, task, checkpoint),
            fill=lambda new: _copy_checkpoints(run, new, state.step),
        )
