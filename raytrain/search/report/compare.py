"""Comparing runs: those that differ only in their seed are one row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raytrain.config import Config
from raytrain.errors import UsageError, listing, quote, suggest
from raytrain.runs.journal import curve
from raytrain.runs.run import INSTALLED, RunDir
from raytrain.runs.summary import summarise
from raytrain.search.ranking import score_of, spread
from raytrain.search.record import trials_of
from raytrain.search.report.plots import Curves
from raytrain.search.report.tables import Cell, Score, Uncertainty
from raytrain.search.space import listed, shown
from raytrain.settings import registry
from raytrain.settings.resolve import dump, parse_yaml

INCIDENTAL = (
    *("seed", "train.threads", "train.device", "train.timeout", "train.restarts"),
    *("train.log_every", "train.eval_batch_size", "train.micro_batches", "tracking."),
    *("checkpoint.every", "checkpoint.minutes", "checkpoint.keep"),
)
"""Settings that change a result no more than a seed does."""
ABSENT = "–"
Table = tuple[list[str], list[list[Cell]]]


@dataclass(frozen=True)
class Entry:
    run: RunDir
    settings: dict[str, str]
    summary: dict[str, Any]

    @cached_property
    def recipe(self) -> object:
        """What the runs of one group share."""
        pairs = self.settings.items()
        same = frozenset(pair for pair in pairs if not pair[0].startswith((*INCIDENTAL, "status")))
        return same, self.run.identity.fingerprint


@dataclass(frozen=True)
class Group:
    entries: Sequence[Entry]
    lost_a_seed: bool = False

    @property
    def name(self) -> str:
        first, *more = (entry.run.name for entry in self.entries)
        return f"{first} +{len(more)}" if more else first

    def setting(self, key: str) -> str:
        return self.entries[0].settings.get(key, ABSENT)

    def score(self, metric: str) -> Score | None:
        """Return None unless every seed has it."""
        found = [entry.summary["metrics"].get(metric) for entry in self.entries]
        return None if None in found else Score(*spread(found))

    def not_finite(self) -> dict[str, str]:
        return {k: text for each in self.entries for k, text in each.summary["not_finite"].items()}

    def cost(self) -> float:
        """Return the validation score, as something to make small."""
        scores = [
            score_of(e.summary["metrics"], self.setting("train.monitor")) for e in self.entries
        ]
        mean = spread([each or 0.0 for each in scores])[0]
        if None in scores or self.lost_a_seed:
            return float("inf")
        return mean if self.setting("train.mode") == "min" else -mean


def _entry(run: RunDir) -> Entry:
    summary = summarise(run)
    settings = {key: shown(value) for key, value in run.settings().items()}
    more = {"workers": str(summary["workers"]), "status": summary["status"]}
    return Entry(run, settings | more, summary)


def _fill_defaults(entries: Sequence[Entry]) -> None:
    """A run from before a setting existed had its default. No run's own code is run for that."""
    keys, defaults = defaultdict[str, set[str]](set), dict[object, dict[str, Any]]()
    for entry in entries:
        keys[entry.settings["task"]] |= entry.settings.keys()
    for entry in entries:
        task = entry.settings["task"]
        if missing := keys[task] - entry.settings.keys():
            kind = task, entry.settings.get("model.name"), frozenset(missing)
            if kind not in defaults:
                defaults[kind] = {}
                with suppress(UsageError):  # its task may not be installed here
                    config = (
                        Config(task=task)
                        if registry.is_file(task)
                        else registry.configure(entry.run.settings()).config
                    )
                    defaults[kind] = parse_yaml(dump(config), entry.run.name)
            entry.settings.update({k: shown(v) for k, v in defaults[kind].items() if k in missing})


