"""Caching training data and new data, and checking that the settings fit them."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from raytrain.data import unusable
from raytrain.data.splits import SPLITS, pick_split
from raytrain.data.summary import Summary
from raytrain.data.usage import Usage, some
from raytrain.engine.plan import Plan
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import cache
from raytrain.task import Assets, NewData, OnProgress, OwnSteps, Prepared

from . import metrics, private, sample
from .config import FederatedConfig, Federation, LabelledData
from .data import features, partition
from .data.dataset import Examples
from .data.encode import encode, write_split
from .data.files import entry, usage
from .data.partition import Clients
from .data.readers.images import to_grey
from .data.readers.locate import locate
from .data.readers.source import Found, Part, Source, wanted
from .data.readers.table import label_key
from .data.requests import as_trained
from .data.schema import FILE, Schema
from .data.splits import complete
from .models.factory import build, choose
from .training.algorithms import ALGORITHMS
from .training.sampling import Sampler

VERSION = 5
MAX_ROUND = 1 << 24
"""Examples in one round."""
NOTABLE_MB = 100
BY_USER = "over the users of the scored split"
BY_MIX = "the scored split, reweighted to each client's training labels"


@dataclass
class TrainingSummary(Summary):
    fingerprint: str
    examples: dict[str, int]
    natural_users: bool
    levels: Sequence[int] | None
    characters: bool = False


@dataclass
class NewSummary(Summary):
    examples: int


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
    return f"{texts}{names}, with {vectors} vectors for {len(schema.words):,} tokens"


def _features(schema: Schema) -> list[features.Feature]:
    plain = zip(schema.columns, schema.mean, strict=False)
    return schema.features or [features.Feature(name, fill=mean) for name, mean in plain]


def _unlearned(part: Part, schema: Schema, split: str) -> Iterator[str]:
    """Warn of a table's values that the training split gave the model no way to read."""
    if isinstance(part.inputs, list) or not schema.columns or features.are_plain(part.inputs):
        return
    ours = _features(schema)
    for name, cells in features.unknown(part.inputs, ours):
        yield (
            f"{len(cells):,} {split} examples have a {name} that no training example has, such as "
            f"{quote(cells[0])}. They get none of its categories."
        )
    for own, theirs in zip(ours, features.fit(schema.columns, part.inputs), strict=True):
        if theirs.gaps and not own.gaps and own.categories is None:
            yield f"{own.name} is missing in {split} examples only. They get the training mean."


def _build(found: Found, data: LabelledData, progress: OnProgress, folder: Path) -> Source:
    source = found.read(data, progress)
    if characters := source.characters and data.tokens == "auto":
        data = data.model_copy(update={"tokens": "characters"})
    splits, held, warnings = complete(source, data)
    schema, fingerprint = encode(source, splits, data, folder, progress)
    place = f", in {data.path}" if data.path else ""
    notes = [f"Data: {source.name}{place}: {len(schema.classes):,} classes of {_contents(schema)}."]
    notes += source.notes
    if gaps := [each.name for each in schema.features or () if each.gaps]:
        notes.append(
            f"Values are missing in {some(gaps)}. Such a number gets the training mean and a flag, "
            "and such a category is one of its own (data.missing)."
        )
    if characters:
        notes.append("Each label is the next character, so texts are read by character.")
    if source.levels:
        notes.append(
            "16-bit grey is black at {} and white at {} (data.grey_range).".format(*source.levels)
        )
    if source.unlabelled:
        notes.append(f"Left out {source.unlabelled:,} examples that have none of these classes.")
    known = set(schema.classes)
    for name, part in splits.items():
        warnings += _unlearned(part, schema, name)
        if unseen := sum(label not in known for label in part.labels):
            warnings.append(
                f"{unseen:,} {name} examples have a label that no training example has. "
                "They count as wrong, and have no loss."
            )
    sizes = {name: len(splits.get(name, ())) for name in SPLITS}
    TrainingSummary(
        fingerprint,
        sizes,
        source.natural_users,
        source.levels,
        characters,
        skipped=source.skipped,
        notes=notes + held,
        warnings=warnings,
    ).write(folder)
    return source


def _cached(data: LabelledData, root: Path, progress: OnProgress) -> tuple[Path, Usage]:
    """One entry serves every partition, algorithm and seed."""
    if data.path:
        found = locate(data.path, data)
    else:
        found = Found([], lambda data, _: sample.draw(data.sample_examples, data.seed))
    if data.vectors and not data.vectors.is_file():
        raise UsageError(f"data.vectors: there is no file {data.vectors}.")
    files = [*found.files, *([data.vectors] if data.vectors else [])]
    key = (VERSION, cache.stamps(files), data.model_dump(mode="json", exclude={"augment"}))
    folder, media = entry(root, "federated", key, partial(_build, found, data, progress))
    if not data.path:
        return folder, Usage([], [])
    return folder, usage(data.path, found, wanted(found.splits, data), [*media, *files], data)


