"""A task in a user's own file."""

import shutil
from pathlib import Path

import pytest
from harness import curve, folder, raytrain, refused
from project_kit import write

from raytrain.errors import UsageError
from raytrain.settings import registry, taskfile

TASK = """
from toy_task import Toy


class Mine(Toy):
    def loss(self, model, batch):
        from parts.scale import FACTOR

        total, items = super().loss(model, batch)
        return total * FACTOR, items
"""


def test_a_run_keeps_its_code_and_goes_on_with_it():
    write({"lab/my task.py": TASK, "lab/parts/scale.py": "FACTOR = 2", "lab/notes.py": ""})
    job = "submit 'task=lab/my task.py'"
    assert raytrain(f"{job} train.steps=21 --name whole --json").json["task"] == "my_task"
    raytrain(f"{job} train.steps=7 --name run")
    stored = sorted(path.name for path in folder("run").glob("code/**/*.py"))
    assert stored == ["my task.py", "scale.py", "toy_task.py"]  # the last is on PYTHONPATH

    write({"lab/parts/scale.py": "FACTOR = 3"})
    assert "has changed, and the run resumes with its own copy" in (
        raytrain("resume run train.steps=14").out
    )
    shutil.move("lab", "moved")
    raytrain("resume run train.steps=21")
    assert curve("whole") == curve("run")

    assert "as it is now" in raytrain("resume run train.steps=22 'task=moved/my task.py'").out
    assert (folder("run") / "code/parts/scale.py").read_text() == "FACTOR = 3"
    refused("resume run task=other.py", "task cannot change")


def test_the_modules_that_a_task_imports_are_found_and_no_others():
    write(
        {
            "mine.py": "import json, a\nfrom pack import b",
            **{"json.py": "", "unused.py": "", "a.py": "def f():\n  import deep.er.c"},
            **{"pack/__init__.py": "", "pack/b.py": "from . import d\nfrom .e import f"},
            **{"pack/d.py": "import a", "pack/e.py": "", "pack/unused.py": "", "deep/er/c.py": ""},
        }
    )
    assert list(taskfile.gather(Path("mine.py").absolute())) == [
        *("a.py", "deep/er/c.py", "mine.py"),
        *("pack/__init__.py", "pack/b.py", "pack/d.py", "pack/e.py"),
    ]


def test_an_edited_file_is_loaded_anew_and_may_have_a_bom_and_crlf():
    for rate in (0.5, 0.25):
        text = f"from toy_task import Toy\r\nclass A(Toy):\r\n  defaults = {{'optim.lr': {rate}}}"
        Path("mine.py").write_bytes(text.encode("utf-8-sig"))
        assert registry.configure({"task": "mine.py"}).config.optim.lr == rate


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("x = 1", "must define one subclass of Task, and has none"),
        ("from toy_task import Toy\nclass A(Toy): ...\nclass B(Toy): ...", "has A and B"),
        ("from raytrain.task import Task\nclass A(Task): ...", "lacks these methods: build_model"),
        ("x = (", "(?s)does not load.*line 1.*SyntaxError"),
        ("\nimport absent_package", '(?s)mine.py", line 2.*import absent_package.*No module'),
        ("raise SystemExit(0)", "does not load"),
    ],
)
def test_a_file_that_is_no_task_is_refused(text, told):
    write({"mine.py": text})
    with pytest.raises(UsageError, match=told):
        registry.configure({"task": "mine.py"})


def test_a_missing_file_or_ending_gets_a_hint():
    refused("submit task=absent.py", "No such file", "raytrain new")
    write({"mine.py": TASK})
    refused("submit task=mine", "Did you mean mine.py?")