def _add_code_digests(entries: Sequence[Entry]) -> list[str]:
    """Give each entry its code, as a setting. Returns warnings."""
    by_task, unknown = defaultdict[str, list[Entry]](list), []
    for entry in entries:
        by_task[entry.settings["task"]].append(entry)
    for same in by_task.values():
        origins = [entry.run.identity.provenance for entry in same]
        digests = {origin.get(INSTALLED) for origin in origins}
        for entry, origin in zip(same, origins, strict=True):
            own, installed = "→".join(entry.run.code_digests()), origin.get(INSTALLED)
            if None in digests and not own:  # format 1 has only the commit or the version
                commit = origin.get("mlflow.source.git.commit", "")[:8]
                own = commit or origin.get("version.raytrain", ABSENT)
                unknown += [] if installed else [entry.run.name]
            digest = installed if None not in digests or len(digests) > 2 else None
            entry.settings["code"] = "+".join(filter(None, (own, digest)))
    text = "These runs recorded no digest of their code, so only commits and versions are compared:"
    return [f"{text}{listing(unknown, 3)}"] if unknown else []


def _natural(text: str) -> tuple[float, str]:
    try:
        return float(text), text
    except ValueError:
        return float("inf"), ""  # text keeps the order in which it came


def _means(metric: str, column: Sequence[Group]) -> list[float]:
    """Return the lowest and the highest mean of a column, or its only one."""
    means = sorted(s.mean for each in column if not each.lost_a_seed and (s := each.score(metric)))
    return means[:1] + means[1:][-1:]


def _cell(group: Group, metric: str, means: Sequence[float]) -> Cell:
    """Mark a column's best, where it is known which way is better: for the monitor."""
    if (score := group.score(metric)) is None:
        return group.not_finite().get(metric, "")
    monitored = metric.partition("/")[2] == group.setting("train.monitor").partition("/")[2]
    if not monitored or len(means) < 2 or group.lost_a_seed:
        return score
    best = min(means) if group.setting("train.mode") == "min" else max(means)
    return score._replace(best=score.mean == best)


