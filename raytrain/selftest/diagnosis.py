"""Looking for the causes of broken promises, in one process and with a few examples.

`python -m raytrain.selftest.diagnosis FILE` takes a pickled `Diagnosis`, and writes it back: after
`examine` the first time, and after `compare` the second, in a process that shares nothing with it.
"""

import math
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrain.config import values
from raytrain.driver.plan import Labels, RunPlan, plan_new_run
from raytrain.driver.reporter import Printer
from raytrain.engine import devices
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.evaluator import predict_split
from raytrain.engine.monitor.failures import first_line, users_traceback
from raytrain.engine.plan import stream
from raytrain.engine.precision import matmul_precision
from raytrain.engine.prepare import prepare
from raytrain.engine.step import GradientStep
from raytrain.errors import RaytrainError
from raytrain.launch.resources import Resources, cores
from raytrain.selftest import findings
from raytrain.selftest.findings import MOST_SCORED, RANKS, Diagnosis, Finding
from raytrain.selftest.neighbours import Neighbours
from raytrain.selftest.passes import Passes, some_of
from raytrain.selftest.promises import SAVED, STEPS
from raytrain.selftest.state import Snapshot, changed, named, snapshot, tensor_digest
from raytrain.settings import registry
from raytrain.simple.examples import Examples
from raytrain.simple.probe import exact
from raytrain.task import AnyTask, Assets, Dataset, Prepared

LARGEST = {"train.batch_size": 32, "train.batch_tokens": 1024, "train.eval_batch_size": 16}
"""Unless the command itself gives the setting."""
LOADED = 16
"""Examples of each split that are loaded twice."""
FAR = 10**6
"""A counter is moved this far, to see what it would do late in a run."""


