"""The command that starts a task of one's own: new."""

import os
import re
import shlex
from pathlib import Path

import click

from raytrain.cli.display.output import columns, echo
from raytrain.errors import UsageError, quote

TEMPLATE = '''\
"""A task for raytrain. Give it your own table with data.path=FILE."""

import torch
from torch import nn

from raytrain.config import Config, ModelConfig, setting
from raytrain.simple import Field, TableTask, positions


class Network(ModelConfig):
    width: int = setting(32, "Hidden units.", ge=1)
    dropout: float = setting(0.1, "Dropout.", ge=0, lt=1)


class Settings(Config):
    model: Network = Network()


class {kind}(TableTask):
    """Tell whether a point lies inside a circle."""

    settings = Settings
    defaults = {{"optim.lr": 0.01}}  # for any setting of `raytrain tasks {file}`
    inputs = (Field("x", "number"), Field("y", "number"))  # what a prediction is given
    targets = (Field("label", "text"),)  # what only labelled data has
    metrics = {{"loss": "min", "accuracy": "max"}}  # the first picks the best checkpoint

    def sample(self, random):
        """Yield rows to train on, for when there is no data.path."""
        for x, y in random.normal(size=(1000, 2)):
            yield {{"x": x, "y": y, "label": "inside" if x * x + y * y < 1.4 else "outside"}}

    def learn(self, train):
        """Return what the model must know of its training columns. It becomes self.facts."""
        return {{"classes": sorted(set(train["label"]))}}

    def network(self):
        width, dropout = self.config.model.width, self.config.model.dropout
        head = nn.Linear(width, len(self.facts["classes"]))
        return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Dropout(dropout), head)

    def forward(self, model, batch):
        """A batch holds columns: tensors of numbers, and lists of text."""
        return model(torch.stack([batch["x"], batch["y"]], 1))

    def losses(self, outputs, batch):
        """Return a loss for each example. raytrain takes the mean, over all workers."""
        labels = positions(batch["label"], self.facts["classes"], outputs.device)
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def answers(self, outputs, batch):
        """Return the columns of a prediction."""
        probability, best = outputs.softmax(1).max(1)
        labels = [self.facts["classes"][number] for number in best.tolist()]
        return {{"label": labels, "probability": probability}}

    def measure(self, answers, truth):
        """Score a whole split, whose columns are NumPy arrays."""
        return {{"accuracy": (answers["label"] == truth["label"]).mean()}}
'''


def _class_name(stem: str) -> str:
    name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[_-]", stem))
    taken = ("Config", "ModelConfig", "Field", "TableTask", "Network", "Settings")
    return f"{name}Task" if name in (*taken, "None", "True", "False") else name


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write NAME.py, a small working task to make your own.

    \b
    raytrain new mine
    raytrain submit task=mine.py
    """
    path = Path(os.path.expanduser(name.removesuffix(".py") + ".py"))
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", path.stem):
        raise UsageError(
            f"{quote(name)}: a task's name is a letter, then up to 39 letters, digits, _ or -."
        )
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(TEMPLATE.format(kind=_class_name(path.stem), file=path.name))
    except FileExistsError:
        raise UsageError(f"{path} exists. Choose another name.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    shown = shlex.quote(str(path))
    commands = [
        (f"raytrain submit task={shown}", "train it"),
        (f"raytrain tune task={shown}", "search its settings"),
        (f"raytrain tasks {shown}", "list them"),
    ]
    echo(f"Wrote {path}.\nNext:\n{columns(commands, '  ')}")


COMMANDS = (new,)
