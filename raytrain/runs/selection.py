"""Filtering and sorting runs' summaries by their fields, scores, settings and tags."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Self

from raytrain.errors import UsageError, quote, suggest

Summary = Mapping[str, Any]
TAG = "tag."
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def scores_of(summary: Summary) -> dict[str, float]:
    """Return all of a summary's metrics. JSON has those that are not finite apart, as text."""
    scores = {**summary["metrics"], **summary.get("not_finite", {})}
    return {name: float(value) for name, value in scores.items()}


def headline(summary: Summary) -> tuple[str, float] | None:
    """Return the first score of the test, or else of validation or of training."""
    scores = scores_of(summary).items()
    splits = ("test/", "val/", "train/")
    return next((each for split in splits for each in scores if each[0].startswith(split)), None)


FIELDS: dict[str, Callable[[Summary], Any]] = {
    **{
        key: operator.methodcaller("get", key)
        for key in (
            "run",
            "task",
            "status",
            "workers",
            "steps",
            "best_step",
            "experiment",
            "reason",
        )
    },
    "started": operator.itemgetter("created"),
    "time": lambda summary: summary["seconds"]["total"],
    "score": lambda summary: (first := headline(summary)) and first[1],
}


def is_setting(key: str) -> bool:
    return key not in FIELDS and not key.startswith(TAG) and "/" not in key


def _typed(value: Any) -> Any:
    """A recorded config is read as text."""
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str) and re.fullmatch(r"true|false|-?\d[\d.e+-]{0,30}", value):
        with suppress(ValueError):
            return typed if math.isfinite(typed := json.loads(value)) else value
    return value


def value_of(summary: Summary, key: str) -> Any:
    """Return None for what the run does not have."""
    if key in FIELDS:
        return FIELDS[key](summary)
    if key.startswith(TAG):
        return summary.get("tags", {}).get(key.removeprefix(TAG))
    if "/" in key:
        return scores_of(summary).get(key)
    if key in summary.get("space", ()):  # a search's scores are its best point's
        return (summary["best"] or {}).get("params", {}).get(key)
    return _typed(summary.get("settings", {}).get(key))


def text_of(value: Any) -> str:
    """Return a value as it is typed in `key=value`."""
    if isinstance(value, list):
        return ",".join(map(text_of, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _number(value: Any) -> float | None:
    with suppress(ValueError):
        return None if math.isnan(number := float(text_of(value))) else number
    return None


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"\s*([^<>=!]*[^<>=!\s])\s*([<>!=]?=|[<>])\s*(.*)", text)):
            raise UsageError(
                f"--where {quote(text)}: expected KEY, one of = != < <= > >=, and a value, like "
                "'val/accuracy>0.9'. The shell needs the quotes."
            )
        key, sign, wanted = found[1], found[2].replace("==", "="), found[3].strip()
        if sign in ORDERS and key == "started":
            with suppress(ValueError, OverflowError):
                wanted = str(datetime.fromisoformat(wanted).timestamp())
        if sign in ORDERS and _number(wanted) is None:
            kind = "a date like 2027-01-31" if key == "started" else "a number"
            raise UsageError(f"--where {quote(text)}: {sign} needs {kind}.")
        return cls(key, sign, wanted)

    def holds(self, summary: Summary) -> bool:
        value = value_of(summary, self.key)
        number, wanted = _number(value), _number(self.wanted)
        if self.sign in ORDERS:
            return number is not None and bool(ORDERS[self.sign](number, float(self.wanted)))
        if value is None:
            equal = self.wanted in ("", "null")
        elif number is not None and wanted is not None:
            equal = number == wanted
        else:
            equal = text_of(value) == self.wanted or fnmatchcase(text_of(value), self.wanted)
        return equal == (self.sign == "=")


def _split(texts: Iterable[str]) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


class Selection:
    """The options of `runs`. A run must have one of the tasks and statuses, and meet all else."""

    def __init__(
        self,
        tasks: Sequence[str] = (),
        statuses: Sequence[str] = (),
        tags: Sequence[str] = (),
        where: Sequence[str] = (),
        sort: Sequence[str] = (),
        columns: Sequence[str] = (),
        limit: int | None = None,
    ) -> None:
        self.tasks, self.statuses, self.tags, self.limit = tasks, statuses, tags, limit
        self.conditions = list(map(Condition.parse, where))
        self.sort, self.columns = _split(sort), _split(columns)

    def named(self) -> dict[str, str]:
        """Return each key that is named, with its option."""
        return {
            **{each.key: "--where" for each in self.conditions},
            **{key.removeprefix("-"): "--sort" for key in self.sort},
            **dict.fromkeys(self.columns, "--columns"),
        }

    @property
    def needs_settings(self) -> bool:
        """Whether each summary must have its run's, under the key `settings`."""
        return any(map(is_setting, self.named()))

    def _check(self, summaries: Sequence[Summary]) -> None:
        known = {*FIELDS}
        for each in summaries:
            known |= {*scores_of(each), *each.get("settings", ())}
            known |= {TAG + key for key in each.get("tags", ())}
        for key, option in self.named().items():
            if key not in known:
                raise UsageError(
                    f"{option}: no run has {quote(key)}.{suggest(key, known)} A key is a score "
                    "like val/loss, a setting like optim.lr, a tag like tag.NAME, or one of: "
                    f"{', '.join(FIELDS)}."
                )

    def _takes(self, summary: Summary) -> bool:
        own = summary.get("tags", {})
        tags = (tag.partition("=") for tag in self.tags)
        return (
            summary["task"] in (self.tasks or [summary["task"]])
            and summary["status"] in (self.statuses or [summary["status"]])
            and all(key in own and (not sign or own[key] == text) for key, sign, text in tags)
            and all(each.holds(summary) for each in self.conditions)
        )

    def apply(self, summaries: Sequence[Summary]) -> list[Summary]:
        """Return the runs that match, in order. Those that lack a key of the order come last."""
        if summaries:
            self._check(summaries)
        chosen = sorted(
            filter(self._takes, summaries),
            key=lambda each: (each["status"] == "queued" and not each["path"], each["created"]),
        )
        for signed in reversed(self.sort):
            ranks = [(_rank(value_of(each, signed.removeprefix("-"))), each) for each in chosen]
            having = [(rank, each) for rank, each in ranks if rank]
            having.sort(key=operator.itemgetter(0), reverse=signed.startswith("-"))
            chosen = [each for _, each in having] + [each for rank, each in ranks if not rank]
        return chosen[: self.limit]


def _rank(value: Any) -> tuple[bool, float, str] | None:
    """Numbers come before text. None for a value that has no place."""
    if (number := _number(value)) is not None:
        return False, number, ""
    return None if value is None or isinstance(value, float) else (True, 0, text_of(value))
