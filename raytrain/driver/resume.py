"""Resuming a run, after checking that the changes leave its past as it was."""

import time
from collections.abc import Mapping
from typing import Any

from raytrain.config import resumable, values
from raytrain.driver import past
from raytrain.driver.launchers import Workers, training_launcher
from raytrain.driver.reporter import Reporter
from raytrain.driver.supervisor import Supervisor, record_killed_runs
from raytrain.driver.watchdog import RunResult
from raytrain.engine.checkpoint.checkpointer import resume_point
from raytrain.engine.state import TrainState
from raytrain.errors import UsageError
from raytrain.launch.base import Launcher
from raytrain.launch.signals import Signals
from raytrain.runs.attempt import HEARTBEAT_S, SILENCE_S, Attempt
from raytrain.runs.journal import METRICS, Tail
from raytrain.runs.run import PARAMETER_ORDER, RunDir
from raytrain.settings import registry
from raytrain.storage.local import to_json
from raytrain.task import AnyTask
from raytrain.tracking.sync import target


def changed_task(run: RunDir, changes: Mapping[str, Any]) -> AnyTask:
    before = run.task()
    after, old = past.with_changes(run, before, changes), values(before.config)
    if fixed := past.training_changes(before, after):
        told = ", ".join(f"{key} (from {old.get(key)} to {new})" for key, new in fixed.items())
        raise UsageError(
            f"Changing {told} would change the steps already taken. `raytrain fork {run.name}` "
            "goes on with another rate or schedule. To start from these weights "
            f"with any settings, submit a new run with train.init_from={run.name}. "
            f"A resume may change: {', '.join(resumable(before.settings))}."
        )
    return after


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
    steps = past.counted(run, task).steps
    taken = max((record["step"] for record in Tail(run.folder, METRICS).read()), default=0)
    checkpoint, damage = resume_point(run)
    saved = TrainState.from_json(checkpoint.manifest()["progress"]) if checkpoint else TrainState()
    if steps < (taken := max(taken, saved.step)):
        key = "train.epochs" if task.config.train.steps is None else "train.steps"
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

    plan = past.plan_on_same_data(run, before, task, launcher.resources, reporter)
    plan = past.as_before(run, before, past.with_old_horizon(run, before, plan), "resume")
    order = None
    if checkpoint and registry.code_of(task) != run.code():
        past.check_fits(run, task, checkpoint)
        order = past.parameter_order(run, before, checkpoint)
    with Signals() as signals:
        supervisor = Supervisor(plan, launcher, reporter, signals, started)
        supervisor.take_over(run, last)
        if order:
            run.folder.write(PARAMETER_ORDER, to_json(order))
        run.record_code(registry.code_of(task))
        run.record_config(plan.task.config)
        return supervisor.supervise(target(run))
