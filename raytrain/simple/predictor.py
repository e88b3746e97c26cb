"""Predictors of records: their common part, and the one that a `TorchTask.answers` describes."""

import inspect
import io
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import torch
from PIL import Image
from torch import Tensor, nn

from raytrain.data.images import DAMAGE, MAX_PIXELS, png
from raytrain.data.records import ArrayField, checked, plain, with_files
from raytrain.data.typed import Record, read_rows
from raytrain.engine.monitor.failures import out_of_memory
from raytrain.errors import UsageError
from raytrain.task import AnyTask, BadInput, Field, Predictor

BLANK = {"text": "text", "number": 0.0, "integer": 0, "boolean": False, "bytes": b""}
KINDS: dict[Any, Any] = {
    **{str: "text", float: "number", int: "integer", bool: "boolean"},
    **{bytes: "bytes", Image.Image: "bytes"},
}
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Some of Pillow's other decoders run a program, and requests come from strangers."""


class RecordPredictor(Predictor[Record]):
    """Answers in batches. If one fails, its rows go alone, so that an error is its row's answer."""

    def __init__(self, task: AnyTask, takes: Sequence[Field]) -> None:
        self.takes = takes
        self.chunk = task.config.train.eval_batch_size or task.config.train.batch_size

    @abstractmethod
    def columns(self, inputs: Sequence[Record]) -> Mapping[str, Any]:
        """Return the answers, as tensors or lists with a row for each input."""

    def read(self, path: Path) -> Iterator[Record | BadInput]:
        # A table from a pipe has no folder of its own for its media.
        return read_rows(path, self.takes, None, None, also=[Path.cwd()])

    def parse(self, request: Mapping[str, Any]) -> Record:
        return checked(self.takes, request)

    def answer(self, inputs: Sequence[Record]) -> list[dict[str, Any]]:
        try:
            columns = self.columns(inputs)
        except (UsageError, ValueError, OSError, RuntimeError, IndexError) as error:
            if out_of_memory(error):
                raise
            if len(inputs) == 1:
                return [{"error": str(error) or type(error).__name__}]
            return [answer for each in inputs for answer in self.answer([each])]
        rows = zip(*(map(plain, plain(column)) for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


class InputTensor(NamedTuple):
    """The first tensor of a training example. Its values are not kept."""

    shape: Sequence[int]
    dtype: str


def _field(name: str, annotation: Any) -> tuple[Field, bool]:
    """Return a parameter's field, and whether it holds images."""
    if annotation is Tensor:
        return ArrayField(name, "number", many=True), False
    one = get_args(annotation)[0] if get_origin(annotation) is list else None
    if optional := NoneType in get_args(one):
        one = get_args(one)[0]
    if many := get_origin(one) is list:
        one = get_args(one)[0]
    if one not in KINDS:
        raise UsageError(
            f"`answers` gets a whole column as {name}. Annotate it as a Tensor, or as a list of "
            "str, int, float, bool, bytes or PIL's Image, or of lists of these."
        )
    return Field(name, KINDS[one], many, not optional), one is Image.Image


def _image(name: str, data: Any) -> Any:
    if not isinstance(data, bytes):
        return data and [_image(name, each) for each in data]
    try:
        image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UsageError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.")
        image.load()
    except (*DAMAGE, Image.DecompressionBombError):
        raise UsageError(f"{name} is not an image, or is damaged.") from None
    return image


class MethodPredictor(RecordPredictor):
    """Takes the fields that a method's parameters name, after the model."""

    def __init__(
        self,
        task: AnyTask,
        method: Callable[..., Any],
        model: nn.Module,
        usual: InputTensor | None,
        to_device: Callable[[Any], Any],
    ) -> None:
        hints, names = get_type_hints(method), list(inspect.signature(method).parameters)[1:]
        fields = dict(_field(name, hints.get(name)) for name in names)
        super().__init__(task, list(fields))
        self.images = {field.name for field, is_image in fields.items() if is_image}
        self.method, self.usual, self.to_device = partial(method, model), usual, to_device
        self.own_example: Callable[[], Mapping[str, Any]] | None = getattr(task, "example", None)
        self._first_array = next((f for f in fields if isinstance(f, ArrayField)), None)

    def _tensor(self, field: Field, values: Any) -> Tensor:
        """The first is like a training example's: of its type, and of its shape if it is flat."""
        if field != self._first_array or self.usual is None:
            return torch.tensor(values, dtype=torch.float32)
        tensor = torch.tensor(values, dtype=torch.float64)
        typed = tensor.to(getattr(torch, self.usual.dtype))
        if not (typed.is_floating_point() or typed.double().equal(tensor)):
            raise UsageError(f"{field.name} has a value that is no {self.usual.dtype}.")
        flat = tensor.shape == (math.prod(self.usual.shape),)
        return typed.view(*self.usual.shape) if flat and self.usual.shape else typed

    def columns(self, inputs: Sequence[Record]) -> Mapping[str, Any]:
        records, given = [with_files(self.takes, each) for each in inputs], dict[str, Any]()
        for field in self.takes:
            given[field.name] = column = [each.get(field.name) for each in records]
            if isinstance(field, ArrayField):
                tensors = [self._tensor(field, each) for each in column]
                given[field.name] = self.to_device(torch.stack(tensors))
            elif field.name in self.images:
                given[field.name] = [_image(field.name, each) for each in column]
        found = self.method(**given)
        columns = found if isinstance(found, Mapping) else {"output": found}
        for name, column in columns.items():
            if not isinstance(rows := plain(column), list | tuple) or len(rows) != len(inputs):
                raise UsageError(f"`answers` must return a row of {name} for each input.")
        return columns

    def example(self) -> Mapping[str, Any]:
        if self.own_example:
            return self.own_example()
        return {each.name: self._blank(each) for each in self.takes if each.required}

    def _blank(self, field: Field) -> Any:
        """It has a training example's size, where the model may need that."""
        shape, blank = self.usual.shape if self.usual else [], BLANK[field.kind]
        if field.name in self.images:
            height, width = shape[-2:] if len(shape) >= 2 and shape[-1] > 4 else (224, 224)
            blank = png(Image.new("RGB", (width, height)))
        numbers = math.prod(shape) if field.kind in ("number", "integer") else 1
        return [blank] * numbers if field.many else blank