def clients_of(config: FederatedConfig, train: Examples) -> tuple[Federation, Clients]:
    """Return the settings with the partition's filled in, and its clients. Alike on all ranks."""
    kept = slice(config.train.overfit or None)
    users = None if train.users is None else train.users[kept]
    count = 0 if users is None else len(np.unique(users))
    filled = partition.resolve(
        config.federated, count, TrainingSummary.read(train.folder).natural_users
    )
    settings = config.federated.model_copy(update=filled)
    return settings, partition.assign(settings, train.labels[kept], users, config.data.seed)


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
    batch_norm = config.model.name.startswith("resnet") and config.model.norm == "batch"
    if batch_norm and config.train.batch_size == 1:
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
    for folder, room in needed.items():
        if room > (free := shutil.disk_usage(folder).free >> 20):
            raise UsageError(
                f"{settings.algorithm} keeps a gradient for each client, which needs {room:,} MB "
                f"in {folder}, and {free:,} MB are free. Up to {copies} checkpoints hold them at "
                "once. Lower checkpoint.keep, or use fewer federated.clients, a smaller model, "
                "or an algorithm that keeps none, like episode or fedavg."
            )
    place = "on disk" if spilled else "in memory"
    return [f"Control variates take {size:,} MB {place} for each worker, and in each checkpoint."]


def _uses(config: FederatedConfig) -> dict[str, dict[str, bool]]:
    """For each choice, the settings that depend on it, and whether this run reads them."""
    settings, model = config.federated, config.model.name
    rules = ALGORITHMS[settings.algorithm]
    server = ("federated.server_lr", "federated.server_eps", "optim.betas")
    storage = ("federated.memory_mb", "federated.spill_to")
    recurrent = ("cell", "pooling", "embedding", "head_width", "linear_head")
    return {
        f"federated.algorithm={settings.algorithm}": {
            "federated.clip": rules.clips is not None,
            "federated.mu": rules.drift == "proximal",
            "federated.init_variates": rules.drift == "remembered",
            **dict.fromkeys(server, rules.server is not None),
            **dict.fromkeys(storage, rules.drift in ("fresh", "remembered")),
        },
        f"federated.sampling={settings.sampling}": {
            "federated.block": settings.sampling == "periodic",
            "federated.period": settings.sampling == "periodic",
            "federated.sampling_alpha": settings.sampling in ("dirichlet", "target"),
        },
        f"federated.partition={settings.partition}": {
            "federated.alpha": settings.partition == "dirichlet",
            "federated.heterogeneity": settings.partition == "heterogeneity",
        },
        "no federated.dp_epsilon": {
            f"federated.dp_{name}": bool(settings.dp_epsilon)
            for name in ("delta", "clip", "rounds")
        },
        f"model.name={model}": {
            "model.norm": model.startswith("resnet") or bool(settings.dp_epsilon),
            "model.width": model in ("mlp", "cnn", "rnn"),
            "model.layers": model == "mlp",
            **{f"model.{name}": model == "rnn" for name in recurrent},
        },
    }


def _unused(config: FederatedConfig) -> Iterator[str]:
    """Warn of each that differs from its default. The partition and the model must be chosen."""
    for choice, uses in _uses(config).items():
        for key, used in uses.items():
            group, name = key.split(".")
            section = getattr(config, group)
            if not used and getattr(section, name) != type(section).model_fields[name].default:
                yield f"{key} has no effect with {choice}."


def prepare(config: FederatedConfig, root: Path, progress: OnProgress) -> Prepared:
    folder, used = _cached(config.data, root, progress)
    summary, train = TrainingSummary.read(folder), Examples(folder, "train", config.data)
    settings, clients = clients_of(config, train)
    model = config.model.model_copy(update={"name": choose(config.model.name, train.schema)})
    config = config.model_copy(update={"federated": settings, "model": model})
    empty = _empty_clients(settings, clients)
    private.check_covered(config)
    sampler, steps = Sampler(config, clients), settings.local_steps
    per_round = sampler.size * steps * config.train.batch_size
    per_epoch = max(1, round(len(clients.owners) / per_round))
    _check_fit(config, train.schema, per_round)
    weights = sum(p.numel() for p in build(model, train.schema).parameters() if p.requires_grad)
    variates = _room_for_variates(config, len(clients) * weights, root)
    filled = settings.model_dump(include={"partition", "clients", "heterogeneity", "alpha"})
    filled["sampled"] = sampler.count
    protocol = {"client_accuracy": BY_USER if settings.partition == "user" else BY_MIX}
    notes = [*used.notes, *summary.notes, *_describe(config, clients, weights), *variates]
    if settings.dp_epsilon:
        rounds = Plan(config, len(train), per_epoch=per_epoch).steps
        filled |= private.filled(settings, len(clients), rounds)
        protocol["privacy"] = private.describe(settings.model_copy(update=filled), len(clients))
        notes.append(f"Privacy: {protocol['privacy']}.")
    if sampler.baseline == "alone":
        notes.append(
            f"Client {clients.numbers[sampler.draw(0)[0]]} trains alone. Each seed takes another."
        )
    val = Examples(folder, "val", config.data) if summary.examples["val"] else train
    return Prepared(
        folder=folder,
        fingerprint=cache.digest(
            summary.fingerprint, hashlib.sha256(clients.owners.data).hexdigest()
        ),
        examples=summary.examples,
        metrics=metrics.monitors(val),
        assets=train.schema.to_assets(),
        skipped=summary.skipped,
        synthetic=config.data.path is None,
        notes=notes,
        warnings=[*used.warnings, *summary.warnings, *empty, *_unused(config)],
        settings={
            "model.name": model.name,
            **({"data.grey_range": "{},{}".format(*summary.levels)} if summary.levels else {}),
            **({"data.tokens": "characters"} if summary.characters else {}),
            **{f"federated.{key}": value for key, value in filled.items()},
        },
        protocol=protocol,
        own_steps=OwnSteps(
            per_epoch,
            f"of {'about ' * (settings.sampling == 'poisson')}{sampler.size:,} client"
            f"{'s' * (sampler.size > 1)} × {steps:,} batches of {config.train.batch_size:,}",
            most_micro_batches=sampler.size,
        ),
    )


