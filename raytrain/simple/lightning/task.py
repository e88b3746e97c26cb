"""`LightningTask`: a task from an unchanged LightningModule and LightningDataModule."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.utils.data import DataLoader

from raytrain.config import locations
from raytrain.data.splits import SPLITS
from raytrain.data.terms import jackknife
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.generators import following_torch, kept_globals, seeded
from raytrain.engine.group import Group
from raytrain.engine.losses import described
from raytrain.engine.monitor.failures import users_traceback
from raytrain.engine.plan import derive_seed
from raytrain.errors import RaytrainError, UsageError, suggest
from raytrain.settings import registry
from raytrain.simple.examples import Collated, Examples
from raytrain.simple.lightning import logs, steps
from raytrain.simple.lightning.data import LoaderParts, differences, parts_of, placed
from raytrain.simple.lightning.hooks import is_a, overrides, refuse_unhonoured
from raytrain.simple.lightning.optim import parsed
from raytrain.simple.lightning.sanity import NEEDS_DATA, Findings, SanityCheck
from raytrain.simple.lightning.trainer import PROGRESS, CountedStep, StandIn
from raytrain.simple.means import sums_of
from raytrain.simple.torch_task import INPUT, Modes, TorchTask
from raytrain.task import (
    BATCHES,
    Assets,
    Indices,
    Loss,
    NewData,
    OnProgress,
    Predictor,
    Prepared,
    ScoreTerms,
)

FINDINGS = "lightning.json"


class LightningTask(TorchTask):
    """A task from a LightningModule."""

    ignored_hooks: ClassVar[Sequence[str]] = ()
    """Hooks that the run can do without, such as one that only prints. Others are refused."""

    @abstractmethod
    def module(self) -> Any:
        """Build the LightningModule from `self.config` and `self.facts` alone."""

    def data(self) -> Any:
        """Return a LightningDataModule, a training DataLoader, or loaders by split.

        With None, the module's own `train_dataloader` and its like give the data.
        """
        return None

    def answers(self, model: Any, input: Tensor) -> Any:
        """Return the columns of `predict_step`, or of `forward`. See `TorchTask.answers`."""
        return steps.answer(model.trainer, input, steps.InputForm(*self._findings.form))

    # The rest is the engine's side of the above.

    _preparing = False
    _at: Path | None = None
    """The prepared folder."""
    _source: Any = None
    """What `data` has returned, or the module that stands for it."""
    _loaders: dict[str, LoaderParts] | None = None

    _paths: Mapping[str, str] = {}
    """Where the data lies on this machine, by setting."""

    @cached_property
    def _findings(self) -> Findings:
        return Findings()

    def _new_module(self) -> Any:
        if not is_a(module := self.module(), "LightningModule"):
            raise UsageError(f"`module` returned {described(module)}, and not a LightningModule.")
        refuse_unhonoured(module, self.ignored_hooks)
        return module

    def _datamodule(self) -> Any:
        """In an export it is made and not set up, and so has what its constructor gives it."""
        if self._source is None and self._findings.has_datamodule:
            self._source = self.data()
        return self._source if is_a(self._source, "LightningDataModule") else None

    def _data_seed(self) -> AbstractContextManager[None]:
        return seeded(derive_seed(self.config.data.seed, "dataset"))

    def _prepare_data(self, holder: Any) -> None:
        """Once on each machine, or in each process if it leaves something in the object."""
        if self._at is None or not overrides(holder, "prepare_data"):
            return
        marker = self._at / f"sets-attributes-{type(holder).__name__}"
        if self._preparing or marker.exists():
            before = dict(vars(holder))
            with FileLock(self._at / "prepare_data.lock"), self._data_seed():
                holder.prepare_data()
            if any(before.get(key, before) is not value for key, value in vars(holder).items()):
                marker.touch()

    def _make_loaders(self, splits: Sequence[str]) -> dict[str, LoaderParts]:
        """Each `setup` starts from the same seed, so a `random_split` is the same in them all."""
        self._source = source = self.data()
        module = self._new_module() if source is None else None
        if isinstance(source, DataLoader):
            source = {"train": source}
        if isinstance(source, Mapping) and source.keys() <= set(SPLITS):
            given = {name: parts_of(source.get(name), f"{name} of data()") for name in splits}
            return {name: parts for name, parts in given.items() if parts}
        if module is None and not is_a(source, "LightningDataModule"):
            raise UsageError(
                f"`data` returned {described(source)}. Return a LightningDataModule, a DataLoader, "
                'or a dict of one for each of "train", "val" and "test".'
            )
        self._source = holder = source if module is None else module
        if module is None:
            refuse_unhonoured(holder, self.ignored_hooks)
        holder.trainer = StandIn(self, module, self._datamodule, None)
        self._prepare_data(holder)
        if not overrides(holder, "train_dataloader") and "train" in splits:
            raise UsageError(
                f"{type(holder).__name__} has no `train_dataloader`. Add it, or return a "
                "LightningDataModule or a DataLoader from the task's `data()`."
            )
        found, done = {}, set()
        for name in (each for each in splits if overrides(holder, f"{each}_dataloader")):
            with self._data_seed():
                if (stage := "test" if name == "test" else "fit") not in done:
                    holder.setup(stage)
                    done.add(stage)
                loader = getattr(holder, f"{name}_dataloader")()
            if parts := parts_of(loader, f"{name}_dataloader()"):
                found[name] = parts
        return found

    def dataset(self, split: str) -> Any:
        if self._loaders is None:  # a run asks for "train" first, and new data for one split
            self._loaders = self._make_loaders(SPLITS if split == "train" else [split])
        return self._loaders[split].dataset if split in self._loaders else None

    def _given(self, split: str, paths: Mapping[str, str], new: bool = False) -> Examples | None:
        self._paths = paths
        return super()._given(split, paths, new)

    def _splits(self, folder: Path) -> tuple[dict[str, Examples], list[str]]:
        """Each has its loader's collate function, and its batches say which split they are of."""
        if self._opened is None or self._opened[0] != folder:
            self._at, self._loaders = folder, None
        splits, notes = super()._splits(folder)
        loaders = self._loaders if type(self).collate is TorchTask.collate else None
        made = {}
        for name, each in splits.items():
            collate = loaders[each.origin].collate if loaders else self.collate
            made[name] = replace(each, collate=partial(placed, collate, name))
        return made, notes

    def _from_loaders(self, loaders: Mapping[str, LoaderParts]) -> dict[str, Any]:
        train = loaders["train"]
        scored = loaders.get("val") or loaders.get("test") or train
        found = {"train.batch_size": train.batch_size, "train.drop_last": train.drop_last}
        if scored.batch_size != train.batch_size:
            found["train.eval_batch_size"] = scored.batch_size
        return {key: value for key, value in found.items() if key in self.unchosen}

    def _modes(self, assets: Assets, batch: Collated) -> Modes:
        """The sanity check finds them."""
        return {}

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        self._preparing = True
        prepared, loaders = super().prepare(cache, progress), self._loaders or {}
        settings, own = self._from_loaders(loaders), self.config
        findings = Findings(prepared.examples["train"], self._datamodule() is not None)
        validates = bool(prepared.examples["val"] or own.train.overfit)
        self.config = registry.amend(self, settings).config
        try:
            with kept_globals():
                check = self._sanity_check(prepared, findings, loaders)
                check.follow_plateaus(validates)
                modes = check.modes(self.metrics, validates)
        except RaytrainError:
            raise
        except Exception as error:  # noqa: BLE001 (a user's code: shown as theirs)
            raise UsageError(f"Setting up the module failed:\n{users_traceback(error)}") from None
        finally:
            self.config = own
        taken = ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items() if value)
        notes = [f"From the loaders: {taken}. A batch is shared by all workers."] * bool(taken)
        if any(each.loader.num_workers for each in loaders.values()):
            notes.append("The loaders' num_workers is not used. train.loaders takes its place.")
        if self.ignored_hooks:
            notes.append(f"These hooks are not called: {', '.join(self.ignored_hooks)}.")
        assets = {FINDINGS: findings.dump(), INPUT: json.dumps(check.input).encode()}
        return replace(
            prepared,
            metrics=modes,
            assets={**prepared.assets, **assets},
            notes=[*prepared.notes, *notes, *check.notes],
            warnings=[*prepared.warnings, *differences(loaders), *check.warnings],
            settings=settings | check.settings,
        )

    def _sanity_check(
        self, prepared: Prepared, findings: Findings, loaders: Mapping[str, LoaderParts]
    ) -> SanityCheck:
        self._findings = findings
        model: Any = new_model(self, prepared.assets)
        check = SanityCheck(model.trainer, findings, [e.batch_size for e in loaders.values()])
        check.describe_module()
        self.optimizers(model)
        check.check_optimizer()
        names = [name for name in SPLITS if prepared.examples[name]]
        with torch.no_grad():
            check.run_steps({name: self.open(prepared.folder, name) for name in names})
            check.try_without_data(partial(self._as_exported, prepared.assets))
        return check

    def _as_exported(self, assets: Assets, findings: Findings) -> nn.Module:
        task = registry.amend(self, {})
        with suppress(UsageError):
            task = registry.amend(self, dict.fromkeys(locations(self.config)))
        return new_model(task, {**assets, FINDINGS: findings.dump()})

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        self._preparing = True
        return super().prepare_new(path, split, assets, cache, progress)

    def build_model(self, assets: Assets) -> nn.Module:
        if FINDINGS in assets:
            self._findings = Findings.load(assets[FINDINGS])
        if self._findings.needs_data and not self._opened:
            raise UsageError(NEEDS_DATA)
        return super().build_model(assets)

    def network(self) -> nn.Module:
        findings, own = self._findings, self.config
        reads_data = is_a(self._source, "LightningModule")
        try:
            if reads_data:
                self.config = registry.amend(self, self._paths).config
            module = self._new_module()
        finally:
            self.config = own
        trainer = StandIn(self, module, self._datamodule, findings.examples)
        if self._opened:
            self._prepare_data(module)
        if self._opened or findings.needs_setup:
            only_tests = [*(self._loaders or ())] == ["test"] and not findings.needs_setup
            with self._data_seed() if reads_data else nullcontext():
                module.setup("test" if only_tests else "fit")
        module.configure_model()
        trainer.attach()
        for name, each in module.named_parameters():
            if name in findings.frozen:
                each.requires_grad_(False)
        if findings.reads_progress:
            module.register_buffer(PROGRESS, torch.zeros(2, dtype=torch.int64))
        built: nn.Module = module
        return built

    def optimizers(self, model: Any) -> Any:
        if not overrides(model, "configure_optimizers"):
            return None
        optimizer, schedulers = parsed(model.configure_optimizers())
        model.trainer.optimizers, model.trainer.lr_scheduler_configs = [optimizer], schedulers
        return [optimizer, *(each.scheduled() for each in schedulers)]

    def update(self, model: nn.Module, group: Group) -> CountedStep:
        return CountedStep(self, model, group)

    def step(self, model: Any, batch: Collated) -> Mapping[str, Any]:
        size = len(batch.numbers)
        return steps.train(model.trainer, batch.batch.batch, size, self._findings.fixed)

    def _sums(self, model: nn.Module, batch: Collated) -> dict[str, Loss]:
        with following_torch():
            return sums_of(self.step(model, batch), len(batch.numbers))

    def predict(self, model: Any, batch: Collated) -> Mapping[str, Any]:
        """A batch's record stands in its first row."""
        self._scored, size = model, len(batch.numbers)
        assert self._opened
        (given, split), start = batch.batch, int(batch.numbers[0])
        if (data := self._opened[1][split]).numbers is not None:
            start = int(data.numbers.searchsorted(start))
        stage = "test" if split == "test" and data.origin != "val" else "val"
        with following_torch():
            rows = range(start, start + size)
            record = steps.evaluate(model.trainer, stage, given, rows, self._findings.fixed)
        return {"example": batch.numbers, "logged": [record, *[b""] * (size - 1)]}

    def score(self, data: Examples, predictions: pa.Table) -> Mapping[str, float]:
        records = logs.unpacked(predictions["logged"].to_pylist(), self._scored.device)
        scores = dict(logs.scores(records, self._scored.trainer.metrics))
        name = (self.config.train.monitor or "loss").removeprefix("val/")
        if self._scored.trainer.validating and name not in scores:
            raise UsageError(
                f"The validation logged no {name!r} for train.monitor.{suggest(name, scores)} "
                f"It logged: {', '.join(scores) or 'nothing'}."
            )
        return scores

    def score_terms(self, data: Examples, predictions: pa.Table) -> ScoreTerms | None:
        records = logs.unpacked(predictions["logged"].to_pylist(), self._scored.device)
        size = self.config.train.eval_batch_size or self.config.train.batch_size

        def score(batches: Indices) -> Mapping[str, float]:
            return dict(logs.scores((records[n] for n in batches), self._scored.trainer.metrics))

        return jackknife(score, np.bincount(np.arange(len(predictions)) // size), BATCHES)

    def predictor(self, model: nn.Module, assets: Assets) -> Predictor[Any]:
        if self._findings.form is None and type(self).answers is LightningTask.answers:
            raise UsageError(
                f"{type(model).__name__} has no `predict_step` or `forward` that answers a batch's "
                "first tensor alone. To predict and export, give the task a method like "
                "`answers(self, model, image: Tensor)`."
            )
        return super().predictor(model, assets)