class Comparison:
    def __init__(self, given: Sequence[RunDir]) -> None:
        runs = [each for run in given for each in (run, *trials_of(run))]
        runs = [run for run in runs if run.identity.kind != "search"]
        entries = list(map(_entry, {run.folder: run for run in runs}.values()))
        _fill_defaults(entries)
        uncertain = _add_code_digests(entries)
        failures = [each for each in entries if each.summary["status"] == "failed"]
        failed, failed_recipes = [e.run.name for e in failures], {e.recipe for e in failures}
        entries = [each for each in entries if each.summary["status"] != "failed"]
        if not any(each.summary["metrics"] for each in entries):
            raise UsageError(f"None of these runs has a score.{listing(failed)}")
        self.warnings = [f"Failed, and left out:{listing(failed)}"] if failed else []
        self.warnings += uncertain
        broken = [
            f"{e.run.name}: {k} is {x}" for e in entries for k, x in e.summary["not_finite"].items()
        ]
        if broken:
            self.warnings.append(f"These scores are not finite:{listing(broken)}")
        if len({each.run.identity.fingerprint for each in entries}) > 1:
            self.warnings.append("The runs' data, or its splits, are not all the same.")
        ways = {pair for each in entries for pair in each.summary["protocol"].items()}
        ways = {(name, way) for name, way in ways if name != "privacy"}  # which is of the training
        if len(ways) > len(dict(ways)):
            self.warnings.append(
                "The runs are not all scored the same way: `show` has each protocol."
            )
        if any(each.summary["synthetic"] for each in entries):
            self.warnings.append("There are scores on synthetic data: the built-in sample.")

        grouped, seen = defaultdict[object, list[Entry]](list), Counter[object]()
        for entry in entries:
            key = entry.recipe, entry.settings["status"]
            seen[key, entry.settings["seed"]] += 1  # a repeated seed is no new sample
            grouped[key, seen[key, entry.settings["seed"]]].append(entry)
        self.groups = [Group(each, each[0].recipe in failed_recipes) for each in grouped.values()]
        self.keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
        self.differing = [key for key in self.keys if self._differs(key)]
        scored = (e.summary[kind] for e in entries for kind in ("metrics", "not_finite"))
        self.known = list(dict.fromkeys(key for scores in scored for key in scores))
        self.uncertainty: dict[tuple[str, str], Uncertainty] = {}
        """By a group's name and a metric, once `significance.assess` has found it."""

    def _differs(self, key: str) -> bool:
        """Between tasks, a setting that one of them does not have is no difference."""
        if key == "code":  # nor is their code
            pairs = {(group.setting("task"), group.setting(key)) for group in self.groups}
            return len(pairs) > len(dict(pairs))
        having = {group.setting("task") for group in self.groups if group.setting(key) != ABSENT}
        among = [group for group in self.groups if group.setting("task") in having]
        return not key.startswith(INCIDENTAL) and len({each.setting(key) for each in among}) > 1

    def metrics(self, asked: Sequence[str]) -> list[str]:
        """Return the metrics that are meant. A name without a split stands for val and test."""
        monitors = (group.setting("train.monitor").removeprefix("val/") for group in self.groups)
        chosen = []
        for name in asked or monitors:
            meant = [name, *(f"{split}/{name}" for split in ("val", "val_averaged", "test"))]
            if asked and not set(meant) & set(self.known):
                raise UsageError(
                    f"--metric {quote(name)}: no run has it.{suggest(name, self.known)} "
                    f"They have: {', '.join(self.known)}."
                )
            chosen += [each for each in meant if each in self.known]
        return list(dict.fromkeys(chosen)) or self.known[:1]

    def baselines(self, run: RunDir | None, keys: Sequence[str]) -> Callable[[Group], Group | None]:
        """Return what a group is tested against: the row of `run`, or else the first tested.

        Where two settings are crossed, it is that row's cell in the group's own column.
        """
        rows = [g for g in self.groups if run and run.folder in (e.run.folder for e in g.entries)]
        if run and not rows:
            names = listing([group.name for group in self.groups])
            raise UsageError(f"--baseline {run.name} is in no row. The rows are:{names}")
        tests = [name for name in self.known if name.startswith("test/")]
        first = (rows or [g for g in self.groups if any(map(g.score, tests))] or self.groups)[0]
        if len(keys) < 2:
            return lambda _: first
        row = (each for each in self.groups if each.setting(keys[0]) == first.setting(keys[0]))
        cells = {each.setting(keys[1]): each for each in row}
        return lambda group: cells.get(group.setting(keys[1]))

    def _marked(self, group: Group, metric: str, means: Sequence[float]) -> Cell:
        cell, found = _cell(group, metric, means), self.uncertainty.get((group.name, metric))
        if not found or isinstance(cell, str):
            return cell
        return cell._replace(
            interval=found.interval, significant=found.gain.significant if found.gain else None
        )

    def _gain(self, group: Group, metric: str) -> list[Cell]:
        found = self.uncertainty.get((group.name, metric))
        if not (gain := found and found.gain):
            return ["", ""]
        return [Score(gain.difference, None, interval=gain.interval), f"{gain.p:.4f}"]

    def table(self, metrics: Sequence[str]) -> Table:
        """One row for each group."""
        rows: list[list[Cell]] = []
        means = {metric: _means(metric, self.groups) for metric in metrics}
        tested = {metric for (_, metric), found in self.uncertainty.items() if found.gain}
        for group in self.groups:
            rows.append([group.name, *map(group.setting, self.differing), str(len(group.entries))])
            for metric in metrics:
                rows[-1].append(self._marked(group, metric, means[metric]))
                rows[-1] += self._gain(group, metric) if metric in tested else []
        names = ([m, f"{m} gain", f"{m} p"] if m in tested else [m] for m in metrics)
        return ["run", *self.differing, "seeds", *(name for own in names for name in own)], rows

    def _key(self, asked: str, option: str) -> str:
        ends = [key for key in self.differing if key.endswith(f".{asked}")]
        if asked not in self.keys and len(ends) != 1:
            raise UsageError(
                f"{option} {quote(asked)} is not a setting.{suggest(asked, self.keys)} "
                f"These differ: {', '.join(self.differing) or 'none'}."
            )
        if asked.startswith(INCIDENTAL):
            raise UsageError(f"{option} {asked}: runs that differ only in that are averaged.")
        return asked if asked in self.keys else ends[0]

    def choose(self, rows: str | None, columns: str | None) -> list[str]:
        """Keep, for each value of these settings, the group that is best on validation."""
        asked = (("--rows", rows), ("--columns", columns))
        keys = [self._key(key, option) for option, key in asked if key]
        if "train.monitor" in self.differing:
            raise UsageError("--rows chooses by train.monitor, and these runs have different ones.")
        cells = defaultdict[tuple[str, ...], list[Group]](list)
        for group in self.groups:
            cells[tuple(map(group.setting, keys))].append(group)
        if any(len(each) > 1 for each in cells.values()):
            others = ", ".join(key for key in self.differing if key not in (*keys, "status"))
            self.warnings.append(
                f"Each cell is the best on validation, over {others or 'repeats'}."
            )

        def sort_key(group: Group) -> tuple[bool, float]:
            finished = group.setting("status") == "finished" and not group.lost_a_seed
            return not finished, group.cost()

        self.groups = [min(each, key=sort_key) for each in cells.values()]
        self.groups.sort(key=lambda group: _natural(group.setting(keys[0])))
        if len(seeds := sorted({len(group.entries) for group in self.groups})) > 1:
            self.warnings.append(f"The cells have from {seeds[0]} to {seeds[-1]} seeds.")
        return keys

    def common(self, metrics: Sequence[str]) -> str:
        """Return the last of the metrics that all groups have."""
        common = [name for name in metrics if all(group.score(name) for group in self.groups)]
        metric = (common or metrics)[-1]
        if metric != metrics[-1]:
            self.warnings.append(
                f"Not all have {metrics[-1]}. `tune --test-all` tests every trial."
            )
        return metric

    def crossed(self, rows: str, columns: str, metrics: Sequence[str]) -> Table:
        """The `common` metric of the chosen groups, by two settings."""
        metric = self.common(metrics)
        cells = {(group.setting(rows), group.setting(columns)): group for group in self.groups}
        downs, acrosses = (
            sorted(dict.fromkeys(at[n] for at in cells), key=_natural) for n in (0, 1)
        )

        def cell(down: str, across: str) -> Cell:
            rivals = _means(metric, [each for at, each in cells.items() if at[1] == across])
            return (
                self._marked(cells[down, across], metric, rivals) if (down, across) in cells else ""
            )

        header = [f"{metric}, by {rows}", *(f"{columns}={across}" for across in acrosses)]
        return header, [[down, *(cell(down, across) for across in acrosses)] for down in downs]

    def _facts(self, group: Group, metric: str) -> dict[str, Any]:
        if not (found := self.uncertainty.get((group.name, metric))):
            return {}
        return {"interval": found.interval, "gain": found.gain and found.gain._asdict()}

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "runs": [entry.run.name for entry in group.entries],
                "seeds": [int(entry.settings["seed"]) for entry in group.entries],
                "settings": {key: group.entries[0].settings.get(key) for key in self.differing},
                "metrics": {
                    name: {"mean": score.mean, "std": score.std, **self._facts(group, name)}
                    for name in self.known
                    if (score := group.score(name))
                },
                "not_finite": group.not_finite(),
            }
            for group in self.groups
        ]

    def curves(self, metrics: Sequence[str]) -> dict[str, Curves]:
        """Return the training loss, and the validation curve of each metric."""
        names = (f"val/{metric.partition('/')[2]}" for metric in metrics if "train/" not in metric)
        labels = [listed({key: g.setting(key) for key in self.differing}) for g in self.groups]
        brief = len(set(labels)) == len(labels) and all(0 < len(each) <= 100 for each in labels)
        found: dict[str, Curves] = {}
        for metric in dict.fromkeys(["train/loss", *names]):
            labelled = {
                label if brief else group.name: seeds
                for label, group in zip(labels, self.groups, strict=True)
                if all(seeds := [curve(entry.run.folder, metric) for entry in group.entries])
            }
            if labelled:
                found[metric] = labelled
        return found
