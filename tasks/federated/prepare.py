"""Caching the data, and checking that the federation and the model fit it."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from raytrain.data.lines import mended
from raytrain.data.splits import SPLITS
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.task import OnProgress, OwnSteps, Prepared

from . import sample
from .config import FederatedConfig, Federation, LabelledData
from .data import partition
from .data.dataset import Examples
from .data.encode import encode
from .data.partition import Clients
from .data.readers.locate import locate
from .data.readers.source import Found
from .data.schema import Schema
from .data.splitting import split
from .models.choice import build, choose
from .training.algorithms import ALGORITHMS
from .training.sampling import Sampler
from .unused import unused_settings

VERSION = 3
SUMMARY = "summary.json"
MAX_ROUND = 1 << 24
"""Examples in one round."""
NOTABLE_MB = 100
BY_USER = "over the users of the scored split"
BY_MIX = "the scored split, reweighted to each client's training labels"


@dataclass(frozen=True)
class Summary:
    """What reading the data found, kept so that it is read only once."""

    fingerprint: str
    examples: dict[str, int]
    skipped: int
    natural_users: bool
    notes: list[str]
    warnings: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        return cls(**json.loads((folder / SUMMARY).read_bytes()))


def _contents(schema: Schema) -> str:
    if schema.kind == "images":
        height, width, channels = schema.shape
        return f"{'colour' if channels == 3 else 'grey'} images of {width} × {height}"
    names = ", ".join(schema.columns[:8]) + ", …" * (len(schema.columns) > 8)
    names = f" ({names})" if names else ""
    if schema.kind == "numbers":
        return f"rows of {schema.shape[0]:,} numbers{names}"
    vectors = "frozen" if schema.frozen_width else "learned"
    texts = "pairs of texts" if schema.shape[0] == 2 else "texts"
    return f"{texts}{names}, with {vectors} vectors for {len(schema.words):,} words"


def _origin(split: str, paths: Sequence[Path]) -> str:
    names = ", ".join(mended(path.name) for path in paths[:3])
    return f"{split} from {names}" + f" and {len(paths) - 3:,} more" * (len(paths) > 3)


def _build(found: Found, data: LabelledData, progress: OnProgress, folder: Path) -> None:
    source = found.read(data, progress)
    splits, held, warnings = split(source, data)
    schema, fingerprint = encode(source, splits, data, folder, progress)
    place = f", in {data.path}" if data.path else ""
    notes = [f"Data: {source.name}{place}: {len(schema.classes):,} classes of {_contents(schema)}."]
    if source.files and found.files != [data.path]:
        notes.append(f"Read {'; '.join(_origin(*each) for each in source.files.items())}.")
    if source.unlabelled:
        notes.append(f"Left out {source.unlabelled:,} examples that have none of these classes.")
    known = set(schema.classes)
    for name, part in splits.items():
        if unseen := sum(label not in known for label in part.labels):
            warnings.append(
                f"{unseen:,} {name} examples have a label that no training example has. "
                "They count as wrong, and have no loss."
            )
    sizes = {name: len(splits.get(name, ())) for name in SPLITS}
    skipped = source.unlabelled + len(source.problems)
    summary = Summary(fingerprint, sizes, skipped, source.natural_users, notes + held, warnings)
    (folder / SUMMARY).write_text(json.dumps(asdict(summary)))


def _cached(data: LabelledData, root: Path, progress: OnProgress) -> Path:
    """One entry serves every partition, algorithm and seed."""
    if data.path:
        found = locate(data.path)
    else:
        found = Found([], lambda data, _: sample.draw(data.sample_examples, data.seed))
    if data.vectors and not data.vectors.is_file():
        raise UsageError(f"data.vectors: there is no file {data.vectors}.")
    files = [*found.files, *([data.vectors] if data.vectors else [])]
    key = (VERSION, cache.stamps(files), data.model_dump(mode="json", exclude={"augment"}))
    return cache.entry(root, "federated", key, partial(_build, found, data, progress))


def clients_of(config: FederatedConfig, train: Examples) -> tuple[Federation, Clients]:
    """Return the settings with the partition's filled in, and its clients. Alike on all ranks."""
    kept = slice(config.train.overfit or None)
    users = None if train.users is None else train.users[kept]
    count = 0 if users is None else len(np.unique(users))
    filled = partition.settle(config.federated, count, Summary.read(train.folder).natural_users)
    settings = config.federated.model_copy(update=filled)
    return settings, partition.divide(settings, train.labels[kept], users, config.data.seed)


def _empty_clients(settings: Federation, clients: Clients) -> list[str]:
    total = settings.clients or 0
    if len(clients) == total:
        return []
    empty = np.setdiff1d(np.arange(total), clients.numbers)
    names = ", ".join(map(str, empty[:10])) + (", …" if len(empty) > 10 else "")
    told = f"{len(empty):,} of the {total:,} clients get no examples: client {names}"
    if settings.on_empty == "skip":
        return [f"{told}. They are left out."]
    milder = "raise federated.alpha, " if settings.partition == "dirichlet" else ""
    raise UsageError(
        f"{told}. Lower federated.clients, {milder}or leave them out with federated.on_empty=skip."
    )


