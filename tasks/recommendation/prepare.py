"""Caching the catalogue of training data or new data, and checking the settings against it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from raytrain.data.files import Files
from raytrain.data.splits import SPLITS, pick_split
from raytrain.engine.devices import CPU
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.task import Assets, NewData, OwnSteps, Prepared

from . import metrics, models
from .config import FEWEST_STEPS, MOST_STEPS, RecommendationConfig, changed
from .data.build import build, merge_new, read_new
from .data.dataset import Examples, example_of
from .data.interactions import DataSummary, Interactions, Needs, read
from .data.sources import Source, locate, negatives_beside, usage
from .models.base.catalogue import TEST, TRAIN, VAL, Catalogue
from .models.base.config import RecommenderModel
from .models.base.recommender import ClosedForm, Recommender
from .sample import sample

FORMAT = 4
WINDOW_SETTINGS = ("window", "train_days", "test_days", "offset_days", "shift_days")


def _check(config: RecommendationConfig) -> None:
    name, kind = config.model.name, config.kind
    if config.sequences and config.data.split == "random":
        raise UsageError(
            f"{name} reads items in their order, which data.split=random would shuffle. Choose "
            "leave_one_out, temporal or window."
        )
    if config.labelled and not kind.takes_labels:
        able = ", ".join(each for each in models.names() if models.load(each).takes_labels)
        raise UsageError(f"{name} only ranks. The models for eval.mode=labelled are: {able}.")
    if (attributes := config.data.attributes) and not config.sequences:
        able = ", ".join(each for each in models.names() if models.load(each).reads == "sequence")
        raise UsageError(f"{name} reads no data.attributes. The models that do are: {able}.")
    if attributes and not attributes.is_file():
        raise UsageError(f"data.attributes: there is no file {attributes}.")
    if config.data.attribute_columns and not attributes:
        raise UsageError("data.attribute_columns are those of data.attributes, which is not set.")
    if config.data.threshold is not None and not config.labelled:
        raise UsageError(
            "data.threshold makes labels for eval.mode=labelled. To rank only items with high "
            "ratings, set data.min_rating."
        )


def _unused(config: RecommendationConfig) -> Iterator[str]:
    """Warn of settings that the model, or the way of splitting, does not read."""
    model, data = config.model, config.data
    names = [
        n for n in RecommenderModel.model_fields if n not in ("name", "sparse", *config.kind.uses)
    ]
    if unused := [f"model.{name}" for name in changed(model, names)]:
        yield f"{model.name} does not use {', '.join(unused)}."
    names = [] if data.split == "window" else list(WINDOW_SETTINGS)
    if data.split not in ("random", "temporal"):
        names.append("per_user")
    if unused := [f"data.{name}" for name in changed(data, names)]:
        yield f"data.split={data.split} does not use {', '.join(unused)}."


def _source(config: RecommendationConfig) -> Source | None:
    data = config.data.model_copy(update={"negatives": "none"} if config.labelled else {})
    return locate(data.path, data.listed_only, data) if data.path else None


def _used(config: RecommendationConfig, source: Source | None) -> Files:
    described = {"attributes": [path]} if (path := config.data.attributes) else {}
    return (source.used if source else {}) | described


def _cached(config: RecommendationConfig, source: Source | None, home: Path) -> Path:
    data = config.data
    needs = Needs.of(config, times=data.split != "random")

    def rows(summary: DataSummary) -> Interactions:
        if source:
            return read(source, data, needs, summary)[0]
        return sample(data.sample_users, data.seed)

    def fill(folder: Path) -> None:
        summary = DataSummary()  # no name holds the rows, so `build` frees what it has replaced
        summary.store(build(rows(summary), source, data, needs, summary), folder)

    stamps = {use: cache.stamps(files) for use, files in _used(config, source).items()}
    key = FORMAT, data.model_dump(mode="json"), asdict(needs), stamps
    return cache.entry(home, "recommendation", key, fill)


def _metrics(config: RecommendationConfig, catalogue: Catalogue) -> list[str]:
    evaluation = config.eval
    names = [f"{name}_at_{k}" for k in evaluation.k for name in evaluation.metrics]
    if catalogue.label is not None:
        labels = catalogue.label[catalogue.rows(VAL)[1]]
        names = ["log_loss"] * catalogue.binary + ["rmse", "mae"]
        if catalogue.binary and len(np.unique(labels)) > 1 and not config.train.overfit:
            names.insert(0, "auc")
    return [*names, "loss"] if config.kind.objective(config.model) else names


def _mode(config: RecommendationConfig, catalogue: Catalogue) -> str:
    """Return `eval.mode`, as the data settles it."""
    mode, given = config.eval.mode, catalogue.given is not None
    if mode == "given" and not given:
        raise UsageError(
            "eval.mode=given ranks among the data's own negatives, and it has none. Put them "
            "beside the test file, as x.test.negative is beside x.test.rating, or set "
            "eval.mode=full or eval.mode=uni100."
        )
    return mode if mode != "auto" else "given" if given else "full"


def _given(catalogue: Catalogue) -> str:
    counts = {SPLITS[part]: catalogue.given_counts(part) for part in (VAL, TEST)}
    sizes = np.concatenate(list(counts.values()))
    span = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
    held = (SPLITS[part] for part in (VAL, TEST) if len(catalogue.rows(part)[1]))
    drawn = "".join(f", in {s} drawn uniformly" for s in held if not len(counts[s]))
    return f"given: the data's {span} negatives for each target{drawn}"


def protocol(config: RecommendationConfig, catalogue: Catalogue) -> dict[str, str]:
    evaluation, sequences = config.eval, config.sequences
    if config.labelled:
        threshold, labels = config.data.threshold, "0 or 1" if catalogue.binary else "the ratings"
        labels = labels if threshold is None else f"1 from a rating of {threshold:g}"
        return {
            "evaluation": f"labelled, labels are {labels}",
            "baseline": "each item's mean label",
        }
    mode = f"full ranking of {catalogue.items:,} items"
    if _mode(config, catalogue) == "given":
        mode = f"{_given(catalogue)}; not comparable with full ranking"
    elif evaluation.negatives:
        how = "uniformly" if evaluation.mode[:3] == "uni" else "by training counts"
        mode = (
            f"{evaluation.mode}: {evaluation.negatives:,} negatives for each target, drawn {how}; "
            "not comparable with full ranking"
        )
    return {
        "evaluation": f"{mode}, averaged over {'targets' if sequences else 'users'}",
        "seen_items": "left out" if evaluation.exclude_seen else "ranked like any other",
        "baseline": "popularity in training",
    }


def _data_warnings(config: RecommendationConfig, catalogue: Catalogue) -> list[str]:
    rows = {part: catalogue.end(part) - catalogue.start(part) for part in (TRAIN, VAL, TEST)}
    warnings = []
    for name, part, share in (("val", VAL, config.data.val), ("test", TEST, config.data.test)):
        if share != "none" and not rows[part].any():
            warnings.append(f"The {name} split is empty: too few interactions fall to it.")
    if config.train.patience and not rows[VAL].any() and not config.train.overfit:
        warnings.append("Without validation nothing stops early, so choose train.epochs yourself.")
    cold = int(((rows[TRAIN] == 0) & (rows[VAL] + rows[TEST] > 0)).sum())
    if cold and not config.sequences:
        warnings.append(
            f"{cold:,} held-out users have no training rows. They are scored all the same."
        )
    if catalogue.label is not None and np.ptp(catalogue.label) == 0:
        warnings.append(
            f"Every label is {catalogue.label[0]:g}. Check data.threshold and data.rating."
        )
    return warnings


def _dense_cause(config: RecommendationConfig) -> str | None:
    model = config.model
    if "sparse" not in config.kind.uses:
        return model.name
    if config.sequences and model.loss == "softmax":
        return "model.loss=softmax"
    if config.optim.name not in ("adamw", "adam", "sgd"):
        return f"optim.name={config.optim.name}"
    return None


def _sparse(config: RecommendationConfig, catalogue: Catalogue, batch_size: int) -> bool:
    """Picking rows costs more than it saves unless there are twice as many as a batch names."""
    model, cause = config.model, _dense_cause(config)
    if model.sparse and cause:
        raise UsageError(f"model.sparse=true is not possible: {cause} updates every row.")
    if model.sparse is not None or cause:
        return bool(model.sparse)
    if not config.sequences:
        return catalogue.users + catalogue.items > 2 * batch_size * (2 + model.negatives)
    targets = config.train.batch_tokens or batch_size * model.history
    return catalogue.items > 2 * (
        targets + model.negatives * (targets if model.loss == "bpr" else 1)
    )


def _settings(config: RecommendationConfig, sizes: dict[str, int]) -> dict[str, Any]:
    train, kind = config.train, config.kind
    settings: dict[str, Any] = {}
    if issubclass(kind, ClosedForm):
        settings |= {} if kind.iterative else {"train.steps": 1}
    elif train.fit_batch and kind.reads == "user":
        # A dense step updates every row, so a fixed batch would cost rows × examples.
        least, most = (-(-sizes["train"] // steps) for steps in (MOST_STEPS, FEWEST_STEPS))
        size = min(max(train.batch_size, least), most)
        settings |= {"train.batch_size": size, "train.fit_batch": False}
    if not sizes["val"] and not train.overfit:
        settings["train.patience"] = 0
    return settings


def _own_steps(kind: type[Recommender]) -> OwnSteps | None:
    if not issubclass(kind, ClosedForm):
        return None
    return OwnSteps(1, "over all interactions" if kind.iterative else "of a closed-form fit")


def _examples_note(config: RecommendationConfig) -> str:
    trained, scored = example_of(TRAIN, config), example_of(TEST, config)
    if trained == scored:
        return f"An example is {trained}."
    return f"An example is {trained} in training, and {scored} in validation and the test."


def prepare(
    config: RecommendationConfig,
    home: Path,
    devices: Sequence[torch.device] | None = None,
    sparse: bool = True,
) -> Prepared:
    """`sparse` is whether an absent `model.sparse` may become true."""
    _check(config)
    folder = _cached(config, source := _source(config), home)
    catalogue, kind = Catalogue.from_folder(folder), config.kind
    kind.check(catalogue)
    for device in [CPU] if devices is None else devices:
        kind.check_memory(catalogue, device)
    summary, mode = DataSummary.read(folder), _mode(config, catalogue)
    if source and config.data.path:
        usage(config.data.path, _used(config, source), config.data).add_to(summary)
    sizes = {split: len(Examples(catalogue, part, config)) for part, split in enumerate(SPLITS)}
    rows = (f"{(catalogue.end(p) - catalogue.start(p)).sum():,} {s}" for p, s in enumerate(SPLITS))
    modes: dict[str, Literal["min", "max"]] = {
        name: "min" if name.partition("_at_")[0] in metrics.LOWER_IS_BETTER else "max"
        for name in _metrics(config, catalogue)
    }
    settings: dict[str, Any] = _settings(config, sizes) | {"eval.mode": mode}
    wanted = _sparse(config, catalogue, settings.get("train.batch_size", config.train.batch_size))
    return Prepared(
        folder=folder,
        fingerprint=cache.digest([cache.file_digest(folder / name) for name in catalogue.assets]),
        examples=sizes,
        metrics=modes,
        assets=catalogue.assets,
        skipped=summary.skipped,
        synthetic=config.data.path is None,
        notes=[
            *summary.notes,
            f"Interactions, split {summary.protocol['split']}: {', '.join(rows)}.",
            *([f"Evaluation, {_given(catalogue)}."] if mode == "given" else []),
            _examples_note(config),
        ],
        warnings=[*summary.warnings, *_data_warnings(config, catalogue), *_unused(config)],
        settings=settings | {"model.sparse": wanted and (sparse or bool(config.model.sparse))},
        protocol=summary.protocol | protocol(config, catalogue),
        own_steps=_own_steps(kind),
    )


def prepare_new(
    config: RecommendationConfig, path: Path, split: str, assets: Assets, root: Path
) -> NewData:
    """Cache other interactions for `raytrain evaluate`, as targets in a run's own catalogue."""
    old, source = Catalogue.from_assets(assets), locate(path, False)
    tables = pick_split(source.tables, split, path)
    negatives = negatives_beside(tables) if config.eval.mode in ("auto", "given") else None
    used = {"scored": tables, "negatives": [negatives] if negatives else []}
    if config.labelled != (old.label is not None):
        raise UsageError(
            "eval.mode cannot change to or from labelled: the model was trained with it."
        )

    def fill(folder: Path) -> None:
        rows, summary = read_new(tables, source.presplit, config)
        summary.protocol["split"] = f"new rows in place of the run's {split} split"
        summary.store(merge_new(old, rows, split, negatives, config, summary), folder)

    files = list(cache.asset_digests(assets).values())
    settings = config.data.model_dump(mode="json"), config.model.name
    key = FORMAT, files, split, settings, source.presplit, [*map(cache.stamps, used.values())]
    folder = cache.entry(root, "recommendation-new", key, fill)
    summary, merged = DataSummary.read(folder), Catalogue.from_folder(folder)
    usage(path, used).add_to(summary)
    return NewData(
        folder,
        len(Examples(merged, TEST, config)),
        summary.skipped,
        [*summary.notes, f"An example is {example_of(TEST, config)}."],
        summary.warnings,
        summary.protocol | protocol(config, merged),
    )
