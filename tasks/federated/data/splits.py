"""The train, val and test splits: checking the given ones, and holding out the others."""

from collections.abc import Sequence

from raytrain.data import unusable
from raytrain.data.splits import complete_splits
from raytrain.errors import UsageError, listing

from ..config import LabelledData
from .readers.source import NO_TEST, Part, Source, join

MANY_USERS = 50


def _usable(source: Source, data: LabelledData, warnings: list[str]) -> dict[str, Part]:
    test = source.parts.get("test")
    if test is not None and not len(test) and data.test != "none" and any(source.parts.values()):
        raise UsageError(
            f"No example of the test split can be used.{listing(source.problems)}\n"
            + f"{source.hint} {NO_TEST}".lstrip()
        )
    warnings += unusable.check(source.problems, "examples", data.on_bad, source.hint)
    parts = dict(source.parts)
    if "train" not in parts:
        spare = "val" if "val" in parts else "test"
        parts["train"] = parts.pop(spare)
        warnings.append(
            f"There is no training file, so the {spare} file takes its place. "
            "The scores do not compare with published ones."
        )
    for name, part in parts.items():
        if not len(part) and (name == "train" or getattr(data, name) != "none"):
            raise UsageError(
                f"No example of the {name} split can be used.{listing(source.problems)}"
            )
    return {name: part for name, part in parts.items() if len(part)}


def _groups(whole: Part, train: Part, data: LabelledData) -> tuple[Sequence[object], str]:
    """Return what each example is held out with, and what to call those groups."""
    if data.hold_out == "user" and not whole.users:
        raise UsageError("data.hold_out=user needs users. In a table, name them with data.user.")
    many = data.hold_out == "auto" and len(set(train.users)) >= MANY_USERS
    if data.hold_out == "user" or many:
        return whole.users, "users"
    if isinstance(whole.inputs, list):  # the pairs of one premise, and copies of a text
        return [row[0] for row in whole.inputs], "distinct texts"
    return range(len(whole)), "examples"


def complete(source: Source, data: LabelledData) -> tuple[dict[str, Part], list[str], list[str]]:
    """Return the splits that have examples, with notes and warnings for the user."""
    warnings = list(source.warnings)
    parts = _usable(source, data, warnings)
    parts = {"train": parts["train"], **parts}
    whole, given, start = join(parts), {}, 0
    for name, part in parts.items():
        given[name], start = range(start, start + len(part)), start + len(part)
    groups, unit = _groups(whole, parts["train"], data)
    rows, notes = complete_splits(given, lambda row: str(groups[row]), data, unit)
    return {name: whole.take(each) for name, each in rows.items() if each}, notes, warnings