def _check_fit(config: FederatedConfig, schema: Schema, per_round: int) -> None:
    if per_round > MAX_ROUND:
        raise UsageError(
            f"A round would take {per_round:,} examples, over the limit of {MAX_ROUND:,}. "
            "Lower federated.sampled, federated.local_steps or train.batch_size."
        )
    if config.data.augment and schema.kind != "images":
        raise UsageError(f"data.augment is for images, and the data is {schema.kind}.")
    if config.data.vectors and schema.kind != "text":
        raise UsageError(f"data.vectors is for text, and the data is {schema.kind}.")
    if config.model.name.startswith("resnet") and config.train.batch_size == 1:
        raise UsageError("A ResNet's BatchNorm needs train.batch_size=2 or more.")
    if (folder := config.federated.spill_to) and not folder.is_dir():
        raise UsageError(f"federated.spill_to: there is no folder {folder}.")


def _describe(config: FederatedConfig, clients: Clients, weights: int) -> list[str]:
    settings = config.federated
    division = {
        "user": "one for each user",
        "dirichlet": f"by Dirichlet({settings.alpha})",
        "heterogeneity": f"at heterogeneity {settings.heterogeneity}",
    }[settings.partition]
    sizes = " to ".join(f"{size:,}" for size in sorted({clients.sizes.min(), clients.sizes.max()}))
    return [
        f"Clients: {len(clients):,}, simulated, {division}, with {sizes} examples each.",
        f"Model: {config.model.name}, with {weights:,} weights, trained by {settings.algorithm}.",
    ]


def _room_for_variates(config: FederatedConfig, values: int, root: Path) -> list[str]:
    """Refuse control variates that the disk cannot hold, and announce large ones."""
    settings = config.federated
    size = values * (8 if config.train.precision == "fp64" else 4) >> 20
    if ALGORITHMS[settings.algorithm].drift != "remembered" or size < NOTABLE_MB:
        return []
    spilled = size > settings.memory_mb
    copies = config.checkpoint.kept + 2  # the best, the last, and the one being written
    needed = Counter({root: size * copies})
    needed[settings.spill_to or root] += size * spilled
    for folder, wanted in needed.items():
        if wanted > (free := shutil.disk_usage(folder).free >> 20):
            raise UsageError(
                f"{settings.algorithm} keeps a gradient for each client, which needs {wanted:,} MB "
                f"in {folder}, and {free:,} MB are free. Up to {copies} checkpoints hold them at "
                "once. Lower checkpoint.keep, or use fewer federated.clients, a smaller model, "
                "or an algorithm that keeps none, like episode or fedavg."
            )
    place = "on disk" if spilled else "in memory"
    return [f"Control variates take {size:,} MB {place} for each worker, and in each checkpoint."]


def prepare(config: FederatedConfig, root: Path, progress: OnProgress) -> Prepared:
    folder = _cached(config.data, root, progress)
    summary, train = Summary.read(folder), Examples(folder, "train", config.data)
    settings, clients = clients_of(config, train)
    model = config.model.model_copy(update={"name": choose(config.model.name, train.schema)})
    config = config.model_copy(update={"federated": settings, "model": model})
    empty = _empty_clients(settings, clients)
    sampled, steps = Sampler(config, clients).count, settings.local_steps
    per_round = sampled * steps * config.train.batch_size
    _check_fit(config, train.schema, per_round)
    weights = sum(p.numel() for p in build(model, train.schema).parameters() if p.requires_grad)
    variates = _room_for_variates(config, len(clients) * weights, root)
    filled = settings.model_dump(include={"partition", "clients", "heterogeneity", "alpha"})
    return Prepared(
        folder=folder,
        fingerprint=cache.digest(
            summary.fingerprint, hashlib.sha256(clients.owners.data).hexdigest()
        ),
        examples=summary.examples,
        metrics={"accuracy": "max", "loss": "min"},
        assets=train.schema.to_assets(),
        skipped=summary.skipped,
        synthetic=config.data.path is None,
        notes=[*summary.notes, *_describe(config, clients, weights), *variates],
        warnings=[*summary.warnings, *empty, *unused_settings(config)],
        settings={
            "model.name": model.name,
            **{f"federated.{key}": value for key, value in (filled | {"sampled": sampled}).items()},
        },
        protocol={"client_accuracy": BY_USER if settings.partition == "user" else BY_MIX},
        own_steps=OwnSteps(
            max(1, round(len(clients.owners) / per_round)),
            f"of {sampled:,} clients × {steps:,} batches of {config.train.batch_size:,}",
        ),
    )
