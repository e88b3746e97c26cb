"""Checking a run's settings, machine and data, before anything is written."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from raytrain.config import DECAYS, Auto, resumable, values
from raytrain.driver.reporter import Reporter
from raytrain.engine.checkpoint.init import load_first_weights, locate_weights, model_outline
from raytrain.engine.optim.optimizer import parameter_groups
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.engine.strategy.layout import Layout
from raytrain.errors import UsageError, quote, suggest
from raytrain.launch.resources import (
    Placement,
    Resources,
    count,
    idle_workers,
    on_fewer_gpus,
)
from raytrain.runs import home
from raytrain.runs.attempt import AttemptStatus
from raytrain.runs.run import RunDir, RunMetadata
from raytrain.search.ranking import best_run_of
from raytrain.settings import project, registry, until
from raytrain.settings.registry import amend
from raytrain.task import AnyTask, Prepared, Task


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
    batches: Plan
    placement: Placement
    elastic: Sequence[int] = ()
    notes: Sequence[str] = ()
    """What was chosen for this machine."""

    def examples(self) -> dict[str, int]:
        sizes = {**self.prepared.examples, "skipped": self.prepared.skipped}
        if self.task.config.train.overfit:
            sizes["train"] = sizes["val"] = self.batches.examples
        return sizes

    def warning(self, *texts: str) -> "RunPlan":
        """Return the plan with further warnings."""
        placement = replace(self.placement, warnings=(*self.placement.warnings, *texts))
        return replace(self, placement=placement)

    def outline(self) -> object:
        """What must be equal for one plan to take over another's checkpoint."""
        weights = model_outline(self.task, self.prepared.assets).state_dict()
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        return shapes, self.batches.steps, self.batches.per_epoch, self.prepared.fingerprint

    def stored(self) -> list[str]:
        """Say what of a user's project travels with the run."""
        lines = project.describe(registry.code_of(self.task))
        return [f"Stored {kind.lower()}: {names}." for kind, names in lines]

    def describe(self) -> list[str]:
        placement, sizes = self.placement, self.examples()
        splits = ", ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
        devices = "a GPU" if placement.device == "cuda" else count(placement.threads, "CPU thread")
        train, own = self.task.config.train, self.prepared.own_steps
        size = f"{train.batch_tokens:,} tokens" if train.batch_tokens else f"{train.batch_size:,}"
        step = own.description if own else f"in batches of {size}"
        limits = " (elastic, from {} to {})".format(*self.elastic) if self.elastic else ""
        dropped, stages = self.batches.dropped, until.stages(self.task.config)
        changing = ", ".join(dict.fromkeys(key for each in stages.values() for key in each))
        after = f"step{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}"
        return [
            *self.stored(),
            *self.prepared.notes,
            f"Examples: {splits}.",
            f"Plan: {count(self.batches.steps, 'step')} {step} "
            f"({self.batches.per_epoch:,} an epoch), on "
            f"{count(placement.workers, 'worker')}{limits} with {devices}"
            f"{' each' if placement.workers > 1 else ''}.",
            *[f"Each epoch leaves out {count(dropped, 'example')} (train.drop_last)."]
            * bool(dropped),
            *self.notes,
            *[f"Changing after {after}: {changing}."] * bool(stages),
        ]

    def warnings(self) -> list[str]:
        batched = self.prepared.own_steps is None
        idle = idle_workers(self.task.config.train, self.placement.workers) if batched else []
        decay = self.task.config.train.ema
        stale = (
            f"With train.ema={decay}, step 1 still has {decay**self.batches.steps:.0%} of the "
            "average when the run ends. Lower it, or train for longer."
        )
        lagging = [stale] if self.batches.steps and decay**self.batches.steps > 0.1 else []
        unstored = registry.undeclared(self.task)
        return [*self.prepared.warnings, *self.placement.warnings, *idle, *lagging, *unstored]

    def state(self, started: float) -> AttemptStatus:
        where = self.placement
        return AttemptStatus(
            where.workers, where.threads, where.device, started, elastic=self.elastic
        )


def _check_strategy(task: AnyTask) -> None:
    train, optimizer = task.config.train, task.config.optim.name
    if train.strategy == "ddp":
        return
    if type(task).update is not Task.update:
        raise UsageError(
            f"train.strategy={train.strategy} cannot shard this task, which makes an update of its "
            "own. Use train.strategy=ddp."
        )
    if optimizer in ("muon", "adafactor") and type(task).optimizers is Task.optimizers:
        raise UsageError(
            f"optim.name={optimizer} needs whole matrices, and train.strategy={train.strategy} "
            "gives a worker some rows of each. Use adamw, or train.strategy=ddp."
        )


def plan_run(
    task: AnyTask, resources: Resources, reporter: Reporter, run: RunDir | None = None
) -> RunPlan:
    """Check the machine and the data, and fill in the settings that depend on them.

    `run` is the one that resumes.
    """
    train = task.config.train
    _check_strategy(task)
    resources.check(task)
    resources.place(train)  # refuses what could never run
    home.ensure_writable()
    resources.hold(task, reporter.say)
    placement = resources.place(train)
    prepared = prepare(
        task, reporter.progress, [*dict.fromkeys(resources.devices(placement.device))], run
    )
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
    cuts = train.micro_batches or max([resources.asked, *resources.elastic])
    filled = {
        "train.monitor": monitor,
        "train.mode": train.mode or metrics[monitor],
        "train.micro_batches": Auto(cuts) if train.auto else cuts,
    }
    task = amend(task, filled)
    notes = []
    if resources.workers < resources.asked:
        notes.append(
            f"{on_fewer_gpus(resources.asked, resources.workers)}. A batch keeps its "
            f"{task.config.train.micro_batches} micro-batches."
        )
    if placement.bf16 is False and train.precision in ("bf16", "tf32"):
        warning = f"These GPUs have no fast {train.precision}. train.precision=fp16 suits them."
        placement = replace(placement, warnings=(*placement.warnings, warning))
    return RunPlan(task, prepared, _batches(task, prepared), placement, resources.elastic, notes)


