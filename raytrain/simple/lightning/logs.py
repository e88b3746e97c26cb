"""What a Lightning step logs: its names as raytrain's, and its values over a whole split."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.engine.losses import described
from raytrain.errors import UsageError
from raytrain.simple.means import RESERVED

STAGE = "(?:train|training|val|valid|validation|test|eval)"
REDUCTIONS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}
FORGETFUL = ("MinMaxMetric", "Running", "BootStrapper")
"""torchmetrics' wrappers that keep something outside their states."""
States = dict[str, dict[str, Any]]
"""Of a metric and those within it, by their names in the module."""


class Logged(NamedTuple):
    value: Any
    """A number, a tensor or a torchmetrics object."""
    count: Any = None
    reduction: str = "mean"


def short_name(name: str) -> str:
    """Return `acc` for `val_acc`, `val/acc` and `acc/val`."""
    bare = re.sub(rf"(?i)^{STAGE}[_/ .-](?=\w)|(?<=\w)[_/ .-]{STAGE}$", "", name, count=1)
    legal = re.sub(r"[^\w -]|^\W", "_", bare.replace("@", "_at_"))[:90]
    return f"logged_{legal}" if legal in (*RESERVED, "count") else legal


def renamed(logged: Mapping[str, Logged]) -> dict[str, Logged]:
    names: dict[str, str] = {}
    for name in logged:
        if (other := names.setdefault(short_name(name), name)) != name:
            raise UsageError(
                f"The step logs {other!r} and {name!r}, and both would be the curve "
                f"{short_name(name)}. Rename one."
            )
    return {short: logged[name] for short, name in names.items()}


def _is(value: object, names: Iterable[str]) -> bool:
    found = (each for each in type(value).__mro__ if each.__module__.startswith("torchmetrics."))
    return any(each.__name__ in names for each in found)


def is_metric(value: object) -> bool:
    return _is(value, ["Metric"])


def is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def entry(name: str, value: Any, batch_size: Any, reduce_fx: Any) -> Logged:
    if is_metric(value):
        return Logged(value)
    if not is_number(value):
        raise UsageError(f"self.log({name!r}) got {described(value)}. Log a single number.")
    builtin = getattr(reduce_fx, "__module__", None) in ("torch", "builtins")
    reduction = reduce_fx.__name__ if builtin else reduce_fx
    if (reduction := str(reduction).lower().replace("avg", "mean")) not in ("mean", *REDUCTIONS):
        raise UsageError(
            f"self.log({name!r}) has a reduce_fx that is not mean, sum, max or min. "
            "Log a torchmetrics object instead."
        )
    kept = value.detach() if isinstance(value, Tensor) else value
    return Logged(kept, batch_size, reduction)


def _never() -> bool:
    return False


def isolated_metrics(module: nn.Module) -> dict[str, Any]:
    """Return the module's metrics, which from now on neither sync nor share their states.

    Ranks make different numbers of passes, so a collective in one would hang. A collection would
    join metrics whose states happen to be equal after a process's first batch.
    """
    metrics: dict[str, Any] = {k: each for k, each in module.named_modules() if is_metric(each)}
    for each in metrics.values():
        each.distributed_available_fn = _never
    for each in module.modules():
        if _is(each, ["MetricCollection"]):
            vars(each).update(_enable_compute_groups=False, _groups_checked=False)
    return metrics


def computed(name: str, metric: Any) -> Tensor:
    value: Tensor = metric.compute()
    if not is_number(value):
        raise UsageError(
            f"self.log({name!r}) got a {type(metric).__name__}, which computes "
            f"{described(value)}. Log a metric that gives one number, as with average='macro'."
        )
    return value


def _joining(metric: Any, key: str) -> str:
    return str(getattr(metric._reductions[key], "__name__", "none")).removeprefix("dim_zero_")


def _is_constant(metric: Any, key: str) -> bool:
    """Whether a state must stay as it is, since nothing says exactly how batches add up in it."""
    undeclared = _joining(metric, key) == "none" and isinstance(getattr(metric, key), Tensor)
    theirs = type(metric).compute.__module__.startswith("torchmetrics.")  # it takes a stack
    return _joining(metric, key) == "mean" or (undeclared and not theirs)


def states_of(name: str, metric: Any, metrics: Mapping[str, Any]) -> States:
    """Return one batch's states. The metric's own come first."""
    paths = {id(each): path for path, each in metrics.items()}
    said = f"self.log({name!r}) got a {type(metric).__name__}"
    if id(metric) not in paths:
        raise UsageError(f"{said} that is no attribute of the module. Make it in __init__.")
    states: States = {}
    for part in filter(is_metric, metric.modules()):
        if _is(part, FORGETFUL):
            raise UsageError(f"{said}, which depends on earlier batches. Log the metric within it.")
        states[paths[id(part)]] = own = {}
        for key, value in part.metric_state.items():
            if not _is_constant(part, key):
                own[key] = value
            elif not (isinstance(value, Tensor) and value.equal(part._defaults[key].to(value))):
                raise UsageError(
                    f"{said}, whose state {key!r} cannot be joined exactly over batches. Give "
                    "add_state a dist_reduce_fx of sum, cat, max or min."
                )
    return states


def _joined(metric: Any, key: str, values: Sequence[Any]) -> Any:
    """As torchmetrics joins the states of ranks, with each batch as a rank."""
    if isinstance(values[0], list):
        return [item for each in values for item in each]
    if _joining(metric, key) == "cat":
        return torch.cat([torch.atleast_1d(each) for each in values])
    reduce, stack = metric._reductions[key], torch.stack(list(values))
    return reduce(stack) if reduce else stack


def _metric_score(name: str, batches: Sequence[States], metrics: Mapping[str, Any]) -> float:
    try:
        for path, states in batches[0].items():
            for key in states:
                values = [each[path][key] for each in batches]
                setattr(metrics[path], key, _joined(metrics[path], key, values))
            metrics[path]._update_count = len(batches)
        return float(computed(name, metrics[next(iter(batches[0]))]))
    finally:
        for path in batches[0]:
            metrics[path].reset()


Record = Mapping[str, tuple[str, Any]]
"""A batch's, by name: a reduction or "metric", and what that takes."""


def packed(record: Record) -> bytes:
    torch.save(record, buffer := io.BytesIO())
    return buffer.getvalue()


def unpacked(records: Iterable[bytes], device: torch.device) -> list[Record]:
    return [torch.load(io.BytesIO(each), device) for each in records if each]


def scores(records: Iterable[Record], metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Reduce the records of all batches, in their order."""
    kinds, found = dict[str, str](), defaultdict[str, list[Any]](list)
    for record in records:
        for name, (kind, value) in record.items():
            kinds[name] = kind
            found[name].append(value)
    for name, values in found.items():
        if kinds[name] == "metric":
            yield name, _metric_score(name, values, metrics)
        elif kinds[name] != "mean":
            yield name, REDUCTIONS[kinds[name]](values)
        elif count := sum(count for _, count in values):
            yield name, sum(total for total, _ in values) / count
