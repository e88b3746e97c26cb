"""Batch prediction for new inputs: one answer for each, in order, on any number of ranks."""

import io
import logging
import math
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist

from raytrain.data.records import checked, plain, with_files
from raytrain.engine.devices import CPU, choose, fault_of, find_gpus
from raytrain.engine.group import Group
from raytrain.engine.loading import autocast
from raytrain.engine.plan import derive_seed
from raytrain.engine.precision import matmul_precision
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.model import Changes, SavedModel
from raytrain.runs.run import RunDir
from raytrain.storage import paths
from raytrain.task import BadInput

Answer: TypeAlias = dict[str, Any]
Chunk: TypeAlias = tuple[int, list[Any]]
"""Its number, and its inputs."""


def _finite(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _as_json(answer: Mapping[str, Any]) -> Answer:
    own = {name: plain(value) for name, value in answer.items()}
    if broken := [name for name, value in own.items() if not _finite(value)]:
        return {"error": f"the model's {broken[0]} is not a finite number."}
    return own


def _in_cache(relative: str) -> Path:
    return paths.cache() / relative


class _Pickler(pickle.Pickler):
    """An input may name media that were fetched from S3, which each node has in its own cache."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._cache = f"{paths.cache()}/"

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path) and str(value).startswith(self._cache):
            return _in_cache, (str(value).removeprefix(self._cache),)
        return NotImplemented


def _pickled(chunk: Chunk | None) -> bytes:
    _Pickler(file := io.BytesIO()).dump(chunk)
    return file.getvalue()


def _scatter(group: Group, chunks: Sequence[Chunk | None]) -> Chunk | None:
    """Give each rank one of rank 0's chunks."""
    own: list[Any] = [None]
    sent = list(map(_pickled, chunks))
    with group.waiting():
        dist.scatter_object_list(own, sent if group.is_rank_zero else None)
    chunk: Chunk | None = pickle.loads(own[0])
    return chunk


def _device(wanted: str) -> torch.device:
    if (device := choose(wanted)).type != "cuda" and wanted == "cuda":
        raise UsageError(
            f"train.device=cuda, and {find_gpus().problem or 'this machine has no GPU'}."
        )
    return device


class InferenceModel:
    """A model that is ready to answer. It needs neither the training data nor the cache."""

    def __init__(
        self,
        source: RunDir | SavedModel,
        changes: Changes = None,
        device: torch.device | None = None,
    ) -> None:
        """`changes` are for a run, whose best checkpoint is then taken."""
        saved = source if isinstance(source, SavedModel) else SavedModel.of(source, changes)
        self.task, self.train = saved.task, saved.task.config.train
        self._load(saved, device or _device(self.train.device))

    def _load(self, saved: SavedModel, device: torch.device) -> None:
        self.device, self.module = device, saved.model(device)
        self.predictor = saved.task.predictor(self.module, saved.assets)
        self._cpu_fallback = saved if device.type == "cuda" else None

    def _falls_back_to_cpu(self) -> bool:
        """After an error. If it was a CUDA fault, this process has lost its GPU for good."""
        if not (self._cpu_fallback and (fault := fault_of(self.device))):
            return False
        logging.getLogger("raytrain").warning(
            "Warning: an input broke this process's use of the GPU (%s). It continues on the CPU.",
            fault,
        )
        self._load(self._cpu_fallback, CPU)
        return True

    @classmethod
    def load(
        cls,
        reference: str | os.PathLike[str],
        changes: Changes = None,
        checkpoint: str | int = "best",
    ) -> Self:
        """Load a run's model, by the run's name or path, or an export's, by its folder."""
        return cls(SavedModel.find(str(reference), changes, checkpoint))

    def predict(self, records: Iterable[Any]) -> list[Answer]:
        """Return an answer for each record, in order. That of a bad one holds its `error`.

        A record is a dict of the model's fields, or just the first field's value. Media are bytes,
        or a `Path` to read them from. A pandas DataFrame stands for its rows.
        """
        if isinstance(records, str | bytes | Mapping | Path):
            raise UsageError("predict takes a list of inputs. Put a single one in brackets.")
        rows = records.to_dict("records") if hasattr(records, "columns") else records  # type: ignore[attr-defined]
        return list(self.answer(self.request(each, files=True) for each in rows))

    def request(self, record: Any, *, files: bool = False) -> Any:
        """Return a request's input, or a BadInput. Only with `files` is a `Path` in it read."""
        takes = self.predictor.takes
        if takes and not isinstance(record, Mapping):
            record = {takes[0].name: record}
        try:
            typed = checked(takes, with_files(takes, record) if files else record, blanks=True)
            return self.predictor.parse(typed)
        except UsageError as error:
            return BadInput(str(error))

    def answers(self, path: Path) -> Iterator[Answer]:
        """Yield one answer for each input of a file, in order."""
        return self.answer(self.predictor.read(path))

    def answer(self, inputs: Iterable[Any], group: Group | None = None) -> Iterator[Answer]:
        """Rank 0 scatters chunks, the same on any number of ranks, while the others `assist`."""
        rest = iter(inputs)
        chunks = enumerate(iter(lambda: list(islice(rest, self.predictor.chunk)), []))
        if group is None or group.size == 1:
            for chunk in chunks:
                yield from self._answer(*chunk)
            return
        while taken := list(islice(chunks, group.size)):
            own = _scatter(group, taken + [(0, [])] * (group.size - len(taken)))
            assert own
            for part in group.gather(self._answer(*own)):
                yield from part
        _scatter(group, [None] * group.size)

    def assist(self, group: Group) -> None:
        while own := _scatter(group, ()):
            group.gather(self._answer(*own))

    def _ask(self, number: int, inputs: list[Any]) -> Sequence[Mapping[str, Any]]:
        gpus = [self.device] if self.device.type == "cuda" else []
        with (
            torch.no_grad(),
            autocast(self.device, self.train.precision),
            matmul_precision(self.device, self.train.precision),
            torch.random.fork_rng(devices=gpus),
        ):
            torch.default_generator.manual_seed(seed := derive_seed("predict", number))
            if gpus:
                torch.cuda.manual_seed(seed)
            return self.predictor.answer(inputs) if inputs else []

    def _answer(self, number: int, inputs: list[Any]) -> list[Answer]:
        """On the CPU, an index out of range is the error of its own input, and of no other."""
        good = [each for each in inputs if not isinstance(each, BadInput)]
        try:
            answers = self._ask(number, good)
            again = any("error" in each for each in answers) and self._falls_back_to_cpu()
        except Exception:
            if not (again := self._falls_back_to_cpu()):
                raise
        if again:
            answers = self._ask(number, good)
        if len(answers) != len(good):
            raise RaytrainError(f"The task answered {len(answers)} of {len(good)} inputs.")
        rest = map(_as_json, answers)
        return [
            {"error": each.reason} if isinstance(each, BadInput) else next(rest) for each in inputs
        ]
