"""The settings that all tasks share, each with its type, default and help."""

import codecs
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic.fields import FieldInfo

from raytrain.storage import patterns, s3


def setting(default: Any, help: str, *, resumable: bool = False, **bounds: Any) -> Any:
    """Declare a setting. `resumable` ones may change on resume: they leave the past as it is."""
    return Field(default, description=help, json_schema_extra={"resumable": resumable}, **bounds)


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _integer(value: object) -> object:
    if isinstance(value, str) and "e" in value.lower() and _number(value).is_integer():
        return int(float(value))
    return value


def _none(value: object) -> object:
    return None if isinstance(value, str) and value.lower() in ("none", "auto") else value


class Auto(int):
    """A number of micro-batches that the run may raise. It is written `auto:4`, and `auto` is 0."""

    def text(self) -> str:
        return f"auto:{self}" if self else "auto"


def _auto(value: object, count: ValidatorFunctionWrapHandler) -> object:
    text = value.text() if isinstance(value, Auto) else str(value)
    word, colon, start = text.strip().lower().partition(":")
    if word != "auto":
        return count(value)
    if colon and not (start.isdecimal() and int(start)):
        raise ValueError("expected auto, or auto and the number to start from, like auto:4")
    return Auto(count(start) if colon else 0)


def _absolute(value: object) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError("expected a path")
    if isinstance(path := s3.parse(str(value)), s3.S3Path):
        return path
    try:
        path = path.expanduser()
        # A linked file stays where it was named, because what it refers to lies beside the link.
        return path.parent.resolve() / path.name if os.path.isfile(path) else path.resolve()
    except RuntimeError as error:  # an unknown ~user, or a loop of links
        raise ValueError(str(error)) from None


def _interval(value: object) -> int | str:
    text = str(value).strip().lower()
    number = _number(text.removesuffix("ep"))
    if 0 <= number <= 1e12:
        if text.endswith("ep"):
            return f"{number:.12g}ep"
        if number.is_integer():
            return int(number)
    raise ValueError("expected a number of steps, like 200, or of epochs, like 0.5ep")


def _positive(interval: int | str) -> int | str:
    if interval in (0, "0ep"):
        raise ValueError("expected more than 0")
    return interval


def _share(value: object) -> float | str:
    if value is None or str(value).lower() == "none" or _number(value) == 0:
        return "none"
    if 0 < _number(value) < 1:
        return _number(value)
    raise ValueError("expected a share between 0 and 1, like 0.1, or none")


