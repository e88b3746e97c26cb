"""What a run takes from Lightning's data loaders: data sets, collate functions and batch sizes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from raytrain.engine.losses import described
from raytrain.errors import UsageError


class LoaderParts(NamedTuple):
    loader: Any
    dataset: Any
    collate: Callable[[list[Any]], Any]
    batch_size: int
    drop_last: bool
    shuffled: bool


def _sampled(dataset: Any, sampler: Any, origin: str) -> Any:
    """Return the examples that a sampler takes once an epoch."""
    kind = type(sampler)
    if kind is SubsetRandomSampler:
        return Subset(dataset, [int(each) for each in sampler.indices])
    if kind in (list, tuple, range):
        return Subset(dataset, [int(each) for each in sampler])
    if kind is DistributedSampler:
        return dataset
    whole = kind in (SequentialSampler, RandomSampler) and len(sampler) == len(dataset)
    if whole and not getattr(sampler, "replacement", False):
        return dataset
    detail = " with replacement or num_samples" * (kind is RandomSampler)
    raise UsageError(
        f"{origin} has a {kind.__name__}{detail}, and a run takes each example once an epoch. "
        "Weight the loss instead, or choose and repeat examples with torch.utils.data.Subset."
    )


def parts_of(loader: Any, origin: str) -> LoaderParts | None:
    """Raise UsageError for a loader whose batches a run would not reproduce."""
    if isinstance(loader, Mapping) or hasattr(loader, "flattened"):
        raise UsageError(
            f"{origin} gives a collection of loaders. Return one, over a ConcatDataset or a "
            "StackDataset. `raytrain evaluate --data` scores further sets."
        )
    if isinstance(loader, list | tuple) and all(isinstance(each, DataLoader) for each in loader):
        if len(loader) > 1 or (loader and origin.startswith("train")):  # whose batch is a list too
            return parts_of(dict(enumerate(loader)), origin)
        loader = loader[0] if loader else None
    if loader is None:
        return None
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        raise UsageError(
            f"{origin} gives {described(loader)}, which makes its own batches. Return a DataLoader."
        )
    if isinstance(loader.dataset, IterableDataset):
        raise UsageError(
            f"{origin} has an IterableDataset. A data set needs a length and an index, or no run "
            "could resume: `list(...)` gives both."
        )
    if type(batches := loader.batch_sampler) is not BatchSampler:
        has = "batch_size=None" if batches is None else f"a {type(batches).__name__} of batches"
        raise UsageError(
            f"{origin} has {has}, and a run makes its own batches of single examples. Give the "
            "loader a batch_size and a collate_fn."
        )
    dataset = _sampled(loader.dataset, batches.sampler, origin)
    shuffled = type(batches.sampler) in (RandomSampler, SubsetRandomSampler, DistributedSampler)
    sizes = batches.batch_size, batches.drop_last
    return LoaderParts(loader, dataset, loader.collate_fn, *sizes, shuffled)


def differences(loaders: Mapping[str, LoaderParts]) -> Iterator[str]:
    """Yield a warning for each thing that these loaders would have done otherwise."""
    if not loaders["train"].shuffled:
        yield "The training loader does not shuffle, and the run does, anew in each epoch."
    for split, parts in loaders.items():
        if split != "train" and parts.drop_last:
            yield f"The {split} loader has drop_last, and the run scores every example."
    if any(each.loader.worker_init_fn and each.loader.num_workers for each in loaders.values()):
        yield "worker_init_fn is not called. The global generators are seeded for each example."


class Placed(NamedTuple):
    batch: Any
    split: str


def placed(collate: Callable[[list[Any]], Any], split: str, examples: list[Any]) -> Placed:
    return Placed(collate(examples), split)
