"""What to change when a run is out of memory: by itself under `auto`, or else by its user."""

from dataclasses import dataclass
from typing import NamedTuple

from raytrain.config import Auto
from raytrain.driver.plan import RunPlan
from raytrain.driver.watchdog import RunResult
from raytrain.runs.attempt import Stage
from raytrain.task import Task

MICRO_BATCHES, EVAL_BATCH = "train.micro_batches", "train.eval_batch_size"
CAUSES: dict[Stage, str] = {
    "model": "That was in building or loading the model",
    "step": "The step cannot be cut further",
    "example": "Each micro-batch has one example",
    "host": "That is the machine's memory, and the passes use the GPU's",
    "optimizer": "That was in the optimizer's state or the average of the weights",
    "evaluation": "The evaluation takes one example at a time",
    "scoring": "That was in scoring a whole split's predictions",
    "saving": "That was in saving a checkpoint",
}


class Change(NamedTuple):
    setting: str
    old: int
    new: int

    @property
    def value(self) -> int:
        """As a run under `auto` records it."""
        return Auto(self.new) if self.setting == MICRO_BATCHES else self.new


@dataclass(frozen=True)
class Shortage:
    """An attempt of so many `workers`, whose `result` is a lack of memory."""

    plan: RunPlan
    workers: int
    result: RunResult

    @property
    def stage(self) -> Stage:
        stage, own = self.result.short_in, self.plan.prepared.own_steps
        assert stage
        if stage != "step":
            return stage
        if self.result.killed and self.plan.placement.device == "cuda":
            return "host"
        return stage if own or self.change else "example"

    @property
    def change(self) -> Change | None:
        """What makes the pass that failed half as large, if anything does."""
        train, sizes = self.plan.task.config.train, self.plan.examples()
        if self.result.short_in == "evaluation":
            old = train.eval_batch_size or train.batch_size
            new = min(old, max(sizes["val"], sizes["test"])) // 2
            return Change(EVAL_BATCH, old, new) if new else None
        on_host = self.result.killed and self.plan.placement.device == "cuda"
        if self.result.short_in != "step" or on_host:
            return None
        most = min(train.batch_tokens or train.batch_size, sizes["train"])
        if own := self.plan.prepared.own_steps:
            most = own.most_micro_batches
        old = int(train.micro_batches or 1)
        # A multiple of the workers keeps them equally busy.
        new = min(most, -(-2 * old // self.workers) * self.workers)
        return Change(MICRO_BATCHES, old, new) if new > old else None

    def remedy(self) -> str:
        if change := self.change:
            keeps = "keeps the batch and " * (change.setting == MICRO_BATCHES)
            return (
                f"Resume with {change.setting}={change.new}, which {keeps}needs less memory. "
                f"{MICRO_BATCHES}=auto finds a number that fits."
            )
        lines = "".join(f"\n  {each}" for each in self._settings())
        return f"{CAUSES[self.stage]}, so more micro-batches cannot help. These can:{lines}"

    def _settings(self) -> list[str]:
        """Those that would lower this stage's memory, and that the run does not have yet."""
        task, stage, gpu = self.plan.task, self.stage, self.plan.placement.device == "cuda"
        train, optim = task.config.train, task.config.optim
        passes = stage in ("step", "example")
        weights = stage not in ("host", "scoring")
        state = weights and stage != "evaluation" and not self.plan.prepared.own_steps
        shardable = type(task).update is Task.update
        more = self.workers == 1 or train.strategy == "fsdp"
        where = " on more workers" * more if gpu else " on workers of several machines" * more
        activations = passes or stage == "evaluation"
        narrower = {"fp64": "fp32"} if weights else {}
        narrower |= {"fp32": "bf16", "tf32": "bf16"} if activations else {}
        adam = optim.name in ("adamw", "adam") and type(task).optimizers is Task.optimizers
        options = {
            "train.activation_checkpointing=true recomputes activations, and keeps few": (
                stage == "example" and not train.activation_checkpointing
            ),
            f"train.strategy=fsdp{where} shards the weights, gradients and optimizer's state": (
                weights and shardable
            ),
            "a lower train.loaders loads fewer batches ahead": (
                stage == "host" and train.loaders != 0
            ),
            f"train.precision={narrower.get(train.precision)}, in a new run": (
                train.precision in narrower
            ),
            "optim.name=adafactor or sgd has less state, in a new run": state and adam,
            "train.ema=0 spares a copy of the weights, in a new run": weights and bool(train.ema),
            "a smaller train.batch_size, in a new run": stage in ("host", "step"),
            "a smaller split (data.val, data.test), in a new run": stage == "scoring",
            "fewer --workers on a machine": self.workers > 1 and (not gpu or not weights),
            "a smaller model, or more memory" if weights else "more memory": True,
        }
        return [text for text, helps in options.items() if helps]


def restart_note(change: Change, step: int) -> str:
    return f"Restarting from step {step:,} with {change.setting}={change.new}, from {change.old}."


def verdict(change: Change, step: int, depends_on: str | None) -> str:
    """Say, after a step with the new number of micro-batches, whether the training is the same."""
    if not depends_on:
        return (
            f"With {change.new} micro-batches the training is the same, up to rounding: nothing "
            "was found to depend on them."
        )
    before = "1 micro-batch" if change.old == 1 else f"{change.old} micro-batches"
    return (
        f"After step {step:,} the training is not what it would be with {before}, "
        f"because the model {depends_on}."
    )
