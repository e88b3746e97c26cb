"""From settings to a supervised run. Every check comes before the first write."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from raytrain.config import resumable
from raytrain.driver.supervisor import ORDINARY, Reporter, Supervisor, TrialOptions
from raytrain.driver.watchdog import RunResult
from raytrain.engine.checkpoint.init import load_first_weights, locate_weights, new_model
from raytrain.engine.devices import find_gpus
from raytrain.engine.optim.optimizer import parameter_groups
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.errors import UsageError, quote, suggest
from raytrain.launch import torchrun
from raytrain.launch.base import InProcess, Launcher, fit_to_gpus
from raytrain.launch.cluster import log_stream
from raytrain.launch.ray.launcher import LocalRay
from raytrain.launch.ray.on_cluster import Cluster
from raytrain.launch.resources import (
    Placement,
    cores,
    count,
    idle_workers,
    on_fewer_gpus,
    under_torchrun,
)
from raytrain.launch.signals import Signals
from raytrain.runs import home
from raytrain.runs.attempt import Attempt, AttemptStatus
from raytrain.runs.journal import note
from raytrain.runs.run import RunDir, RunMetadata, code_files
from raytrain.search.ranking import best_run_of
from raytrain.settings import registry
from raytrain.settings.registry import amend
from raytrain.system import optional
from raytrain.task import AnyTask, Prepared
from raytrain.tracking.provenance import provenance
from raytrain.tracking.store import named_uri


@dataclass(frozen=True)
class Labels:
    name: str | None = None
    experiment: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    def check(self) -> None:
        """Refuse now what MLflow would refuse later."""
        if self.experiment is not None and not 0 < len(self.experiment.strip()) <= 250:
            raise UsageError("--experiment needs a name of 1 to 250 characters.")
        for key, value in self.tags.items():
            parts = key.split("/")
            if not re.fullmatch(r"[\w./: -]{1,250}", key) or not all(p.strip(".") for p in parts):
                raise UsageError(
                    f"--tag {quote(key)}: a key has at most 250 letters, digits, spaces and "
                    "_ - . :, with / only between words."
                )
            if key.startswith("raytrain.") or len(value) > 5000:
                raise UsageError(
                    f"--tag {key}: keys under raytrain. are reserved, and a value has at most "
                    "5,000 characters."
                )


@dataclass(frozen=True)
class RunPlan:
    """A run that has passed every check."""

    task: AnyTask
    prepared: Prepared
    plan: Plan
    placement: Placement
    elastic: Sequence[int] = ()
    notes: Sequence[str] = ()
    """What was chosen for this machine."""

    def examples(self) -> dict[str, int]:
        sizes = {**self.prepared.examples, "skipped": self.prepared.skipped}
        if self.task.config.train.overfit:
            sizes["train"] = sizes["val"] = self.plan.examples
        return sizes

    def describe(self) -> list[str]:
        placement, sizes = self.placement, self.examples()
        splits = ", ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
        devices = "a GPU" if placement.device == "cuda" else count(placement.threads, "CPU thread")
        train, own = self.task.config.train, self.prepared.own_steps
        size = f"{train.batch_tokens:,} tokens" if train.batch_tokens else f"{train.batch_size:,}"
        step = own.description if own else f"in batches of {size}"
        limits = " (elastic, from {} to {})".format(*self.elastic) if self.elastic else ""
        return [
            *self.prepared.notes,
            f"Examples: {splits}.",
            f"Plan: {count(self.plan.steps, 'step')} {step} "
            f"({self.plan.per_epoch:,} an epoch), on "
            f"{count(placement.workers, 'worker')}{limits} with {devices}"
            f"{' each' if placement.workers > 1 else ''}.",
            *self.notes,
        ]

    def warnings(self) -> list[str]:
        sliced = self.prepared.own_steps is None
        idle = idle_workers(self.task.config.train, self.placement.workers) if sliced else []
        return [*self.prepared.warnings, *self.placement.warnings, *idle]

    def state(self, started: float) -> AttemptStatus:
        where = self.placement
        return AttemptStatus(
            where.workers, where.threads, where.device, started, elastic=self.elastic
        )


Workers: TypeAlias = int | Sequence[int]
"""A number of workers, or the least and the most."""


def choose_launcher(
    workers: Workers | None, default: Workers = 1, device: str = "auto"
) -> Launcher:
    if under_torchrun():
        return torchrun.Torchrun()
    wanted = workers or default
    least, most = (wanted, wanted) if isinstance(wanted, int) else wanted
    if log_stream.inside():
        return Cluster(least, most)
    gpus = find_gpus().usable if device != "cpu" and least < most else 0
    asked = max(least, min(most, gpus or cores()))
    if (fitting := fit_to_gpus(asked, device)) > 1:
        without = f"torchrun needs none: torchrun --nproc-per-node {fitting} -m raytrain …"
        optional.require("ray", f"Starting {fitting} workers", without)
    launcher = InProcess() if fitting == 1 else LocalRay(fitting)
    launcher.asked, launcher.elastic = asked, (least, most) if least < most else ()
    return launcher


def plan_run(task: AnyTask, launcher: Launcher, reporter: Reporter) -> RunPlan:
    """Check the machine and the data, and fill in the settings that depend on them."""
    train = task.config.train
    launcher.check(task)
    placement = launcher.place(train)
    home.ensure_writable()
    prepared = prepare(task, reporter.progress, launcher.devices(placement))
    if not prepared.examples["train"]:
        raise UsageError("The training split has no examples.")
    task = amend(task, prepared.settings)
    train = task.config.train

    metrics = {f"val/{name}": mode for name, mode in prepared.metrics.items()}
    monitor = train.monitor or next(iter(metrics))
    monitor = monitor if monitor in metrics or "/" in monitor else f"val/{monitor}"
    if monitor not in metrics:
        raise UsageError(
            f"train.monitor={quote(train.monitor)} is not a validation metric of this task."
            f"{suggest(monitor, metrics)} Choose from: {', '.join(metrics)}."
        )
    if not prepared.examples["val"] and not train.overfit:
        if train.patience:
            raise UsageError("train.patience needs validation data, and there is none.")
        if task.config.optim.schedule == "plateau":
            raise UsageError("optim.schedule=plateau needs validation data, and there is none.")
        if task.config.checkpoint.average > 1:
            raise UsageError("checkpoint.average needs validation data, and there is none.")
    filled = {
        "train.monitor": monitor,
        "train.mode": train.mode or metrics[monitor],
        "train.micro_batches": train.micro_batches or max([launcher.asked, *launcher.elastic]),
    }
    task = amend(task, filled)
    notes = []
    if launcher.workers < launcher.asked:
        notes.append(
            f"{on_fewer_gpus(launcher.asked, launcher.workers)}. A batch keeps its "
            f"{task.config.train.micro_batches} micro-batches, so the training is the same."
        )
    if placement.bf16 is False and train.precision in ("bf16", "tf32"):
        warning = f"These GPUs have no fast {train.precision}. train.precision=fp16 suits them."
        placement = replace(placement, warnings=(*placement.warnings, warning))
    return RunPlan(task, prepared, _plan(task, prepared), placement, launcher.elastic, notes)


def _with_default_precision(run_plan: RunPlan) -> RunPlan:
    """For a new run whose precision nobody chose. Once recorded, it holds on any hardware."""
    task, placement = run_plan.task, run_plan.placement
    if placement.device != "cuda" or placement.bf16 is False:
        return run_plan
    if not placement.bf16:
        told = "No GPU is up yet, so this runs in fp32. On Ampere and later, train.precision=bf16"
        told += " is faster."
    elif task.mixed_precision:
        task = amend(task, {"train.precision": "bf16"})
        told = "Precision: bf16, the default on this GPU. train.precision sets another."
    else:
        told = "This runs in fp32. train.precision=tf32 or bf16 is usually faster on this GPU."
    return replace(run_plan, task=task, notes=[*run_plan.notes, told])


def _plan(task: AnyTask, prepared: Prepared) -> Plan:
    lengths, own = None, prepared.own_steps
    if task.config.train.batch_tokens:
        lengths = task.open(prepared.folder, "train").lengths()
        if lengths is None:
            raise UsageError(
                "train.batch_tokens needs examples with lengths, and this task's have none. "
                "Use train.batch_size."
            )
    return Plan(task.config, prepared.examples["train"], lengths, own.per_epoch if own else None)


def check_new(task: AnyTask, labels: Labels, launcher: Launcher, reporter: Reporter) -> RunPlan:
    labels.check()
    precision_given = "precision" in task.config.train.model_fields_set
    home.new_path(labels.name, registry.short_name(task.config.task))
    if reference := task.config.train.init_from:
        weights = locate_weights(reference, lambda name: best_run_of(home.find(name)))
        task = amend(task, {"train.init_from": str(weights)})
    run_plan = plan_run(task, launcher, reporter)
    if not precision_given and task.config.train.precision == "fp32":
        run_plan = _with_default_precision(run_plan)
    task, optim, plan = run_plan.task, run_plan.task.config.optim, run_plan.plan
    if reference or optim.group_lr:
        model = new_model(task, run_plan.prepared.assets)
        parameter_groups(model, optim)
        if reference:
            load_first_weights(task, model, run_plan.prepared.assets)
    if optim.schedule == "cosine_restarts" and plan.in_steps(optim.warmup) >= plan.in_steps(
        optim.cycle
    ):
        raise UsageError(
            f"optim.warmup={optim.warmup} must be shorter than optim.cycle={optim.cycle}."
        )
    if (optim.schedule == "milestones") != bool(optim.milestones):
        raise UsageError(
            "optim.schedule=milestones and optim.milestones go together, like "
            "optim.schedule=milestones optim.milestones=80ep,120ep."
        )
    return run_plan


def identify(run_plan: RunPlan, labels: Labels, origin: Mapping[str, str]) -> RunMetadata:
    task, prepared = run_plan.task, run_plan.prepared
    name = registry.short_name(task.config.task)
    return RunMetadata(
        id=uuid.uuid4().hex,
        task=name,
        experiment=labels.experiment or name,
        created=time.time(),
        tags=labels.tags,
        fingerprint=prepared.fingerprint,
        examples=run_plan.examples(),
        synthetic=prepared.synthetic,
        provenance=origin,
        resumable=[*resumable(task.settings), "optim.horizon"],
        steps_per_epoch=run_plan.plan.per_epoch,
        protocol=prepared.protocol,
        loss_unit=task.loss_unit,
    )


def submit(
    run_plan: RunPlan, labels: Labels, launcher: Launcher, reporter: Reporter, started: float
) -> tuple[RunDir, RunResult]:
    task, prepared = run_plan.task, run_plan.prepared
    identity = identify(run_plan, labels, provenance(task))
    state = run_plan.state(started)
    with Signals() as signals:
        path = home.new_path(labels.name, identity.task)
        code = code_files(registry.code_of(task))
        run = RunDir.create(path, identity, task.config, prepared.assets, state, code)
        attempt = run.attempts()[-1]
        return run, supervise(
            run, attempt, state, run_plan, launcher, reporter, signals, named_uri()
        )


def supervise(
    run: RunDir,
    attempt: Attempt,
    state: AttemptStatus,
    run_plan: RunPlan,
    launcher: Launcher,
    reporter: Reporter,
    signals: Signals,
    store: str | None,
    trial_options: TrialOptions = ORDINARY,
) -> RunResult:
    """Announce a claimed run and see it through."""
    reporter.follow(run)
    for line in [f"Run {run.name}, in {run.folder.path}", *run_plan.describe()]:
        note(run.folder, line)
    for line in run_plan.warnings():
        note(run.folder, line, "warning")
    config, prepared = run_plan.task.config, run_plan.prepared.folder
    return Supervisor(
        run,
        attempt,
        state,
        config,
        prepared,
        launcher,
        reporter,
        signals,
        store,
        trial_options=trial_options,
    ).supervise()
