"""The sanity check: a module's steps run on a few examples, before the run starts."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from raytrain.config import OptimConfig, in_steps
from raytrain.engine.generators import seeded
from raytrain.engine.loading import to_device
from raytrain.engine.monitor.failures import first_line
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.simple.examples import Examples
from raytrain.simple.lightning import logs, steps
from raytrain.simple.lightning.hooks import overrides
from raytrain.simple.lightning.trainer import PROGRESS, StandIn
from raytrain.simple.means import mode_by_name
from raytrain.simple.predictor import InputTensor
from raytrain.simple.probe import leaves

Mode = Literal["min", "max"]
NEEDS_DATA = (
    "The module takes something from the data in `setup` or `on_after_batch_transfer`, so it "
    "cannot predict, be exported or use train.init_from. Return that from the task's "
    "`learn(train)`, and pass it from self.facts in `module()`."
)


@dataclass
class Findings:
    """What every process must know of the module. It is stored with the run."""

    examples: int = 0
    has_datamodule: bool = False
    frozen: list[str] = field(default_factory=list)
    """Parameters that the optimizer lacks."""
    fixed: list[str] = field(default_factory=list)
    """Names that are logged with the loader's batch size, whatever the batch has."""
    reads_progress: bool = False
    needs_setup: bool = False
    """Whether the module is complete only after `setup`, which an export then calls."""
    needs_data: bool = False
    form: Any = None
    """An `InputForm` with which the module predicts."""

    def dump(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, stored: bytes) -> Self:
        return cls(**json.loads(stored))


