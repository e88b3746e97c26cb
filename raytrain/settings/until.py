"""Settings that change as a run trains: `until.STEP.KEY` is KEY's value up to that step."""

from collections.abc import Mapping
from typing import Any

from raytrain.config import Config, values
from raytrain.settings import registry
from raytrain.task import AnyTask

PREFIX = "until."


def stages(config: Config) -> dict[int, dict[str, Any]]:
    """Return the values that each step is the last one to have, in order of steps."""
    found: dict[int, dict[str, Any]] = {}
    for name, value in config.until.items():
        step, _, key = name.partition(".")
        found.setdefault(int(step), {})[key] = value
    return dict(sorted(found.items()))


def next_change(config: Config, step: int) -> int | None:
    """Return the last step that has this one's settings, or None if they hold to the end."""
    return next((last for last in stages(config) if last >= step), None)


def at_step(task: AnyTask, step: int) -> AnyTask:
    """Return the task with the settings of one step."""
    later = [each for last, each in reversed(stages(task.config).items()) if last >= step]
    changes = {key: value for each in later for key, value in each.items()}
    return registry.amend(task, changes) if changes else task


def changed_after(before: AnyTask, step: int, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `until` settings of a run that is `before` up to a step, and then has changes."""
    old = values(at_step(before, step).config)
    kept = {
        f"{PREFIX}{last}.{key}": value
        for last, each in stages(before.config).items()
        for key, value in each.items()
        if last <= step or key not in changes
    }
    # Only a part's rate can be absent, and it then has the common one.
    return kept | {f"{PREFIX}{step}.{key}": old.get(key, old["optim.lr"]) for key in changes}


def why_fixed(key: str, value: object) -> str | None:
    """Say why a setting cannot change between two steps, if its name or its kind shows that."""
    if key.startswith("optim."):
        return "has a state of its own" if key == "optim.name" else None
    if type(value) not in (int, float):
        return "is not a number"
    if key.startswith(("data.", "train.")) and key != "train.clip_norm":
        return "shapes the data or the steps"
    return None
