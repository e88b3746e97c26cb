"""`raytrain new` writes a task of each kind."""

from pathlib import Path

import pytest

from raytrain.cli import main
from raytrain.settings import registry
from raytrain.simple import TableTask, TorchTask


@pytest.mark.parametrize(
    ("line", "name", "base"),
    [
        ("my-field", "MyField", TableTask),
        ("linear --kind table", "Linear", TableTask),
        ("network", "NetworkTask", TableTask),
        ("shapes.py --kind torch", "Shapes", TorchTask),
        ("pictures --kind torch", "PicturesTask", TorchTask),
    ],
)
def test_the_task_has_its_kind_and_a_name_that_hides_no_other(line, name, base):
    assert main.run(["new", *line.split()]) == 0
    [file] = Path().glob("*.py")
    task = registry.load(file.name)
    assert (task.__name__, task.__base__) == (name, base)
    assert f"`raytrain tasks {file.name}`" in file.read_text()
