"""The command that starts a task of one's own: new."""

import ast
import os
import re
import shlex
from importlib import resources
from pathlib import Path

import click

from raytrain.cli.display.output import columns, echo
from raytrain.errors import UsageError, quote

KINDS = ("table", "torch", "huggingface", "lightning")
"""Each has a file in `cli/templates`: the task `Mine`, as `raytrain new mine` writes it."""


def _template(kind: str) -> str:
    """Return the text for `str.format`, with the class as `kind` and the file's name as `file`."""
    text = (resources.files("raytrain.cli") / f"templates/{kind}.py.txt").read_text("utf-8")
    text = text.replace("{", "{{").replace("}", "}}")
    return re.sub(r"\bMine\b", "{kind}", text).replace("mine.py", "{file}")


TEMPLATE = _template("table")


def _class_name(stem: str, template: str) -> str:
    name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[_-]", stem))
    nodes = ast.walk(ast.parse(template.format(kind="Mine", file="")))
    taken = {"None", "True", "False", *(each.id for each in nodes if isinstance(each, ast.Name))}
    while name in taken:
        name += "Task"
    return name


@click.command()
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(KINDS),
    default="table",
    show_default=True,
    help="What you have: a table, or a model of PyTorch, Hugging Face or Lightning.",
)
def new(name: str, kind: str) -> None:
    """Write NAME.py, a small working task to make your own.

    \b
    raytrain new mine --kind torch
    raytrain submit task=mine.py
    """
    path = Path(os.path.expanduser(name.removesuffix(".py") + ".py"))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", path.stem):
        raise UsageError(
            f"{quote(name)}: a task's name is a letter, then up to 39 letters, digits, _ or -."
        )
    template = _template(kind)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.format(kind=_class_name(path.stem, template), file=path.name))
    except FileExistsError:
        raise UsageError(f"{path} exists. Choose another name.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    shown = shlex.quote(str(path))
    commands = [
        (f"raytrain submit task={shown}", "train it"),
        (f"raytrain check task={shown}", "hold it to the four promises"),
        (f"raytrain tune task={shown}", "search its settings"),
        (f"raytrain tasks {shown}", "list them"),
    ]
    echo(f"Wrote {path}.\nNext:\n{columns(commands, '  ')}")


COMMANDS = (new,)
