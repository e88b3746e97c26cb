"""`TorchTask`: a task from ordinary PyTorch, which states a data set, a network and a step."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset

from raytrain.config import locations
from raytrain.data.splits import SPLITS, held_out
from raytrain.data.terms import mean_of
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.generators import following_torch, kept_globals, seeded
from raytrain.engine.loading import to_device
from raytrain.engine.losses import described
from raytrain.engine.monitor.failures import users_traceback
from raytrain.engine.plan import derive_seed
from raytrain.engine.streaming import StreamingTask
from raytrain.errors import RaytrainError, UsageError, quote, suggest
from raytrain.settings import registry
from raytrain.simple import shards, streamed
from raytrain.simple.examples import Collated, Examples, default_batch, indexable
from raytrain.simple.facts import FACTS, dump_facts
from raytrain.simple.means import mode_by_name, sums_of
from raytrain.simple.predictor import InputTensor, MethodPredictor
from raytrain.simple.probe import Probe, probe
from raytrain.storage import cache as entries
from raytrain.storage import download, patterns
from raytrain.task import (
    BATCHES,
    Assets,
    Loss,
    LossWithMetrics,
    NewData,
    OnProgress,
    Predictor,
    Prepared,
    ScoreTerms,
    Task,
)

INPUT = "input.json"
SOURCE = "source.json"
"""In a prepared folder: where the data lies on this machine, which split new data is, and what
any `Shards` held when they were prepared."""
REPORTED = 100_000
OWN_GENERATOR = (
    "dataset({split!r}) gives another example when it is loaded again under the same seed, so two "
    "runs differ, and so does a resumed one. It has a generator or a counter of its own. Draw from "
    "the global generator of torch, NumPy or Python, which is seeded for each example."
)
POINTERS = (
    "\nThe Parquet files stay in S3, where only Shards can read them. `list(Shards(file))` gives "
    "the rows of a small one."
)
Modes = Mapping[str, Literal["min", "max"]]


class TorchTask(Task[Any, Examples, nn.Module], StreamingTask):
    """A task from ordinary PyTorch."""

    metrics: ClassVar[Modes] = {}
    """Entries of `step` that may pick a checkpoint, and which way. The first does, or the loss."""
    facts: Mapping[str, Any]
    """What `learn` returned. It is stored with the run, and is there from `network` on."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """Return "train", "val" or "test": anything with a length and an index, or None."""

    @abstractmethod
    def network(self) -> nn.Module:
        """Build the model from `self.config` and `self.facts` alone."""

    @abstractmethod
    def step(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Any]:
        """Return a mean loss, or a dict of means that has "loss", in training and in evaluation.

        Each mean is over the batch's examples, or over the dict's `count`, such as tokens. An entry
        with a count of its own is the pair (mean, count).
        """

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch of some examples, on the CPU."""
        return default_batch(examples)

    def learn(self, train: Any) -> Mapping[str, Any]:
        """Return JSON values, such as the classes, from the training data set."""
        return {}

    def answers(self, model: nn.Module, input: Tensor) -> Any:
        """Return the columns of a prediction: tensors or lists, with a row for each input.

        Override it with parameters of your own after `model`. They name a request's fields, and
        each gets a column: a `Tensor`, or a list such as `list[str]` or `list[PIL.Image.Image]`.
        """
        return model(input)

    def to_device(self, tensors: Any) -> Any:
        """In `answers`: move tensors, alone or in containers, to the model's device."""
        return to_device(tensors, self._device, self.config.train.precision)

    # The rest is the engine's side of the above.

    _device = torch.device("cpu")
    _opened: tuple[Path, dict[str, Examples], list[str]] | None = None
    _shard_paths: tuple[Path, ...] = ()
    """What `Shards` were given in the last `_reading`."""
    _train_has_shards = False
    _opening_new = False
    """Whether `dataset` is asked for the data of `evaluate --data`."""
    _predictor = MethodPredictor

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"data.test": "none", **cls.defaults}

    @contextmanager
    def _reading(self, paths: Mapping[str, str], new: bool = False) -> Iterator[None]:
        """Within it the settings name local files, and draws follow `data.seed`."""
        own, self.config = self.config, registry.amend(self, paths).config
        with shards.opening(own.train.shard_cache_gb, new) as opening:
            try:
                with seeded(derive_seed(own.data.seed, "dataset")):
                    yield
            finally:
                self.config, self._shard_paths = own, tuple(opening.asked)

    def streamed_settings(self, copies: Mapping[str, Path], split: str) -> Collection[str]:
        """Those below which `dataset` makes a `Shards`. Its errors come again in `prepare`."""
        trial = registry.amend(self, copies)
        assert isinstance(trial, TorchTask)
        with suppress(RaytrainError):
            trial._given(split, {})
        roots = {key: patterns.root(copy) for key, copy in copies.items()}
        return [k for k in roots if any(p.is_relative_to(roots[k]) for p in trial._shard_paths)]

    def _given(self, split: str, paths: Mapping[str, str], new: bool = False) -> Examples | None:
        try:
            with self._reading(paths, new):
                source = indexable(self.dataset(split), split)
        except RaytrainError:
            raise
        except Exception as error:  # noqa: BLE001 (a user's code: shown as theirs)
            hint = "\nReturn None for a split that the data lacks." if split != "train" else ""
            hint += "" if self.config.data.path or split != "train" else "\ndata.path is not set."
            hint += POINTERS * any(download.has_pointers(Path(each)) for each in paths.values())
            raise UsageError(
                f"dataset({split!r}) failed:\n{users_traceback(error)}{hint}"
            ) from None
        self._train_has_shards |= split == "train" and bool(self._shard_paths)
        seed = self.config.data.seed
        return None if source is None else streamed.examples_of(source, split, self.collate, seed)

    def _splits(self, folder: Path) -> tuple[dict[str, Examples], list[str]]:
        """Return the splits, made once in a process, and notes on what was held out."""
        if self._opened is None or self._opened[0] != folder:
            paths, new, *pinned = json.loads((folder / SOURCE).read_bytes())
            self._opening_new = bool(new)
            wanted = {"test": new} if new else dict(zip(SPLITS, SPLITS, strict=True))
            found = {name: self._given(split, paths, bool(new)) for name, split in wanted.items()}
            given = {name: each for name, each in found.items() if each is not None}
            splits, notes = (given, []) if new else self._completed(given)
            if pinned and pinned != [streamed.identities(splits)]:
                raise UsageError(
                    "The Parquet files have changed since the command began. Restore them, or "
                    "submit a new run."
                )
            self._opened = folder, splits, notes
        return self._opened[1:]

    def _completed(self, given: dict[str, Examples]) -> tuple[dict[str, Examples], list[str]]:
        data = self.config.data
        if (train := given.get("train")) is None:
            raise UsageError("dataset('train') has no examples.")
        if data.val == "none" and "val" in given:
            both = ConcatDataset[Any]([train.source, given.pop("val").source])
            train = streamed.examples_of(both, "train", self.collate, data.seed)
        held, notes = held_out(given, len(train), data, "training examples")
        return {**given, "train": train, **(train.divided(held) if held else {})}, notes

    def _folder(self, cache: Path, changes: Mapping[str, Path], new: str | None) -> Path:
        paths = {key: str(path) for key, path in {**locations(self.config), **changes}.items()}
        splits, notes = self._splits(folder := _entry(cache, paths, new))
        if pinned := streamed.identities(splits):
            self._opened = (folder := _entry(cache, paths, new, pinned)), splits, notes
        return folder

    def prepare(self, cache: Path, progress: OnProgress) -> Prepared:
        splits, notes = self._splits(folder := self._folder(cache, {}, None))
        root, train = str(self.config.data.path), splits["train"]
        probes = {name: probe(each, root) for name, each in splits.items()}
        with self._reading({}):
            facts = dump_facts(self.learn(train.source))
        assets = {FACTS: facts, INPUT: json.dumps(probes["train"].first_tensor).encode()}
        assets |= self.more_assets()
        self.facts = json.loads(facts)
        first = train.batch(np.arange(min(2, len(train))), None)
        if "test" not in splits:
            notes = [*notes, "There is no test split. data.test=0.1 would hold one out."]
        return Prepared(
            folder=folder,
            fingerprint=entries.digest({name: probes[name].digest for name in sorted(probes)}),
            examples={name: len(splits.get(name, ())) for name in SPLITS},
            metrics=self._modes(assets, first),
            assets=assets,
            notes=[*streamed.notes_on(splits, self.config.data.path), *notes],
            warnings=[
                *_warnings(splits, probes),
                *streamed.warnings_on(splits),
                *streamed.wrapped_warning(train) * self._train_has_shards,
            ],
        )

    def more_assets(self) -> Assets:
        """Return further files for `build_model`, such as a tokenizer's."""
        return {}

    def _modes(self, assets: Assets, batch: Collated) -> Modes:
        """A monitor that `metrics` lacks is looked for in one step, before the run starts."""
        train, modes = self.config.train, {**self.metrics, "loss": self.metrics.get("loss", "min")}
        if (name := (train.monitor or "loss").removeprefix("val/")) in modes:
            return modes
        with kept_globals(), torch.no_grad():
            found = self._sums(new_model(self, assets).eval(), self.to_device(batch))
        _require_entry(name, found, f"train.monitor={quote(train.monitor)}")
        if (mode := train.mode or mode_by_name(name)) is None:
            raise UsageError(
                f"Say whether a lower or a higher {name} is better: train.mode=min or max."
            )
        return {**modes, name: mode}

    def prepare_new(
        self, path: Path, split: str, assets: Assets, cache: Path, progress: OnProgress
    ) -> NewData:
        folder = self._folder(cache, {"data.path": path}, split)
        if (found := self._splits(folder)[0].get("test")) is None:
            raise UsageError(f"With data.path={path}, dataset({split!r}) has no examples.")
        return NewData(folder, len(found), notes=[*streamed.notes_on({"test": found}, None)])

    def open(self, folder: Path, split: str) -> Examples:
        return self._splits(folder)[0][split]

    def build_model(self, assets: Assets) -> nn.Module:
        self.facts = json.loads(assets[FACTS])
        try:
            with following_torch():
                model = self.network()
        except AttributeError as error:
            if error.obj is not self or self._opened:
                raise
            raise UsageError(
                f"`network` uses self.{error.name}, and must work without the data, as in an "
                "export. Return what it needs from `learn(train)`, and read it from self.facts."
            ) from None
        if not isinstance(model, nn.Module):
            raise UsageError(f"`network` returned {described(model)}, and not an nn.Module.")
        return model

    def _sums(self, model: nn.Module, batch: Collated) -> dict[str, Loss]:
        with following_torch():
            return sums_of(self.step(model, batch.batch), len(batch.numbers))

    def loss(self, model: nn.Module, batch: Collated) -> Loss:
        sums = self._sums(model, batch)
        total, items = sums.pop("loss")
        return LossWithMetrics(total, items, sums)

    def predict(self, model: nn.Module, batch: Collated) -> Mapping[str, Any]:
        """A batch's sums stand in its first row."""
        columns: dict[str, Any] = {"example": batch.numbers}
        for name, pair in self._sums(model, batch).items():
            for kind, value in zip(("total", "count"), pair, strict=True):
                columns[f"{kind}/{name}"] = column = np.zeros(len(batch.numbers))
                column[0] = float(value)
        return columns

    def score(self, data: Examples, predictions: pa.Table) -> Mapping[str, float]:
        names = [
            k.removeprefix("total/") for k in predictions.column_names if k.startswith("total/")
        ]
        sums = {name: pc.sum(predictions[name]).as_py() for name in predictions.column_names[1:]}
        scores = {k: sums[f"total/{k}"] / sums[f"count/{k}"] for k in names if sums[f"count/{k}"]}
        for name in (*self.metrics, self.config.train.monitor.removeprefix("val/")):
            _require_entry(name, scores, f"The metric {name!r}")
        return scores

    def score_terms(self, data: Examples, predictions: pa.Table) -> ScoreTerms | None:
        """`step` gives a batch's sums, so batches are the units."""
        train, columns = self.config.train, predictions.column_names
        size = train.eval_batch_size or train.batch_size
        sums = {name: np.nan_to_num(predictions[name].to_numpy()[::size]) for name in columns[1:]}
        names = (name.removeprefix("total/") for name in columns if name.startswith("total/"))
        terms = {name: mean_of(sums[f"total/{name}"], sums[f"count/{name}"]) for name in names}
        return ScoreTerms(terms, BATCHES)

    def report(self, data: Examples, predictions: pa.Table) -> Mapping[str, pa.Table]:
        return {"predictions": predictions.select(["example"]).slice(0, REPORTED)}

    def predictor(self, model: nn.Module, assets: Assets) -> Predictor[Any]:
        self._device = [*model.parameters(), *model.buffers(), torch.zeros(0)][0].device
        usual = InputTensor(*found) if (found := json.loads(assets[INPUT])) else None
        if usual is None and type(self).answers is TorchTask.answers:
            raise UsageError(
                "The task's examples hold no tensor that could be the model's input. To predict "
                "and export, give it a method like `answers(self, model, text: list[str])`."
            )
        return self._predictor(self, self.answers, model, usual, self.to_device)


def _entry(cache: Path, *source: object) -> Path:
    text = json.dumps(source)
    return entries.entry(cache, "torch-task", text, lambda at: (at / SOURCE).write_text(text))


def _require_entry(name: str, entries: Mapping[str, Any], what: str) -> None:
    if name not in entries:
        raise UsageError(
            f"{what} is not among what `step` returns in an evaluation.{suggest(name, entries)} "
            f"It returns: {', '.join(entries) or 'only counts of 0'}."
        )


def _warnings(splits: Mapping[str, Examples], probes: Mapping[str, Probe]) -> Iterator[str]:
    for origin in dict.fromkeys(splits[name].origin for name, p in probes.items() if not p.repeats):
        yield OWN_GENERATOR.format(split=origin)
    for name in (each for each in ("val", "test") if each in splits):
        if probes[name].augments and splits[name].origin == "train":
            yield (
                f"The {name} split is held out from dataset('train'), and so has its augmentation, "
                f"the same in every evaluation. Return dataset({name!r}) to score plain examples."
            )
    for one, other in (("train", "val"), ("train", "test"), ("val", "test")):
        if one in probes and probes[one].repeats and probes[one] == probes.get(other):
            yield f"dataset({other!r}) has the same examples as dataset({one!r})."
