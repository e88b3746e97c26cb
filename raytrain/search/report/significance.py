"""`compare --significance`: pairing the runs' test examples, and testing against a baseline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain.errors import UsageError, listing
from raytrain.runs.run import RunDir
from raytrain.runs.terms import UnitTerms, adds_up, score_of, stored
from raytrain.search.report import resampling
from raytrain.search.report.compare import Comparison, Entry, Group
from raytrain.search.report.resampling import LEVEL, System, holm
from raytrain.search.report.tables import MARK, Gain, Uncertainty
from raytrain.task import BATCHES

Evaluate = Callable[[RunDir, Mapping[str, Any]], UnitTerms | None]
"""Tests a run again, with these settings changed."""
FEW_UNITS = 30
ENOUGH_BATCHES = 200


def _differences(terms: UnitTerms, entry: Entry, metrics: Sequence[str], share: float) -> list[str]:
    """Name the scores that the terms do not add up to."""
    recorded = entry.summary["metrics"]
    return [
        f"{entry.run.name}: {metric} was {recorded[metric]:.6g}, "
        f"and is {score_of(found[1], found[0]):.6g}"
        for metric in metrics
        if metric in recorded and (found := terms.sums.get(metric.removeprefix("test/")))
        if not adds_up(found[1], found[0], recorded[metric], share)
    ]


def _terms(
    entries: Sequence[Entry], metrics: Sequence[str], evaluate: Evaluate
) -> dict[str, UnitTerms]:
    """Return each run's terms, by its path."""

    def again(entry: Entry, changes: Mapping[str, Any]) -> UnitTerms:
        if (terms := evaluate(entry.run, changes)) is None:
            raise UsageError(
                f"--significance: the task of {entry.run.name} does not say what each example "
                "adds to its scores. Return a column with a score's name from `predict`, or give "
                "the task a `score_terms` method."
            )
        return terms

    found = {}
    for entry in entries:
        terms = stored(entry.run)
        current = terms and not _differences(terms, entry, metrics, 1e-5)
        found[entry.summary["path"]] = terms if terms and current else again(entry, {})
    counts, examples = {each.units for each in found.values()}, entries[0].summary["examples"]
    coarse = len(counts) > 1 or min(counts) < min(FEW_UNITS, examples["test"])
    if coarse and any(each.unit == BATCHES for each in found.values()):
        changes = {"train.eval_batch_size": max(1, examples["test"] // ENOUGH_BATCHES)}
        return {entry.summary["path"]: again(entry, changes) for entry in entries}
    return found


def _require_same_test(entries: Sequence[Entry], found: Mapping[str, UnitTerms]) -> None:
    tests: dict[object, str] = {}
    for entry in entries:
        terms, count = found[entry.summary["path"]], entry.summary["examples"]["test"]
        told = f"{entry.run.name}: {count:,} examples, in {terms.units:,} {terms.unit}"
        tests.setdefault((count, terms.unit, terms.units, terms.digest), told)
    if len(tests) > 1:
        raise UsageError(
            "--significance pairs the runs' test examples, and these runs were tested on "
            f"different ones:{listing(list(tests.values()))}"
        )


def _systems(
    groups: Sequence[Group], metric: str, found: Mapping[str, UnitTerms]
) -> dict[str, System]:
    """By the groups' names. Units that have no part in the score are left out."""
    name = metric.removeprefix("test/")
    sums = {
        group.name: [found[entry.summary["path"]].sums.get(name) for entry in group.entries]
        for group in groups
        if group.score(metric)
    }
    whole = {key: [*filter(None, own)] for key, own in sums.items() if all(own)}
    every = [each for own in whole.values() for each in own]
    if len({(formula, rows.shape) for formula, rows in every}) != 1:
        return {}
    counted = np.flatnonzero(sum(abs(rows).sum(1) for _, rows in every))
    return {k: System([rows[counted] for _, rows in own], every[0][0]) for k, own in whole.items()}


def _notes(gains: Sequence[Gain], groups: Sequence[Group], terms: UnitTerms) -> Iterator[str]:
    yield (
        f"In brackets are {1 - LEVEL:.0%} bootstrap intervals, from {resampling.RESAMPLES:,} "
        f"resamples of the test's {terms.units:,} {terms.unit}."
    )
    if tests := len(gains):
        yield (
            f"{MARK} differs from {' or '.join(dict.fromkeys(e.baseline for e in gains))} at "
            f"p < {LEVEL}, by a paired randomisation test of {resampling.TRIALS:,} trials"
            + (f", with Holm's correction for {tests:,} tests." if tests > 1 else ".")
        )
    if terms.units < FEW_UNITS:
        yield f"With so few {terms.unit}, the intervals are too narrow."
    if any(len(group.entries) == 1 for group in groups):
        yield "A row of one seed says nothing about how much another seed would differ."


def assess(
    comparison: Comparison,
    metrics: Sequence[str],
    baseline_of: Callable[[Group], Group | None],
    evaluate: Evaluate,
) -> None:
    """Give the comparison the uncertainty of each test score among `metrics`, and its notes."""
    metrics = [each for each in metrics if each.startswith("test/")]
    groups = [each for each in comparison.groups if any(map(each.score, metrics))]
    if not groups:
        raise UsageError(
            "--significance needs test scores, and there are none to show. A run is tested when it "
            "finishes, if it has a test split, and `tune --test-all` tests every trial."
        )
    entries = [entry for group in groups for entry in group.entries]
    found = _terms(entries, metrics, evaluate)
    _require_same_test(entries, found)
    changed = [x for e in entries for x in _differences(found[e.summary["path"]], e, metrics, 1e-3)]
    intervals, gains, lacking = {}, {}, []
    for metric in metrics:
        systems = _systems(groups, metric, found)
        lacking += [metric] * (not systems)
        for group in (each for each in groups if each.name in systems):
            system, baseline = systems[group.name], baseline_of(group)
            intervals[group.name, metric] = system.interval()
            if baseline and baseline is not group and (other := systems.get(baseline.name)):
                gain = float(system.scores.mean() - other.scores.mean())
                p = system.p_value(other)
                gains[group.name, metric] = Gain(
                    baseline.name, gain, system.gain_interval(other), p, p, False
                )
    if not intervals:
        known = next(iter(found.values())).sums
        raise UsageError(
            f"--significance: {', '.join(lacking)} cannot be resampled. Choose with --metric "
            f"among: {', '.join(known)}."
        )
    for (key, own), p in zip(gains.items(), holm([e.p for e in gains.values()]), strict=True):
        gains[key] = own._replace(p=p, significant=p < LEVEL)
    comparison.uncertainty = {key: Uncertainty(at, gains.get(key)) for key, at in intervals.items()}
    comparison.warnings += _notes([*gains.values()], groups, next(iter(found.values())))
    if len(groups) > 1 and not gains:
        comparison.warnings.append("The baseline has no test score. Choose one with --baseline.")
    if lacking:
        comparison.warnings.append(f"These scores cannot be resampled: {', '.join(lacking)}.")
    if changed:
        comparison.warnings.append(
            f"The intervals and tests are of a new evaluation, which differs:{listing(changed)}"
        )
