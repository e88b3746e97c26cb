"""Describing tasks' settings. Run as a module, it prints docs/settings.md."""

from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin

from raytrain.config import Config, fields, resumable, values
from raytrain.settings import registry
from raytrain.task import AnyTask

VARYING = "Some defaults differ by model, or for the built-in sample: `--dry-run` shows a run's."
OPENING = f"""# Settings

`make docs` writes this page from the code, and `raytrain tasks TASK` prints the same for one task.
A ✓ marks what may change on [resume](runs.md#resuming-and-extending).
{VARYING}
"""


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def for_own_data(name: str) -> AnyTask:
    """Return a task with the defaults that a user's data gets, and not its sample."""
    return registry.configure({"task": name, "data.path": "."})


def settings_of(task: AnyTask) -> list[dict[str, Any]]:
    defaults = values(task.config) | {"data.path": None}
    return [
        {
            "key": key,
            "default": defaults.get(key),
            "choices": _choices(field.annotation),
            "help": field.description or "",
        }
        for key, field in fields(task.settings)
        if key != "task"
    ]


def help_of(setting: dict[str, Any]) -> str:
    choices = f" One of: {', '.join(setting['choices'])}." if setting["choices"] else ""
    return f"{setting['help']}{choices}"


def _table(task: AnyTask, settings: list[dict[str, Any]]) -> str:
    free, rows = resumable(task.settings), ["| Setting | Default | | Is |", "|---|---|---|---|"]
    for each in settings:
        default = f"`{text}`" if (text := shown(each["default"])) else ""
        cells = [f"`{each['key']}`", default, "✓" * (each["key"] in free), help_of(each)]
        rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    """A task's section holds its own settings, and the shared ones that it changes."""
    bare: Any = SimpleNamespace(config=Config(), settings=Config)
    shared = settings_of(bare)
    parts = [OPENING, "## All tasks\n", _table(bare, shared)]
    for name in registry.built_in():
        task = for_own_data(name)
        own = [each for each in settings_of(task) if each not in shared]
        parts += [f"## [{name}]({name}.md)\n", _table(task, own)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