def _short(task: AnyTask, typed: list[str]) -> dict[str, Any]:
    train, own = task.config.train, values(task.config)
    own["train.eval_batch_size"] = train.eval_batch_size or train.batch_size
    small = {key: own[key] and min(own[key], most) for key, most in LARGEST.items()}
    small |= {"train.compile": False, "train.threads": max(1, min(4, cores() // RANKS))}
    return {
        **{key: own[key] if key in typed else value for key, value in small.items()},
        **{"train.steps": STEPS, "train.patience": 0, "checkpoint.average": 1},
        **{"train.micro_batches": max(RANKS, train.micro_batches or 0)},
        "tracking.tensorboard": False,
    }


def _splits(task: AnyTask, prepared: Prepared) -> dict[str, Dataset]:
    names = (each for each in ("train", "val", "test") if prepared.examples.get(each))
    return {name: task.open(prepared.folder, name) for name in names}


def _some(data: Dataset, split: str) -> tuple[Any, Any]:
    indices = some_of(data, LOADED)
    return indices, stream(0, 0, len(indices)) if split == "train" else None


def _weights(model: nn.Module) -> dict[str, str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor_digest(each) for name, each in tensors if not nn.parameter.is_lazy(each)}


def _first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    return next((key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)), None)


def _digests(prepared: Prepared, splits: Mapping[str, Dataset], model: nn.Module) -> dict[str, Any]:
    """By what is said of each, if it is another in another process."""
    built = "The data set's construction gives"
    return {
        **{
            f"{built} other {name} examples": (len(data), exact(data.batch(*_some(data, name))))
            for name, data in splits.items()
        },
        f"{built} other data": prepared.fingerprint,
        **{f"What is learned from the data, {k}, differs": v for k, v in prepared.assets.items()},
        **{f"The network's {name} starts otherwise": v for name, v in _weights(model).items()},
    }


def _blamed(task: AnyTask, what: str, moved: Snapshot, *, in_data: bool) -> Finding:
    """Explain why the same call, under the same seed, had two results."""
    generators = {name: each for name, each in moved.items() if each.generator}
    if generators or not any(each.own for each in moved.values()):
        return findings.unseeded(task, what, in_data=in_data, names=named(generators))
    if not in_data:
        return findings.lost_state(named(moved), f"{what}.")
    why = f"{what}. Loading changes {named(moved)}, which no checkpoint has."
    remedy = "Make an example from its index and its seed alone, and change nothing as you do."
    return Finding("state", ("workers", "crash"), why, remedy)


def _loading(task: AnyTask, data: Dataset, split: str) -> Finding | None:
    """Load some examples several times, under the same seeds."""
    some, roots = _some(data, split), {"dataset": getattr(data, "source", data)}
    loads: dict[str, Callable[[], object]] = {
        f"A batch of the {split} split": lambda: data.batch(*some)
    }
    if isinstance(data, Examples):
        numbers = data.numbers_of(some[0]).tolist()
        loads = {
            f"An example of dataset({data.origin!r})": lambda: [
                exact(data.example(number, number)) for number in numbers
            ],
            "A batch from `collate`": lambda: data.batch(*some),
        }
    for what, load in loads.items():
        first, before = exact(load()), snapshot(task, roots)
        if any(exact(load()) != first for _ in range(3)):
            moved = changed(before, snapshot(task, roots))
            return _blamed(task, f"{what} differs when it is made again", moved, in_data=True)
    return None


def _building(task: AnyTask, assets: Assets) -> Finding | None:
    first, before = _weights(new_model(task, assets)), snapshot(task, {})
    if not (name := _first_difference(first, _weights(new_model(task, assets)))):
        return None
    moved = {k: v for k, v in changed(before, snapshot(task, {})).items() if v.generator}
    what = f"The network's {name} differs when it is built again"
    return findings.unseeded(task, what, names=named(moved))


def _training(passes: Passes, found: Diagnosis) -> Snapshot:
    """Train as far as a checkpoint and beyond, and go back. Returns what does not come back."""
    task, roots = passes.task, {"model": passes.model}
    fresh, to_the_start = snapshot(task, roots), passes.undoing()
    outcomes = [passes.train(1)]
    first, undo = snapshot(task, roots), passes.undoing()
    outcomes += [passes.train(step) for step in range(2, min(SAVED + 1, passes.plan.steps) + 1)]
    undo()
    lost = changed(first, snapshot(task, roots))
    to_the_start()
    early = changed(fresh, snapshot(task, roots))
    undo()
    # What only step 1 sets is a cache, unless a resumed run turns out otherwise.
    found.suspects = named(lost | early)
    found.unsaved = named({name: each for name, each in lost.items() if each.own})
    found.warning = next((each.warning for each in outcomes if each.warning), None)
    return lost


def _stepping(passes: Passes, lost: Snapshot) -> Finding | None:
    """Make the same pass several times, and again with each counter far ahead."""
    task, roots = passes.task, {"model": passes.model}
    indices, seeds = passes.plan.batch(1)
    part = slice(-(-len(indices) // task.config.train.micro_batches))
    tolerance = 1e-5 if passes.group.device.type == "cuda" else 0.0

    def differs() -> bool:
        again = passes.measure(indices[part], seeds[part]).total
        return not math.isclose(again, first, rel_tol=tolerance)

    first, before = passes.measure(indices[part], seeds[part]).total, snapshot(task, roots)
    if any(differs() for _ in range(4)):
        what = "The step gives another loss for the same batch, weights and seed"
        return _blamed(task, what, changed(before, snapshot(task, roots)), in_data=False)
    if type(passes.update) is not GradientStep:  # its own may set them before each use
        return None
    for name, each in lost.items():
        if each.own and each.put and each.number is not None:
            each.put(each.number + FAR)
            try:
                matters = differs()
            except Exception:  # noqa: BLE001 (it is read, then)
                matters = True
            each.put(each.number)
            if matters:
                return findings.lost_state(name, "The loss depends on it.")
    return None


def _scores_a_part(passes: Passes, data: Dataset, split: str) -> bool:
    task, changing = passes.task, passes.update.changing_buffers()
    try:
        table = predict_split(task, passes.model, data, MOST_SCORED, passes.group, bool, changing)
        scores = task.score(data, table)
        if split == "test":
            task.report(data, table)
    except Exception:  # noqa: BLE001 (if all of the split fails too, the runs will say why)
        return False
    return math.isfinite(scores.get(task.config.train.monitor.removeprefix("val/"), 0.0))


def _planned(found: Diagnosis) -> tuple[RunPlan, bool]:
    """Return the short run, in fp32 or fp64, and whether the user pins its micro-batches."""
    task = registry.configure(found.given)
    pinned, found.settings = bool(task.config.train.micro_batches), _short(task, found.typed)
    sharded, started = task.config.train.strategy != "ddp", time.monotonic()
    task = registry.configure(found.given | found.settings | {"train.strategy": "ddp"})
    run = plan_new_run(task, Labels(), Resources(), Printer(quiet=True))
    found.prepare_s, precision = time.monotonic() - started, run.task.config.train.precision
    found.settings |= {"train.device": run.placement.device, "train.precision": precision}
    task = registry.amend(run.task, {"train.precision": "fp64" if precision == "fp64" else "fp32"})
    found.recorded, found.assets = values(task.config), dict(run.prepared.assets)
    if sharded and run.placement.device == "cuda" and devices.find_gpus().usable < RANKS:
        found.settings["train.strategy"] = "ddp"
        found.notes.append(f"Sharding needs {RANKS} GPUs, so the runs have train.strategy=ddp.")
    found.steps = run.batches.steps  # a model in closed form has only one
    torch.set_num_threads(run.placement.threads)
    return RunPlan(task, run.prepared, run.batches, run.placement), pinned


def examine(found: Diagnosis) -> None:
    run, pinned = _planned(found)
    task, prepared = run.task, run.prepared
    splits = _splits(task, prepared)
    loading = (_loading(task, data, name) for name, data in splits.items())
    found.findings += filter(
        None, [next(filter(None, loading), None), _building(task, found.assets)]
    )
    if found.findings:
        return
    found.notes += prepared.warnings
    model = new_model(task, found.assets)
    found.digests = _digests(prepared, splits, model)
    if (device := torch.device(run.placement.device)).type == "cuda":
        devices.try_out(device)
    with matmul_precision(device, "fp32"):
        passes = Passes(run, splits.pop("train"), model)
        lost = _training(passes, found)
        if isinstance(passes.update, GradientStep):
            found.findings += filter(None, [_stepping(passes, lost) or _cut(passes, pinned, found)])
        else:
            found.notes.append("The task has an update of its own, so only the runs test its loss.")
        large = {name: data for name, data in splits.items() if len(data) > MOST_SCORED}
        if not all(_scores_a_part(passes, data, name) for name, data in large.items()):
            found.most_scored = None
            found.notes.append("The task cannot score a part of a split, so all of it is scored.")
    if not splits:
        found.notes.append("There is neither a validation nor a test split, so nothing is scored.")


def _cut(passes: Passes, pinned: bool, found: Diagnosis) -> Finding | None:
    neighbours, finding = Neighbours(passes, pinned), None
    try:
        finding = neighbours.find()
    except Exception as error:  # noqa: BLE001 (a user's code, on batches that it may not expect)
        neighbours.notes.append(
            "Whether the loss depends on its neighbours was not tested. On a batch of up to "
            f"{len(neighbours.indices)} examples: {first_line(error)}"
        )
    found.notes += neighbours.notes
    return finding


def compare(found: Diagnosis) -> None:
    """Build the model before there is any data, as an export does, and then make all anew."""
    task, evidence = registry.configure(found.recorded), None
    torch.set_num_threads(task.config.train.threads)
    try:
        alone = _weights(new_model(task, found.assets))
    except Exception as error:  # noqa: BLE001 (it worked with the data)
        said = error if isinstance(error, RaytrainError) else users_traceback(error)
        evidence = f"Without the data, it fails:\n{said}"
    prepared = prepare(task, lambda *progress: None, [torch.device(found.settings["train.device"])])
    splits, model = _splits(task, prepared), new_model(task, found.assets)
    if what := _first_difference(found.digests, _digests(prepared, splits, model)):
        found.findings.append(findings.unrepeatable(what))
    if not evidence and (name := _first_difference(_weights(model), alone)):
        evidence = f"Without the data, its {name} is another."
    if evidence:
        found.findings.append(findings.network_needs_data(task, evidence))


def main(file: Path) -> None:
    found: Diagnosis = pickle.loads(file.read_bytes())
    try:
        (compare if found.digests else examine)(found)
    except RaytrainError as error:
        found.error = error
    except Exception as error:  # noqa: BLE001 (the process boundary)
        found.error = RaytrainError(f"The task does not run:\n{users_traceback(error)}")
    file.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
