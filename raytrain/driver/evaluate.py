"""Scoring a run's checkpoint on one of its splits, or on new data. The run is only read."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain import __version__
from raytrain.data import corrections
from raytrain.data.splits import SPLITS
from raytrain.driver.ranks import holding, ranks
from raytrain.driver.reporter import Reporter
from raytrain.engine.evaluator import unit_terms
from raytrain.engine.prepare import local_copies, prepare
from raytrain.errors import UsageError
from raytrain.inference.evaluate import SplitView, predict_view
from raytrain.inference.model import Changes, SavedModel
from raytrain.launch.local import LocalLauncher
from raytrain.runs import home, terms
from raytrain.runs.journal import by_finiteness, not_finite_text
from raytrain.runs.run import RunDir
from raytrain.runs.summary import summarise
from raytrain.runs.terms import UnitTerms
from raytrain.search.ranking import best_run_of
from raytrain.storage import cache, patterns, s3


@dataclass(frozen=True)
class Choice:
    split: str | None = None
    """Absent: the test, or else the validation. Of new data, it picks among several splits."""
    data: str | None = None
    checkpoint: str | int = "best"
    changes: Changes = None


@dataclass(frozen=True)
class _Data:
    view: SplitView
    examples: Mapping[str, int]
    protocol: Mapping[str, str]
    synthetic: bool


def _own(run: RunDir, saved: SavedModel, split: str, reporter: Reporter) -> _Data:
    sizes, config = run.identity.examples, saved.task.config
    remedy = f"To score other data: raytrain evaluate {shlex.quote(run.name)} --data PATH"
    if not sizes[split]:
        others = " or ".join(each for each in SPLITS if sizes[each])
        raise UsageError(f"{run.name} has no {split} split. Choose --split {others}. {remedy}")
    moved = f"If the run's data has moved, give its place as data.path. {remedy}"
    try:
        prepared = prepare(saved.task, reporter.progress, run=run)
    except UsageError as error:
        raise UsageError(f"{error}\n{moved}") from None
    if prepared.fingerprint != run.identity.fingerprint:
        raise UsageError(
            f"{config.data.path or 'The built-in sample'}, read with these settings, is not the "
            f"data that {run.name} was trained on: the fingerprint is {prepared.fingerprint}, and "
            f"was {run.identity.fingerprint}. {moved}"
            + corrections.since(run.identity.provenance, run.identity.task)
        )
    source = "train" if config.train.overfit and split == "val" else split
    view = SplitView(prepared.folder, source, sizes[split])
    return _Data(view, sizes, prepared.protocol, prepared.synthetic)


def _new(saved: SavedModel, path: Path, split: str, reporter: Reporter) -> _Data:
    if isinstance(path, s3.S3Path):
        path = local_copies(saved.task, {"data.path": path}, reporter.progress, split)["data.path"]
    elif not patterns.matches(path):
        raise UsageError(f"--data: there is no file or folder {path}.")
    new = saved.task.prepare_new(path, split, saved.assets, home.cache(), reporter.progress)
    for line in new.notes:
        reporter.say(line)
    for line in new.warnings:
        reporter.say(line, "warning")
    if not new.examples:
        raise UsageError(f"{path} has no example that can be scored.")
    sizes = dict.fromkeys(SPLITS, 0) | {split: new.examples, "skipped": new.skipped}
    return _Data(SplitView(new.folder, "test", new.examples), sizes, new.protocol, False)


def _prepared(
    run: RunDir, saved: SavedModel, choice: Choice, reporter: Reporter
) -> tuple[str, Path | None, _Data]:
    """Return the split's name, where its data is from, and that data on this machine."""
    data, sizes = choice.data, run.identity.examples
    untested = data is None and sizes["val"] and not sizes["test"]
    split = choice.split or ("val" if untested else "test")
    if data is None:
        return split, saved.task.config.data.path, _own(run, saved, split, reporter)
    # A linked file stays where it was named, because what it refers to lies beside the link.
    path = Path(data).absolute() if os.path.isfile(data) else s3.location(data, "--data")
    return split, path, _new(saved, path, split, reporter)


def view_of(run: RunDir, choice: Choice, reporter: Reporter) -> SplitView:
    """Prepare what `evaluate` scores, on another node than rank 0's."""
    saved = SavedModel.of(run, choice.changes, choice.checkpoint, weights=False)
    return _prepared(run, saved, choice, reporter)[2].view


def terms_of_test(
    launcher: LocalLauncher, reporter: Reporter, run: RunDir, changes: Mapping[str, Any]
) -> UnitTerms | None:
    """Test the run's weights again, for `compare --significance`. The cache keeps the result."""

    def build(folder: Path) -> None:
        reporter.say(f"Testing {run.name} again, for what each example adds to its scores.")
        saved = SavedModel.of(run, changes, "best")
        with holding(launcher.resources, saved.task, reporter):
            view = _own(run, saved, "test", reporter).view
            with ranks(launcher, saved, reporter, view) as group:
                examples, table = predict_view(saved, view, group, reporter.progress)
        if found := unit_terms(saved.task, examples, table, saved.task.score(examples, table)):
            (folder / terms.FILE).write_bytes(found.to_bytes())

    key = __version__, run.identity.id, summarise(run)["metrics"], run.code_digests(), changes
    file = cache.entry(home.cache(), "test-terms", key, build) / terms.FILE
    return UnitTerms.from_bytes(file.read_bytes()) if file.exists() else None


def evaluate(
    run: RunDir, choice: Choice, launcher: LocalLauncher, reporter: Reporter, started: float
) -> dict[str, Any]:
    """Return the run's summary, with the scores, sizes and times of this evaluation."""
    run = best_run_of(run)
    saved = SavedModel.of(run, choice.changes, choice.checkpoint)
    with holding(launcher.resources, saved.task, reporter):
        split, path, chosen = _prepared(run, saved, choice, reporter)
        with ranks(launcher, saved, reporter, chosen.view) as group:
            before = time.perf_counter()
            examples, table = predict_view(saved, chosen.view, group, reporter.progress)
            seconds = time.perf_counter() - before
    before = time.perf_counter()
    scored = saved.task.score(examples, table)
    scores, broken = by_finiteness({f"{split}/{name}": float(x) for name, x in scored.items()})
    seconds += time.perf_counter() - before
    if broken:
        reporter.say(not_finite_text(broken), "warning")
    return summarise(run) | {
        "workers": group.size,
        "split": split,
        "data": path and str(path),
        "checkpoint_steps": saved.steps,
        "metrics": scores,
        "not_finite": broken,
        "protocol": dict(chosen.protocol),
        "synthetic": chosen.synthetic,
        "examples": dict(chosen.examples),
        "seconds": {
            **{"first_step": None, "train": 0.0, "evaluate": round(seconds, 3)},
            "total": round(time.time() - started, 3),
        },
        "throughput": {"examples_per_s": round(chosen.view.examples / seconds, 1)},
    }
