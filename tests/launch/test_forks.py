"""The fork server, which stands for Python in a private Ray."""

import importlib
import json
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from raytrain.launch.ray import fork_server
from raytrain.launch.ray.host import ACTORS_IMPORT

SCRIPT = """
import json, os, sys
loaded = "numpy.random" in sys.modules
import numpy.random
told = [__name__, sys.argv[1:], os.getcwd(), os.getenv("MINE"), os.getenv("SERVERS"), input()]
print(json.dumps([told, loaded, os.getpgrp(), numpy.random.random()]))
"""


@pytest.fixture
def server(monkeypatch):
    before = set(psutil.Process().children())
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        monkeypatch.setenv("SERVERS", "own")
        python = fork_server.start(Path(scratch), ["numpy.random"])
        [process] = set(psutil.Process().children()) - before
        yield process, shlex.split(python)
        if process.is_running():
            process.kill()
            process.wait()


def ask(python):
    Path("script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
    environment = {"MINE": "é", "PATH": os.environ["PATH"]}
    with subprocess.Popen([*python, "script.py", "a b", "--c"], env=environment, **pipes) as caller:
        told, loaded, group, draw = json.loads(caller.communicate(b"typed\n")[0])
    assert told == ["__main__", ["a b", "--c"], str(Path.cwd()), "é", None, "typed"]
    assert group == caller.pid
    return loaded, draw


def test_a_fork_is_like_a_new_python_that_has_its_imports(server):
    (loaded, draw), (again, other) = ask(server[1]), ask(server[1])
    assert (loaded, again) == (True, True)
    assert draw != other


def test_without_its_server_the_script_still_runs(server):
    process, python = server
    process.kill()
    process.wait()
    assert ask(python)[0] is False


def test_what_the_server_imports_makes_no_thread_that_a_fork_would_need():
    for name in (each for each in ACTORS_IMPORT if each.startswith("raytrain")):
        held = vars(importlib.import_module(name)).values()
        assert not [each for each in held if isinstance(each, threading.Thread)], name
