"""The commands that list tasks and serve MLflow's UI: tasks and ui."""

import inspect
import textwrap

import click

from raytrain.cli.commands.runs import correct_record
from raytrain.cli.completion import task_names
from raytrain.cli.display.output import columns, echo, echo_json, json_option


def _about(task: type) -> str:
    return (inspect.getdoc(task) or "").partition("\n")[0]


@click.command()
@click.argument("name", required=False, metavar="[TASK]", shell_complete=task_names)
@json_option
def tasks(name: str | None, as_json: bool) -> None:
    """List the tasks, or one task's settings with their defaults.

    \b
    raytrain tasks vqa
    """
    from raytrain.cli.display.reference import VARYING, for_own_data, help_of, settings_of, shown
    from raytrain.settings import registry

    correct_record()
    if name is None:
        known = [{"task": each, "help": _about(registry.load(each))} for each in registry.names()]
        if as_json:
            echo_json(known)
        else:
            echo(columns([list(each.values()) for each in known]))
            echo("\n`raytrain tasks TASK` lists a task's settings.")
        return
    task = for_own_data(name)
    settings = settings_of(task)
    configs = {  # a config's first line is a comment that describes it
        key: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for key, path in registry.configs(name).items()
    }
    if as_json:
        about = {"task": name, "help": _about(type(task))}
        echo_json(about | {"settings": settings, "configs": configs})
        return
    rows = [("SETTING", "DEFAULT", "HELP")]
    for each in settings:
        first, *rest = textwrap.wrap(help_of(each), 62) or [""]
        rows += [(each["key"], shown(each["default"]), first), *(("", "", line) for line in rest)]
    echo(f"{name}: {_about(type(task))}\n\n{columns(rows)}\n\n{VARYING}")
    if configs:
        echo(f"\nFor --config:\n{columns(list(configs.items()), '  ')}")


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5000, show_default=True)
def ui(port: int) -> None:
    """Serve MLflow's UI on this machine's loopback address.

    \b
    raytrain ui --port 5001
    """
    from raytrain.tracking.ui import serve

    correct_record()
    serve(port, echo)


COMMANDS = (tasks, ui)