def _read_new(found: Found, data: LabelledData, schema: Schema, progress: OnProgress) -> Source:
    data = as_trained(data, schema)
    source = found.read(data, progress)
    if schema.decimal == "comma" and source.decimal is None and data.decimal == "auto":
        return found.read(data.model_copy(update={"decimal": "comma"}), progress)
    return source


def _expanded(cells: features.Cells, schema: Schema, path: Path) -> features.Cells:
    ours = _features(schema)
    for own, theirs in zip(ours, features.fit(schema.columns, cells), strict=True):
        if (own.length, own.categories is None) != (theirs.length, theirs.categories is None):
            form = f"lists of {own.length:,} numbers" if own.length else "single numbers"
            raise UsageError(f"{path}: {own.name} does not hold {form}, as it did in training.")
    return features.expand(cells, ours)


def _conformed(part: Part, source: Source, schema: Schema, path: Path) -> Part:
    """Return the examples in the model's form, and with its spelling of the labels."""
    inputs = part.inputs
    if not isinstance(inputs, list) and inputs.ndim == 4 and schema.kind == "images":
        if inputs.shape[3] != schema.shape[2]:
            inputs = to_grey(inputs) if schema.shape[2] == 1 else inputs.repeat(3, 3)
    elif not isinstance(inputs, list) and schema.columns and source.columns == schema.columns:
        inputs = _expanded(inputs, schema, path)
    part = replace(part, inputs=inputs)
    ours = f"{' × '.join(map(str, schema.shape))} {'texts' if schema.kind == 'text' else 'values'}"
    if part.form() != ours:
        raise UsageError(f"An example of {path} has {part.form()}, and the model takes {ours}.")
    if schema.kind == "numbers" and source.columns != schema.columns:
        raise UsageError(
            f"Only one of {path} and the training data names its columns, so the numbers cannot "
            "be matched. Give it the form of the training data."
        )
    spelled = {label_key(name): name for name in schema.classes} | {c: c for c in schema.classes}
    spelled = {} if source.characters else spelled
    labels = [spelled.get(label) or spelled.get(label_key(label), label) for label in part.labels]
    return replace(part, labels=labels)


def _unknown_labels(part: Part, schema: Schema, path: Path) -> Iterator[str]:
    known = set(schema.classes)
    unseen = [label for label in part.labels if label not in known]
    if len(unseen) == len(part):
        raise UsageError(
            f"No label of {path}, such as {quote(unseen[0])}, is one of the model's classes:"
            f"{listing(schema.classes)}"
        )
    if unseen:
        yield (
            f"{len(unseen):,} examples have a label that the model does not know, such as "
            f"{quote(unseen[0])}. They count as wrong, and have no loss."
        )


def prepare_new(
    data: LabelledData, path: Path, split: str, assets: Assets, root: Path, progress: OnProgress
) -> NewData:
    """Cache other labelled examples for `raytrain evaluate`, with a run's classes and words."""
    found, schema = locate(path), Schema.from_assets(assets)

    def fill(folder: Path) -> Source:
        source = _read_new(found, data, schema, progress)
        part = pick_split(source.parts, split, path)
        if not len(part):
            raise UsageError(f"No example of {path} can be used.{listing(source.problems, 20)}")
        skipped = unusable.check(source.problems, "examples", data.on_bad, source.hint)
        original, part = part, _conformed(part, source, schema, path)
        summary = NewSummary(len(part), skipped=source.skipped, notes=[f"Data: {source.name}."])
        summary.notes += source.notes
        summary.warnings = [*source.warnings, *_unknown_labels(part, schema, path), *skipped]
        summary.warnings += _unlearned(original, schema, "new")
        write_split(part, "test", schema, data, folder)
        (folder / FILE).write_bytes(assets[FILE])
        summary.write(folder)
        return source

    settings = data.model_dump(mode="json")
    key = (VERSION, cache.stamps(found.files), split, settings, assets[FILE].decode())
    folder, media = entry(root, "federated-new", key, fill)
    summary = NewSummary.read(folder)
    scored = found.splits.get(split) or [file for each in found.splits.values() for file in each]
    usage(path, found, {"scored": scored}, media, None).add_to(summary)
    return NewData(folder, **asdict(summary))