def _with_default_precision(plan: RunPlan) -> RunPlan:
    """For a new run whose precision nobody chose. Once recorded, it holds on any hardware."""
    task, placement = plan.task, plan.placement
    if placement.device != "cuda" or placement.bf16 is False:
        return plan
    if not placement.bf16:
        told = "No GPU is up yet, so this runs in fp32. On Ampere and later, train.precision=bf16"
        told += " is faster."
    elif task.mixed_precision:
        task = amend(task, {"train.precision": "bf16"})
        told = "Precision: bf16, the default on this GPU. train.precision sets another."
    else:
        told = "This runs in fp32. train.precision=tf32 or bf16 is usually faster on this GPU."
    return replace(plan, task=task, notes=[*plan.notes, told])


def _batches(task: AnyTask, prepared: Prepared) -> Plan:
    lengths, own, train = None, prepared.own_steps, task.config.train
    if train.drop_last and (own or train.batch_tokens):
        raise UsageError("train.drop_last is for steps that take train.batch_size examples.")
    examples = min(train.overfit or prepared.examples["train"], prepared.examples["train"])
    if train.drop_last and examples < train.batch_size:
        raise UsageError(
            f"train.drop_last leaves no batch: train.batch_size={train.batch_size} is more than "
            f"the {examples:,} training examples."
        )
    if train.batch_tokens:
        lengths = task.open(prepared.folder, "train").lengths()
        if lengths is None:
            raise UsageError(
                "train.batch_tokens needs examples with lengths, and this task's have none. "
                "Use train.batch_size."
            )
    return Plan(task.config, prepared.examples["train"], lengths, own.per_epoch if own else None)


def plan_new_run(
    task: AnyTask, labels: Labels, resources: Resources, reporter: Reporter
) -> RunPlan:
    labels.check()
    precision_given = "precision" in task.config.train.model_fields_set
    home.new_path(labels.name, registry.short_name(task.config.task))
    if reference := task.config.train.init_from:
        weights = locate_weights(reference, lambda name: best_run_of(home.find(name)))
        task = amend(task, {"train.init_from": str(weights)})
    plan = plan_run(task, resources, reporter)
    if not precision_given and task.config.train.precision == "fp32":
        plan = _with_default_precision(plan)
    if reference:

        def load(model: nn.Module, layout: Layout | None) -> None:
            load_first_weights(plan.task, model, plan.prepared.assets, layout)

        model_outline(plan.task, plan.prepared.assets, load)
    check_optimizer(plan)
    check_until(plan, resources, reporter)
    return plan


def check_optimizer(plan: RunPlan) -> None:
    optim, in_steps = plan.task.config.optim, plan.batches.in_steps
    if optim.group_lr:
        model_outline(
            plan.task, plan.prepared.assets, lambda model, _: parameter_groups(model, optim)
        )
    if optim.schedule == "cosine_restarts" and in_steps(optim.warmup) >= in_steps(optim.cycle):
        raise UsageError(
            f"optim.warmup={optim.warmup} must be shorter than optim.cycle={optim.cycle}."
        )
    if (optim.schedule == "milestones") != bool(optim.milestones):
        raise UsageError(
            "optim.schedule=milestones and optim.milestones go together, like "
            "optim.schedule=milestones optim.milestones=80ep,120ep."
        )
    if optim.decay_from and optim.schedule not in DECAYS:
        raise UsageError("optim.decay_from needs optim.schedule=linear or cosine.")


def check_until(
    plan: RunPlan, resources: Resources, reporter: Reporter, run: RunDir | None = None
) -> None:
    """Refuse earlier settings whose checkpoint the later ones could not take over."""
    for step, given in until.stages(plan.task.config).items():
        task = until.at_step(plan.task, step)
        for key in given:
            if reason := until.why_fixed(key, values(task.config).get(key)):
                raise UsageError(f"{key} cannot change after step {step}: it {reason}.")
        check_optimizer(replace(plan, task=task))
        keys = [key for key in given if not key.startswith("optim.")]
        if keys and plan_run(task, resources, reporter, run).outline() != plan.outline():
            raise UsageError(
                f"{', '.join(keys)} cannot change after step {step}: the model or the steps would "
                "get other shapes."
            )


def new_metadata(plan: RunPlan, labels: Labels, origin: Mapping[str, str]) -> RunMetadata:
    task, prepared = plan.task, plan.prepared
    name = registry.short_name(task.config.task)
    return RunMetadata(
        id=uuid.uuid4().hex,
        task=name,
        experiment=labels.experiment or name,
        created=time.time(),
        tags=labels.tags,
        fingerprint=prepared.fingerprint,
        examples=plan.examples(),
        synthetic=prepared.synthetic,
        provenance=origin,
        resumable=[*resumable(task.settings), "optim.horizon"],
        steps_per_epoch=plan.batches.per_epoch,
        protocol=prepared.protocol,
        loss_unit=task.loss_unit,
    )