class SanityCheck:
    """It runs on the CPU, where a sound module may fail. So a failure is only a warning."""

    def __init__(self, trainer: StandIn, findings: Findings, batch_sizes: Iterable[int]) -> None:
        self.trainer, self.findings, self.config = trainer, findings, trainer.task.config
        self.usual = {*batch_sizes, self.config.train.batch_size}
        self.notes, self.warnings, self.settings = list[str](), list[str](), dict[str, Any]()
        self.scores: dict[str, Mode | None] | None = None
        """A validation's names, and which way is better. None if it has failed."""
        self.input: InputTensor | None = None
        self._asked: Tensor | None = None

    def _batch(self, data: Examples) -> tuple[Any, int]:
        size = min(len(data), next(each for each in (3, 5, 7, 11, 13) if each not in self.usual))
        placed = data.batch(np.arange(size), None).batch
        return to_device(placed, self.trainer.model.device, self.config.train.precision), size

    @contextmanager
    def _trying(self, method: str, size: int) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # of classes that so few examples lack
                yield
        except RaytrainError:
            raise
        except Exception as error:  # noqa: BLE001 (a user's code, which the run will try again)
            if "logger" in self.trainer.asked and "'NoneType'" in str(error):
                raise UsageError(
                    f"`{method}` uses self.logger, which is None, as with Trainer(logger=False). "
                    "Use self.log, or ask `if self.logger` first."
                ) from None
            self.findings.reads_progress = True
            self.warnings.append(
                f"`{method}` could not be checked before the run. On the CPU, with {size} "
                f"examples, it raised: {first_line(error)}"
            )

    def _step(self, stage: str, data: Examples) -> None:
        trainer, (placed, size) = self.trainer, self._batch(data)
        if stage == "train":
            steps.train(trainer, placed.batch, size, ())
        else:
            record = steps.evaluate(trainer, stage, placed.batch, range(size), ())
            names = dict(
                logs.scores(logs.unpacked([record], trainer.model.device), trainer.metrics)
            )
        logged = logs.renamed(trainer.logged)
        if stage == "val":
            self.scores = {name: _mode(name, logged.get(name)) for name in [*names, *logged]}
        counts = {name: each.count for name, each in logged.items() if type(each.count) is int}
        fixed = {name for name, count in counts.items() if count in self.usual and count != size}
        self.findings.fixed = sorted({*self.findings.fixed, *fixed})

    def run_steps(self, splits: Mapping[str, Examples]) -> None:
        trainer, model = self.trainer, self.trainer.model
        for stage, data in ({"val": splits["train"]} | dict(splits)).items():
            method = steps.step_for(model, stage)
            if method != steps.STEPS[stage] and stage in splits:
                self.notes.append(f"`{method}` scores the {stage} split, in eval mode.")
            model.train(stage == "train")
            with self._trying(method, self._batch(data)[1]):
                try:
                    self._step(stage, data)
                except (RuntimeError, IndexError, ValueError):
                    if trainer.stacks or "all_gather" not in trainer.asked:
                        raise
                    trainer.stacks = True  # the workers may yet bring several micro-batches
                    self._step(stage, data)
        self._find_form(self._batch(splits["train"])[0].batch)
        self.findings.reads_progress |= PROGRESS in trainer.asked
        if fixed := self.findings.fixed:
            self.notes.append(
                f"Logged with a constant batch_size, and weighted by examples: {', '.join(fixed)}."
            )

    def _find_form(self, batch: Any) -> None:
        """The training batch's form comes first, since `x, y = batch` also unpacks two rows."""
        input, form = steps.input_of(batch)
        if input is None:
            return
        self.input = InputTensor(input.shape[1:], str(input.dtype).removeprefix("torch."))
        self.trainer.model.eval()
        for each in (form, steps.InputForm()):
            try:
                steps.answer(self.trainer, input, each)
            except Exception:  # noqa: BLE001 (`predictor` says what to do, if it is ever needed)
                continue
            self.findings.form, self._asked = each, input
            return

    def _answer(self, model: Any) -> list[Any]:
        if self._asked is None:
            return []
        with seeded(0):
            return [*leaves(steps.answer(model.eval().trainer, self._asked, self.findings.form))]

    def try_without_data(self, build: Callable[[Findings], Any]) -> None:
        """Find how an export gets a module that answers as this one does."""
        model, hook = self.trainer.model, "on_after_batch_transfer"
        if not (overrides(model, "setup") or overrides(self.trainer.datamodule, hook)):
            return
        expected = self._answer(model)
        for needs_setup in (False, True):
            with suppress(Exception):  # whatever it lacks without the data
                twin = build(replace(self.findings, needs_setup=needs_setup, reads_progress=False))
                twin.load_state_dict(model.state_dict())
                np.testing.assert_equal(self._answer(twin), expected)
                self.findings.needs_setup = needs_setup
                return
        self.findings.needs_data = True
        self.warnings.append(NEEDS_DATA)

    def check_optimizer(self) -> None:
        trainer, lr = self.trainer, self.config.optim.lr
        if not trainer.optimizers:
            return
        [optimizer] = trainer.optimizers
        held = {each for group in optimizer.param_groups for each in group["params"]}
        named = trainer.model.named_parameters()
        frozen = [name for name, each in named if each.requires_grad and each not in held]
        kinds = [optimizer, *(each.scheduler for each in trainer.lr_scheduler_configs)]
        names = " with ".join(type(each).__name__ for each in kinds)
        self.notes.append(f"`configure_optimizers` gives {names}, in place of optim.name.")
        if frozen:
            self.findings.frozen = frozen
            more = f" and {len(frozen) - 3:,} more" * (len(frozen) > 3)
            self.notes.append(
                f"Frozen, as the optimizer lacks them: {', '.join(frozen[:3])}{more}."
            )
        rates = [v for group in optimizer.param_groups for k, v in group.items() if "lr" in k]
        hparams = [v for v in vars(trainer.model).values() if isinstance(v, float)]
        if lr != OptimConfig().lr and lr not in [*rates, optimizer.defaults.get("lr"), *hparams]:
            self.warnings.append(
                f"optim.lr={lr:g} is not the optimizer's rate. To use it, pass "
                "self.config.optim.lr to the module in `module()`."
            )

    def _follow(self, key: str, value: Any, agrees: bool, reason: str) -> None:
        if key in self.trainer.task.unchosen and self.settings.get(key, value) == value:
            self.settings[key] = value
        elif not agrees:
            raise UsageError(f"ReduceLROnPlateau {reason}, so it needs {key}={value}.")

    def follow_plateaus(self, validates: bool) -> None:
        """The engine steps such a scheduler after each validation, on `train.monitor`."""
        train, per_epoch = self.config.train, self.trainer.plan.per_epoch
        for each in self.trainer.lr_scheduler_configs:
            if each.monitor is None:
                continue
            if re.search(r"(?i)^train(ing)?[\W_]|[\W_]train$", each.monitor) or not validates:
                raise UsageError(
                    f"ReduceLROnPlateau monitors {each.monitor!r}, and can only follow a metric "
                    "of a validation split, such as val_loss."
                )
            name, mode = logs.short_name(each.monitor), vars(each.scheduler)["mode"]
            same = logs.short_name(train.monitor or "") == name
            self._follow("train.monitor", f"val/{name}", same, f"monitors {each.monitor!r}")
            self._follow("train.mode", mode, train.mode == mode, f"has mode={mode!r}")
            due = in_steps(train.eval_every, per_epoch) == in_steps(each.period, per_epoch)
            self._follow("train.eval_every", each.period, due, "steps after each validation")

    def modes(self, stated: Mapping[str, Mode], validates: bool) -> dict[str, Mode]:
        """Return the scores that can pick a checkpoint, with the chosen one first."""
        stated = {logs.short_name(name): mode for name, mode in stated.items()}
        found = {name: mode for name, mode in (self.scores or {}).items() if mode}
        wanted = self.settings.get("train.monitor", self.config.train.monitor)
        first = next(
            iter([*stated, *found.keys() & {"loss"}, *found, *(self.scores or ())]), "loss"
        )
        name = logs.short_name(wanted or first)
        if validates and self.scores is not None and name not in self.scores:
            method = steps.step_for(self.trainer.model, "val")
            raise UsageError(
                f"`{method}` logs no {quote(name)} to pick a checkpoint by."
                f"{suggest(name, self.scores)} It logs: {', '.join(self.scores) or 'nothing'}."
            )
        known = found | stated
        given = self.settings.get("train.mode", self.config.train.mode)
        if (mode := given or known.get(name) or mode_by_name(name)) is None:
            raise UsageError(
                f"Say whether a lower or a higher {name} is better: train.mode=min or max."
            )
        if wanted:
            self.settings["train.monitor"] = f"val/{name}"
        return {name: mode} | known | {name: mode}

    def describe_module(self) -> None:
        model = self.trainer.model
        plain = {k: v for k, v in dict(model.hparams).items() if isinstance(v, int | float | str)}
        if plain:
            listed = ", ".join(f"{key}={value}" for key, value in plain.items())
            self.notes.append(f"Hyperparameters of {type(model).__name__}: {listed}.")


def _mode(name: str, logged: logs.Logged | None) -> Mode | None:
    higher = getattr(logged and logged.value, "higher_is_better", None)
    return mode_by_name(name) if higher is None else "max" if higher else "min"