def _items(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
    return value


def _by_step(given: dict[str, Any]) -> dict[str, Any]:
    """Each value stays text, as in a config file, until its step's config is made."""
    for name in given:
        step, _, key = name.partition(".")
        if not (step.isascii() and step.isdecimal() and key):
            raise ValueError(f"until.{name} needs a step and a key, like until.500.optim.lr")
    return {k: str(x) if isinstance(x, int | float) else x for k, x in given.items()}


def _known_encoding(name: str | None) -> str | None:
    try:
        with suppress(UnicodeError):
            b"text".decode(name or "ascii")  # refuses codecs that are not for text, such as hex
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError("expected the name of an encoding, like gbk or latin-1") from None


Unset = BeforeValidator(_none)
"""Lets `none` and `auto` clear an optional setting that is not text."""
Listed = BeforeValidator(_items)
"""Lets `1,2,3` and `[1,2,3]` stand for a list."""
Int: TypeAlias = Annotated[int, BeforeValidator(_integer), Field(le=2**53)]
Count: TypeAlias = Annotated[Int, Field(ge=1)]
MicroBatches: TypeAlias = Annotated[
    Count | None,
    Unset,
    WrapValidator(_auto),
    PlainSerializer(lambda n: n.text() if isinstance(n, Auto) else n, when_used="json"),
]
Location: TypeAlias = Annotated[
    Path, PlainValidator(_absolute), PlainSerializer(str, when_used="json")
]
"""A file or folder. One in S3 is fetched, and `Task.prepare` sees the local copy."""
Interval: TypeAlias = Annotated[int | str, PlainValidator(_interval)]
Period: TypeAlias = Annotated[Interval, AfterValidator(_positive)]
Share: TypeAlias = Annotated[float | str, PlainValidator(_share)]
Encoding: TypeAlias = Annotated[str | None, AfterValidator(_known_encoding)]
Names: TypeAlias = Annotated[tuple[str, ...], Listed, BeforeValidator(lambda value: value or ())]
SPLIT_FILES = ("train_files", "val_files", "test_files")
Beta: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


def in_steps(interval: int | str, steps_per_epoch: int) -> int:
    """Convert an interval to steps. A positive one is at least one step."""
    if isinstance(interval, int):
        return interval
    epochs = float(interval.removesuffix("ep"))
    return max(1, round(epochs * steps_per_epoch)) if epochs else 0


class Section(BaseModel):
    """A group of settings. Unknown keys are refused."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )


class DataConfig(Section):
    path: Location | None = setting(
        None,
        "File, folder or glob of data, or its s3:// URL. Absent: the task's built-in sample.",
        resumable=True,
    )
    seed: Int = setting(0, "Seed of the splits and of the built-in sample.", ge=0)
    val: Share = setting(
        0.1, "Share held out if there is no validation file. none: train on everything."
    )
    test: Share = setting(0.1, "Share held out if there is no test file. none: do not test.")


def _split_files(split: str) -> Any:
    help = f"Files, folders or globs of the {split} split, from data.path. Absent: by their names."
    return setting((), help, resumable=True, max_length=10_000)


def _common_folder(paths: Sequence[Path]) -> Path:
    starts = [each.parent if (start := patterns.root(each)) == each else start for each in paths]
    for folder in (starts[0], *starts[0].parents):
        if all(type(each) is type(folder) and each.is_relative_to(folder) for each in starts):
            return folder
    raise ValueError("data.train_files, val_files and test_files must be all in S3, or all local")


def _from(folder: Path, name: str) -> str:
    """A name counts from the data's folder, unless only the working directory has such a file."""
    named = s3.parse(name)
    if isinstance(named, s3.S3Path):
        if not isinstance(folder, s3.S3Path) or not named.is_relative_to(folder):
            raise ValueError(f"{name} is not in data.path, which alone is fetched")
        return "/".join(named.parts[len(folder.parts) :])
    if not isinstance(folder, s3.S3Path) and patterns.matches(folder / name):
        return name
    return str(whole) if patterns.matches(whole := _absolute(name)) else name


class FileData(DataConfig):
    """The data of a task that finds its files with `raytrain.data.files`."""

    train_files: Names = _split_files("training")
    val_files: Names = _split_files("validation")
    test_files: Names = _split_files("test")

    @model_validator(mode="before")
    @classmethod
    def _anchored(cls, given: Any) -> Any:
        """Without a path, it is the folder that has all the files."""
        lists = {k: _items(given.get(k)) for k in SPLIT_FILES} if isinstance(given, dict) else {}
        named = {k: [*map(str, v)] for k, v in lists.items() if v and isinstance(v, list | tuple)}
        if not named:
            return given
        if given.get("path") is not None:
            folder = patterns.folder_of(_absolute(given["path"]))
            return given | {k: [_from(folder, name) for name in v] for k, v in named.items()}
        if "train_files" not in named:
            raise ValueError(f"data.{next(iter(named))} needs data.path or data.train_files")
        paths = {key: list(map(_absolute, names)) for key, names in named.items()}
        folder = _common_folder([path for each in paths.values() for path in each])
        inside = {k: ["/".join(p.parts[len(folder.parts) :]) for p in v] for k, v in paths.items()}
        return given | inside | {"path": str(folder)}


class ModelConfig(Section):
    name: str = setting("default", "The model.")


class TrainConfig(Section):
    batch_size: Count = setting(32, "Examples in one update, over all workers.")
    batch_tokens: Annotated[Count | None, Unset] = setting(
        None, "Tokens in one update, with padding, if examples have lengths. Wins over batch_size."
    )
    micro_batches: MicroBatches = setting(
        None,
        "Micro-batches that a batch is cut into. More use less memory. Absent: one per worker. "
        "auto starts there, or auto:N at N, and doubles them when memory runs out.",
        resumable=True,
    )
    dropout_seed: Literal["example", "micro_batch"] = setting(
        "example",
        "What seeds the dropout and noise of built-in models and raytrain.nn. With micro_batch, "
        "the number of micro-batches changes them.",
    )
    drop_last: bool = setting(False, "Leave out each epoch's last batch if it is short.")
    loaders: Annotated[Annotated[Int, Field(ge=0, le=256)] | None, Unset] = setting(
        None,
        "Processes that load ahead, for each worker. Absent: by the machine for a TorchTask, and "
        "else 0.",
        resumable=True,
    )
    shard_cache_gb: Annotated[Annotated[float, Field(gt=0)] | None, Unset] = setting(
        None,
        "Size of each node's cache for Shards. Absent: 20, or half of the free disk if less.",
        resumable=True,
    )
    epochs: float = setting(10, "Length of the run in epochs.", gt=0, le=1e9, resumable=True)
    steps: Annotated[Annotated[Int, Field(ge=0)] | None, Unset] = setting(
        None,
        "Length of the run in steps. Wins over epochs. 0 scores the first weights.",
        resumable=True,
    )
    eval_every: Period = setting("1ep", "Interval between validations.", resumable=True)
    eval_batch_size: Annotated[Count | None, Unset] = setting(
        None, "Examples that a worker evaluates at once. Absent: batch_size.", resumable=True
    )
    log_every: Period = setting(10, "Interval between points of the curves.", resumable=True)
    patience: Int = setting(
        0, "Stop after this many validations without a new best. 0 is off.", ge=0, resumable=True
    )
    monitor: str | None = setting(
        None, "Validation metric that picks the best checkpoint. Absent: the task's main one."
    )
    mode: Annotated[Literal["min", "max"] | None, Unset] = setting(
        None, "Whether a lower or a higher monitor is better. Absent: as suits the metric."
    )
    deterministic: bool = setting(False, "Use only deterministic CUDA kernels.")
    precision: Literal["fp32", "tf32", "bf16", "fp16", "fp64"] = setting(
        "fp32",
        "tf32 is fp32 with a GPU's faster matrix products. bf16 and fp16 are mixed precision; "
        "fp16 scales the loss. On a GPU that has it, VQA and translation default to bf16.",
    )
    compile: bool = setting(
        False, "Train through torch.compile. It needs a C or C++ compiler.", resumable=True
    )
    strategy: Literal["ddp", "fsdp", "hsdp"] = setting(
        "ddp",
        "ddp gives each worker the whole model. fsdp shards weights, gradients and optimizer state "
        "over all workers, and hsdp over those of a node.",
        resumable=True,
    )
    activation_checkpointing: bool = setting(
        False, "Save memory by running each block again in the backward pass.", resumable=True
    )
    keep_eval_mode: bool = setting(
        True, "Parts that the task leaves in eval mode, such as a frozen teacher, stay in it."
    )
    clip_norm: float = setting(0.0, "Largest norm of the gradient. 0 is off.", ge=0)
    ema: Beta = setting(
        0.0, "Decay of an average of the weights that is evaluated and kept, like 0.999. 0 is off."
    )
    overfit: Int = setting(
        0, "Train and validate on the first this many training examples. 0 is off.", ge=0
    )
    init_from: str | None = setting(
        None, "Start from the weights of a run (its best), a checkpoint or a safetensors file."
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "auto gives each worker a GPU if torch can use any.", resumable=True
    )
    threads: Annotated[Annotated[Count, Field(le=4096)] | None, Unset] = setting(
        None, "Threads of each worker. Absent: the cores, divided.", resumable=True
    )
    timeout: float = setting(
        1800,
        "Seconds without progress after which a rank counts as hung. 0 is off.",
        ge=0,
        le=1e7,
        resumable=True,
    )
    restarts: Int = setting(
        3, "Dead workers replaced in a row without a new checkpoint.", ge=0, resumable=True
    )

    @property
    def auto(self) -> bool:
        """Whether the run restarts with smaller passes when it is out of memory."""
        return isinstance(self.micro_batches, Auto)


DECAYS = ("linear", "cosine")
"""The schedules that have a horizon."""


class OptimConfig(Section):
    name: Literal["adamw", "adam", "sgd", "muon", "adafactor"] = setting(
        "adamw", "The optimizer. muon takes the hidden matrices, and leaves the rest to AdamW."
    )
    lr: float = setting(1e-3, "Peak learning rate.", gt=0)
    group_lr: dict[str, Annotated[float, Field(ge=0)]] = setting(
        {}, "Peak rates of parts of the model, like optim.group_lr.text=1e-5."
    )
    weight_decay: float = setting(0.01, "Weight decay. Biases and norms have none.", ge=0)
    betas: Annotated[tuple[Beta, Beta], Listed] = setting((0.9, 0.999), "Adam's two decay rates.")
    eps: Annotated[Annotated[float, Field(gt=0)] | None, Unset] = setting(
        None, "What keeps the divisor of Adam or Adafactor above 0. Absent: torch's, 1e-8 for Adam."
    )
    momentum: Beta = setting(0.9, "The momentum of SGD and of Muon.")
    schedule: Literal[
        "constant", "linear", "cosine", "cosine_restarts", "inverse_sqrt", "plateau", "milestones"
    ] = setting("constant", "How the rate moves after the warm-up.")
    warmup: Interval = setting(0, "Length of the linear warm-up.")
    decay_from: Interval = setting(
        0, "linear and cosine hold the peak until here, as in a warm-up, stable, decay schedule."
    )
    horizon: Annotated[Period | None, Unset] = setting(
        None, "Where linear and cosine reach the floor. Absent: the run's first length."
    )
    floor: float = setting(0.02, "Lowest rate of a decay, as a share of the peak.", ge=0, le=1)
    cycle: Period = setting("1ep", "cosine_restarts: length of the first cycle.")
    cycle_growth: float = setting(2.0, "cosine_restarts: factor on each next length.", ge=1)
    milestones: Annotated[tuple[Period, ...], Listed] = setting(
        (), "milestones: the rate is cut after each of these, like 80ep,120ep.", max_length=10_000
    )
    decay: float = setting(
        0.5, "Factor on the peak at each restart, plateau or milestone.", gt=0, le=1
    )
    plateau_patience: Count = setting(3, "plateau: validations without a new best before a cut.")


class CheckpointConfig(Section):
    every: Period = setting("1ep", "Interval between checkpoints.", resumable=True)
    minutes: float = setting(
        10, "Also save after this long without a checkpoint. 0 is off.", ge=0, resumable=True
    )
    keep: Count = setting(2, "Best checkpoints kept beside the last.", resumable=True)
    average: Count = setting(
        1, "Test and use the mean of this many best checkpoints.", resumable=True
    )

    @property
    def kept(self) -> int:
        return max(self.keep, self.average)


class TrackingConfig(Section):
    tensorboard: bool = setting(False, "Also write TensorBoard events.", resumable=True)


class Config(Section):
    """All settings of a run. A task subclasses it to add its own."""

    task: str = setting("", "The task.")
    seed: Int = setting(0, "Seed of the first weights, the order of examples and dropout.", ge=0)
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    until: Annotated[dict[str, Any], AfterValidator(_by_step)] = setting(
        {}, "Values that settings have up to a step, like until.500.optim.lr=0.01."
    )


def fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every setting under its dotted key."""
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from fields(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def locations(section: Section, prefix: str = "") -> dict[str, Path]:
    """Return the settings that name a file or folder, by dotted key."""
    found: dict[str, Path] = {}
    for name, value in section:
        if isinstance(value, Section):
            found |= locations(value, f"{prefix}{name}.")
        elif isinstance(value, Path):
            found[prefix + name] = value
    return found


def resumable(section: type[Section]) -> list[str]:
    """Return the keys that may change on resume."""
    return [key for key, field in fields(section) if field.json_schema_extra == {"resumable": True}]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def values(config: Config) -> dict[str, Any]:
    """Return a config as dotted keys and JSON values."""
    return flatten(config.model_dump(mode="json"))
